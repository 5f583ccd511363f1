"""Row updates: each leader applies the optimizer's rule to its row, once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import RowState, Rule, Trained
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
    PACKED: tl.constexpr,
    REBUILT: tl.constexpr,  # where the GMF part lies in a row, or None if it is stored
) -> tl.tensor:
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
    SPAN: tl.constexpr,
    PACKED: tl.constexpr,  # the same columns of the gradients and of the state
    REBUILT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    totals = tl.full(rows.numbers.shape, 0.0, tl.float32)
    if RULE == "adagrad":
        for first in range(0, SPAN.width, SPAN.block):
            values = load_rows(table.weights, SPAN, rows, first)
            gradient = gradient_block(gradients, places, first, values, rebuilding, PACKED, REBUILT)
            gradient = with_weight_decay(gradient, values, rule)
            totals += tl.sum(gradient * gradient, 1)
        totals = accumulate(table, rows, totals / SPAN.width)
    for first in range(0, SPAN.width, SPAN.block):
        values = load_rows(table.weights, SPAN, rows, first)
        gradient = gradient_block(gradients, places, first, values, rebuilding, PACKED, REBUILT)
        gradient = with_weight_decay(gradient, values, rule)
        update_block(table, rows, first, values, gradient, totals, rule, size, SPAN, PACKED, RULE)


@inline
def update_chosen(
    table: tl.tuple,
    occurrences: tl.tuple,
    start: tl.tensor,
    places: Rows,
    is_chosen: tl.tensor,
    rebuilding: Rebuilding,
    rule: tl.tuple,
    SPAN: tl.constexpr,
    PACKED: tl.constexpr,
    REBUILT: tl.constexpr,
    RULE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    size, gradients = step_size(rule, RULE, IS_DENSE=False), occurrences.gradients
    end = enqueue(occurrences, start, places, is_chosen)
    for group in sweep(start, end, GROUP):
        chosen = dequeue(occurrences, group, end, GROUP)
        rows = Rows(load_each(occurrences.ids, chosen).to(tl.int32), chosen.valid)
        update_tile(
            table, rows, gradients, chosen, rebuilding, rule, size, SPAN, PACKED, REBUILT, RULE
        )


@inline
def update_leaders(
    table: tl.tuple,
    occurrences: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    rebuilding: Rebuilding,
    rule: tl.tuple,
    SPAN: tl.constexpr,
    REST: tl.constexpr,  # the columns of a row that occurs once which the pass has not updated
    REBUILT: tl.constexpr,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    places = rows_from(start, count, TILE)
    marks = load_each(occurrences.leaders, places)
    is_whole = places.valid & (marks == places.numbers)
    if REST.width == SPAN.width:
        is_whole |= marks == ALONE
    update_chosen(
        table,
        occurrences,
        start,
        places,
        is_whole,
        rebuilding,
        rule,
        SPAN,
        SPAN.scratch,
        REBUILT,
        RULE,
        GROUP,
    )
    if REST.width > 0 and REST.width < SPAN.width:
        tl.debug_barrier()
        update_chosen(
            table,
            occurrences,
            start,
            places,
            marks == ALONE,
            None,
            rule,
            REST,
            REST,
            REBUILT,
            RULE,
            GROUP,
        )


@triton.jit(do_not_specialize=["count"])
def update_kernel(
    table: tl.tuple,
    occurrences: tl.tuple,
    rule: tl.tuple,
    count: tl.int32,
    SPAN: tl.constexpr,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    start = tl.program_id(0) * TILE
    update_leaders(
        table, occurrences, start, count, None, rule, SPAN, SPAN, None, RULE, TILE, GROUP
    )


@triton.jit(do_not_specialize=["count"])
def dense_update_kernel(
    table: tl.tuple,
    gradients: tl.tensor,
    rule: tl.tuple,
    count: tl.int32,
    SPAN: tl.constexpr,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = rows_from(tl.program_id(0) * TILE, count, TILE)
    size = step_size(rule, RULE, IS_DENSE=True)
    update_tile(table, rows, gradients, rows, None, rule, size, SPAN, SPAN.scratch, None, RULE)


def span_of(table: Tensor) -> Span:
    width = table.shape[1] if table.dim() == 2 else 1
    return Span(0, width, table.stride(0), min(padded(width, least=1), MAX_BLOCK))


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule, fault: Tensor
) -> None:
    span, count = span_of(table), len(gradients)
    trainable, argument = Trainable.of(table, state), RuleArgument.of(rule)
    tiles = tiling.streaming(count, span.block) if ids is None else tiling.scanning(count)
    programs, options = tiles.count(count), {"SPAN": span, "RULE": rule.kind, "tiles": tiles}
    if ids is None:
        launch(dense_update_kernel, programs, trainable, gradients, argument, count, **options)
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
