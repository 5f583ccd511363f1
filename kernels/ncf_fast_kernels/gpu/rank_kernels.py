"""The kernels of top-k. A score is held as an integer key of the same order, with its position."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..contract import Halves
from .blocks import (
    Rows,
    as_tensor_core_reads,
    dot,
    in_operand_order,
    load_each,
    load_rows,
    load_vector,
    load_weights,
    nan_where,
    rows_from,
    store_each,
    zeros,
)
from .formulas import relu
from .launch import inline, sweep

SIZES = ["num_users", "num_items", "tiles"]


class RankInputs(NamedTuple):
    """What the scores of some users for some items are made of."""

    head: Tensor
    users: Halves
    items: Halves
    tower_logits: Tensor | None  # [users, items], of a tower that is too wide for registers
    seen_bits: Tensor | None  # [users / 32, items] int32: a bit for each user


@triton.jit(do_not_specialize=["starts", "ends", "indices", "first", "num_users", "num_items"])
def mark_seen_kernel(
    seen_bits: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    indices: tl.tensor,
    first: tl.int64,
    num_users: tl.int32,
    num_items: tl.int32,
    USERS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    users = rows_from(tl.program_id(0) * USERS, num_users, USERS)
    start, end = load_each(starts, users), load_each(ends, users)
    words = seen_bits + (users.numbers >> 5).to(tl.int64)[:, None] * num_items
    bits = (1 << (users.numbers & 31))[:, None]
    entries, left = start[:, None] + tl.arange(0, ENTRIES)[None, :], tl.max(end - start)
    while left > 0:
        is_listed = entries < end[:, None]
        items = tl.load(indices + entries, is_listed, other=0).to(tl.int64) - first
        is_ranked = is_listed & (items >= 0) & (items < num_items)
        tl.atomic_or(words + items, bits, is_ranked, sem="relaxed")
        entries += ENTRIES
        left -= ENTRIES


class Hoisted(NamedTuple):
    """What a program keeps from one user to the next."""

    item_halves: tl.tensor
    weights: tl.tuple  # [inputs, outputs] of each layer after the first
    biases: tl.tuple
    output: tl.tensor


@inline
def hoist(catalog: tl.tuple, items: Rows, HALF: tl.constexpr, PLAN: tl.constexpr) -> Hoisted:
    weights: tl.tuple = ()
    biases: tl.tuple = ()
    for index in tl.static_range(2, PLAN.depth + 1):
        matrix = load_weights(catalog.head, PLAN.maps[index])
        if index > 2 and PLAN.precision == "tf32":
            matrix = in_operand_order(matrix)
        weights += (tl.trans(matrix),)
        biases += (load_vector(catalog.head, PLAN.maps[index].outputs),)
    output = load_vector(catalog.head, PLAN.tower_output)
    return Hoisted(load_rows(catalog.items.mlp, HALF, items), weights, biases, output)


@inline
def hoisted_tower(
    hoisted: Hoisted, user_half: tl.tensor, HALF: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    x = relu(hoisted.item_halves + load_vector(user_half, HALF))
    for index in tl.static_range(PLAN.depth - 1):
        if index > 0 and PLAN.precision == "tf32":
            x = in_operand_order(x)
        bias = tl.broadcast_to(hoisted.biases[index], (x.shape[0], hoisted.biases[index].shape[1]))
        x = relu(dot(x, hoisted.weights[index], PLAN.precision, bias))
    return tl.sum(x * hoisted.output, 1)


@inline
def streamed_tower(
    catalog: tl.tuple, user_half: tl.tensor, items: Rows, HALF: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Layer 1 is consumed a block at a time, so it may be of any width."""
    SECOND: tl.constexpr = PLAN.maps[PLAN.depth if PLAN.depth < 2 else 2]
    x = zeros(items.numbers.shape[0], HALF.block if PLAN.depth == 1 else SECOND.outputs.block)
    for first in range(0, HALF.width, HALF.block):
        block = relu(
            load_rows(catalog.items.mlp, HALF, items, first) + load_vector(user_half, HALF, first)
        )
        if PLAN.depth == 1:
            x += block * load_vector(catalog.head, PLAN.tower_output, first)
        else:
            x = dot(
                block, tl.trans(load_weights(catalog.head, SECOND, 0, first)), PLAN.precision, x
            )
    if PLAN.depth > 1:
        x = relu(x + load_vector(catalog.head, SECOND.outputs))
        for index in tl.static_range(3, PLAN.depth + 1):
            x = dot(x, tl.trans(load_weights(catalog.head, PLAN.maps[index])), PLAN.precision)
            x = relu(x + load_vector(catalog.head, PLAN.maps[index].outputs))
        x *= load_vector(catalog.head, PLAN.tower_output)
    return tl.sum(x, 1)


@inline
def gmf_scores(catalog: tl.tuple, users: Rows, items: Rows, PLAN: tl.constexpr) -> tl.tensor:
    GMF: tl.constexpr = PLAN.gmf_output.scratch
    scores = zeros(items.numbers.shape[0], users.numbers.shape[0])
    if catalog.items.gmf is not None:
        for first in range(0, GMF.width, GMF.block):
            q = load_rows(catalog.items.gmf, GMF, items, first)
            weighted = load_rows(catalog.users.gmf, GMF, users, first)
            if users.numbers.shape[0] > 1:
                scores = dot(q, tl.trans(weighted), PLAN.precision, scores)
            else:  # rounded alike, so that the second kernel agrees with the first
                q = as_tensor_core_reads(q, PLAN.precision)
                scores += tl.sum(q * as_tensor_core_reads(weighted, PLAN.precision), 1)[:, None]
    return scores


