"""The phases that stream whole rows: the GMF product, squared norms, and the GMF's backward.

They run in loops of their own, so that their blocks never take the tensor cores' layout. With
`product = (h * p) . q`, and with `scores.py` giving d_product and each row's decay,

    d_q = d_product * (h * p) + decay * q
    d_p = h * d_weighted + decay * p,    where d_weighted sums d_product * q over the user's items
    d_h = the sum of d_weighted * p over users

So an item's gradient can be rebuilt from two numbers and its user's h * p.
"""

import triton.language as tl

from .blocks import (
    Rows,
    load_each,
    load_rows,
    load_vector,
    look_up,
    rows_from,
    store_each,
    store_rows,
    zeros,
)
from .launch import inline, sweep
from .records import Sizes, items_at, pairs_at, users_at
from .rules import step_size, update_at_once


@inline
def times_h(x: tl.tensor, head: tl.tensor, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.has_output:
        x *= load_vector(head, PLAN.gmf_output, first)
    return x


@inline
def store_row_sums(
    totals: tl.tensor, places: Rows, x: tl.tensor, first: tl.tensor, SPAN: tl.constexpr
) -> None:
    """The first block of columns starts the totals, and later ones add to them."""
    if totals is not None and SPAN.chunks > 1:
        before = load_each(totals, Rows(places.numbers, places.valid & (first > 0)))
        tl.debug_barrier()
        store_each(totals, places, before + tl.sum(x, 1))
    elif totals is not None:
        store_each(totals, places, tl.sum(x, 1))


@inline
def store_squares(
    squares: tl.tensor,
    matrix: tl.tensor,
    ids: tl.tensor,
    limit: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Store the squared norms of the rows that `ids` names from `start` up to `end`."""
    for group in sweep(start, end, GROUP):
        places = rows_from(group, end, GROUP)
        rows, total = look_up(ids, places, limit), zeros(GROUP, SPAN.block)
        for first in range(0, SPAN.width, SPAN.block):
            x = load_rows(matrix, SPAN, rows, first)
            total += x * x
        store_each(squares, places, tl.sum(total, 1))


@inline
def rows_forward(
    inputs: tl.tuple,
    sizes: Sizes,
    scratch: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    PLAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Fill in the products, squared norms and h * p of the users from `start` up to `end`."""
    GMF: tl.constexpr = PLAN.gmf_output
    if GMF.width > 0:
        for first in range(0, GMF.width, GMF.block):
            for group in sweep(start, end, GROUP):
                places = rows_from(group, end, GROUP)
                p = load_rows(
                    inputs.user.gmf, PLAN.user.gmf, users_at(inputs, sizes, places), first
                )
                weighted = times_h(p, inputs.head, first, PLAN)
                store_row_sums(scratch.user.gmf_squares, places, p * p, first, GMF)
                if scratch.weighted is not None:
                    store_rows(scratch.weighted, GMF.scratch, places, weighted, first)
                for column in sweep(0, sizes.columns):
                    pairs = pairs_at(places, column, sizes)
                    items = items_at(inputs, sizes, pairs)
                    q = load_rows(inputs.item.gmf, PLAN.item.gmf, items, first)
                    store_row_sums(scratch.products, pairs, weighted * q, first, GMF)
                    store_row_sums(scratch.item.gmf_squares, pairs, q * q, first, GMF)
            if GMF.chunks > 1:
                tl.debug_barrier()
    if scratch.user.mlp_squares is not None:
        store_squares(
            scratch.user.mlp_squares,
            inputs.user.mlp,
            inputs.batch.users,
            sizes.num_users,
            start,
            end,
            PLAN.user.mlp,
            GROUP,
        )
        store_squares(
            scratch.item.mlp_squares,
            inputs.item.mlp,
            inputs.batch.items,
            sizes.num_items,
            start * sizes.columns,
            end * sizes.columns,
            PLAN.item.mlp,
            GROUP,
        )


@inline
def with_decay(gradient: tl.tensor, x: tl.tensor, decay: tl.tensor, places: Rows) -> tl.tensor:
    if decay is not None:
        gradient += load_each(decay, places)[:, None] * x
    return gradient


@inline
def deliver(
    outlet: tl.tuple,
    places: Rows,
    rows: Rows,
    first: tl.tensor,
    values: tl.tensor,
    gradient: tl.tensor,
    rule: tl.tuple,
    size: tl.tuple,
    SIDE: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    """Store a gradient, or apply it at once to a row that nothing else in the batch reads."""
    is_stored = places.valid
    if outlet.leaders is not None:
        is_stored = is_stored & (load_each(outlet.leaders, places) >= 0)
    store_rows(outlet.rows, SIDE.gmf_gradient, Rows(places.numbers, is_stored), gradient, first)
    if outlet.table.weights is not None:
        own = Rows(rows.numbers, rows.valid & ~is_stored)
        update_at_once(
            outlet.table, own, values, gradient, rule, size, SIDE.gmf, SIDE.gmf_gradient, RULE
        )


@inline
def gmf_backward(
    inputs: tl.tuple,
    sizes: Sizes,
    scratch: tl.tuple,
    outputs: tl.tuple,
    d_weighted_so_far: tl.tensor,  # [users, factors] from shared negatives, or None
    d_h: tl.tensor,  # [GROUP, block], to be summed over its rows
    start: tl.tensor,
    end: tl.tensor,
    first: tl.tensor,
    PLAN: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    """Deliver one block of columns of the GMF gradients, and give `d_h` with theirs added."""
    GROUP: tl.constexpr = d_h.shape[0]
    size = 0.0
    if RULE is not None:
        size = step_size(outputs.rule, RULE, IS_DENSE=False)
    for group in sweep(start, end, GROUP):
        places = rows_from(group, end, GROUP)
        users = users_at(inputs, sizes, places)
        p = load_rows(inputs.user.gmf, PLAN.user.gmf, users, first)
        weighted = times_h(p, inputs.head, first, PLAN)
        d_weighted = zeros(GROUP, PLAN.gmf_output.block)
        if d_weighted_so_far is not None:
            d_weighted = load_rows(d_weighted_so_far, PLAN.gmf_output.scratch, places, first)
        for column in sweep(0, sizes.columns):
            pairs = pairs_at(places, column, sizes)
            items = items_at(inputs, sizes, pairs)
            q = load_rows(inputs.item.gmf, PLAN.item.gmf, items, first)
            d_product = load_each(scratch.d_products, pairs)[:, None]
            d_weighted += d_product * q
            d_q = with_decay(d_product * weighted, q, scratch.item.gmf_decay, pairs)
            deliver(outputs.item, pairs, items, first, q, d_q, outputs.rule, size, PLAN.item, RULE)
        d_h += d_weighted * p
        d_p = times_h(d_weighted, inputs.head, first, PLAN)
        d_p = with_decay(d_p, p, scratch.user.gmf_decay, places)
        deliver(outputs.user, places, users, first, p, d_p, outputs.rule, size, PLAN.user, RULE)
    return d_h
