"""Row updates: each leader applies the optimizer's rule to its row, once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import RowState, Rule, Trained
from ..traits import RuleKind
from . import tiling
from .blocks import Rows, block_of, load_each, load_rows, locate, rows_from
from .duplicates import ALONE, Occurrences, dequeue, enqueue, sum_into_leaders
from .launch import inline, launch, sweep
from .plan import Span, padded
from .rules import (
    RuleArgument,
    StepSize,
    Trainable,
    accumulate,
    step_size,
    update_block,
    with_weight_decay,
)

MAX_BLOCK = 256


@dataclass(frozen=True)
class UpdatePlan:
    """Which columns of a table's rows are updated, and by which rule."""

    rule: RuleKind
    span: Span
    packed: Span  # the same columns of the gradients and of the state
    rebuilt: Span | None = None  # where the GMF part lies in a row, unless its gradient is stored
    rest: "UpdatePlan | None" = None  # for a row that occurs once, if the pass has updated a part


class Rebuilding(NamedTuple):
    """What the GMF gradient of an item that occurs once is made from: see `gmf.py`."""

    scratch: tl.tuple
    leaders: tl.tensor
    columns: tl.tensor


@inline
def gradient_block(
    gradients: tl.tensor,
    places: Rows,
    first: tl.tensor,
    values: tl.tensor,
    rebuilding: Rebuilding,
    PLAN: tl.constexpr,
) -> tl.tensor:
    PACKED: tl.constexpr = PLAN.packed
    REBUILT: tl.constexpr = PLAN.rebuilt
    if REBUILT is None:
        gradient = load_rows(gradients, PACKED, places, first)
    else:
        scratch = rebuilding.scratch
        pairs = Rows(
            places.numbers, places.valid & (load_each(rebuilding.leaders, places) == ALONE)
        )
        columns = block_of(PACKED, first, 0)[None, :]
        pointers, mask = locate(gradients, PACKED, places, first)
        is_rebuilt = mask & pairs.valid[:, None] & ~(columns < REBUILT.start)
        gradient = tl.load(pointers, mask & ~is_rebuilt, other=0.0)
        users = (pairs.numbers // rebuilding.columns).to(tl.int64)[:, None]
        weighted = scratch.weighted + users * REBUILT.width + (columns - REBUILT.start)
        rebuilt = load_each(scratch.d_products, pairs)[:, None] * tl.load(weighted, is_rebuilt, 0.0)
        if scratch.item.gmf_decay is not None:
            rebuilt += load_each(scratch.item.gmf_decay, pairs)[:, None] * values
        gradient = tl.where(is_rebuilt, rebuilt, gradient)
    return gradient


@inline
def update_tile(
    table: tl.tuple,
    rows: Rows,
    gradients: tl.tensor,
    places: Rows,
    rebuilding: Rebuilding,
    rule: tl.tuple,
    size: StepSize,
    PLAN: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = PLAN.span
    totals = tl.full(rows.numbers.shape, 0.0, tl.float32)
    if PLAN.rule == "adagrad":
        for first in range(0, SPAN.width, SPAN.block):
            values = load_rows(table.weights, SPAN, rows, first)
            gradient = gradient_block(gradients, places, first, values, rebuilding, PLAN)
            gradient = with_weight_decay(gradient, values, rule)
            totals += tl.sum(gradient * gradient, 1)
        totals = accumulate(table, rows, totals / SPAN.width)
    for first in range(0, SPAN.width, SPAN.block):
        values = load_rows(table.weights, SPAN, rows, first)
        gradient = gradient_block(gradients, places, first, values, rebuilding, PLAN)
        gradient = with_weight_decay(gradient, values, rule)
        update_block(
            table, rows, first, values, gradient, totals, rule, size, SPAN, PLAN.packed, PLAN.rule
        )


@inline
def update_queued(
    table: tl.tuple,
    occurrences: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    rebuilding: Rebuilding,
    rule: tl.tuple,
    PLAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    size = step_size(rule, PLAN.rule, IS_DENSE=False)
    for group in sweep(start, end, GROUP):
        chosen = dequeue(occurrences, group, end, GROUP)
        rows = Rows(load_each(occurrences.ids, chosen).to(tl.int32), chosen.valid)
        update_tile(table, rows, occurrences.gradients, chosen, rebuilding, rule, size, PLAN)


@inline
def update_leaders(
    table: tl.tuple,
    occurrences: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    rebuilding: Rebuilding,
    rule: tl.tuple,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    places = rows_from(start, count, TILE)
    marks = load_each(occurrences.leaders, places)
    is_whole = places.valid & (marks == places.numbers)
    if PLAN.rest is None:
        is_whole |= marks == ALONE
    end = enqueue(occurrences, start, places, is_whole)
    update_queued(table, occurrences, start, end, rebuilding, rule, PLAN, GROUP)
    if PLAN.rest is not None and PLAN.rest.span.width > 0:
        tl.debug_barrier()
        end = enqueue(occurrences, start, places, marks == ALONE)
        update_queued(table, occurrences, start, end, None, rule, PLAN.rest, GROUP)


@triton.jit(do_not_specialize=["count"])
def update_kernel(
    table: tl.tuple,
    gradients: tl.tuple,  # `Occurrences`, or without a GROUP a matrix that has every row
    rule: tl.tuple,
    count: tl.int32,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr = None,
) -> None:
    start = tl.program_id(0) * TILE
    if GROUP is None:
        rows, size = rows_from(start, count, TILE), step_size(rule, PLAN.rule, IS_DENSE=True)
        update_tile(table, rows, gradients, rows, None, rule, size, PLAN)
    else:
        update_leaders(table, gradients, start, count, None, rule, PLAN, TILE, GROUP)


def span_of(table: Tensor) -> Span:
    width = table.shape[1] if table.dim() == 2 else 1
    return Span(0, width, table.stride(0), min(padded(width, least=1), MAX_BLOCK))


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule, fault: Tensor
) -> None:
    span, count = span_of(table), len(gradients)
    trainable, argument = Trainable.of(table, state), RuleArgument.of(rule)
    tiles = tiling.streaming(count, span.block) if ids is None else tiling.scanning(count)
    programs = tiles.count(count)
    options = {"PLAN": UpdatePlan(rule.kind, span, span.scratch), "tiles": tiles}
    if ids is None:
        launch(update_kernel, programs, trainable, gradients, argument, count, **options)
        return
    occurrences = Occurrences.of(ids.contiguous(), gradients, table, state)
    sum_into_leaders(occurrences, span.scratch, fault)
    group = tiles.group(span.block)
    launch(update_kernel, programs, trainable, occurrences, argument, count, GROUP=group, **options)


@torch.no_grad()
def fused_adam(tables: list[Trained], gradients: list[Tensor], rule: Rule) -> None:
    """Count and take a dense step of contiguous float32 tables, in torch's own kernel."""
    steps = [each.steps for each in tables]
    means: list[Any] = [each.state.mean for each in tables]
    squares: list[Any] = [each.state.square for each in tables]
    torch._foreach_add_(steps, 1)
    torch._fused_adam_(
        [each.table for each in tables],
        gradients,
        means,
        squares,
        [],
        torch.stack(steps).float().unbind(),  # which is how the kernel reads them
        lr=rule.lr,
        beta1=rule.betas[0],
        beta2=rule.betas[1],
        weight_decay=rule.weight_decay,
        eps=rule.eps,
        amsgrad=False,
        maximize=False,
    )
