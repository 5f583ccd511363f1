"""The layered design's kernels outside the tower: GMF, logits, loss and l2, at any width."""

import triton
import triton.language as tl

from .blocks import load_ids, load_rows, load_vector, nan_where, store_rows, tile_rows, zeros
from .formulas import (
    add_term,
    columns_ahead,
    empty_tally,
    inverse_norm,
    look_ahead,
    weighted,
    with_bias,
)
from .fused import SIZES
from .linear import source_rows


@triton.jit(do_not_specialize=SIZES)
def logits_kernel(
    scores: tl.tensor,
    cosines: tl.tensor,  # [pairs, 3] or None: the GMF logit, 1 / |p| and 1 / |q|
    last: tl.tensor,  # the tower's last activations
    user_table: tl.tuple,
    item_table: tl.tuple,
    head: tl.tensor,
    batch: tl.tuple,
    fault: tl.tensor,
    size: tl.int32,
    columns: tl.int32,
    num_users: tl.int64,
    num_items: tl.int64,
    LAST: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pairs, live = tile_rows(size.to(tl.int64) * columns, TILE)
    users = load_ids(batch.users + pairs // columns, live, num_users, fault)
    items = load_ids(batch.items + pairs, users[1], num_items, fault)
    score = tl.full((TILE,), 0.0, tl.float32)
    if PLAN.gmf_output.width > 0:
        p_squares, q_squares = score, score
        for first in range(0, PLAN.gmf_output.width, PLAN.gmf_output.block):
            p = load_rows(user_table.gmf, PLAN.user.gmf, *users, first)
            q = load_rows(item_table.gmf, PLAN.item.gmf, *items, first)
            score += tl.sum(weighted(p, head, PLAN, first) * q, 1)
            if cosines is not None:
                p_squares += tl.sum(p * p, 1)
                q_squares += tl.sum(q * q, 1)
        if cosines is not None:
            score *= inverse_norm(p_squares) * inverse_norm(q_squares)
            tl.store(cosines + 3 * pairs, score, live)
            tl.store(cosines + 3 * pairs + 1, inverse_norm(p_squares), live)
            tl.store(cosines + 3 * pairs + 2, inverse_norm(q_squares), live)
    if PLAN.depth > 0:
        for first in range(0, LAST.width, LAST.block):
            x = load_rows(last, LAST, pairs, live, first)
            score += tl.sum(x * load_vector(head, PLAN.output.inputs, first), 1)
    tl.store(scores + pairs, nan_where(~items[1], with_bias(score, head, PLAN)), live)


@triton.jit(do_not_specialize=SIZES)
def objective_kernel(
    losses: tl.tensor,  # [size]
    slopes: tl.tensor,  # [size, columns]
    user_reads: tl.tensor,  # [size]: the weight of the terms that read each row, for l2
    item_reads: tl.tensor,  # [size, columns]
    scores: tl.tensor,
    batch: tl.tuple,
    terms: tl.tuple,
    fault: tl.tensor,
    size: tl.int32,
    columns: tl.int32,
    num_users: tl.int64,
    num_items: tl.int64,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, live = tile_rows(size, TILE)
    known = load_ids(batch.users + rows, live, num_users, fault)[1]
    anchor = tl.full((TILE,), 0.0, tl.float32)
    if KIND == "bpr" or KIND == "softmax":
        ahead = 0
        while ahead < columns_ahead(columns, KIND):
            pairs = rows * columns + ahead
            valid = load_ids(batch.items + pairs, known, num_items, fault)[1]
            score = tl.load(scores + pairs, valid, other=0.0)
            anchor = look_ahead(anchor, score, ahead, terms, KIND)
            ahead += 1

    tally, spoilt = empty_tally(TILE), live & ~known
    column = columns - 1
    while column >= 0:
        pairs = rows * columns + column
        valid = load_ids(batch.items + pairs, known, num_items, fault)[1]
        score = tl.load(scores + pairs, valid, other=0.0)
        tally, slope, reads = add_term(
            tally, score, anchor, rows, valid, column, columns, terms, KIND
        )
        tl.store(slopes + pairs, slope, live)
        tl.store(item_reads + pairs, reads, live)
        spoilt |= live & ~valid
        column -= 1
    tl.store(losses + rows, nan_where(spoilt, tally.loss), live)
    tl.store(user_reads + rows, tally.weight, live)


@triton.jit(do_not_specialize=SIZES)
def gmf_backward_kernel(
    slopes: tl.tensor,
    cosines: tl.tensor,
    out: tl.tuple,  # Gradients, whose head is [programs, factors]
    user_table: tl.tuple,
    item_table: tl.tuple,
    head: tl.tensor,
    batch: tl.tuple,
    fault: tl.tensor,
    size: tl.int32,
    columns: tl.int32,
    num_users: tl.int64,
    num_items: tl.int64,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, live = tile_rows(size, TILE)
    first = tl.program_id(1) * PLAN.gmf_output.block
    users = load_ids(batch.users + rows, live, num_users, fault)
    p = load_rows(user_table.gmf, PLAN.user.gmf, *users, first)
    if cosines is not None:
        p_shrink = tl.load(cosines + 3 * rows * columns + 1, live, other=0.0)[:, None]
        p *= p_shrink
    h_p = weighted(p, head, PLAN, first)

    pull, along = zeros(TILE, PLAN.gmf_output.block), zeros(TILE, 1)
    column = 0
    while column < columns:
        pairs = rows * columns + column
        items = load_ids(batch.items + pairs, users[1], num_items, fault)
        q = load_rows(item_table.gmf, PLAN.item.gmf, *items, first)
        slope = tl.load(slopes + pairs, live, other=0.0)[:, None]
        gradient = slope * h_p
        if cosines is not None:  # a cosine does not change along its own rows: take that part out
            radial = slope * tl.load(cosines + 3 * pairs, live, other=0.0)[:, None]
            q_shrink = tl.load(cosines + 3 * pairs + 2, live, other=0.0)[:, None]
            q *= q_shrink
            gradient = (gradient - radial * q) * q_shrink
            along += radial
        store_rows(out.item_rows, PLAN.item.gmf_gradient, pairs, live, gradient, first)
        pull += slope * q
        column += 1

    gradient = weighted(pull, head, PLAN, first)
    if cosines is not None:
        gradient = (gradient - along * p) * p_shrink
    store_rows(out.user_rows, PLAN.user.gmf_gradient, rows, live, gradient, first)
    if PLAN.has_output:
        factors = first + tl.arange(0, PLAN.gmf_output.block)
        partial = out.head + tl.program_id(0).to(tl.int64) * PLAN.gmf_output.width
        tl.store(partial + factors, tl.sum(pull * p, 0), factors < PLAN.gmf_output.width)


@triton.jit(do_not_specialize=["size", "limit"])
def decay_kernel(
    penalties: tl.tensor,  # [chunks, programs]
    gradients: tl.tensor,  # or None
    source: tl.tuple,
    reads: tl.tensor,
    l2: tl.float32,
    size: tl.int64,
    limit: tl.int64,
    SOURCE: tl.constexpr,
    OUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, live = tile_rows(size, TILE)
    first = tl.program_id(1) * SOURCE.block
    x = load_rows(source[0], SOURCE, *source_rows(source, rows, live, limit), first)
    pressure = (l2 * tl.load(reads + rows, live, other=0.0))[:, None] * x
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(penalties + program, tl.sum(tl.sum(pressure * x, 1)))
    if gradients is not None:
        gradient = load_rows(gradients, OUT, rows, live, first) + 2 * pressure
        tl.debug_barrier()  # warps may hold copies of an element: all read before any writes
        store_rows(gradients, OUT, rows, live, gradient, first)
