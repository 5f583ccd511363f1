"""A description and its tensors as one safetensors file, with a checksum for each."""

import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..common.files import sibling_of

Place = str | os.PathLike[str]
Built = TypeVar("Built")
_KEY = "ncf_fast"


def _checksum(tensor: Tensor) -> list[Any]:
    raw = tensor.reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(raw.data)]


def write(path: Place, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description | {"tensors": checksums})
    metadata = {_KEY: text, "checksum": str(zlib.crc32(text.encode()))}
    with sibling_of(Path(path)) as sibling:
        try:
            save_file(tensors, sibling, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def read(path: Path, newest_version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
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
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    for name in sorted(tensors.keys() | description["tensors"].keys()):
        if name not in tensors or _checksum(tensors[name]) != description["tensors"].get(name):
            raise ValueError(f"{name} fails its checksum, so the file was altered")
    return description, tensors


def load(
    path: Place, newest_version: int, build: Callable[[dict[str, Any], dict[str, Tensor]], Built]
) -> Built:
    """What `build` makes of the file's contents. Whatever is wrong with them is a ValueError."""
    open(path, "rb").close()  # for the usual OSError, which names the file
    try:
        return build(*read(Path(path), newest_version))
    except SafetensorError as error:
        reason = f"it is truncated, or not a safetensors file ({error})"
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        reason = f"its description is damaged ({type(error).__name__}: {error})"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"cannot load the model {path}: {reason}")
