"""The reference's sampler as one kernel: a thread draws one negative by bisection."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Batch, Draws, Objective, SortedPairs
from . import tiling
from .blocks import Rows, load_each, look_up, random_bits, rows_from, store_each
from .duplicates import Occurrences, claim
from .launch import inline, launch


class Drawn(NamedTuple):
    """What the kernel fills in. Only a whole step has more than users and items."""

    users: Tensor
    items: Tensor  # each pair's, and then any copies of the shared negatives
    shared: Tensor | None
    target: Tensor | None
    weight: Tensor | None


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


@inline
def unseen_point(pairs: tl.tuple, users: Rows, bits: tl.tensor, num_items: tl.tensor) -> tl.tensor:
    """Draw a point on each user's unseen items, and give its place on the whole catalog."""
    low, high = load_each(pairs.offsets, users), load_each(pairs.offsets + 1, users)
    others = mass_before(pairs.seen_mass, low, users.valid)  # of the users before this one
    seen = mass_before(pairs.seen_mass, high, users.valid) - others
    point = (bits.to(tl.int64) * (mass_before(pairs.item_mass, num_items, True) - seen)) >> 32

    span = tl.max(high - low)
    while span > 0:
        middle, is_searching = (low + high) >> 1, low < high
        item = tl.load(pairs.items + middle, is_searching, other=0).to(tl.int64)
        cut = mass_before(pairs.seen_mass, middle, is_searching) - others
        is_passed = is_searching & (mass_before(pairs.item_mass, item, is_searching) - cut <= point)
        low, high = tl.where(is_passed, middle + 1, low), tl.where(is_passed, high, middle)
        span >>= 1
    return point + mass_before(pairs.seen_mass, low, users.valid) - others


@inline
def claim_drawn(occurrences: tl.tuple, places: Rows, ids: tl.tensor, limit: tl.tensor) -> None:
    """The pass reports an id that is outside its table."""
    claim(occurrences, places, Rows(ids, places.valid & (ids >= 0) & (ids < limit)))


SIZES = ["size", "columns", "negatives", "count", "terms", "num_pairs", "num_items"]


@triton.jit(do_not_specialize=[*SIZES, "positions", "user_rows", "item_rows"])
def sample_kernel(
    drawn: tl.tuple,
    claims: tl.tuple,  # the users' and the items' `Occurrences`, or None
    pairs: tl.tuple,  # `SortedPairs`, less its integer
    weights: tl.tensor,  # of each pair, or None
    positions: tl.tensor,
    seed: tl.tensor,
    step: tl.tensor,  # if the batch shares its negatives, or None
    fault: tl.tensor,
    size: tl.int32,
    columns: tl.int32,
    negatives: tl.int32,
    count: tl.int32,  # of `drawn.items`
    terms: tl.int32,  # for each user
    num_pairs: tl.int64,
    num_items: tl.int64,
    user_rows: tl.int32,
    item_rows: tl.int32,
    TILE: tl.constexpr,
) -> None:
    places = rows_from(tl.program_id(0) * TILE, count, TILE)
    row, column = places.numbers // columns, places.numbers % columns
    is_pair = places.valid & (row < size)
    position = tl.load(positions + row, is_pair, other=-1)
    chosen = Rows(position, look_up(positions, Rows(row, is_pair), num_pairs, fault).valid)
    user = tl.load(pairs.users + position, chosen.valid, other=-1)
    is_positive = is_pair & (column == 0)

    if step is None:
        is_drawn = chosen.valid & (column > 0)
        bits = random_bits(tl.load(seed), position, column - 1)
        negative = unseen_point(pairs, Rows(user, is_drawn), bits, num_items)
    else:
        is_drawn = places.valid & ~is_positive
        beyond = places.numbers - size * columns
        number = tl.where(is_pair, column - 1, beyond % negatives)
        this_seed = tl.load(seed) + tl.load(step)
        bits = random_bits(this_seed, this_seed, number)
        negative = (bits.to(tl.int64) * mass_before(pairs.item_mass, num_items, True)) >> 32
    if pairs.item_mass is not None:
        negative = item_at(negative, pairs.item_mass, num_items, is_drawn)
    positive = tl.load(pairs.items + position, chosen.valid & is_positive, other=-1)
    item = tl.where(is_drawn, negative, positive)

    store_each(drawn.items, places, item)
    store_each(drawn.users, Rows(row, is_positive), user)
    if drawn.shared is not None:
        store_each(drawn.shared, Rows(beyond, is_drawn & (beyond < negatives)), item)
    if drawn.target is not None:
        store_each(drawn.target, places, is_positive.to(tl.float32))
    if drawn.weight is not None:
        term = Rows(row * terms + column, is_pair & (column < terms))
        store_each(drawn.weight, term, load_each(weights, chosen))
    if claims is not None:
        claim_drawn(claims[0], Rows(row, is_positive), user, user_rows)
        claim_drawn(claims[1], places, item, item_rows)


def draw(
    draws: Draws,
    step: Tensor | None,
    batch: Batch,
    objective: Objective | None,
    claims: tuple[Occurrences, Occurrences] | None,
    fault: Tensor,
) -> None:
    """Fill in the batch, and the objective's target and weight. Claim the rows that are drawn."""
    pairs = draws.pairs
    items = batch.items if claims is None else claims[1].ids
    target, weight = (None, None) if objective is None else (objective.target, objective.weight)
    tiles = tiling.streaming(items.numel(), 1)
    launch(
        sample_kernel,
        tiles.count(items.numel()),
        Drawn(batch.users, items, batch.shared, target, weight),
        claims,
        *(pairs._replace(num_items=None), draws.weights),  # type: ignore[arg-type]
        *(draws.positions, draws.seed, step if draws.shared else None, fault),
        *(*batch.items.shape, draws.negatives, items.numel()),
        *(0 if weight is None else weight.shape[1], len(pairs.users), pairs.num_items),
        *((0, 0) if claims is None else (len(each.owners) for each in claims)),
        tiles=tiles,
    )


def sample(
    pairs: SortedPairs, positions: Tensor, negatives: int, seed: Tensor, fault: Tensor
) -> Batch:
    users = positions.new_empty(len(positions), dtype=torch.int64)
    batch = Batch(users, users.new_empty(len(users), 1 + negatives))
    draw(Draws(pairs, positions, negatives, seed), None, batch, None, None, fault)
    return batch
