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

from ..ops import sharding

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


def write(path: Path, tensors: Mapping[str, Tensor], is_leader: bool) -> dict[str, list[Piece]]:
    """This rank's shards. The leader also writes the tensors that every rank has whole."""
    pieces: dict[str, list[Piece]] = {name: [] for name in tensors}
    with open(path, "wb") as file:
        for name, tensor in tensors.items():
            if not is_leader and not isinstance(tensor, sharding.Sharded):
                continue
            first = sharding.span(tensor).start * math.prod(tensor.shape[1:]) if tensor.shape else 0
            run = torch.as_tensor(sharding.own(tensor)).detach().reshape(-1)
            for done in range(0, len(run), PIECE_ELEMENTS):
                values = run[done : done + PIECE_ELEMENTS].cpu()
                raw = values.view(torch.uint8).numpy().data
                span = first + done, first + done + len(values)
                pieces[name].append(Piece(*span, path.name, file.tell(), len(raw), zlib.crc32(raw)))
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


def read_into(rows: Tensor, first: int, stored: StoredTensor, folder: Path) -> None:
    """Fill in the stored rows from `first` on, however many ranks saved them."""
    start, run = first * math.prod(stored.shape[1:]), rows.detach().view(-1)
    for piece in stored.pieces:
        ours, theirs = sharding.overlap(slice(start, start + len(run)), slice(*piece[:2]))
        if ours.start < ours.stop:
            run[ours] = _values_of(piece, stored.torch_dtype, folder)[theirs]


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
