"""Softmax over negatives that the batch shares, without a [users, negatives] matrix in memory.

As in flash attention, a block of logits is made again wherever it is needed. One kernel sweeps the
negatives for a tile of users, and a second sweeps the users for a tile of negatives. With the
d_product and the decays of `scores.py`,

    d_weighted = the sum over negatives of d_product * q
    d_q = the sum over users of d_product * (h * p), plus decay * q

Both sums are products with a block of d_product. They grow in memory, so rows may be of any width.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import tiling
from .blocks import (
    Rows,
    dot,
    load_each,
    load_operand,
    load_rows,
    look_up,
    nan_where,
    rows_from,
    store_each,
    store_rows,
    zeros,
)
from .chained import gmf_backward_by_blocks
from .formulas import ObjectiveArgument, inverse_norm, logit_offset, term_weight
from .gmf import rows_forward, store_squares
from .launch import inline, launch, sweep
from .plan import plan_of
from .records import Pass, Sizes, store_totals
from .scores import score_column, settle_pair, settle_row

SIZES = ["size", "negatives", "num_users", "num_items"]


class SharedScratch(NamedTuple):
    squares: Tensor | None  # [negatives]: their squared norms, for cosine or l2
    log_sum_exps: Tensor  # [users]
    weights: Tensor  # [users]: of their terms, or zero after a bad index
    d_weighted: Tensor | None  # [users, factors]
    terms: Tensor | None  # [users], if the loss is not to be summed


class Negatives(NamedTuple):
    """A tile of them, each field [tile]."""

    places: Rows
    items: Rows
    factor: tl.tensor  # 1 / norm under cosine
    offset: tl.tensor  # of their logits, which is -inf where there is no negative


@inline
def negatives_at(
    inputs: tl.tuple,
    shared: tl.tuple,
    objective: tl.tuple,
    places: Rows,
    num_items: tl.tensor,
    PLAN: tl.constexpr,
) -> Negatives:
    items = look_up(inputs.batch.shared, places, num_items, inputs.fault)
    offset = tl.where(items.valid, logit_offset(objective, items), float("-inf"))
    return Negatives(places, items, inverse_norm(shared.squares, places, PLAN), offset)


@inline
def masked(logits: tl.tensor, left: Rows, right: Rows) -> tl.tensor:
    """Leave out a negative that is the positive. One side has the users' positives."""
    return tl.where(left.numbers[:, None] == right.numbers[None, :], float("-inf"), logits)


@inline
def products_of(
    left: tl.tensor,
    left_rows: Rows,
    right: tl.tensor,
    right_rows: Rows,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[left rows, right rows]."""
    total = zeros(left_rows.numbers.shape[0], right_rows.numbers.shape[0])
    for first in range(0, LEFT.width, LEFT.block):
        a = load_operand(left, LEFT, left_rows, first)
        b = load_operand(right, RIGHT, right_rows, first)
        total = dot(a, tl.trans(b), PRECISION, total)
    return total


@inline
def add_product(
    totals: tl.tensor,
    places: Rows,
    is_begun: tl.tensor,
    d_products: tl.tensor,
    source: tl.tensor,
    rows: Rows,
    SOURCE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Add `d_products` times these rows of `source` to the totals, or else begin them with it."""
    for first in range(0, SOURCE.width, SOURCE.block):
        product = dot(d_products, load_operand(source, SOURCE, rows, first), PRECISION)
        before = load_rows(
            totals, SOURCE.scratch, Rows(places.numbers, places.valid & is_begun), first
        )
        tl.debug_barrier()
        store_rows(totals, SOURCE.scratch, places, before + product, first)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["negatives", "num_items"])
