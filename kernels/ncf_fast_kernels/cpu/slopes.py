"""Without a tower, a step keeps one number for each pair in place of an item's gradient row.

A pair's slope is d loss / d score, and an item's gradient is the sum of slope * (h * p) over its
pairs. That sum is made where the item is updated. So it never leaves the cache, no two threads hold
parts of it, and the items can be shared out in any way.
"""

from typing import NamedTuple

import numpy as np

from . import rows, simd, slots, updates
from .jit import helper, inlined
from .matrix import Arena, Matrix, add, at, clear, copy, corner, load, prefetch_bytes
from .rows import RawTable, Sink
from .simd import LANES, int64, single
from .updates import RawRule, Target
from .workspace import Workspace

AHEAD = 8  # pairs whose slopes and users' rows are on their way


class Slopes(NamedTuple):
    """What the pass leaves for the items' update."""

    weighted_users: Matrix = Matrix(0, 0)  # h * p, for each positive
    d_scores: int = 0  # for each pair, like the one below
    l2_weights: int = 0


class Groups(NamedTuple):
    """A step's pairs, sorted by item."""

    distinct: int  # the address of the number of items
    ids: int
    starts: int  # of each item's run in `pairs`, and then the end of the last
    pairs: int


def new_slopes(arena: Arena, positives: int, pairs: int, factors: int) -> Slopes:
    return Slopes(arena.matrix(positives, factors), arena.floats(pairs), arena.floats(pairs))


def new_groups(arena: Arena, pairs: int) -> Groups:
    return Groups(*(arena.floats(size) for size in (2, 2 * pairs, pairs + 1, pairs)))


@helper
def keep(ws: Workspace, out: Slopes, first: int, users: int, columns: int) -> None:
    """Write the tile's share, as that of the batch's users from `first` on."""
    kept_users = corner(out.weighted_users, first, 0)
    copy(kept_users, ws.weighted_users, users, ws.net.factors)
    offset, pairs = 4 * first * columns, users * columns
    for kept, of_tile in ((out.d_scores, ws.d_scores), (out.l2_weights, ws.items.l2_weights)):
        copy(Matrix(kept + offset, 0), Matrix(of_tile, 0), 1, pairs)


@helper
def group(out: Groups, items: int, count: int, scratch: int) -> None:
    """A counting sort, which keeps each item's pairs in the batch's order."""
    places = simd.int32s(scratch)
    distinct = slots.assign(items, count, scratch + 4 * count, scratch, out.ids)
    simd.int64s(out.distinct)[0] = distinct
    clear(out.starts, distinct + 1)
    ends = simd.int32s(out.starts + 4)
    for pair in range(count):
        ends[places[pair] >> 1] += 1
    total = 0
    for item in range(distinct):
        size = ends[item]
        ends[item] = total
        total += size
    for pair in range(count):
        item = places[pair] >> 1
        simd.int32s(out.pairs)[ends[item]] = pair
        ends[item] += 1


@inlined
def _user_of(pair: int, columns: int) -> int:
    return int64(np.uint32(pair) // np.uint32(columns))  # the quickest kind of division


@helper
def _sum_tile(
    ws: Workspace, slopes: Slopes, groups: Groups, columns: int, first: int, count: int
) -> None:
    """Fill in the gradients and the l2 weights of the tile, which holds items from `first` on."""
    starts, pairs = simd.int32s(groups.starts), simd.int32s(groups.pairs)
    last_entry = starts[simd.int64s(groups.distinct)[0]] - 1
    sums, users, factors = ws.items.gmf_gradient, slopes.weighted_users, ws.net.factors
    clear(sums.address, count * sums.stride // 4)
    for row in range(count):
        l2_weight = single(0)
        for entry in range(starts[first + row], starts[first + row + 1]):
            coming = pairs[min(entry + AHEAD, last_entry)]
            prefetch_bytes(at(users, _user_of(coming, columns), 0), 4 * factors)
            simd.prefetch(slopes.d_scores + 4 * coming)
            simd.prefetch(slopes.l2_weights + 4 * coming)
            pair = pairs[entry]
            user = _user_of(pair, columns)
            slope = simd.floats(slopes.d_scores)[pair]
            l2_weight += simd.floats(slopes.l2_weights)[pair]
            for factor in range(0, factors, LANES):
                add(sums, row, factor, slope * load(users, user, factor))
        simd.floats(ws.items.l2_weights)[row] = l2_weight


class ItemUpdate(NamedTuple):
    """How one step changes the items."""

    table: RawTable
    target: Target
    rule: RawRule
    step: int
    columns: int
    l2: float


@helper
def update_items(
    ws: Workspace, slopes: Slopes, groups: Groups, update: ItemUpdate, share: int, shares: int
) -> None:
    """Update one share of the step's distinct items, a tile at a time."""
    flags = simd.flush_denormals(simd.FLUSH)
    distinct = simd.int64s(groups.distinct)[0]
    stop = distinct * (share + 1) // shares
    gradients, null = ws.items.gmf_gradient, int64(0)
    of_gmf = rows.own_gradients(ws.items)
    for first in range(distinct * share // shares, stop, ws.capacity):
        ids, count = groups.ids + 8 * first, min(ws.capacity, stop - first)
        rows.gather(ws.net, ws.items, update.table, ids, count, stop - first)
        _sum_tile(ws, slopes, groups, update.columns, first, count)
        rows.emit_gradients(ws.net, ws.items, of_gmf, Sink(gradients, null), null, count, update.l2)
        updates.update_owned(update.target, update.rule, update.step, ids, null, count, gradients)
    simd.flush_denormals(flags)
