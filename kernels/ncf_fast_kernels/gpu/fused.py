"""The fused design: one launch gathers, scores, takes the loss and runs the whole backward.

A program holds a tile of users and loops over their columns, so no part of a tile is wasted at any
number of negatives. No gathered row or activation goes to memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..contract import Batch, Gradients, Model, Objective, Result
from . import tiling
from .blocks import load_ids, nan_where, store_rows, tile_rows, zeros
from .formulas import Terms, add_term, columns_ahead, empty_tally, look_ahead
from .launch import launch, sweep
from .passes import (
    add_vector_gradient,
    backward_item_gmf,
    backward_mlp,
    backward_tower,
    backward_user_gmf,
    embed_users,
    forward,
    own_replica,
    squared_norms,
)
from .plan import plan_of

SIZES = ["size", "columns", "num_users", "num_items"]


@triton.jit(do_not_specialize=SIZES)
def score_kernel(
    scores: tl.tensor,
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
    users = load_ids(batch.users + rows, live, num_users, fault)
    user = embed_users(user_table, users, head, PLAN)
    for column in sweep(0, columns, num_stages=1, disable_licm=True):
        pairs = rows * columns + column
        items = load_ids(batch.items + pairs, users[1], num_items, fault)
        score = forward(user, item_table, items, pairs, head, batch.seed, PLAN)[0]
        tl.store(scores + pairs, nan_where(~items[1], score), live)


@triton.jit(do_not_specialize=[*SIZES, "replicas"])
def loss_kernel(
    losses: tl.tensor,  # [programs]
    out: tl.tuple,  # Gradients with a head of [replicas, stride], or None
    user_table: tl.tuple,
    item_table: tl.tuple,
    head: tl.tensor,
    batch: tl.tuple,
    terms: tl.tuple,
    fault: tl.tensor,
    size: tl.int32,
    columns: tl.int32,
    num_users: tl.int64,
    num_items: tl.int64,
    replicas: tl.int32,
    PLAN: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, live = tile_rows(size, TILE)
    users = load_ids(batch.users + rows, live, num_users, fault)
    user = embed_users(user_table, users, head, PLAN)

    # Hoisted out of these loops, the addresses of all the weights would fill the registers.
    anchor = tl.full((TILE,), 0.0, tl.float32)
    if KIND == "bpr" or KIND == "softmax":
        for ahead in sweep(0, columns_ahead(columns, KIND), num_stages=1, disable_licm=True):
            pairs = rows * columns + ahead
            items = load_ids(batch.items + pairs, users[1], num_items, fault)
            score = forward(user, item_table, items, pairs, head, batch.seed, PLAN)[0]
            anchor = look_ahead(anchor, score, ahead, terms, KIND)

    if out is not None:
        replica = own_replica(out.head, replicas, PLAN)
    deltas = zeros(TILE, PLAN.user.half.outputs.block)  # of layer 1, summed over the columns
    pull = zeros(TILE, PLAN.user.gmf.block)  # slope * q, likewise
    tally, penalty = empty_tally(TILE), tl.full((TILE,), 0.0, tl.float32)
    for step in sweep(0, columns, num_stages=1, disable_licm=True):
        column = columns - 1 - step
        pairs = rows * columns + column
        items = load_ids(batch.items + pairs, users[1], num_items, fault)
        score, activations, q = forward(user, item_table, items, pairs, head, batch.seed, PLAN)
        tally, slope, reads = add_term(
            tally, score, anchor, rows, items[1], column, columns, terms, KIND
        )
        penalty = nan_where(live & ~items[1], penalty)
        if terms.l2 is not None:
            penalty += terms.l2 * reads * squared_norms(item_table, items, PLAN.item)
        if out is not None and PLAN.gmf_output.width > 0:
            pull += slope[:, None] * q
            gmf = backward_item_gmf(slope[:, None] * user[1], item_table, items, reads, terms, PLAN)
            store_rows(out.item_rows, PLAN.item.gmf_gradient, pairs, live, gmf)
        if out is not None and PLAN.depth > 0:
            delta = backward_tower(slope, activations, head, replica, PLAN)
            deltas += delta
            mlp = backward_mlp(
                delta, item_table, items, reads, terms, head, replica, PLAN.item, PLAN
            )
            store_rows(out.item_rows, PLAN.item.mlp_gradient, pairs, live, mlp)

    if terms.l2 is not None:
        penalty += terms.l2 * tally.weight * squared_norms(user_table, users, PLAN.user)
    tl.store(losses + tl.program_id(0), tl.sum(tally.loss + penalty))
    if out is not None and PLAN.gmf_output.width > 0:
        gmf = backward_user_gmf(pull, user_table, users, tally.weight, terms, head, replica, PLAN)
        store_rows(out.user_rows, PLAN.user.gmf_gradient, rows, live, gmf)
    if out is not None and PLAN.depth > 0:
        add_vector_gradient(replica, PLAN.user.half.outputs, deltas)
        mlp = backward_mlp(
            deltas, user_table, users, tally.weight, terms, head, replica, PLAN.user, PLAN
        )
        store_rows(out.user_rows, PLAN.user.mlp_gradient, rows, live, mlp)
    if out is not None and PLAN.has_output and (KIND == "bce" or KIND == "given"):
        tl.atomic_add(replica + PLAN.output.outputs.start, tl.sum(tally.slope), sem="relaxed")


def score(model: Model, batch: Batch, fault: Tensor) -> Result:
    size, columns = batch.items.shape
    tiles = tiling.fused(model.architecture, model.precision, size)
    scores = model.head.new_empty(size, columns)
    launch(
        score_kernel,
        (tiles.programs(size),),
        *(scores, model.user, model.item, model.head, batch, fault),
        *(size, columns, model.user.rows, model.item.rows),
        PLAN=plan_of(model, tiling.TOWERLESS_WIDTH),
        TILE=tiles.rows,
        num_warps=tiles.warps,
    )
    return Result(scores)


def loss(
    model: Model, batch: Batch, objective: Objective, gradients: bool, fault: Tensor
) -> Result:
    shape, head = model.architecture, model.head
    size, columns = batch.items.shape
    plan = plan_of(model, tiling.TOWERLESS_WIDTH)
    tiles = tiling.fused(shape, model.precision, size)
    losses = head.new_empty(tiles.programs(size))
    replicas = tiling.replicas(len(losses))
    out = None
    if gradients:
        out = Gradients(
            head.new_empty(size, shape.width),
            head.new_empty(size * columns, shape.width),
            head.new_zeros(replicas, plan.replica_stride),
        )
    launch(
        loss_kernel,
        (len(losses),),
        *(losses, out, model.user, model.item, head, batch, Terms.of(objective), fault),
        *(size, columns, model.user.rows, model.item.rows, replicas),
        PLAN=plan,
        KIND=objective.kind,
        TILE=tiles.rows,
        num_warps=tiles.warps,
    )
    if out is not None:
        out = out._replace(head=out.head[:, : shape.head_size].sum(0))
    return Result(losses.sum(), None, out)
