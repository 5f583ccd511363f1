"""Find equal ids with a hash table the size of the batch, never of the catalog."""

from typing import NamedTuple

from ..counter import GOLDEN
from . import simd
from .jit import helper, inlined, kernel
from .matrix import Matrix, at, clear, load_part, store_part
from .simd import LANES

MOST_PLACES = 1 << 30  # that an int32 slot can name
CELLS_PER_ID = 4  # at least; each collision costs a mispredicted branch


class Summed(NamedTuple):
    """A step's gradients for one table. Each share fills the start of its own range of rows."""

    ids: int
    rows: Matrix
    slots: int


@kernel
def are_below(ids: int, count: int, rows: int) -> bool:
    """Whether every id names one of this many rows."""
    signs = 0
    for position in range(count):
        index = simd.int64s(ids)[position]
        signs |= index | (rows - 1 - index)
    return signs >= 0


@inlined
def table_size(count: int) -> int:
    """Int32s of hash table for this many ids."""
    return 2 * CELLS_PER_ID * max(count, 1) + LANES


@helper
def empty_table(table: int, count: int) -> int:
    """Clear a hash table for `count` ids, and return the base-2 logarithm of its size."""
    bits = 1
    while 1 << bits < CELLS_PER_ID * count:
        bits += 1
    clear(table, 1 << bits)
    return bits


@inlined
def probe(table: int, bits: int, ids: int, index: int) -> int:
    """The cell for this id: 0 if it is new, else 1 + where `ids` holds it."""
    cells, mask = simd.int32s(table), (1 << bits) - 1
    cell = (index + (index >> bits) * GOLDEN) & mask  # a small catalog never collides
    while cells[cell] and simd.int64s(ids)[cells[cell] - 1] != index:
        cell = (cell + 1) & mask
    return cell


@inlined
def _assign_in_order(
    ids: int, count: int, largest: int, table: int, slots: int, distinct_ids: int
) -> int:
    """`assign`, with an empty table that has a cell for every id up to the largest."""
    cells, out = simd.int32s(table), simd.int32s(slots)
    for position in range(count):
        index = simd.int64s(ids)[position]
        out[position] = 2 * index + cells[index]
        cells[index] = 1
    distinct = 0
    for index in range(largest + 1):
        simd.int64s(distinct_ids)[distinct] = index  # kept only if it was named
        is_named = cells[index]
        cells[index] = distinct
        distinct += is_named
    for position in range(count):
        out[position] = 2 * cells[out[position] >> 1] + (out[position] & 1)
    return distinct


@helper
def assign(ids: int, count: int, table: int, slots: int, distinct_ids: int) -> int:
    """List and count the distinct ids. A position's slot is 2 * its id's place, + 1 on a repeat.

    `distinct_ids` may be `ids` itself. Ids that are dense in their range are listed in order, so
    that an update streams through its table, and a thread meets the same rows in every step.
    """
    bits = empty_table(table, count)
    largest = -1
    for position in range(count):
        largest = max(largest, simd.int64s(ids)[position])
    if largest < min(1 << bits, MOST_PLACES):
        return _assign_in_order(ids, count, largest, table, slots, distinct_ids)
    cells = simd.int32s(table)
    distinct = 0
    for position in range(count):
        index = simd.int64s(ids)[position]
        simd.int64s(distinct_ids)[distinct] = index  # kept only if it is new, without a branch
        cell = probe(table, bits, distinct_ids, index)
        is_new = cells[cell] == 0
        distinct += is_new
        cells[cell] += is_new * distinct
        simd.int32s(slots)[position] = 2 * cells[cell] - 1 - is_new
    return distinct


@inlined
def owner_of(row: int, threads: int) -> int:
    """Neighbours stay with one thread, since their state shares cache lines."""
    return ((row >> 4) * GOLDEN & 0xFFFFFFFF) * threads >> 32


def scratch_size(count: int, width: int) -> int:
    """Floats that `sum_duplicates` needs: two lists, a hash table, and rows for repeated ids."""
    return 4 * count + table_size(count) + count // 2 * width


@helper
def sum_duplicates(
    ids: int, count: int, gradients: Matrix, width: int, scratch: int, thread: int, threads: int
) -> tuple[int, int, int]:
    """A list of the distinct ids, one of their summed gradients' addresses, and their number.

    Only a repeated id's gradient is copied, and `gradients` is left as it was. This thread takes
    one of `threads` shares of the ids. A negative id marks an unused row.
    """
    distinct_ids = scratch
    sums = scratch + 8 * count
    table = scratch + 16 * count
    bits = empty_table(table, count)
    cells = simd.int32s(table)
    distinct = 0
    first_free = free = table + 4 * (LANES + (1 << bits))
    for position in range(count):
        index = simd.int64s(ids)[position]
        if index < 0 or owner_of(index, threads) != thread:
            continue
        cell = probe(table, bits, distinct_ids, index)
        gradient = at(gradients, position, 0)
        if not cells[cell]:
            simd.int64s(distinct_ids)[distinct] = index
            simd.int64s(sums)[distinct] = gradient
            distinct += 1
            cells[cell] = distinct
            continue
        out = so_far = simd.int64s(sums)[cells[cell] - 1]
        if not first_free <= so_far < free:
            out = free
            simd.int64s(sums)[cells[cell] - 1] = out
            free += 4 * width
        for column in range(0, width, LANES):
            offset, rest = 4 * column, width - column
            total = load_part(so_far + offset, rest) + load_part(gradient + offset, rest)
            store_part(out + offset, rest, total)
    return distinct_ids, sums, distinct


@kernel
def copy_ids(out: int, ids: int, count: int) -> None:
    for position in range(count):
        simd.int64s(out)[position] = simd.int64s(ids)[position]
