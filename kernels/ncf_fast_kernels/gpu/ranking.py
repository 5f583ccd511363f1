"""Exact top-k over a catalog.

A GEMM gives the GMF logits. One kernel adds the tower and writes each score as an integer of the
same order, with the greatest of every tile of items. The best k lie in the best k tiles, so
`torch.topk` reads only those.
"""

from dataclasses import replace
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..architecture import Architecture
from ..contract import Halves, Model, Precision, Seen
from . import tiling
from .blocks import dot, load_rows, load_vector, load_weights, nan_where, tile_rows, zeros
from .formulas import affine, relu, with_bias
from .launch import inline, launch
from .linear import Rows, linear
from .plan import Plan, lay_out

BLOCK_SCORES = 1 << 25  # held at once; more only if a single user has more
BLOCK_ACTIVATIONS = 1 << 24
NO_STRIDES = (0, 0, 0, 0)  # ranking reads no table


@triton.jit(do_not_specialize=["starts", "ends", "indices", "first", "num_users", "num_items"])
def mask_seen_kernel(
    scores: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    indices: tl.tensor,
    first: tl.int64,
    num_users: tl.int32,
    num_items: tl.int32,
    USERS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    users, live = tile_rows(num_users, USERS)
    start, end = tl.load(starts + users, live, other=0), tl.load(ends + users, live, other=0)
    entries, left = start[:, None] + tl.arange(0, ENTRIES)[None, :], tl.max(end - start)
    while left > 0:
        listed = entries < end[:, None]
        items = tl.load(indices + entries, listed, other=0).to(tl.int64) - first
        ranked = listed & (items >= 0) & (items < num_items)
        tl.store(scores + users[:, None] * num_items + items, float("-inf"), ranked)
        entries += ENTRIES
        left -= ENTRIES


@inline
def first_layer(
    halves: tl.tuple, users: tl.tuple, items: tl.tuple, first: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    """One chunk of it for every pair, [users * items, HALF.block]."""
    x = load_rows(halves[1], HALF, *items, first)
    if users[0].shape[0] == 1:
        x += load_rows(halves[0], HALF, *users, first)
    else:
        x = load_rows(halves[0], HALF, *users, first)[:, None, :] + x[None, :, :]
        x = tl.reshape(x, (users[0].shape[0] * items[0].shape[0], HALF.block))
    return relu(x)


@inline
def tower_logits(
    halves: tl.tuple,
    users: tl.tuple,
    items: tl.tuple,
    head: tl.tensor,
    HALF: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """[users, items]. Layer 1 is consumed a chunk at a time, so it may be of any width."""
    PAIRS: tl.constexpr = users[0].shape[0] * items[0].shape[0]
    if PLAN.depth == 1:
        logits = tl.full((PAIRS,), 0.0, tl.float32)
        for first in range(0, HALF.width, HALF.block):
            chunk = first_layer(halves, users, items, first, HALF)
            logits += tl.sum(chunk * load_vector(head, PLAN.output.inputs, first), 1)
    else:
        x = zeros(PAIRS, PLAN.layers[0].outputs.block)
        for first in range(0, HALF.width, HALF.block):
            weights = tl.trans(load_weights(head, PLAN.layers[0], 0, first))
            x = dot(first_layer(halves, users, items, first, HALF), weights, PLAN.precision, x)
        x = relu(x + load_vector(head, PLAN.layers[0].outputs))
        for index in tl.static_range(1, PLAN.depth - 1):
            x = relu(affine(x, head, PLAN.layers[index], PLAN))
        logits = tl.sum(x * load_vector(head, PLAN.output.inputs), 1)
    return tl.reshape(logits, (users[0].shape[0], items[0].shape[0]))


@inline
def order_keys(scores: tl.tensor) -> tl.tensor:
    """Integers in the scores' order, with every NaN on top and both zeros equal."""
    bits = nan_where(scores != scores, scores).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["num_users", "num_items", "tiles"])
def rank_kernel(
    keys: tl.tensor,  # [users, tiles, ITEMS]
    maxima: tl.tensor,  # [users, tiles]
    scores: tl.tensor,  # [users, items]: the GMF logit, or -inf for a seen item
    halves: tl.tuple,  # of layer 1: the users' and the items', or None
    head: tl.tensor,
    num_users: tl.int32,
    num_items: tl.int32,
    tiles: tl.int32,
    HALF: tl.constexpr,
    PLAN: tl.constexpr,
    USERS: tl.constexpr,
    ITEMS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    # A program keeps to one tile of items for ROUNDS groups of users, so its halves stay in cache.
    tile = (tl.program_id(0) % tiles).to(tl.int64)
    items = tile * ITEMS + tl.arange(0, ITEMS)
    start = (tl.program_id(0) // tiles).to(tl.int64) * (USERS * ROUNDS)
    end = tl.minimum(start + USERS * ROUNDS, num_users)
    while start < end:
        users = start + tl.arange(0, USERS)
        live, listed = users < num_users, items < num_items
        pairs = scores + users[:, None] * num_items + items[None, :]
        partial = tl.load(pairs, live[:, None] & listed[None, :], other=float("-inf"))
        score = partial
        if halves is not None:
            score += tower_logits(halves, (users, live), (items, listed), head, HALF, PLAN)
        key = order_keys(tl.where(partial == float("-inf"), partial, with_bias(score, head, PLAN)))
        slots = users * tiles + tile
        tl.store(keys + slots[:, None] * ITEMS + tl.arange(0, ITEMS)[None, :], key, live[:, None])
        tl.store(maxima + slots, tl.max(key, 1), live)
        start += USERS


@cache
def ranking_plan(shape: Architecture, precision: Precision) -> Plan:
    """Whole layers, but for the first, which comes in chunks."""
    plan = lay_out(shape, NO_STRIDES, precision, tiling.FUSED_WIDTH)
    if plan.depth == 0:
        return plan
    second, *rest = (*plan.layers, plan.output)
    chunk = replace(second.inputs, block=min(second.inputs.block, tiling.RANK_CHUNK))
    *layers, output = replace(second, inputs=chunk), *rest
    return replace(plan, layers=tuple(layers), output=output)


def add_wide_tower(scores: Tensor, model: Model, users: Tensor, items: Tensor) -> None:
    """For later layers too wide for registers: a launch a layer, on a bounded block of pairs."""
    shape, head = model.architecture, model.head
    plan = lay_out(shape, NO_STRIDES, model.precision, tiling.layered_block())
    step = max(1, BLOCK_ACTIVATIONS // (len(users) * max(shape.hidden)))
    for start in range(0, len(items), step):
        first = (users[:, None] + items[start : start + step]).relu_().flatten(0, 1)
        x = Rows(first, plan.item.half.outputs.scratch)
        for layer in plan.layers:
            out = Rows(head.new_empty(x.size, layer.outputs.width), layer.outputs.scratch)
            x = linear(out, x, head, layer, plan, "relu")
        logits = x.matrix.mul_(head[shape.tower_output : shape.gmf_output]).sum(1)
        scores[:, start : start + step] += logits.view(len(users), -1)


def mask_seen(scores: Tensor, seen: Seen) -> None:
    tiles = tiling.tiled(2, 4, len(scores), 128)
    launch(
        mask_seen_kernel,
        (tiles.programs(len(scores)),),
        *(scores, seen.starts.contiguous(), seen.ends.contiguous(), seen.indices, seen.first),
        *scores.shape,
        USERS=tiles.rows,
        ENTRIES=128,
        num_warps=tiles.warps,
    )


def best_of(keys: Tensor, positions: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k greatest keys and their positions, which break ties from the low bits."""
    best = ((keys.long() << 32) | (0x7FFFFFFF - positions)).topk(k).values
    return (best >> 32).int(), 0x7FFFFFFF - (best & 0x7FFFFFFF)


def rank_block(
    model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
) -> tuple[Tensor, Tensor]:
    head, plan = model.head, ranking_plan(model.architecture, model.precision)
    if users.gmf is None or items.gmf is None:
        scores = head.new_zeros(users.rows, items.rows)
    else:  # with `out`, autocast leaves the product in fp32
        scores = torch.mm(users.gmf, items.gmf.T, out=head.new_empty(users.rows, items.rows))
    halves = None
    if users.mlp is not None and items.mlp is not None:
        if tiling.ranks_in_registers(model.architecture):
            halves = users.mlp, items.mlp
        else:
            add_wide_tower(scores, model, users.mlp, items.mlp)
    if seen is not None:
        mask_seen(scores, seen)

    cut = tiling.ranking(model.architecture.hidden if halves else (), model.precision, users.rows)
    tiles = -(-items.rows // cut.items)
    keys = head.new_empty(users.rows, tiles, cut.items, dtype=torch.int32)
    maxima = keys.new_empty(users.rows, tiles)
    launch(
        rank_kernel,
        (tiles * -(-users.rows // (cut.users * cut.rounds)),),
        *(keys, maxima, scores, halves, head, users.rows, items.rows, tiles),
        HALF=(*plan.layers, plan.output)[0].inputs.scratch,
        PLAN=plan,
        USERS=cut.users,
        ITEMS=cut.items,
        ROUNDS=cut.rounds,
        num_warps=cut.warps,
        num_stages=2,
    )

    best_tiles = best_of(maxima, torch.arange(tiles, device=head.device), min(k, tiles))[1]
    candidates = best_tiles[..., None] * cut.items + torch.arange(cut.items, device=head.device)
    candidates = candidates.flatten(1)
    best, positions = best_of(keys.flatten(1).gather(1, candidates), candidates, k)
    values = best.abs().view(torch.float32).copysign(best)
    return values, positions.masked_fill(values == -torch.inf, -1)


def top_k(
    model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
) -> tuple[Tensor, Tensor]:
    # A user costs at least a tile. Whole groups of four keep each block's halves aligned.
    step = max(1, BLOCK_SCORES // max(items.rows, 1024, *model.architecture.hidden))
    step = step // 4 * 4 or step
    blocks = (slice(start, start + step) for start in range(0, users.rows, step))
    best = [
        rank_block(model, users.sliced(block), items, seen and seen.sliced(block), k)
        for block in blocks
    ]
    scores, positions = zip(*best, strict=True)
    return torch.cat(scores), torch.cat(positions)
