"""Softmax over negatives that the batch shares, without a [users, negatives] matrix in memory.

As in flash attention, one kernel sweeps the negatives for a tile of users with a running softmax,
and a second sweeps the users for a tile of negatives and recomputes the probabilities.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Batch, Gradients, Model, Objective, Result
from . import tiling
from .blocks import dot, load_ids, load_rows, nan_where, store_rows, tile_rows, zeros
from .formulas import Terms, direction, term_weight
from .launch import launch
from .passes import backward_item_gmf, backward_user_gmf, embed_users, own_replica, squared_norms
from .plan import plan_of

SIZES = ["size", "negatives", "num_users", "num_items"]


@triton.jit(do_not_specialize=[*SIZES, "replicas"])
def shared_users_kernel(
    losses: tl.tensor,  # [programs]
    anchors: tl.tensor,  # [size]: each user's log-sum-exp
    out: tl.tuple,
    user_table: tl.tuple,
    item_table: tl.tuple,
    head: tl.tensor,
    batch: tl.tuple,
    terms: tl.tuple,
    fault: tl.tensor,
    size: tl.int32,
    negatives: tl.int32,
    num_users: tl.int64,
    num_items: tl.int64,
    replicas: tl.int32,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    rows, live = tile_rows(size, TILE)
    users = load_ids(batch.users + rows, live, num_users, fault)
    items = load_ids(batch.items + rows, users[1], num_items, fault)
    p = embed_users(user_table, users, head, PLAN)[1]
    q = direction(load_rows(item_table.gmf, PLAN.item.gmf, *items), PLAN)
    positive = tl.sum(p * q, 1) * terms.sharpness

    # Over the negatives so far, mass sums exp(logit - top), and pull sums that times their rows.
    top, mass = positive, tl.full((TILE,), 0.0, tl.float32)
    pull, squares = zeros(TILE, PLAN.item.gmf.block), tl.full((CHUNK,), 0.0, tl.float32)
    first = 0
    while first < negatives:
        chunk = first + tl.arange(0, CHUNK)
        others = load_ids(batch.shared + chunk, chunk < negatives, num_items, fault)
        n = direction(load_rows(item_table.gmf, PLAN.item.gmf, *others), PLAN)
        logits = dot(p, tl.trans(n), PLAN.precision) * terms.sharpness
        logits = tl.where(others[1][None, :], logits, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        fade, odds = tl.exp(top - new_top), tl.exp(logits - new_top[:, None])
        top, mass = new_top, mass * fade + tl.sum(odds, 1)
        if out is not None:
            pull = dot(odds, n, PLAN.precision, pull * fade[:, None])
        squares = nan_where((chunk < negatives) & ~others[1], squares)
        if terms.l2 is not None:
            squares += terms.l2 * squared_norms(item_table, others, PLAN.item)
        first += CHUNK

    total = mass + tl.exp(positive - top)
    loss = top - positive + tl.log(total) + tl.sum(squares)
    if terms.l2 is not None:
        loss += terms.l2 * squared_norms(user_table, users, PLAN.user)
        loss += terms.l2 * squared_norms(item_table, items, PLAN.item)
    weight = term_weight(terms, rows, items[1])
    tl.store(losses + tl.program_id(0), tl.sum(nan_where(live & ~items[1], weight * loss)))
    if out is not None:
        tl.store(anchors + rows, top + tl.log(total), live)
        rate = weight * terms.sharpness / total
        slope = (-rate * mass)[:, None]
        gmf = backward_item_gmf(slope * p, item_table, items, weight, terms, PLAN)
        store_rows(out.item_rows, PLAN.item.gmf_gradient, rows, live, gmf)
        pull, replica = pull * rate[:, None] + slope * q, own_replica(out.head, replicas, PLAN)
        gmf = backward_user_gmf(pull, user_table, users, weight, terms, head, replica, PLAN)
        store_rows(out.user_rows, PLAN.user.gmf_gradient, rows, live, gmf)


@triton.jit(do_not_specialize=SIZES)
def shared_negatives_kernel(
    partials: tl.tensor,  # [splits, negatives, factors]; a split sums its share of the users
    anchors: tl.tensor,
    user_table: tl.tuple,
    item_table: tl.tuple,
    head: tl.tensor,
    batch: tl.tuple,
    terms: tl.tuple,
    fault: tl.tensor,
    size: tl.int32,
    negatives: tl.int32,
    num_users: tl.int64,
    num_items: tl.int64,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    rows, live = tile_rows(negatives, TILE)
    others = load_ids(batch.shared + rows, live, num_items, fault)
    n = direction(load_rows(item_table.gmf, PLAN.item.gmf, *others), PLAN)
    push, weights = zeros(TILE, PLAN.item.gmf.block), tl.full((CHUNK,), 0.0, tl.float32)
    first = tl.program_id(1) * CHUNK
    while first < size:
        chunk = first + tl.arange(0, CHUNK)
        users = load_ids(batch.users + chunk, chunk < size, num_users, fault)
        valid = load_ids(batch.items + chunk, users[1], num_items, fault)[1]
        p = embed_users(user_table, users, head, PLAN)[1]
        weight = term_weight(terms, chunk, valid)
        logits = dot(n, tl.trans(p), PLAN.precision) * terms.sharpness
        chance = tl.exp(logits - tl.load(anchors + chunk, valid, other=float("inf"))[None, :])
        slopes = tl.where(others[1][:, None], chance * (weight * terms.sharpness)[None, :], 0.0)
        push = dot(slopes, p, PLAN.precision, push)
        weights += weight
        first += tl.num_programs(1) * CHUNK

    reads = tl.where(others[1], tl.sum(weights), 0.0)
    gmf = backward_item_gmf(push, item_table, others, reads, terms, PLAN)
    store_rows(partials, PLAN.item.gmf_gradient, tl.program_id(1) * negatives + rows, live, gmf)


def loss(
    model: Model, batch: Batch, objective: Objective, gradients: bool, fault: Tensor
) -> Result:
    assert batch.shared is not None
    shape, head = model.architecture, model.head
    size, negatives = len(batch.users), len(batch.shared)
    plan = plan_of(model, tiling.TOWERLESS_WIDTH)
    users = tiling.shared(model.precision, size, plan.item.gmf.block)
    others = tiling.shared(model.precision, negatives, plan.item.gmf.block)
    losses, anchors = head.new_empty(users.programs(size)), head.new_empty(size)
    replicas = tiling.replicas(len(losses))
    out = None
    if gradients:
        out = Gradients(
            head.new_empty(size, shape.width),
            head.new_empty(size + negatives, shape.width),
            head.new_zeros(replicas, plan.replica_stride),
        )
    inputs = model.user, model.item, head, batch, Terms.of(objective), fault
    sizes = size, negatives, model.user.rows, model.item.rows
    launch(
        shared_users_kernel,
        (len(losses),),
        *(losses, anchors, out, *inputs, *sizes, replicas),
        PLAN=plan,
        TILE=users.rows,
        CHUNK=others.rows,
        num_warps=users.warps,
    )
    if out is None:
        return Result(losses.sum())

    partials = head.new_empty(min(len(losses), tiling.REPLICAS), negatives, shape.width)
    launch(
        shared_negatives_kernel,
        (others.programs(negatives), len(partials)),
        *(partials, anchors, *inputs, *sizes),
        PLAN=plan,
        TILE=others.rows,
        CHUNK=users.rows,
        num_warps=others.warps,
    )
    torch.sum(partials, 0, out=out.item_rows[size:])
    return Result(losses.sum(), None, out._replace(head=out.head[:, : shape.head_size].sum(0)))
