"""The reference's sampler as one kernel: a thread draws one negative by bisection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Batch, Pairs
from . import tiling
from .blocks import load_ids, random_bits, tile_rows
from .launch import inline, launch


@inline
def mass_before(running: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    """From running sums, or from None when each entry weighs one."""
    if running is not None:
        index = tl.load(running + index, live, other=0)
    return index


@inline
def item_at(
    point: tl.tensor, item_mass: tl.tensor, num_items: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The last item with no more than `point` of mass before it."""
    item, span = tl.full(point.shape, 0, tl.int64), num_items
    while span > 1:
        half = span >> 1
        item += tl.where(tl.load(item_mass + item + half, live, other=0) <= point, half, 0)
        span -= half
    return item


@triton.jit(do_not_specialize=["size", "columns", "num_pairs", "num_items", "positions"])
def sample_kernel(
    users: tl.tensor,
    items: tl.tensor,
    pair_users: tl.tensor,
    pair_items: tl.tensor,
    offsets: tl.tensor,
    item_mass: tl.tensor,
    seen_mass: tl.tensor,
    positions: tl.tensor,
    seed: tl.tensor,
    fault: tl.tensor,
    size: tl.int64,
    columns: tl.int32,
    num_pairs: tl.int64,
    num_items: tl.int64,
    TILE: tl.constexpr,
) -> None:
    slots, live = tile_rows(size * columns, TILE)
    row, column = slots // columns, slots % columns
    position, valid = load_ids(positions + row, live, num_pairs, fault)
    user = tl.load(pair_users + position, valid, other=0).to(tl.int64)
    draws = valid & (column > 0)
    low = tl.load(offsets + user, draws, other=0)
    high = tl.load(offsets + user + 1, draws, other=0)

    others = mass_before(seen_mass, low, draws)  # of the users before this one
    unseen = mass_before(item_mass, num_items, True) - mass_before(seen_mass, high, draws) + others
    point = (random_bits(tl.load(seed), position, column - 1).to(tl.int64) * unseen) >> 32

    span = tl.max(high - low)
    while span > 0:
        middle, searching = (low + high) >> 1, low < high
        item = tl.load(pair_items + middle, searching, other=0).to(tl.int64)
        cut = mass_before(seen_mass, middle, searching) - others
        passed = searching & (mass_before(item_mass, item, searching) - cut <= point)
        low, high = tl.where(passed, middle + 1, low), tl.where(passed, high, middle)
        span >>= 1

    drawn = point + mass_before(seen_mass, low, draws) - others
    if item_mass is not None:
        drawn = item_at(drawn, item_mass, num_items, draws)
    positive = tl.load(pair_items + position, valid, other=0)
    tl.store(items + slots, tl.where(draws, drawn, positive), live)
    tl.store(users + row, user, live & (column == 0))


def sample(pairs: Pairs, positions: Tensor, negatives: int, seed: Tensor, fault: Tensor) -> Batch:
    size, columns = len(positions), 1 + negatives
    users = positions.new_empty(size, dtype=torch.int64)
    items = users.new_empty(size, columns)
    tiles = tiling.streaming(size * columns, 1)
    tensors = pairs.users, pairs.items, pairs.offsets, pairs.item_mass, pairs.seen_mass, positions
    launch(
        sample_kernel,
        (tiles.programs(size * columns),),
        *(users, items, *(None if each is None else each.contiguous() for each in tensors)),
        *(seed, fault, size, columns, len(pairs.users), pairs.num_items),
        TILE=tiles.rows,
        num_warps=tiles.warps,
    )
    return Batch(users, items)
