"""A sharded checkpoint: a folder in which `checkpoint.json` names the one complete set of shards.

A save writes a new set and only then replaces that file, so a kill leaves the old or the new.
"""

import json
import os
import pickle
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from ..common.files import check_writable, replacing
from ..fitted import container, storage
from ..fitted.saved_settings import checked_settings
from .job import Job

INDEX = "checkpoint.json"
_SHARDS = "shards-" + "[0-9a-f]" * 32


@contextmanager
def _reported(failure: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        reason = str(cause).partition("\n")[0] or type(cause).__name__
        raise OSError(f"{failure}: {reason}") from None
    except (pickle.UnpicklingError, EOFError) as error:
        raise OSError(f"{failure}: its metadata is damaged ({error})") from None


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


def save(folder: Path, description: dict[str, Any], tensors: dict[str, Tensor], job: Job) -> None:
    name = job.once(lambda: f"shards-{uuid.uuid4().hex}")
    with _reported(f"cannot write {folder}"):
        dcp.save(tensors, checkpoint_id=folder / name, process_group=job.hosts)

    def commit() -> None:
        with replacing(folder / INDEX) as file:
            file.write(json.dumps(description | {"shards": name}).encode())
        for shards in folder.glob(_SHARDS):
            if shards.name != name:
                shutil.rmtree(shards)

    job.once(commit)


def describe(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        raise ValueError(f"{folder} is not a sharded checkpoint: it has no {INDEX}")
    try:
        description = json.loads((folder / INDEX).read_bytes())
        version = description["version"]
        description["shards"] = folder / description["shards"]
        if version == storage.WITHOUT_TAGS_VERSION:
            description["settings"] = checked_settings(
                description["settings"], description["options"]
            )
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / INDEX} is damaged ({type(error).__name__}: {error})") from None
    if version != storage.WITHOUT_TAGS_VERSION:
        raise ValueError(f"{folder} has format version {version}; upgrade ncf_fast")
    return description


def load(folder: Path, tensors: dict[str, Tensor], job: Job) -> None:
    """Fill `tensors` in place, however many ranks saved them."""
    with _reported(f"cannot load {folder}"):
        dcp.load(tensors, checkpoint_id=describe(folder)["shards"], process_group=job.hosts)


def _on_disk(layout: dcp.TensorStorageMetadata, folder: Path) -> Tensor:
    """An empty tensor that is backed by a file, so that the system may drop its pages."""
    dtype = layout.properties.dtype
    size = layout.size.numel() * dtype.itemsize
    if not size:
        return torch.empty(layout.size, dtype=dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS
            os.posix_fallocate(file.fileno(), 0, size)
        return torch.from_numpy(np.memmap(file, shape=size)).view(dtype).view(layout.size)


def consolidate(folder: Path, output: Path) -> None:
    """Write an ordinary model file, in one process and without TorchRec."""
    description = describe(folder)
    reader = dcp.FileSystemReader(description.pop("shards"))
    with _reported(f"cannot load {folder}"):
        tensors = {
            name: _on_disk(cast(dcp.TensorStorageMetadata, layout), output.resolve().parent)
            for name, layout in reader.read_metadata().state_dict_metadata.items()
            if not name.startswith("training.")
        }
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    container.write(output, description | {"progress": None}, tensors)
