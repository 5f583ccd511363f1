"""Sums over the graph of users and items, a block of rows at a time.

The spectral start and the smoothing work in the tables' own memory. They read and write through
fp32 blocks, so they take any table: strided, bf16, on any device.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.lists import Lists
from .device_lists import DeviceLists, on_device

CPU_BLOCK_FLOATS = 1 << 19  # which stay in the cache
GPU_BLOCK_FLOATS = 1 << 24  # which outweigh a launch


def blocks_of(table: Tensor) -> Iterator[slice]:
    size = _block_rows(table)
    return (slice(first, first + size) for first in range(0, len(table), size))


def _block_floats(table: Tensor) -> int:
    return CPU_BLOCK_FLOATS if table.is_cpu else GPU_BLOCK_FLOATS


def _block_rows(table: Tensor) -> int:
    return max(1, _block_floats(table) // table.shape[1])


def _is_summed_in_place(part: Tensor) -> bool:
    """Whether it is fp32, and at least half of each row of the table that it is a part of."""
    return part.dtype == torch.float32 and part.shape[1] <= part.stride(0) <= 2 * part.shape[1]


def _bag_sums(part: Tensor, ids: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """torch would copy all of a strided part, so it gets the whole rows or only the chosen ones."""
    (count, width), stride, first = part.shape, part.stride(0), 0
    if _is_summed_in_place(part):
        offset = int(part.storage_offset())
        first = min(offset, stride - width)
        rows = part.as_strided((count, stride), (stride, 1), offset - first)
    else:
        rows = part.index_select(0, ids).float()
        ids = torch.arange(len(ids), device=ids.device)
    sums = F.embedding_bag(ids, rows, starts, mode="sum", per_sample_weights=weights)
    return sums[:, first : first + width]


def gram(table: Tensor, *, of_unit_rows: bool = False) -> Tensor:
    """The table's transpose times the table, in fp64 on the CPU, where every solver has it."""
    dtype = torch.float32 if table.is_mps else torch.float64  # MPS has no fp64
    total = table.new_zeros(table.shape[1], table.shape[1], dtype=dtype)
    for rows in blocks_of(table):
        block = table[rows].float()
        block = F.normalize(block) if of_unit_rows else block
        total += block.T @ block
    return total.cpu().double()


class Side(NamedTuple):
    """The users or the items: their GMF parts, and whom each one is paired with."""

    table: Tensor
    lists: DeviceLists  # for each row, rows of the other side
    masses: Tensor | None = None  # by which each entry of those counts in a sum

    def degree_to(self, power: float) -> Tensor:
        """Each row's number of pairs, counted as at least one, to this power."""
        return self.lists.counts.clamp(min=1).float() ** power

    def sums(self, other: Tensor, weights: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Blocks of this side's rows, each with the weighted sums of their rows in `other`."""
        size = _block_floats(other) // 4 if _is_summed_in_place(other) else _block_rows(other)
        for rows in blocks_of(self.table):
            offsets = self.lists.offsets[rows.start : rows.stop + 1]
            sums = other.new_zeros(len(offsets) - 1, other.shape[1], dtype=torch.float32)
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


def sides_of(
    user_table: Tensor, item_table: Tensor, seen: Lists | DeviceLists
) -> tuple[Side, Side]:
    """The users and the items of the graph that has an edge for each pair in `seen`."""
    by_user = on_device(seen, user_table.device)
    return Side(user_table, by_user), Side(item_table, by_user.transposed(len(item_table)))
