"""The processes that torchrun started, and how they agree and fail together."""

import gc
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn.functional  # if TorchRec imported it later, it would keep the group

from ..common.messages import counted, first_line, logger
from ..ops.sharding import equal_share
from ..training.settings import device_of

T = TypeVar("T")
TIMEOUT = timedelta(hours=1)  # ranks wait this long while rank 0 validates or writes
GRACE_SECONDS = 20  # under the 30 that torchrun allows between SIGTERM and SIGKILL
BAD_INPUT = (ValueError, LookupError, OSError, MemoryError)


class Job:
    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        self.local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        self.is_leader = self.rank == 0

    def once(self, compute: Callable[[], T]) -> T:
        """Rank 0 computes, and every rank gets the result."""
        box: list[Any] = [compute() if self.is_leader else None]
        dist.broadcast_object_list(box, 0)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        dist.all_gather_object(values := [value] * self.size, value)
        return values

    @staticmethod
    def any(flag: bool) -> bool:
        dist.all_reduce(count := torch.tensor(int(flag)))
        return bool(count)

    def check_same(self, value: object, complaint: str) -> None:
        if self.any(self.once(lambda: value) != value):
            raise ValueError(complaint)

    def share_of(self, count: int, kind: str) -> slice:
        """This rank's users or items, of which every rank must get some."""
        if (self.size - 1) * -(-count // self.size) >= count:
            raise ValueError(f"{counted(count, kind)} cannot be sharded among {self.size} ranks")
        return equal_share(count)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Around work that each rank does alone: bad input that one meets is raised by all."""
        own = None
        try:
            yield
        except BAD_INPUT as error:
            own = error
        if met := next(filter(None, self.all_gather(own)), None):
            raise met


def _local_device(wanted: str | None) -> torch.device:
    if wanted not in (None, "cpu", "cuda"):
        raise ValueError(f"under torchrun, --device is cpu or cuda, not {wanted!r}")
    if device_of(wanted).type == "cpu":
        return torch.device("cpu")
    if (ranks := int(os.environ["LOCAL_WORLD_SIZE"])) > (gpus := torch.cuda.device_count()):
        raise ValueError(f"--nproc-per-node is {ranks}, but this machine has {gpus} GPUs")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    return device


@contextmanager
def joined(device: str | None) -> Iterator[Job]:
    """Join the job. Bad input is reported once, and a lost rank in one line."""
    rank = int(os.environ["RANK"])
    if rank:
        logger.setLevel(logging.ERROR)
    try:
        local = _local_device(device)
        # The hosts always talk through gloo, so that their messages never wait for a GPU.
        backend = "gloo" if local.type == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, timeout=TIMEOUT)
        yield Job(local)
        # Once one machine's ranks have ended, torchrun gives the others only five minutes.
        Job.any(False)
    except (*BAD_INPUT, RuntimeError) as error:
        is_lost = isinstance(error, dist.DistError) or "gloo" in str(error)  # which has no class
        if rank and (is_lost or isinstance(error, BAD_INPUT)):
            # If rank 0 met the same error, torchrun ends this wait. If not, this rank reports it.
            time.sleep(GRACE_SECONDS)
        if is_lost and isinstance(error, RuntimeError):
            reason = first_line(error)
            raise ConnectionError(f"rank {rank} lost contact with another rank: {reason}") from None
        raise
    gc.collect()  # gloo's threads end with the group's last owner, and would abort Python's exit
    dist.destroy_process_group()