def shared_squares_kernel(
    squares: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    negatives: tl.int32,
    num_items: tl.int32,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start = tl.program_id(0) * TILE
    end = tl.minimum(start + TILE, negatives)
    store_squares(squares, table, ids, num_items, start, end, SPAN, TILE)


@triton.jit(do_not_specialize=SIZES)
def shared_users_kernel(
    partials: tl.tuple,
    outputs: tl.tuple,  # or None for the loss alone
    inputs: tl.tuple,
    scratch: tl.tuple,
    shared: tl.tuple,
    objective: tl.tuple,
    size: tl.int32,
    negatives: tl.int32,
    num_users: tl.int32,
    num_items: tl.int32,
    PLAN: tl.constexpr,
    SPAN: tl.constexpr,  # the items' table, in the blocks of a product
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    weighted, table = scratch.weighted, inputs.item.gmf
    sizes, start = Sizes(size, 1, num_users, num_items), tl.program_id(0) * TILE
    end = tl.minimum(start + TILE, size)
    rows_forward(inputs, sizes, scratch, start, end, PLAN, GROUP)
    tl.debug_barrier()
    places = rows_from(start, end, TILE)
    users = look_up(inputs.batch.users, places, num_users, inputs.fault)
    user_factor = inverse_norm(scratch.user.gmf_squares, places, PLAN)
    positive = score_column(inputs, sizes, scratch, places, users, 0, user_factor, PLAN)
    logit = positive.gmf * objective.inverse_temperature + logit_offset(objective, positive.items)
    to_logit = (user_factor * objective.inverse_temperature)[:, None]

    # Over the negatives so far, `mass` sums exp(logit - top).
    top, mass = logit, tl.full((TILE,), 0.0, tl.float32)
    penalties = tl.full((CHUNK,), 0.0, tl.float32)
    for first in sweep(0, negatives, CHUNK):
        chunk = rows_from(first, negatives, CHUNK)
        some = negatives_at(inputs, shared, objective, chunk, num_items, PLAN)
        products = products_of(
            weighted, places, table, some.items, SPAN.scratch, SPAN, PLAN.precision
        )
        logits = products * to_logit * some.factor[None, :] + some.offset[None, :]
        logits = masked(logits, positive.items, some.items)
        new_top = tl.maximum(top, tl.max(logits, 1))
        mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top[:, None]), 1)
        top = new_top
        penalties = nan_where(chunk.valid & ~some.items.valid, penalties)
        if objective.l2 is not None:
            penalties += objective.l2 * load_each(shared.squares, chunk)

    total = mass + tl.exp(logit - top)
    log_sum_exp = top + tl.log(total)
    weight = term_weight(objective, Rows(places.numbers, positive.items.valid))
    d_score = -weight * objective.inverse_temperature * mass / total
    loss = weight * (top - logit + tl.log(total) + tl.sum(penalties))
    loss += settle_pair(scratch, positive, d_score, weight, user_factor, objective, PLAN)
    d_gmf_times_gmf = d_score * positive.gmf
    if shared.d_weighted is not None:
        store_each(shared.log_sum_exps, places, log_sum_exp)
        store_each(shared.weights, places, weight)
        for first in sweep(0, negatives, CHUNK):
            chunk = rows_from(first, negatives, CHUNK)
            some = negatives_at(inputs, shared, objective, chunk, num_items, PLAN)
            products = products_of(
                weighted, places, table, some.items, SPAN.scratch, SPAN, PLAN.precision
            )
            d_logit = to_logit * some.factor[None, :]
            logits = masked(products * d_logit + some.offset[None, :], positive.items, some.items)
            probability = tl.exp(logits - log_sum_exp[:, None])
            d_products = weight[:, None] * probability * d_logit
            d_gmf_times_gmf += tl.sum(d_products * products, 1)
            add_product(
                shared.d_weighted,
                places,
                first > 0,
                d_products,
                table,
                some.items,
                SPAN,
                PLAN.precision,
            )
    loss += settle_row(scratch.user, places, weight, d_gmf_times_gmf, user_factor, objective, PLAN)
    if shared.terms is not None:
        store_each(shared.terms, places, loss)
    store_totals(partials, loss, tl.full((TILE,), 0.0, tl.float32), PLAN)
    if shared.d_weighted is not None:
        tl.debug_barrier()
        gmf_backward_by_blocks(
            inputs,
            sizes,
            scratch,
            outputs,
            partials,
            shared.d_weighted,
            start,
            end,
            PLAN,
            RULE,
            GROUP,
        )


