"""A description and its tensors as one safetensors file, with a checksum for each.

The format is a header's length in 8 bytes, that header in JSON, and the tensors' bytes. It is read
and written here, because the safetensors package opens a file twice, between which a save may
replace it, leaves a temporary file of its own when it is stopped, and takes no streams.
"""

import io
import json
import math
import mmap
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from torch import Tensor

from ..common.files import replacing

Place = str | os.PathLike[str] | IO[bytes]
Built = TypeVar("Built")
Contents = bytearray | mmap.mmap

LEAST_MAPPED_BYTES = 1 << 24  # a smaller file is not worth sharing
_KEY = "ncf_fast"
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def _check_is_place(place: Place, method: str) -> None:
    is_byte_stream = hasattr(place, method) and not isinstance(place, io.TextIOBase)
    if not is_byte_stream and not isinstance(place, str | os.PathLike):
        raise TypeError(f"expected a path or a binary stream, not {type(place).__name__}")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _checksum(tensor: Tensor) -> list[Any]:
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(_bytes_of(tensor))]


def _write_to(file: IO[bytes], metadata: dict[str, str], tensors: dict[str, Tensor]) -> None:
    # The format allows no gaps. In this order, each tensor starts as well aligned as its size is.
    names = sorted(tensors, key=lambda name: (-math.gcd(tensors[name].nbytes, _ALIGNMENT), name))
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in names:
        file.write(_bytes_of(tensors[name]))


def write(place: Place, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    _check_is_place(place, "write")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description | {"tensors": checksums})
    metadata = {_KEY: text, "checksum": str(zlib.crc32(text.encode()))}
    if not isinstance(place, str | os.PathLike):
        return _write_to(place, metadata, tensors)
    try:
        with replacing(Path(place)) as file:
            _write_to(file, metadata, tensors)
    except OSError as error:
        error.filename = str(place)  # a full disk names no file
        raise


def _contents_of(place: Place) -> Contents:
    """A large file is mapped: processes share its pages, and a write changes only a private one."""
    if not isinstance(place, str | os.PathLike):
        return bytearray(place.read())
    with open(place, "rb") as file:
        # Windows would refuse to replace a file that is mapped.
        if os.name == "posix" and os.fstat(file.fileno()).st_size >= LEAST_MAPPED_BYTES:
            with suppress(OSError):  # not every file system can
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return bytearray(file.read())


def _header_and_body(contents: Contents) -> tuple[dict[str, Any], memoryview]:
    end = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES], "little")
    body = memoryview(contents)[end:]
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        header = json.loads(contents[_LENGTH_BYTES:end] if end <= len(contents) else b"")
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        if max(ends, default=0) == len(body):
            return header, body
    raise ValueError("it is truncated, or not a safetensors file")


def _tensor(name: str, entry: dict[str, Any], body: memoryview) -> Tensor:
    start, end = entry["data_offsets"]
    dtype = _DTYPES[entry["dtype"]]
    try:
        flat = torch.empty(0, dtype=dtype, device="cpu")
        if start != end:
            flat = torch.frombuffer(body[start:end], dtype=dtype)
        return flat.view(entry["shape"])
    except (RuntimeError, ValueError):
        raise ValueError(f"{name} does not fit its shape, so the file was altered") from None


def read(place: Place, newest_version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    contents = _contents_of(place)
    header, body = _header_and_body(contents)
    metadata = header.pop("__metadata__", None) or {}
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
    tensors = {name: _tensor(name, entry, body) for name, entry in header.items()}
    for name in sorted(tensors.keys() | description["tensors"].keys()):
        if name not in tensors or _checksum(tensors[name]) != description["tensors"].get(name):
            raise ValueError(f"{name} fails its checksum, so the file was altered")
    if isinstance(contents, bytearray):  # a matmul's rounding depends on its operands' alignment
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    return description, tensors


def load(
    place: Place, newest_version: int, build: Callable[[dict[str, Any], dict[str, Tensor]], Built]
) -> Built:
    """What `build` makes of the file's contents. Whatever is wrong with them is a ValueError."""
    _check_is_place(place, "read")
    try:
        return build(*read(place, newest_version))
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        reason = f"its description is damaged ({type(error).__name__}: {error})"
    except ValueError as error:
        reason = str(error)
    name = place if isinstance(place, str | os.PathLike) else "in the stream"
    raise ValueError(f"cannot load the model {name}: {reason}")
