"""Exact top-k over a catalog, with no matrix of scores.

One kernel scores every pair and keeps only the best of each tile of items. A user's best k lie in
their best k tiles, so a second kernel scores just those again, and `torch.topk` picks from them.
"""

from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import Architecture
from ..contract import Halves, Model, Precision, Seen
from . import tiling
from .launch import launch
from .plan import Plan, lay_out, padded
from .rank_kernels import (
    RankInputs,
    candidates_kernel,
    mark_seen_kernel,
    tile_maxima_kernel,
    unpack_kernel,
)

BLOCK_SCORES = 1 << 25  # four-byte words of scratch at once; more only if one user needs more
BLOCK_ACTIVATIONS = 1 << 24
NO_STRIDES = (0, 0, 0, 0)  # ranking reads no table
USERS_PER_PROGRAM = 128


@cache
def ranking_plan(shape: Architecture, precision: Precision, first_block: int) -> Plan:
    """Layers are whole, but for the first. The last is no product's inner axis, so it may be 8."""
    plan = lay_out(shape, NO_STRIDES, precision, tiling.FUSED_WIDTH, tiling.RANK_CHUNK)
    gmf = replace(plan.gmf_output, block=padded(plan.gmf_output.block))
    maps, output = list(plan.maps), plan.tower_output
    if plan.depth == 1:
        output = replace(output, block=min(output.block, first_block))
    elif plan.depth > 1:
        inputs = replace(maps[2].inputs, block=min(maps[2].inputs.block, first_block))
        maps[2] = replace(maps[2], inputs=inputs)
        output = replace(output, block=padded(output.width, least=8))
        maps[-1] = replace(maps[-1], outputs=replace(maps[-1].outputs, block=output.block))
    return replace(plan, maps=tuple(maps), tower_output=output, gmf_output=gmf)


def wide_tower_logits(model: Model, users: Tensor, items: Tensor) -> Tensor:
    """For later layers too wide for registers: torch's products, on a bounded block of pairs."""
    shape, head = model.architecture, model.head
    logits = head.new_empty(len(users), len(items))
    step = max(1, BLOCK_ACTIVATIONS // (len(users) * max(shape.hidden)))
    for start in range(0, len(items), step):
        x = (users[:, None] + items[start : start + step]).relu_()
        for layer in shape.layers[1:]:
            x = F.linear(x, layer.weight_of(head), layer.bias_of(head)).relu_()
        logits[:, start : start + step] = x @ head[shape.tower_output : shape.gmf_output]
    return logits


def seen_bits(seen: Seen, num_items: int) -> Tensor:
    users = len(seen.starts)
    bits, tiles = seen.indices.new_zeros(-(-users // 32), num_items), tiling.streaming(users, 512)
    launch(
        mark_seen_kernel,
        tiles.count(users),
        *(bits, seen.starts.contiguous(), seen.ends.contiguous(), seen.indices, seen.first),
        *(users, num_items),
        USERS=tiles.rows,
        ENTRIES=128,
        num_warps=tiles.warps,
    )
    return bits


def unpacked(keys: Tensor) -> tuple[Tensor, Tensor]:
    scores, positions = keys.new_empty(keys.shape, dtype=torch.float32), keys.new_empty(keys.shape)
    tiles = tiling.streaming(keys.numel(), 1)
    launch(
        unpack_kernel, tiles.count(keys.numel()), scores, positions, keys, keys.numel(), tiles=tiles
    )
    return scores, positions


def best_keys(
    model: Model, users: Halves, items: Halves, seen: Seen | None, k: int, is_alone: bool
) -> Tensor:
    shape, head, cut = model.architecture, model.head, tiling.of_ranking(model)
    is_hoisted = tiling.hoists_tower(model)
    first_block = tiling.FUSED_WIDTH if is_hoisted else tiling.RANK_CHUNK
    plan = ranking_plan(shape, model.precision, first_block)
    half = plan.maps[2].inputs if plan.depth > 1 else plan.tower_output
    tower_logits = None
    if users.mlp is not None and items.mlp is not None and not tiling.ranks_in_registers(shape):
        tower_logits = wide_tower_logits(model, users.mlp, items.mlp)
    catalog = RankInputs(head, users, items, tower_logits, seen and seen_bits(seen, items.rows))
    options = {"HALF": half.scratch, "PLAN": plan, "ITEMS": cut.rows, "num_warps": cut.warps}

    tiles, best_tiles = cut.count(items.rows), None
    if tiles > k:
        maxima = head.new_empty(users.rows, tiles, dtype=torch.int64)
        launch(
            tile_maxima_kernel,
            tiles * -(-users.rows // USERS_PER_PROGRAM),
            *(maxima, catalog, users.rows, items.rows, tiles, USERS_PER_PROGRAM),
            IS_HOISTED=is_hoisted,
            USERS=1 if is_alone else cut.block,
            **options,
        )
        tiles, best_tiles = k, maxima.topk(k, sorted=False).values
    candidates = head.new_empty(users.rows, tiles * cut.rows, dtype=torch.int64)
    arguments = candidates, best_tiles, catalog, users.rows, items.rows, tiles
    launch(candidates_kernel, users.rows * tiles, *arguments, **options)
    return candidates.topk(k).values


def top_k(
    model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
) -> tuple[Tensor, Tensor]:
    shape, cut = model.architecture, tiling.of_ranking(model)
    words = items.rows // 16 + 2 * cut.rows * min(k, cut.count(items.rows))
    if not tiling.ranks_in_registers(shape):
        words += items.rows + max(shape.hidden)
    step = max(1, BLOCK_SCORES // words)
    step = step // 4 * 4 or step  # whole groups of four keep each block's halves aligned
    blocks = (slice(start, start + step) for start in range(0, users.rows, step))
    best = [
        best_keys(
            model, users.sliced(block), items, seen and seen.sliced(block), k, users.rows == 1
        )
        for block in blocks
    ]
    return unpacked(best[0] if len(best) == 1 else torch.cat(best))