@triton.jit(do_not_specialize=["size", "negatives", "num_items"])
def shared_negatives_kernel(
    gradients: tl.tensor,  # the items' rows; a copy of the negatives' sums its share of the users
    inputs: tl.tuple,
    scratch: tl.tuple,
    shared: tl.tuple,
    objective: tl.tuple,
    size: tl.int32,
    negatives: tl.int32,
    num_items: tl.int32,
    PLAN: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    weighted, table = scratch.weighted, inputs.item.gmf
    places = rows_from(tl.program_id(0) * TILE, negatives, TILE)
    some = negatives_at(inputs, shared, objective, places, num_items, PLAN)
    own = Rows(size + tl.program_id(1) * negatives + places.numbers, places.valid)
    start = tl.program_id(1) * CHUNK
    weights, d_gmf_times_gmf = tl.full((CHUNK,), 0.0, tl.float32), tl.full((TILE,), 0.0, tl.float32)
    for first in sweep(start, size, tl.num_programs(1) * CHUNK):
        users = rows_from(first, size, CHUNK)
        weight = load_each(shared.weights, users)
        user_factor = inverse_norm(scratch.user.gmf_squares, users, PLAN)
        products = products_of(
            table, some.items, weighted, users, SPAN, SPAN.scratch, PLAN.precision
        )
        d_logit = some.factor[:, None] * (user_factor * objective.inverse_temperature)[None, :]
        log_sum_exp = tl.load(shared.log_sum_exps + users.numbers, users.valid, other=float("inf"))
        positives = look_up(inputs.batch.items, users, num_items)
        logits = masked(products * d_logit + some.offset[:, None], some.items, positives)
        probability = tl.exp(logits - log_sum_exp[None, :])
        d_products = weight[None, :] * probability * d_logit
        d_gmf_times_gmf += tl.sum(d_products * products, 1)
        weights += weight
        add_product(
            gradients, own, first > start, d_products, weighted, users, SPAN.scratch, PLAN.precision
        )

    if shared.squares is not None:
        decay = tl.full((TILE,), 0.0, tl.float32)
        if objective.l2 is not None:
            decay += 2 * objective.l2 * tl.sum(weights)
        if PLAN.cosine:
            decay -= d_gmf_times_gmf * some.factor * some.factor
        for first in range(0, SPAN.width, SPAN.block):
            q = load_rows(table, SPAN, some.items, first)
            gradient = load_rows(gradients, SPAN.scratch, own, first) + decay[:, None] * q
            tl.debug_barrier()
            store_rows(gradients, SPAN.scratch, own, gradient, first)


def run(job: Pass) -> None:
    """After the users' own, the items' rows hold one or more copies of the negatives' rows."""
    model, batch, objective, outputs = job.model, job.batch, job.objective, job.outputs
    assert batch.shared is not None
    assert objective is not None
    shape, head, tiles = model.architecture, model.head, job.tiles
    size, negatives = len(batch.users), len(batch.shared)
    plan = plan_of(model, tiles.block, tiling.gmf_block(shape))
    span = plan_of(model, tiles.block, tiles.block).item.gmf
    shared = SharedScratch(
        squares=head.new_empty(negatives) if shape.cosine or objective.l2 else None,
        log_sum_exps=head.new_empty(size),
        weights=head.new_empty(size),
        d_weighted=None if outputs is None else head.new_empty(size, shape.factors),
        terms=None if objective.is_summed else head.new_empty(size),
    )
    job.terms = shared.terms
    if shared.squares is not None:
        few = tiling.streaming(negatives, span.block)
        arguments = shared.squares, model.item.gmf, batch.shared, negatives, model.item.rows
        launch(shared_squares_kernel, few.count(negatives), *arguments, SPAN=span, tiles=few)
    partials = job.new_results(tiles.count(size), 0)
    records = job.inputs, job.scratch, shared, ObjectiveArgument.of(objective)
    options = {"PLAN": plan, "SPAN": span, "CHUNK": tiles.rows, "tiles": tiles}
    launch(
        shared_users_kernel,
        tiles.count(size),
        *(partials, outputs, *records, size, negatives, model.user.rows, model.item.rows),
        RULE=job.rule,
        GROUP=tiles.group(plan.gmf_output.block),
        **options,
    )
    if outputs is not None and negatives:
        rows = outputs.item.rows
        grid = tiles.count(negatives), (len(rows) - size) // negatives
        sizes = size, negatives, model.item.rows
        launch(shared_negatives_kernel, grid, rows, *records, *sizes, **options)
