"""Arrays whose rows are divided among the ranks of a job, and sums over those ranks.

Each function also takes a plain array, as the one shard of a job of one process. So a stage of a
fit is written once: it works on its `own` rows, and takes a `total` where it needs the others'.
With a `Sharded`, all but `own`, `span`, `share` and `own_places` must be called by every rank.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Array = TypeVar("Array", Tensor, np.ndarray)

BLOCK_ROWS = 1 << 20  # broadcast at a time


def _exchanged(values: Tensor, sent: list[int], received: list[int]) -> Tensor:
    result = values.new_empty(sum(received), *values.shape[1:])
    dist.all_to_all_single(result, values.contiguous(), received, sent)
    return result


class Sharded:
    """It stands in for the whole tensor or NumPy array, of which each rank has the next rows."""

    def __init__(self, rows: Tensor | np.ndarray) -> None:
        self.rows, self.tensor = rows, torch.as_tensor(rows)
        lengths = torch.zeros(dist.get_world_size() + 1, dtype=torch.int64)
        lengths[dist.get_rank() + 1] = len(rows)
        self.bounds: list[int] = total(self, lengths).cumsum(0).tolist()
        self.span = slice(*self.bounds[dist.get_rank() :][:2])
        self.shape = (self.bounds[-1], *rows.shape[1:])
        self.dtype, self.device = self.tensor.dtype, self.tensor.device
        self.is_cpu = self.tensor.is_cpu

    def __len__(self) -> int:
        return self.shape[0]

    def _fetched(self, ascending: Tensor, is_done: bool = False) -> Tensor | None:
        """The ranks may ask for different rows. The answer is None if all of them are done."""
        sent = torch.searchsorted(ascending.cpu(), torch.tensor(self.bounds)).diff()
        ones = [1] * len(sent)
        asked = _exchanged(sent - int(is_done), ones, ones)
        if (asked < 0).all():
            return None
        theirs = asked.clamp(min=0).tolist()
        wanted = _exchanged(ascending, sent.tolist(), theirs) - self.span.start
        return _exchanged(self.tensor[wanted], theirs, sent.tolist())

    def __getitem__(self, index: Any) -> Any:
        index = np.arange(index.start, index.stop) if isinstance(index, slice) else index
        ids, places = torch.as_tensor(index, device=self.device).long().unique(return_inverse=True)
        rows = cast(Tensor, self._fetched(ids))[places]
        return rows.numpy() if isinstance(self.rows, np.ndarray) else rows

    def serve(self) -> None:
        """Answer the ranks that have more rows to ask for than this one had."""
        while self._fetched(torch.arange(0, device=self.device), is_done=True) is not None:
            pass


def sharded(rows: Array) -> Array:
    return cast(Any, Sharded(rows))


def like(whole: Any, rows: Array) -> Array:
    """The array of which this rank has these rows, among the ranks that share `whole`."""
    return sharded(rows) if isinstance(whole, Sharded) else rows


def own(whole: T) -> T:
    return cast(T, whole.rows) if isinstance(whole, Sharded) else whole


def span(whole: Any) -> slice:
    """Where this rank's rows lie."""
    return whole.span if isinstance(whole, Sharded) else slice(0, len(whole))


def equal_share(count: int) -> slice:
    """This rank's part, as TorchRec cuts a table. Only the last parts are short, or empty."""
    size, rank = -(-count // dist.get_world_size()), dist.get_rank()
    return slice(min(rank * size, count), min((rank + 1) * size, count))


def share(whole: Any, count: int) -> slice:
    """This rank's part of `count` rows, among the ranks that share `whole`."""
    return equal_share(count) if isinstance(whole, Sharded) else slice(0, count)


def own_places(whole: Any, places: Tensor) -> Tensor:
    """Those that are this rank's, as places among its own rows."""
    if not isinstance(whole, Sharded):
        return places
    return places[(places >= whole.span.start) & (places < whole.span.stop)] - whole.span.start


def overlap(rows: slice, block: slice) -> tuple[slice, slice]:
    """Where the rows that two spans have in common lie in each of them."""
    start = max(rows.start, block.start)
    stop = max(start, min(rows.stop, block.stop))
    first, second = (slice(start - each.start, stop - each.start) for each in (rows, block))
    return first, second


def total(whole: Any, values: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """The sum, or this `op`, of the ranks' `values`, which may be overwritten."""
    if isinstance(whole, Sharded):
        dist.all_reduce(values := values.contiguous(), op)
    return values


def each(whole: Any, value: T) -> list[T]:
    """Every rank's Python value."""
    if not isinstance(whole, Sharded):
        return [value]
    dist.all_gather_object(values := [value] * dist.get_world_size(), value)
    return values


def blocks(whole: Any) -> Iterator[tuple[int, Any]]:
    """All the rows, a few at a time, each block with the number of its first."""
    if not isinstance(whole, Sharded):
        yield 0, whole
        return
    for rank, (start, stop) in enumerate(pairwise(whole.bounds)):
        for first in range(start, stop, BLOCK_ROWS):
            block = whole.tensor.new_empty(min(BLOCK_ROWS, stop - first), *whole.shape[1:])
            if rank == dist.get_rank():
                block.copy_(whole.tensor[first - start :][:BLOCK_ROWS])
            dist.broadcast(block, rank)
            yield first, block


def joined(whole: Any, rows: Tensor) -> Tensor:
    """The ranks' `rows`, end to end."""
    if not isinstance(whole, Sharded):
        return rows
    return torch.cat([rows[:0], *(block for _, block in blocks(Sharded(rows)))])
