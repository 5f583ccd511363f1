"""Sums over the graph of users and items, a block of rows at a time.

The spectral start and the smoothing work in the tables' own memory. They read and write through
fp32 blocks, so they take any table: strided, bf16, sharded, on any device.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.lists import Lists
from ..ops import sharding
from ..ops.sharding import Sharded
from .device_lists import DeviceLists, on_device

CPU_BLOCK_FLOATS = 1 << 19  # which stay in the cache
GPU_BLOCK_FLOATS = 1 << 24  # which outweigh a launch


def blocks_of(table: Tensor) -> Iterator[slice]:
    size = _block_rows(table)
    return (slice(first, first + size) for first in range(0, len(table), size))


def own_blocks(table: Tensor) -> tuple[Tensor, ...]:
    """Views of this rank's rows."""
    return sharding.own(table).split(_block_rows(table))


def _block_floats(table: Tensor) -> int:
    return CPU_BLOCK_FLOATS if table.is_cpu else GPU_BLOCK_FLOATS


def _block_rows(table: Tensor) -> int:
    return max(1, _block_floats(table) // table.shape[1])


def _is_summed_in_place(part: Tensor) -> bool:
    """Whether it is fp32, and at least half of each row of the table that it is a part of."""
    is_at_hand = part.dtype == torch.float32 and not isinstance(part, Sharded)
    return is_at_hand and part.shape[1] <= part.stride(0) <= 2 * part.shape[1]


def _bag_sums(part: Tensor, ids: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """torch would copy all of a strided part, so it gets the whole rows or only the chosen ones."""
    (count, width), first = part.shape, 0
    if _is_summed_in_place(part):
        offset, stride = int(part.storage_offset()), part.stride(0)
        first = min(offset, stride - width)
        rows = part.as_strided((count, stride), (stride, 1), offset - first)
    else:
        rows = (part[ids] if isinstance(part, Sharded) else part.index_select(0, ids)).float()
        ids = torch.arange(len(ids), device=ids.device)
    sums = F.embedding_bag(ids, rows, starts, mode="sum", per_sample_weights=weights)
    return sums[:, first : first + width]


def gram(table: Tensor, *, of_unit_rows: bool = False) -> Tensor:
    """The table's transpose times the table, in fp64 on the CPU, where every solver has it."""
    dtype = torch.float32 if table.device.type == "mps" else torch.float64  # MPS has no fp64
    total = torch.zeros(table.shape[1], table.shape[1], dtype=dtype, device=table.device)
    for rows in own_blocks(table):
        block = F.normalize(rows.float()) if of_unit_rows else rows.float()
        total += block.T @ block
    return sharding.total(table, total).cpu().double()


class Side(NamedTuple):
    """The users or the items: their GMF parts, and whom each one is paired with."""

    table: Tensor
    lists: DeviceLists  # for each row, rows of the other side
    masses: Tensor | None = None  # by which each entry of those counts in a sum

    def degree_to(self, power: float) -> Tensor:
        """Each own row's number of pairs, counted as at least one, to this power."""
        return self.lists.counts.clamp(min=1).float() ** power

    def sums(self, other: Tensor, weights: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Blocks of this side's rows, each with the weighted sums of their rows in `other`."""
        size = _block_floats(other) // 4 if _is_summed_in_place(other) else _block_rows(other)
        for rows in blocks_of(self.table):
            offsets = self.lists.offsets[rows.start : rows.stop + 1]
            sums = weights.new_zeros(len(offsets) - 1, other.shape[1], dtype=torch.float32)
            # A list may be longer than a block, so the entries are cut wherever a block is full.
            end = int(offsets[-1])
            for start in range(int(offsets[0]), end, size):
                stop = min(start + size, end)
                first = int(torch.searchsorted(offsets, start, right=True)) - 1
                last = int(torch.searchsorted(offsets, stop))
                starts = (offsets[first:last] - start).clamp(min=0)
                ids = self.lists.items[start:stop].long()
                factors = weights.index_select(0, ids)
                if self.masses is not None:
                    factors *= self.masses[start:stop]
                sums[first:last] += _bag_sums(other, ids, starts, factors)
            yield rows, sums


class ShardedUsers(Side):
    """The lists are those of this rank's users, who fetch their items' rows."""

    def sums(self, other: Tensor, weights: Tensor) -> Iterator[tuple[slice, Tensor]]:
        own = Side(sharding.own(self.table), self.lists, self.masses)
        yield from own.sums(other, sharding.joined(other, weights))
        cast(Sharded, other).serve()


class ShardedItems(Side):
    """Each item of the catalog has a list of this rank's users, and the ranks' sums add up."""

    def degree_to(self, power: float) -> Tensor:
        degrees = sharding.total(self.table, self.lists.counts)[sharding.span(self.table)]
        return degrees.clamp(min=1).float() ** power

    def sums(self, other: Tensor, weights: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for block, sums in super().sums(sharding.own(other), weights):
            rows, in_block = sharding.overlap(sharding.span(self.table), block)
            yield rows, sharding.total(other, sums)[in_block]


def sides_of(
    user_table: Tensor, item_table: Tensor, seen: Lists | DeviceLists
) -> tuple[Side, Side]:
    """The users and the items of the graph that has an edge for each pair in `seen`."""
    by_user = on_device(seen, user_table.device)
    if not isinstance(by_user.items, Sharded):
        return Side(user_table, by_user), Side(item_table, by_user.transposed(len(item_table)))
    own, users, items = by_user.own, sharding.sharded(user_table), sharding.sharded(item_table)
    return ShardedUsers(users, own), ShardedItems(items, own.transposed(len(items)))
