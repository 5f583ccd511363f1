"""A description and its tensors as one safetensors file, with a checksum for each."""

import io
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from ..common.files import sibling_of

Place = str | os.PathLike[str] | IO[bytes]
Built = TypeVar("Built")

MOST_WRITTEN_AT_ONCE = 1 << 24
_KEY = "ncf_fast"


def _check_is_place(place: Place, method: str) -> None:
    is_byte_stream = hasattr(place, method) and not isinstance(place, io.TextIOBase)
    if not is_byte_stream and not isinstance(place, str | os.PathLike):
        raise TypeError(f"expected a path or a binary stream, not {type(place).__name__}")


def _checksum(tensor: Tensor) -> list[Any]:
    raw = tensor.reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(raw.data)]


def _write_whole(stream: IO[bytes], data: bytes) -> None:
    """An unbuffered stream may take only a part of what it is given."""
    done = 0
    while done < len(data):
        part = data[done : done + MOST_WRITTEN_AT_ONCE]
        taken = stream.write(part)
        if taken is None and not isinstance(stream, io.RawIOBase):  # a writer that does not count
            taken = len(part)
        if not taken:
            raise OSError(f"the stream took only {done:,} of the model's {len(data):,} bytes")
        done += taken


def write(place: Place, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    _check_is_place(place, "write")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description | {"tensors": checksums})
    metadata = {_KEY: text, "checksum": str(zlib.crc32(text.encode()))}
    if not isinstance(place, str | os.PathLike):
        _write_whole(place, save(tensors, metadata))
        return
    with sibling_of(Path(place)) as sibling:
        try:
            save_file(tensors, sibling, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {place}: {error}") from None


@contextmanager
def _name_to_open(place: Place, mmap: bool) -> Iterator[str]:
    """safetensors needs a file in which it can seek, and may open the name twice."""
    is_path = isinstance(place, str | os.PathLike)
    with open(place, "rb") if isinstance(place, str | os.PathLike) else nullcontext(place) as file:
        if is_path and file.seekable():
            # A save cannot take this name over meanwhile. Windows replaces no file that is open.
            yield f"/dev/fd/{file.fileno()}" if os.name == "posix" else file.name
        elif mmap:
            raise ValueError("mmap needs the path of a regular file, not a stream or a pipe")
        else:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                with open(Path(folder) / "model", "wb") as copy:
                    shutil.copyfileobj(file, copy)
                yield copy.name


def read(
    place: Place, newest_version: int, mmap: bool = False
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Mapped tensors share their pages between processes, and a write changes a private one."""
    backend = "mmap" if mmap else "pread"
    with _name_to_open(place, mmap) as name, safe_open(name, "pt", backend=backend) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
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


def description_of(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Unchecked, with no tensor read. It is empty for a file that is not ours."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})[_KEY])
    except (SafetensorError, KeyError, ValueError):
        return {}


def load(
    place: Place,
    newest_version: int,
    build: Callable[[dict[str, Any], dict[str, Tensor]], Built],
    mmap: bool,
) -> Built:
    """What `build` makes of the file's contents. Whatever is wrong with them is a ValueError."""
    _check_is_place(place, "read")
    try:
        return build(*read(place, newest_version, mmap))
    except SafetensorError as error:
        reason = f"it is truncated, or not a safetensors file ({error})"
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        reason = f"its description is damaged ({type(error).__name__}: {error})"
    except ValueError as error:
        reason = str(error)
    name = place if isinstance(place, str | os.PathLike) else "in the stream"
    raise ValueError(f"cannot load the model {name}: {reason}")