@inline
def order_keys(scores: tl.tensor) -> tl.tensor:
    """Give integers in the scores' order, with every NaN on top and both zeros equal."""
    bits = nan_where(scores != scores, scores).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@inline
def with_position(keys: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """The low half breaks ties, in favour of the lower position."""
    return (keys.to(tl.int64) << 32) | (0xFFFFFFFF - positions.to(tl.int64))


@inline
def position_of(keys: tl.tensor) -> tl.tensor:
    return ~keys.to(tl.int32)


@inline
def tile_keys(
    catalog: tl.tuple,
    hoisted: Hoisted,  # or None
    start: tl.tensor,
    items: Rows,
    num_users: tl.tensor,
    num_items: tl.tensor,
    HALF: tl.constexpr,
    PLAN: tl.constexpr,
    USERS: tl.constexpr,
) -> tl.tensor:
    """Give the keys of these items for the users from `start`, [items, USERS]. USERS divides 32."""
    users = rows_from(start, num_users, USERS)
    scores = gmf_scores(catalog, users, items, PLAN)
    is_ranked = items.valid[:, None] & users.valid[None, :]
    if catalog.tower_logits is not None:
        pairs = users.numbers.to(tl.int64)[None, :] * num_items + items.numbers[:, None]
        scores += tl.load(catalog.tower_logits + pairs, is_ranked, other=0.0)
    elif PLAN.depth > 0:
        tower = zeros(scores.shape[0], USERS)
        for user in sweep(start, tl.minimum(start + USERS, num_users), disable_licm=True):
            user_half = catalog.users.mlp + user.to(tl.int64) * HALF.width
            if hoisted is None:
                logits = streamed_tower(catalog, user_half, items, HALF, PLAN)
            else:
                logits = hoisted_tower(hoisted, user_half, HALF, PLAN)
            tower = tl.where(tl.arange(0, USERS)[None, :] == user - start, logits[:, None], tower)
        scores += tower
    if PLAN.has_output:
        scores += tl.load(catalog.head + PLAN.output_bias)
    if catalog.seen_bits is not None:
        words = load_each(catalog.seen_bits + (start >> 5).to(tl.int64) * num_items, items)
        is_ranked &= words[:, None] & (1 << (users.numbers & 31))[None, :] == 0
    return order_keys(tl.where(is_ranked, scores, float("-inf")))


@triton.jit(do_not_specialize=[*SIZES, "share"])
def tile_maxima_kernel(
    maxima: tl.tensor,  # [users, tiles]: each tile's best key, with the tile as its position
    catalog: tl.tuple,
    num_users: tl.int32,
    num_items: tl.int32,
    tiles: tl.int32,
    share: tl.int32,  # users for each program
    HALF: tl.constexpr,
    PLAN: tl.constexpr,
    IS_HOISTED: tl.constexpr,
    USERS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    # The users' share is the fast axis, so that programs which read the same items run together.
    shares = tl.cdiv(num_users, share)
    tile, first = tl.program_id(0) // shares, tl.program_id(0) % shares * share
    items = rows_from(tile * ITEMS, num_items, ITEMS)
    hoisted = hoist(catalog, items, HALF, PLAN) if IS_HOISTED else None
    for start in sweep(first, tl.minimum(first + share, num_users), USERS, disable_licm=True):
        keys = tile_keys(catalog, hoisted, start, items, num_users, num_items, HALF, PLAN, USERS)
        users = rows_from(start, num_users, USERS)
        slots = Rows(users.numbers * tiles + tile, users.valid)
        store_each(maxima, slots, with_position(tl.max(keys, 0), tile))


@triton.jit(do_not_specialize=SIZES)
def candidates_kernel(
    candidates: tl.tensor,  # [users, tiles, ITEMS] keys
    best_tiles: tl.tensor,  # [users, tiles] of the maxima, or None for every tile
    catalog: tl.tuple,
    num_users: tl.int32,
    num_items: tl.int32,
    tiles: tl.int32,
    HALF: tl.constexpr,
    PLAN: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """Score each user's best tiles again, which costs less than keeping every score."""
    slot = tl.program_id(0)
    tile = slot % tiles if best_tiles is None else position_of(tl.load(best_tiles + slot))
    items = rows_from(tile * ITEMS, num_items, ITEMS)
    keys = tile_keys(catalog, None, slot // tiles, items, num_users, num_items, HALF, PLAN, 1)
    places = slot.to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    tl.store(candidates + places[:, None], with_position(keys, items.numbers[:, None]))


@triton.jit(do_not_specialize=["count"])
def unpack_kernel(
    scores: tl.tensor, positions: tl.tensor, keys: tl.tensor, count: tl.int32, TILE: tl.constexpr
) -> None:
    places = rows_from(tl.program_id(0) * TILE, count, TILE)
    both = load_each(keys, places)
    order = (both >> 32).to(tl.int32)
    size = tl.abs(order).to(tl.float32, bitcast=True)
    score = tl.where(order < 0, -size, size)
    store_each(scores, places, score)
    store_each(positions, places, tl.where(score == float("-inf"), -1, position_of(both)))
