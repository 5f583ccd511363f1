"""Find equal ids with a hash table the size of the batch, never of the catalog."""

from ..counter import GOLDEN
from . import simd
from .matrix import clear
from .simd import LANES, helper, inlined


def table_size(count: int) -> int:
    """Int32s of hash table for this many ids."""
    return (2 << count.bit_length()) + LANES


@helper
def empty_table(table: int, count: int) -> int:
    """Returns the bits of its size."""
    bits = 1
    while 1 << bits < 2 * count:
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


@helper
def assign(ids: int, count: int, table: int, slots: int, distinct_ids: int) -> int:
    """List and count the distinct ids. A position's slot is 2 * its id's place, + 1 on a repeat."""
    bits, cells, distinct = empty_table(table, count), simd.int32s(table), 0
    for position in range(count):
        index = simd.int64s(distinct_ids)[distinct] = simd.int64s(ids)[position]
        cell = probe(table, bits, distinct_ids, index)
        is_new = cells[cell] == 0
        distinct += is_new
        cells[cell] += is_new * distinct
        simd.int32s(slots)[position] = 2 * cells[cell] - 1 - is_new
    return distinct
