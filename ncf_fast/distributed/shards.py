"""The files of a sharded checkpoint. Each rank writes one, of pieces of the tensors that it holds.

A piece is a run of a tensor's elements, as raw bytes. The checkpoint's index says where each lies
and has its checksum. Format 1 was written by `torch.distributed.checkpoint`: its index is a pickle,
and each piece is a zip archive from `torch.save`.
"""

import io
import math
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor

PIECE_ELEMENTS = 1 << 21  # saving and loading copy one piece at a time


class Piece(NamedTuple):
    start: int  # in the tensor's elements
    stop: int
    file: str
    offset: int  # in the file's bytes
    length: int
    checksum: int | None  # None in format 1, whose archives have their own


class StoredTensor(NamedTuple):
    dtype: str
    shape: list[int]
    pieces: list[Piece]

    @classmethod
    def checked(cls, dtype: str, shape: list[int], pieces: list[Any]) -> "StoredTensor":
        pieces = sorted(Piece(*piece) for piece in pieces)
        starts, stops = [piece.start for piece in pieces], [piece.stop for piece in pieces]
        if [*starts, math.prod(shape)] != [0, *stops]:
            raise ValueError("a tensor's pieces do not add up to it")
        return cls(dtype, shape, pieces)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype.removeprefix("torch."))


def _local_runs(tensor: Tensor) -> list[tuple[int, Tensor]]:
    """Flat views of what this rank holds, each with the place of its first element."""
    if not isinstance(tensor, ShardedTensor):
        return [(0, tensor.detach().view(-1))]
    width = math.prod(tensor.size()[1:])
    return [
        (shard.metadata.shard_offsets[0] * width, shard.tensor.detach().view(-1))
        for shard in tensor.local_shards()
    ]


def write(path: Path, tensors: Mapping[str, Tensor], is_leader: bool) -> dict[str, list[Piece]]:
    """This rank's shards. The leader also writes the tensors that every rank has whole."""
    pieces: dict[str, list[Piece]] = {name: [] for name in tensors}
    with open(path, "wb") as file:
        for name, tensor in tensors.items():
            if not is_leader and not isinstance(tensor, ShardedTensor):
                continue
            for first, run in _local_runs(tensor):
                for done in range(0, len(run), PIECE_ELEMENTS):
                    values = run[done : done + PIECE_ELEMENTS].cpu()
                    raw = values.view(torch.uint8).numpy().data
                    span = first + done, first + done + len(values)
                    piece = Piece(*span, path.name, file.tell(), len(raw), zlib.crc32(raw))
                    pieces[name].append(piece)
                    file.write(raw)
        file.flush()
        os.fsync(file.fileno())
    return pieces


def _values_of(piece: Piece, dtype: torch.dtype, folder: Path) -> Tensor:
    raw = bytearray(piece.length)
    with open(folder / piece.file, "rb") as file:
        file.seek(piece.offset)
        is_whole = file.readinto(raw) == piece.length
    if is_whole and piece.checksum == zlib.crc32(raw):
        return torch.frombuffer(raw, dtype=dtype)
    if is_whole and piece.checksum is None and (values := _from_archive(raw)) is not None:
        return values.reshape(-1)
    raise ValueError(f"{folder / piece.file} fails its checksum, so it was altered or truncated")


def read_into(tensor: Tensor, stored: StoredTensor, folder: Path) -> None:
    """Fill what this rank holds of `tensor`, however many ranks saved it."""
    for first, run in _local_runs(tensor):
        for piece in stored.pieces:
            start, stop = max(piece.start, first), min(piece.stop, first + len(run))
            if start < stop:
                values = _values_of(piece, stored.torch_dtype, folder)
                run[start - first : stop - first] = values[start - piece.start : stop - piece.start]


def _from_archive(raw: bytearray) -> Tensor | None:
    """None if it is damaged. `torch.load` does not look at an archive's checksums."""
    try:
        if zipfile.ZipFile(io.BytesIO(raw)).testzip() is None:
            return torch.load(io.BytesIO(raw), "cpu", weights_only=True)
    except Exception:  # each reader has many errors for damage
        pass
    return None


class _Inert:
    """Stands for any class or function of torch's in a pickle, and only keeps its state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, and calls nothing that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":  # a shape or a dtype
            return tuple if name == "Size" else f"torch.{name}"
        if module.startswith(("torch.", "pathlib")):
            return _Inert
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint does")


def format_1_tensors(folder: Path) -> dict[str, StoredTensor]:
    with open(folder / ".metadata", "rb") as file:
        try:
            return _described_by(_InertUnpickler(file).load())
        except Exception as error:  # a damaged pickle can raise nearly any
            raise ValueError(f"{file.name} is damaged ({type(error).__name__}: {error})") from None


def _described_by(metadata: Any) -> dict[str, StoredTensor]:
    places = {(key.fqn, key.offset): place for key, place in metadata.storage_data.items()}
    tensors = {}
    for name, tensor in metadata.state_dict_metadata.items():
        pieces = []
        for chunk in tensor.chunks:
            start = sum(chunk.offsets[:1]) * math.prod(tensor.size[1:])  # a scalar has no offsets
            place = places[name, chunk.offsets]
            span = start, start + math.prod(chunk.sizes)
            pieces.append(Piece(*span, place.relative_path, place.offset, place.length, None))
        tensors[name] = StoredTensor.checked(tensor.properties.state[0], [*tensor.size], pieces)
    return tensors
