"""The processes that torchrun started, and what they agree on before a fit."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..common.messages import first_line, logger
from ..data import Interactions
from ..options import Options, checked_values
from ..training import memory
from ..training.checkpoints import fingerprint
from ..training.defaults import resolve
from ..training.recipe import sizes_of
from ..training.settings import Settings, device_of

T = TypeVar("T")
TIMEOUT = timedelta(hours=1)  # ranks wait this long while rank 0 validates or writes
GRACE_SECONDS = 20  # under the 30 that torchrun allows between SIGTERM and SIGKILL


class Job:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        self.is_leader = self.rank == 0
        # Always gloo, so that a message between hosts never waits for a GPU.
        self.hosts = dist.new_group(backend="gloo", timeout=TIMEOUT)

    def once(self, compute: Callable[[], T]) -> T:
        """Rank 0 computes, and every rank gets the result."""
        box: list[Any] = [compute() if self.is_leader else None]
        dist.broadcast_object_list(box, 0, self.hosts)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self.hosts)
        return values

    def any(self, flag: bool) -> bool:
        count = torch.tensor(int(flag))
        dist.all_reduce(count, group=self.hosts)
        return bool(count)

    def check_same(self, value: object, complaint: str) -> None:
        if self.any(self.once(lambda: value) != value):
            raise ValueError(complaint)

    def share_size(self, count: int) -> int:
        return -(-count // self.size)

    def share(self, count: int) -> slice:
        """This rank's part of a batch. Only the last parts are short, or empty."""
        size = self.share_size(count)
        return slice(self.rank * size, (self.rank + 1) * size)


def _local_device(wanted: str | None) -> torch.device:
    kind = device_of(wanted).type
    local_rank = int(os.environ["LOCAL_RANK"])
    if wanted not in (None, "cpu", "cuda"):
        raise ValueError(f"under torchrun, --device is cpu or cuda, not {wanted!r}")
    if kind == "cpu":
        return torch.device("cpu")
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    gpus = torch.cuda.device_count()
    if ranks > gpus:
        raise ValueError(f"--nproc-per-node is {ranks}, but this machine has {gpus} GPUs")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


@contextmanager
def joined(device: str | None) -> Iterator[Job]:
    """Join the job. Bad input is reported once, and a lost rank in one line."""
    rank = int(os.environ["RANK"])
    if rank:
        logger.setLevel(logging.ERROR)
    try:
        local = _local_device(device)
        dist.init_process_group("nccl" if local.type == "cuda" else "gloo", timeout=TIMEOUT)
        job = Job(local)
        yield job
        # Once one machine's ranks have ended, torchrun gives the others only five minutes.
        job.any(False)
    except (ValueError, LookupError, OSError, MemoryError):
        if rank:
            # If rank 0 met the same error, torchrun ends this wait. If not, this rank reports it.
            time.sleep(GRACE_SECONDS)
        raise
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):  # gloo has no error class
            reason = first_line(error)
            raise ConnectionError(f"rank {rank} lost contact with another rank: {reason}") from None
        raise
    dist.destroy_process_group()


def agreed_settings(job: Job, options: Options, data: Interactions) -> Settings:
    """Settings that differ between the ranks only in their device."""
    settings = resolve(options, sizes_of(data))
    if settings.architecture.batch_norm:
        raise ValueError(
            "--batch-norm does not work under torchrun: each rank sees only a part of a batch"
        )
    about_data = data.num_users, data.num_items, fingerprint(data)
    job.check_same(about_data, "the ranks read different data")
    job.check_same(checked_values(options), "the ranks were given different options")
    seed = job.once(lambda: settings.random_state)
    return replace(settings, random_state=seed, device=str(job.device))


def check_memory(
    job: Job,
    settings: Settings,
    data: Interactions,
    shards: int,
    tags: Sequence[memory.TagSizes] = (),
) -> None:
    processes = job.local_size if job.device.type == "cpu" else 1  # each GPU has one rank
    memory.check_fits(
        settings,
        data.num_users,
        data.num_items,
        len(data),
        shards=shards,
        processes=processes,
        tags=tags,
    )
