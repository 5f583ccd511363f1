"""A sharded checkpoint: a folder in which `checkpoint.json` names the one complete set of shards.

A save writes a new set and only then replaces that file, so a kill leaves the old or the new.
A fit that has ended also leaves its model, in the same form, in the folder `FINISHED` within.
"""

import json
import math
import os
import shutil
import tempfile
import uuid
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.files import check_writable, replacing, sync_folder
from ..fitted import storage
from ..fitted.saved_settings import checked_settings
from ..ops.sharding import equal_share, own, sharded
from . import shards
from .job import Job
from .shards import StoredTensor

INDEX = "checkpoint.json"
FINISHED, FINISHED_BEFORE = "finished", "finished-before"
FORMAT_VERSION = 2
_SHARDS = "shards-" + "[0-9a-f]" * 32
_OF_USERS = ("user_embedding.", "user.")
_OF_ITEMS = ("item_embedding.", "item.", "terms.neighbours", "terms.affinities")
_SHARDED = (*_OF_USERS, *_OF_ITEMS, "seen.items", "values.")


def _is_among(name: str, prefixes: tuple[str, ...] = _SHARDED) -> bool:
    return name.removeprefix("training.").removeprefix("best.").startswith(prefixes)


class Checkpoint(NamedTuple):
    description: dict[str, Any]  # as in a model file
    shards: Path
    tensors: dict[str, StoredTensor]

    def read(self, name: str, users: slice | None = None, into: Tensor | None = None) -> Tensor:
        """This rank's rows if it is sharded: those of these `users`, or else an equal share."""
        if (stored := self.tensors.get(name)) is None:
            raise ValueError(f"the checkpoint in {self.shards.parent} has no {name}")
        first, shape = 0, stored.shape
        if _is_among(name):
            span = users if users and _is_among(name, _OF_USERS) else equal_share(shape[0])
            first, shape = span.start, [span.stop - span.start, *shape[1:]]
        rows = torch.empty(shape, dtype=stored.torch_dtype) if into is None else into
        if list(rows.shape) != shape:
            raise ValueError(f"cannot resume: the checkpoint's {name} does not fit its model")
        shards.read_into(rows, first, stored, self.shards)
        return rows


def prepare(folder: Path, job: Job) -> None:
    """Find now, not after an epoch, that the folder cannot be written or is not shared."""

    def marked() -> str:
        if folder.is_file():
            raise ValueError(f"{folder} is a file, but a sharded checkpoint is a folder")
        folder.mkdir(exist_ok=True)
        check_writable(folder / INDEX)
        return tempfile.mkdtemp(dir=folder)

    mark = folder / Path(job.once(marked)).name
    unseen = job.any(not mark.exists())
    job.once(mark.rmdir)
    if unseen:
        raise ValueError(f"{folder} must be on a file system that every rank shares")


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def save(folder: Path, description: dict[str, Any], tensors: dict[str, Tensor], job: Job) -> None:
    """Of a sharded tensor, each rank gives its own rows."""
    tensors = tensors | {n: sharded(own(x)) for n, x in tensors.items() if _is_among(n)}
    new_set = folder / job.once(lambda: f"shards-{uuid.uuid4().hex}")
    with job.failing_together():
        try:
            new_set.mkdir(parents=True, exist_ok=True)
            written = shards.write(new_set / f"rank-{job.rank}.bin", tensors, job.is_leader)
        except OSError as error:
            raise OSError(f"cannot write {folder}: {error.strerror}") from None
    by_rank = job.all_gather(written)

    def commit() -> None:
        stored = {}
        for name, tensor in tensors.items():
            pieces = [piece for of_rank in by_rank for piece in of_rank[name]]
            stored[name] = StoredTensor.checked(str(tensor.dtype), list(tensor.shape), pieces)
        index = description | {"version": FORMAT_VERSION, "shards": new_set.name, "tensors": stored}
        sync_folder(new_set)
        if (folder / FINISHED / INDEX).exists():  # it is out of date, but may be the only copy
            shutil.rmtree(folder / FINISHED_BEFORE, ignore_errors=True)
            (folder / FINISHED).rename(folder / FINISHED_BEFORE)
        with replacing(folder / INDEX) as file:
            file.write(json.dumps(index | {"checksum": _checksum(index)}).encode())
        for old_set in set(folder.glob(_SHARDS)) - {new_set}:
            shutil.rmtree(old_set)

    job.once(commit)


def _from_index(index: dict[str, Any], folder: Path) -> Checkpoint:
    version, checksum = index["version"], index.pop("checksum", None)
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"it has format version {version}; upgrade ncf_fast")
    if version != 1 and checksum != _checksum(index):
        raise ValueError(f"its {INDEX} fails its checksum, so it was altered")
    current_set = folder / index.pop("shards")
    if version == 1:
        tensors = shards.format_1_tensors(current_set)
    else:
        tensors = {name: StoredTensor.checked(*row) for name, row in index.pop("tensors").items()}
    settings = checked_settings(index["settings"], index["options"])
    description = index | {"version": storage.FORMAT_VERSION, "settings": settings}
    return Checkpoint(description, current_set, tensors)


def load(folder: Path) -> Checkpoint:
    """Reads no shard yet."""
    if not (folder / INDEX).is_file():
        raise ValueError(f"{folder} is not a sharded checkpoint: it has no {INDEX}")
    try:
        return _from_index(json.loads((folder / INDEX).read_bytes()), folder)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        reason = f"its {INDEX} is damaged ({type(error).__name__}: {error})"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"cannot load {folder}: {reason}")


def indexes(folder: str) -> list[str]:
    return [os.path.join(folder, INDEX), os.path.join(folder, FINISHED, INDEX)]


def latest(folder: Path) -> Checkpoint:
    """The finished model, or else training's last checkpoint."""
    return load(folder / FINISHED if (folder / FINISHED / INDEX).is_file() else folder)


def _on_disk(stored: StoredTensor, folder: Path) -> Tensor:
    """An empty tensor that is backed by a file, so that the system may drop its pages."""
    dtype = stored.torch_dtype
    size = math.prod(stored.shape) * dtype.itemsize
    if not size:
        return torch.empty(stored.shape, dtype=dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS
            os.posix_fallocate(file.fileno(), 0, size)
        return torch.from_numpy(np.memmap(file, shape=size)).view(dtype).view(stored.shape)


def consolidate(folder: Path, output: Path) -> None:
    """Write an ordinary model file, in one process and without TorchRec."""
    checkpoint = latest(folder)
    tensors = {
        name: _on_disk(stored, output.resolve().parent)
        for name, stored in checkpoint.tensors.items()
        if not name.startswith("training.")
    }
    for name, tensor in tensors.items():
        shards.read_into(tensor, 0, checkpoint.tensors[name], checkpoint.shards)
    storage.write(output, checkpoint.description | {"progress": None}, tensors)
