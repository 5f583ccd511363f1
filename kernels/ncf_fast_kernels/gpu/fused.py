"""The fused design, for narrow towers: one launch from indices to gradients, with no activation in
memory.

Programs are persistent. Each stages the weights once, takes one tile of users after another, keeps
its share of the head's gradient in registers, and stores that once. For each tile it runs

    rows_forward -> the tower's logits -> take_loss -> the tower again, and back -> gmf_backward

The phases hand on a few numbers for each pair. Each loops over the users' columns, so any number of
negatives fills the tile.
"""

import triton
import triton.language as tl

from . import tiling
from .blocks import (
    Rows,
    load_each,
    load_rows,
    load_vector,
    prefetch,
    rows_from,
    store_column_sums,
    store_each,
    store_rows,
    zeros,
)
from .formulas import ObjectiveArgument
from .gmf import gmf_backward, rows_forward, with_decay
from .launch import inline, launch, sweep
from .plan import plan_of
from .records import SIZES, Pass, Sizes, items_at, output_share, pairs_at, store_totals, users_at
from .scores import store_scores, take_loss
from .tower import (
    ITEM_HALF,
    USER_HALF,
    Sums,
    activations_of,
    add_user_half,
    affine,
    back_through,
    backward_to_first_layer,
    no_sums,
    stage_weights,
    store_layer_sums,
)

PREFETCHED_COLUMNS = tl.constexpr(2)  # more would push each other out of the cache


@inline
def prefetch_tile(inputs: tl.tuple, sizes: Sizes, places: Rows, PLAN: tl.constexpr) -> None:
    """Few warps fit beside a persistent program, too few to hide the wait for a row."""
    users = users_at(inputs, sizes, places)
    prefetch(inputs.user.mlp, PLAN.user.mlp, users)
    prefetch(inputs.user.gmf, PLAN.user.gmf, users)
    for column in tl.static_range(PREFETCHED_COLUMNS):
        items = items_at(
            inputs, sizes, pairs_at(places, tl.minimum(column, sizes.columns - 1), sizes)
        )
        prefetch(inputs.item.mlp, PLAN.item.mlp, items)
        prefetch(inputs.item.gmf, PLAN.item.gmf, items)


