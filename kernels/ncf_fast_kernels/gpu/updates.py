"""Row updates: one position owns each distinct id, receives its duplicates' gradients, and steps.

Each stage is a launch of its own, since only the end of a launch orders all programs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import RowState, Rule
from ..reference.updates import log_beta
from . import tiling
from .blocks import load_ids, load_rows, locate, nan_where, random_bits, store_rows, tile_rows
from .launch import inline, launch
from .plan import Span, padded

MAX_BLOCK = 256
FAN_IN = 32  # gradients that one position adds up in a round of the deterministic sum


class Step(NamedTuple):
    """A rule as a kernel argument. 1 - beta and log(beta) are taken before rounding to fp32."""

    number: Tensor
    lr: Tensor
    eps: float
    weight_decay: float
    mean_rate: float
    square_rate: float
    log_beta1: float
    log_beta2: float


@triton.jit(do_not_specialize=["size", "limit"])
def claim_kernel(
    owners: tl.tensor,
    ids: tl.tensor,
    fault: tl.tensor,
    size: tl.int32,
    limit: tl.int64,
    TILE: tl.constexpr,
) -> None:
    positions, live = tile_rows(size, TILE)
    rows, valid = load_ids(ids + positions, live, limit, fault)
    tl.store(owners + rows, positions, valid)  # among duplicates, any one may win


@triton.jit(do_not_specialize=["size", "limit"])
def merge_kernel(
    owners: tl.tensor,
    ids: tl.tensor,
    gradients: tl.tensor,
    fault: tl.tensor,
    size: tl.int32,
    limit: tl.int64,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    positions, live = tile_rows(size, TILE)
    rows, valid = load_ids(ids + positions, live, limit, fault)
    owner = tl.load(owners + rows, valid, other=0).to(tl.int64)
    duplicate, first = valid & (owner != positions), tl.program_id(1) * SPAN.block
    gradient = load_rows(gradients, SPAN, positions, duplicate, first)
    pointers, mask = locate(gradients, SPAN, owner, duplicate, first)
    tl.atomic_add(pointers, gradient, mask, sem="relaxed")


@triton.jit(do_not_specialize=["size", "limit", "gap"])
def ordered_merge_kernel(
    owners: tl.tensor,
    runs: tl.tuple,  # the sorted ids, their positions in the batch, and where each one's run starts
    gradients: tl.tensor,
    fault: tl.tensor,
    size: tl.int32,
    limit: tl.int64,
    gap: tl.int64,
    SPAN: tl.constexpr,
    FAN_IN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One level of a fixed tree over each run of equal ids: add FAN_IN entries, `gap` apart."""
    ids, order, starts = runs
    entries, live = tile_rows(size, TILE)
    rows, valid = load_ids(ids + entries, live, limit, fault)
    rank = entries - tl.load(starts + entries, live, other=0)
    positions = tl.load(order + entries, live, other=0)
    tl.store(owners + rows, positions, valid & (rank == 0))

    first, partner = tl.program_id(1) * SPAN.block, entries + gap
    adds = valid & (rank % (gap * FAN_IN) == 0)
    adds &= tl.load(ids + partner, adds & (partner < size), other=-1) == rows
    total = load_rows(gradients, SPAN, positions, adds, first)
    more = adds
    while tl.max(more.to(tl.int32)) > 0:
        total += load_rows(gradients, SPAN, tl.load(order + partner, more, other=0), more, first)
        partner += gap
        more &= (partner < size) & (partner < entries + gap * FAN_IN)
        more &= tl.load(ids + partner, more, other=-1) == rows
    tl.debug_barrier()
    store_rows(gradients, SPAN, positions, adds, total, first)


