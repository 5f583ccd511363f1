"""The chained design, for wide towers and for models with none: one launch from the gather to the
rows' gradients, and then a GEMM for each layer's weights.

A program takes its users through every layer and back. The GEMMs need the activations and the
deltas in memory anyway, so a layer reads the one before from there, while it is still in the cache.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import tiling
from .blocks import (
    load_each,
    load_operand,
    load_rows,
    load_vector,
    rows_from,
    store_column_sums,
    store_each,
    store_rows,
    zeros,
)
from .formulas import ObjectiveArgument, drop, through_gate
from .gmf import gmf_backward, rows_forward
from .launch import inline, launch, sweep
from .linear import StageShape, run_stage
from .records import SIZES, Pass, Sizes, output_share, pairs_at, store_totals
from .scores import store_scores, take_loss
from .wide_tower import WideTower


class Links(NamedTuple):
    """The tower's tensors, in the order in which the chain needs them."""

    forward: tuple  # the stages up to the last layer
    last: Tensor | None  # its activations
    last_deltas: Tensor | None = None
    backward: tuple = ()  # the stages down to the items' gradient
    first_deltas: Tensor | None = None
    user_deltas: Tensor | None = None  # those, summed over each user's columns
    user_backward: tuple = ()  # the stage that makes the users' gradient


@dataclass(frozen=True, eq=False)
class LinkShapes:
    forward: tuple[StageShape, ...]
    backward: tuple[StageShape, ...]
    user_backward: tuple[StageShape, ...]


link_shapes = cache(LinkShapes)