@inline
def tile_forward(
    inputs: tl.tuple,
    sizes: Sizes,
    scratch: tl.tuple,
    staged: tl.tuple,
    start: tl.tensor,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Fill in all that a tile's scores are made of, and give the users' half of layer 1."""
    rows_forward(inputs, sizes, scratch, start, tl.minimum(start + TILE, sizes.size), PLAN, GROUP)
    places = rows_from(start, sizes.size, TILE)
    user_rows = load_rows(inputs.user.mlp, PLAN.user.mlp, users_at(inputs, sizes, places))
    user_half = affine(user_rows, staged, inputs.head, USER_HALF, PLAN)
    # Hoisted out of such loops, the addresses of all the weights would fill the registers.
    for column in sweep(0, sizes.columns, disable_licm=True):
        pairs = pairs_at(places, column, sizes)
        item_rows = load_rows(inputs.item.mlp, PLAN.item.mlp, items_at(inputs, sizes, pairs))
        last = activations_of(item_rows, user_half, pairs, staged, inputs, PLAN)[PLAN.depth - 1]
        logits = tl.sum(last * load_vector(inputs.head, PLAN.tower_output), 1)
        store_each(scratch.tower_logits, pairs, logits)
    tl.debug_barrier()
    return user_half


@inline
def tower_backward(
    sums: Sums,
    inputs: tl.tuple,
    sizes: Sizes,
    scratch: tl.tuple,
    outputs: tl.tuple,
    staged: tl.tuple,
    places: Rows,
    user_half: tl.tensor,
    PLAN: tl.constexpr,
) -> Sums:
    """Store the MLP part of a tile's gradient rows, and give `sums` with its share added."""
    deltas = zeros(user_half.shape[0], user_half.shape[1])
    for column in sweep(0, sizes.columns, disable_licm=True):
        pairs = pairs_at(places, column, sizes)
        item_rows = load_rows(inputs.item.mlp, PLAN.item.mlp, items_at(inputs, sizes, pairs))
        activations = activations_of(item_rows, user_half, pairs, staged, inputs, PLAN)
        d_score = load_each(scratch.d_scores, pairs)
        sums, delta = backward_to_first_layer(
            sums, d_score, item_rows, activations, staged, inputs.head, PLAN
        )
        deltas += delta
        d_items = back_through(delta, staged, inputs.head, ITEM_HALF, PLAN)
        d_items = with_decay(d_items, item_rows, scratch.item.mlp_decay, pairs)
        store_rows(outputs.item.rows, PLAN.item.mlp_gradient, pairs, d_items)

    user_rows = load_rows(inputs.user.mlp, PLAN.user.mlp, users_at(inputs, sizes, places))
    sums = add_user_half(sums, deltas, user_rows, PLAN)
    d_users = back_through(deltas, staged, inputs.head, USER_HALF, PLAN)
    d_users = with_decay(d_users, user_rows, scratch.user.mlp_decay, places)
    store_rows(outputs.user.rows, PLAN.user.mlp_gradient, places, d_users)
    return sums


@triton.jit(do_not_specialize=SIZES)
def fused_kernel(
    results: tl.tuple,  # `Partials`, or without an objective the scores
    outputs: tl.tuple,  # or None for no gradients
    inputs: tl.tuple,
    scratch: tl.tuple,
    objective: tl.tuple,
    size: tl.int32,
    columns: tl.int32,
    num_users: tl.int32,
    num_items: tl.int32,
    PLAN: tl.constexpr,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
    IS_STAGED: tl.constexpr,
) -> None:
    sizes = Sizes(size, columns, num_users, num_items)
    HAS_GRADIENTS: tl.constexpr = scratch.d_scores is not None
    staged = stage_weights(inputs.head, PLAN) if IS_STAGED else None
    sums, d_h = no_sums(TILE, PLAN), zeros(GROUP, PLAN.gmf_output.block)
    loss = tl.full((TILE,), 0.0, tl.float32)
    d_bias = loss
    stride = tl.num_programs(0) * TILE
    for start in sweep(tl.program_id(0) * TILE, size, stride, disable_licm=True):
        prefetch_tile(inputs, sizes, rows_from(start + stride, size, TILE), PLAN)
        user_half = tile_forward(inputs, sizes, scratch, staged, start, PLAN, TILE, GROUP)
        places = rows_from(start, size, TILE)
        if KIND is None:
            store_scores(results, inputs, sizes, scratch, places, PLAN)
        else:
            tally = take_loss(inputs, sizes, scratch, objective, places, PLAN, KIND)
            loss += tally.loss
            d_bias += tally.d_score
        if HAS_GRADIENTS:
            tl.debug_barrier()
            sums = tower_backward(
                sums, inputs, sizes, scratch, outputs, staged, places, user_half, PLAN
            )
            if PLAN.gmf_output.width > 0:
                end = tl.minimum(start + TILE, size)
                d_h = gmf_backward(
                    inputs, sizes, scratch, outputs, None, d_h, start, end, 0, PLAN, RULE
                )

    if KIND is not None:
        store_totals(results, loss, d_bias, PLAN)
    if HAS_GRADIENTS:
        store_layer_sums(results.layers + tl.program_id(0) * PLAN.layers_stride, sums, PLAN)
        store_column_sums(output_share(results, PLAN), PLAN.tower_output, sums.output)
        store_column_sums(output_share(results, PLAN), PLAN.gmf_output, d_h)


def run(job: Pass) -> None:
    model, sizes, tiles, objective = job.model, job.sizes, job.tiles, job.objective
    plan = plan_of(model, tiling.FUSED_WIDTH, tiling.FUSED_WIDTH)
    programs = tiles.count(sizes.size)
    if objective is not None:  # scores need no sums, so they need no persistent programs
        programs = tiling.persistent_programs(tiles, sizes.size, model.head.device)
    launch(
        fused_kernel,
        programs,
        *(job.new_results(programs, programs), job.outputs, job.inputs, job.scratch),
        None if objective is None else ObjectiveArgument.of(objective),
        *sizes,
        PLAN=plan,
        KIND=None if objective is None else objective.kind,
        RULE=job.rule,
        GROUP=tiles.group(plan.gmf_output.block),
        IS_STAGED=objective is not None and tiling.stages_weights(model),
        tiles=tiles,
    )