@inline
def owned_rows(
    owners: tl.tensor,
    ids: tl.tensor,
    fault: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, where their summed gradients lie, and which of them to update."""
    slots, mine = tile_rows(tl.minimum(size, limit), TILE)
    rows, positions = slots, slots
    if ids is not None:
        if size <= limit:
            rows, mine = load_ids(ids + slots, mine, limit, fault)
            mine &= tl.load(owners + rows, mine, other=-1) == slots
        else:  # the table is the shorter walk; a stale owner does not point back at its row
            positions = tl.load(owners + slots, mine, other=-1).to(tl.int64)
            mine &= (positions >= 0) & (positions < size)
            mine &= tl.load(ids + positions, mine, other=-1) == slots
    return rows, positions, mine


@inline
def bias_correction(count: tl.tensor, log_beta: tl.tensor) -> tl.tensor:
    """1 - beta^count. Near zero a series keeps the digits that the subtraction would lose."""
    x = count.to(tl.float32) * log_beta
    return tl.where(x > -0.1, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))


@inline
def round_at_random(
    values: tl.tensor, seed: tl.tensor, rows: tl.tensor, first: tl.tensor
) -> tl.tensor:
    """`counter.round_to_bf16`, still as fp32."""
    columns = first + tl.arange(0, values.shape[1])
    noise = (random_bits(seed, rows[:, None], columns[None, :]) >> 16).to(tl.int32)
    # A GPU's NaN has every mantissa bit set, and the noise would carry it over to zero.
    bits = nan_where(values != values, values).to(tl.int32, bitcast=True)
    return ((bits + noise) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["size", "limit"])
def update_kernel(
    table: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    owners: tl.tensor,
    ids: tl.tensor,  # or None for every row
    gradients: tl.tensor,
    step: tl.tuple,
    fault: tl.tensor,
    size: tl.int64,
    limit: tl.int64,
    TABLE: tl.constexpr,
    SPAN: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Several warps may hold copies of one value, above all of a row's accumulator. A barrier
    # between each load and its store keeps a slow warp from reading what a fast one has written.
    rows, positions, mine = owned_rows(owners, ids, fault, size, limit, TILE)
    count = tl.load(step.number)

    if KIND == "adagrad":
        energy = tl.full((TILE,), 0.0, tl.float32)
        for first in range(0, SPAN.width, SPAN.block):
            gradient = load_rows(gradients, SPAN, positions, mine, first)
            gradient += step.weight_decay * load_rows(table, TABLE, rows, mine, first)
            energy += tl.sum(gradient * gradient, 1)
        accumulated = tl.load(squares + rows, mine, other=0.0) + energy / SPAN.width
        tl.debug_barrier()
        tl.store(squares + rows, accumulated, mine)

    for first in range(0, SPAN.width, SPAN.block):
        values = load_rows(table, TABLE, rows, mine, first)
        change = load_rows(gradients, SPAN, positions, mine, first) + step.weight_decay * values
        if KIND == "adam":
            mean = load_rows(means, SPAN, rows, mine, first)
            square = load_rows(squares, SPAN, rows, mine, first)
        tl.debug_barrier()
        if KIND == "adam":
            mean += step.mean_rate * (change - mean)
            square += step.square_rate * (change * change - square)
            store_rows(means, SPAN, rows, mine, mean, first)
            store_rows(squares, SPAN, rows, mine, square, first)
            root = tl.sqrt(bias_correction(count, step.log_beta2))
            eps = step.eps * root if ids is None else step.eps
            change = root / bias_correction(count, step.log_beta1) * mean / (tl.sqrt(square) + eps)
        elif KIND == "adagrad":
            change /= (tl.sqrt(accumulated) + step.eps)[:, None]
        values -= tl.load(step.lr) * change
        if table.dtype.element_ty == tl.bfloat16:
            values = round_at_random(values, count, rows, first)
        store_rows(table, TABLE, rows, mine, values, first)


def sum_into_owners(
    owners: Tensor, ids: Tensor, gradients: Tensor, span: Span, fault: Tensor
) -> None:
    size, limit = len(ids), len(owners)
    tiles = tiling.streaming(size, span.block)
    grid = tiles.programs(size), span.chunks
    options = {"SPAN": span, "TILE": tiles.rows, "num_warps": tiles.warps}
    if torch.are_deterministic_algorithms_enabled():
        ordered, order = ids.sort(stable=True)
        runs, gap = (ordered, order, torch.searchsorted(ordered, ordered)), 1
        while gap <= size:
            arguments = owners, runs, gradients, fault, size, limit, gap
            launch(ordered_merge_kernel, grid, *arguments, FAN_IN=FAN_IN, **options)
            gap *= FAN_IN
    else:
        flat = tiling.streaming(size, 1)
        launch(
            claim_kernel, (flat.programs(size),), owners, ids, fault, size, limit, TILE=flat.rows
        )
        launch(merge_kernel, grid, owners, ids, gradients, fault, size, limit, **options)


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule, fault: Tensor
) -> None:
    width = table.shape[1] if table.dim() == 2 else 1
    span = Span(0, width, width, min(padded(width, least=1), MAX_BLOCK))
    owners = None
    if ids is not None:
        if state.owners is None:
            state.owners = table.new_empty(len(table), dtype=torch.int32)
        ids, owners = ids.contiguous(), state.owners
        sum_into_owners(owners, ids, gradients, span, fault)

    beta1, beta2 = map(float, rule.betas)
    numbers = rule.eps, rule.weight_decay, 1 - beta1, 1 - beta2, log_beta(beta1), log_beta(beta2)
    step = Step(rule.step, rule.lr, *map(float, numbers))
    size = len(gradients)
    walk = min(size, len(table))
    tiles = tiling.streaming(walk, span.block)
    launch(
        update_kernel,
        (tiles.programs(walk),),
        *(table, state.mean, state.square, owners, ids, gradients, step, fault, size, len(table)),
        TABLE=Span(0, width, table.stride(0), span.block),
        SPAN=span,
        KIND=rule.kind,
        TILE=tiles.rows,
        num_warps=tiles.warps,
    )
