"""A description and its tensors as one safetensors file, with a checksum for each."""

import io
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from ..common.files import sibling_of

Place = str | os.PathLike[str] | IO[bytes]
Built = TypeVar("Built")

LEAST_MAPPED_BYTES = 1 << 24  # a smaller file is not worth sharing
_KEY = "ncf_fast"


def _check_is_place(place: Place, method: str) -> None:
    is_byte_stream = hasattr(place, method) and not isinstance(place, io.TextIOBase)
    if not is_byte_stream and not isinstance(place, str | os.PathLike):
        raise TypeError(f"expected a path or a binary stream, not {type(place).__name__}")


def _checksum(tensor: Tensor) -> list[Any]:
    raw = tensor.reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(raw.data)]


def write(place: Place, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    _check_is_place(place, "write")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description | {"tensors": checksums})
    metadata = {_KEY: text, "checksum": str(zlib.crc32(text.encode()))}
    if not isinstance(place, str | os.PathLike):
        place.write(save(tensors, metadata))
        return
    with sibling_of(Path(place)) as sibling:
        try:
            save_file(tensors, sibling, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {place}: {error}") from None


@contextmanager
def _steady_name(place: Place) -> Iterator[tuple[str, bool]]:
    """A name that a save cannot take over meanwhile, and whether its file may stay mapped."""
    if not isinstance(place, str | os.PathLike):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with open(Path(folder) / "model", "wb") as copy:
                shutil.copyfileobj(place, copy)
            yield copy.name, False
        return
    with open(place, "rb") as file:
        if os.name == "posix":  # safetensors opens the name twice
            yield f"/dev/fd/{file.fileno()}", os.fstat(file.fileno()).st_size >= LEAST_MAPPED_BYTES
        else:  # Windows replaces no file that is open or mapped
            yield os.fspath(place), False


def _contents(place: Place) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Mapped tensors share their pages between processes, and a write changes a private one."""
    with _steady_name(place) as (path, stays_mapped), safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not stays_mapped:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        return file.metadata() or {}, tensors


def read(place: Place, newest_version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    metadata, tensors = _contents(place)
    if _KEY not in metadata:
        raise ValueError("it is a safetensors file, but not an ncf_fast model")
    description = json.loads(metadata[_KEY])
    if description["version"] not in range(1, newest_version + 1):
        raise ValueError(
            f"it has format version {description['version']}, and this release reads "
            f"up to version {newest_version}; upgrade ncf_fast"
        )
    if metadata.get("checksum") != str(zlib.crc32(metadata[_KEY].encode())):
        raise ValueError("its description fails its checksum, so the file was altered")
    for name in sorted(tensors.keys() | description["tensors"].keys()):
        if name not in tensors or _checksum(tensors[name]) != description["tensors"].get(name):
            raise ValueError(f"{name} fails its checksum, so the file was altered")
    return description, tensors


def load(
    place: Place, newest_version: int, build: Callable[[dict[str, Any], dict[str, Tensor]], Built]
) -> Built:
    """What `build` makes of the file's contents. Whatever is wrong with them is a ValueError."""
    _check_is_place(place, "read")
    try:
        return build(*read(place, newest_version))
    except SafetensorError as error:
        reason = f"it is truncated, or not a safetensors file ({error})"
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        reason = f"its description is damaged ({type(error).__name__}: {error})"
    except ValueError as error:
        reason = str(error)
    name = place if isinstance(place, str | os.PathLike) else "in the stream"
    raise ValueError(f"cannot load the model {name}: {reason}")