@inline
def output_forward(
    last: tl.tensor,
    inputs: tl.tuple,
    scratch: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    PLAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Store the tower's logits of the pairs from `start` up to `end`."""
    OUTPUT: tl.constexpr = PLAN.tower_output
    for group in sweep(start, end, GROUP):
        pairs, total = rows_from(group, end, GROUP), zeros(GROUP, OUTPUT.block)
        for first in range(0, OUTPUT.width, OUTPUT.block):
            x = load_rows(last, OUTPUT.scratch, pairs, first)
            total += x * load_vector(inputs.head, OUTPUT, first)
        store_each(scratch.tower_logits, pairs, tl.sum(total, 1))


@inline
def output_backward(
    links: tl.tuple,
    inputs: tl.tuple,
    scratch: tl.tuple,
    share: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PLAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Store these pairs' last deltas, and their share of the gradient of the output weights."""
    OUTPUT: tl.constexpr = PLAN.tower_output
    for first in range(0, OUTPUT.width, OUTPUT.block):
        total = zeros(GROUP, OUTPUT.block)
        for group in sweep(start, end, GROUP):
            pairs = rows_from(group, end, GROUP)
            x = load_operand(links.last, OUTPUT.scratch, pairs, first)
            d_score = load_each(scratch.d_scores, pairs)[:, None]
            total += d_score * x.to(tl.float32)
            d_x = d_score * load_vector(inputs.head, OUTPUT, first)
            if PLAN.batch_norm:  # which lies between the dropout and the ReLU
                unit = PLAN.maps[PLAN.depth].first_unit + first
                delta = drop(d_x, inputs.batch.seed, pairs, unit, PLAN)
            else:
                delta = through_gate(d_x, x, PLAN)
            store_rows(links.last_deltas, OUTPUT.scratch, pairs, delta, first)
        store_column_sums(share, OUTPUT, total, first)


@inline
def sum_user_deltas(
    links: tl.tuple,
    sizes: Sizes,
    start: tl.tensor,
    end: tl.tensor,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    for group in sweep(start, end, GROUP):
        places = rows_from(group, end, GROUP)
        for first in range(0, SPAN.width, SPAN.block):
            total = zeros(GROUP, SPAN.block)
            for column in sweep(0, sizes.columns):
                total += load_rows(links.first_deltas, SPAN, pairs_at(places, column, sizes), first)
            store_rows(links.user_deltas, SPAN, places, total, first)
    tl.debug_barrier()


@inline
def gmf_backward_by_blocks(
    inputs: tl.tuple,
    sizes: Sizes,
    scratch: tl.tuple,
    outputs: tl.tuple,
    partials: tl.tuple,
    d_weighted_so_far: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PLAN: tl.constexpr,
    RULE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    for first in range(0, PLAN.gmf_output.width, PLAN.gmf_output.block):
        d_h = zeros(GROUP, PLAN.gmf_output.block)
        d_h = gmf_backward(
            inputs, sizes, scratch, outputs, d_weighted_so_far, d_h, start, end, first, PLAN, RULE
        )
        if PLAN.has_output:
            store_column_sums(output_share(partials, PLAN), PLAN.gmf_output, d_h, first)


@triton.jit(do_not_specialize=[*SIZES, "share"])
def chained_kernel(
    results: tl.tuple,  # `Partials`, or without an objective the scores
    outputs: tl.tuple,  # or None for no gradients
    inputs: tl.tuple,
    scratch: tl.tuple,
    objective: tl.tuple,
    links: tl.tuple,
    size: tl.int32,
    columns: tl.int32,
    num_users: tl.int32,
    num_items: tl.int32,
    share: tl.int32,  # users for each program, at most TILE
    LINKS: tl.constexpr,
    PLAN: tl.constexpr,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    GMF_GROUP: tl.constexpr,
    TOWER_GROUP: tl.constexpr,
) -> None:
    sizes, start = Sizes(size, columns, num_users, num_items), tl.program_id(0) * share
    end = tl.minimum(start + share, size)
    if PLAN.depth > 0:
        for index in tl.static_range(len(LINKS.forward)):
            run_stage(links.forward[index], sizes, start, end, LINKS.forward[index], PLAN, TILE)
            tl.debug_barrier()
        output_forward(
            links.last, inputs, scratch, start * columns, end * columns, PLAN, TOWER_GROUP
        )
    rows_forward(inputs, sizes, scratch, start, end, PLAN, GMF_GROUP)
    tl.debug_barrier()

    places = rows_from(start, end, TILE)
    if KIND is None:
        store_scores(results, inputs, sizes, scratch, places, PLAN)
    else:
        tally = take_loss(inputs, sizes, scratch, objective, places, PLAN, KIND)
        store_totals(results, tally.loss, tally.d_score, PLAN)
        tl.debug_barrier()

    if scratch.d_scores is not None and PLAN.gmf_output.width > 0:
        gmf_backward_by_blocks(
            inputs, sizes, scratch, outputs, results, None, start, end, PLAN, RULE, GMF_GROUP
        )
    if scratch.d_scores is not None and PLAN.depth > 0:
        row = output_share(results, PLAN)
        output_backward(
            links, inputs, scratch, row, start * columns, end * columns, PLAN, TOWER_GROUP
        )
        if links.user_deltas is not None:
            tl.debug_barrier()
            for index in tl.static_range(len(LINKS.backward)):
                run_stage(
                    links.backward[index], sizes, start, end, LINKS.backward[index], PLAN, TILE
                )
                tl.debug_barrier()
            sum_user_deltas(links, sizes, start, end, PLAN.maps[0].outputs.scratch, TOWER_GROUP)
            run_stage(links.user_backward[0], sizes, start, end, LINKS.user_backward[0], PLAN, TILE)


def launch_chain(job: Pass, tower: WideTower, links: Links) -> None:
    """`links` holds whole stages, which are split here into tensors and constants."""
    plan, objective, tiles, device = tower.plan, job.objective, job.tiles, job.model.head.device
    stages = links.forward, links.backward, links.user_backward
    tensors = [tuple(stage.tensors for stage in each) for each in stages]
    shapes = [tuple(stage.shape for stage in each) for each in stages]
    share = tiling.users_per_program(tiles, job.sizes.size, job.sizes.columns, device)
    programs = -(-job.sizes.size // share)
    shares = tiling.weight_gradient_shares(job.batch.items.numel(), plan, device)
    launch(
        chained_kernel,
        programs,
        *(job.new_results(programs, shares), job.outputs, job.inputs, job.scratch),
        None if objective is None else ObjectiveArgument.of(objective),
        links._replace(forward=tensors[0], backward=tensors[1], user_backward=tensors[2]),
        *job.sizes,
        share,
        LINKS=link_shapes(*shapes),
        PLAN=plan,
        KIND=None if objective is None else objective.kind,
        RULE=job.rule,
        GMF_GROUP=tiles.group(plan.gmf_output.block),
        TOWER_GROUP=tiles.group(tiles.block),
        tiles=tiles,
    )


def links_of(tower: WideTower) -> Links:
    if not tower.plan.depth:
        return Links((), None)
    links = Links(tuple(map(tower.forward, range(tower.plan.depth))), tower.activations[-1])
    if not tower.deltas:
        return links
    return links._replace(
        last_deltas=tower.deltas[-1],
        backward=tuple(map(tower.backward, range(tower.plan.depth, 0, -1))),
        first_deltas=tower.deltas[1],
        user_deltas=tower.deltas[0],
        user_backward=(tower.backward(0),),
    )


def run(job: Pass) -> None:
    tower = WideTower(job)
    launch_chain(job, tower, links_of(tower))
    tower.store_weight_gradients()
