"""A layer of any width, as tiled products with the gather and the activation built in.

A `Stage` is one such product. The chained design runs its stages in one launch, and the layered
design launches them one by one. `tower.py` derives the backward formulas.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import tiling
from .blocks import (
    Rows,
    dot,
    load_operand,
    load_rows,
    load_vector,
    load_weights,
    locate_weights,
    look_up,
    rows_from,
    store_column_sums,
    store_rows,
    zeros,
)
from .formulas import drop, relu, through_gate
from .gmf import with_decay
from .launch import inline, launch, sweep
from .plan import Dense, Plan, Span
from .records import SIZES, Sizes


class RowSource(NamedTuple):
    """A matrix, or with `ids` those rows of a table."""

    matrix: Tensor
    ids: Tensor | None = None


class StageTensors(NamedTuple):
    """What a stage reads and writes. From `seed` on, each is applied to the product in turn."""

    out: Tensor
    source: RowSource
    weights: Tensor  # the head, perhaps in bf16
    head: Tensor
    users: RowSource | None = None  # layer 1 also reads the row of each pair's user
    seed: Tensor | None = None  # for dropout
    gate: Tensor | None = None  # backward: the activations whose ReLU and dropout to undo
    decay: Tensor | None = None  # backward: add this multiple of the rows of `table`
    table: RowSource | None = None


@dataclass(frozen=True)
class StageShape:
    is_forward: bool  # relu(x W^T + b), or else x W
    layer: Dense
    out: Span
    source: Span
    first_unit: int = 0  # of `out`, for dropout
    is_per_pair: bool = True  # or else it has a row for each user
    users: "StageShape | None" = None  # layer 1's other half, which reads `StageTensors.users`


class Stage(NamedTuple):
    tensors: StageTensors
    shape: StageShape


@inline
def add_product(
    total: tl.tensor,
    matrix: tl.tensor,
    rows: Rows,
    weights: tl.tensor,
    first: tl.tensor,
    STAGE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    for inner in range(0, STAGE.source.width, STAGE.source.block):
        x = load_operand(matrix, STAGE.source, rows, inner)
        if STAGE.is_forward:
            block = tl.trans(load_weights(weights, STAGE.layer, first, inner))
        else:
            block = load_weights(weights, STAGE.layer, inner, first)
        total = dot(x, block, PLAN.precision, total)
    return total


@inline
def finished(
    total: tl.tensor,
    stage: tl.tuple,
    places: Rows,
    first: tl.tensor,
    limit: tl.tensor,
    STAGE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    if STAGE.is_forward:
        total = relu(total + load_vector(stage.head, STAGE.layer.outputs, first))
    if stage.seed is not None:
        total = drop(total, stage.seed, places, STAGE.first_unit + first, PLAN)
    if stage.gate is not None:
        total = through_gate(total, load_operand(stage.gate, STAGE.out, places, first), PLAN)
    if stage.decay is not None:
        TABLE: tl.constexpr = PLAN.item.mlp if STAGE.is_per_pair else PLAN.user.mlp
        x = load_rows(stage.table.matrix, TABLE, look_up(stage.table.ids, places, limit), first)
        total = with_decay(total, x, stage.decay, places)
    return total


@inline
def run_stage(
    stage: tl.tuple,
    sizes: Sizes,
    start: tl.tensor,
    end: tl.tensor,
    STAGE: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Fill in the rows of the users from `start` up to `end`, or those of their pairs."""
    limit = sizes.num_users
    if STAGE.is_per_pair:
        start, end, limit = start * sizes.columns, end * sizes.columns, sizes.num_items
    for tile in sweep(start, end, TILE, disable_licm=True):
        places = rows_from(tile, end, TILE)
        read = Rows(tl.minimum(places.numbers, end - 1), None)  # the surplus is never stored
        rows = read if stage.source.ids is None else look_up(stage.source.ids, read, limit)
        if stage.users is not None:
            user_places = Rows(read.numbers // sizes.columns, None)
            users = look_up(stage.users.ids, user_places, sizes.num_users)
        for first in range(0, STAGE.out.width, STAGE.out.block):
            total = zeros(TILE, STAGE.out.block)
            if stage.users is not None:
                total = add_product(
                    total, stage.users.matrix, users, stage.weights, first, STAGE.users, PLAN
                )
            total = add_product(total, stage.source.matrix, rows, stage.weights, first, STAGE, PLAN)
            total = finished(total, stage, read, first, limit, STAGE, PLAN)
            store_rows(stage.out, STAGE.out, places, total, first)


@triton.jit(do_not_specialize=[*SIZES, "share"])
def stage_kernel(
    stage: tl.tuple,
    size: tl.int32,
    columns: tl.int32,
    num_users: tl.int32,
    num_items: tl.int32,
    share: tl.int32,  # users for each program
    STAGE: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program makes all columns of its rows, so that it fetches them only once."""
    sizes, start = Sizes(size, columns, num_users, num_items), tl.program_id(0) * share
    run_stage(stage, sizes, start, tl.minimum(start + share, size), STAGE, PLAN, TILE)


@triton.jit(do_not_specialize=["count", "limit"])
def weight_gradient_kernel(
    shares: tl.tensor,  # `Partials.layers`; each share takes every so many tiles of rows
    deltas: tl.tensor,
    source: tl.tuple,
    count: tl.int32,
    limit: tl.int32,
    SOURCE: tl.constexpr,
    LAYER: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # The share is the slowest axis, so that programs which read the same rows run together.
    first_input = tl.program_id(0) * SOURCE.block
    first_output = tl.program_id(1) * LAYER.outputs.block
    total, bias = zeros(LAYER.outputs.block, SOURCE.block), zeros(TILE, LAYER.outputs.block)
    for tile in sweep(tl.program_id(2) * TILE, count, tl.num_programs(2) * TILE):
        places = rows_from(tile, count, TILE)
        delta = load_operand(deltas, LAYER.outputs.scratch, places, first_output)
        rows = places if source.ids is None else look_up(source.ids, places, limit)
        x = load_operand(source.matrix, SOURCE, rows, first_input)
        total = dot(tl.trans(delta), x, PLAN.precision, total)
        bias += delta.to(tl.float32)

    share = shares + tl.program_id(2).to(tl.int64) * PLAN.layers_stride
    pointers, mask = locate_weights(share, LAYER, first_output, first_input)
    tl.store(pointers, total, mask)
    if HAS_BIAS and first_input == 0:
        store_column_sums(share, LAYER.outputs, bias, first_output)


def launch_stage(stage: Stage, sizes: Sizes, plan: Plan, tiles: tiling.Tiling) -> None:
    share = max(1, tiles.rows // sizes.columns) if stage.shape.is_per_pair else tiles.rows
    programs, arguments = -(-sizes.size // share), (stage.tensors, *sizes, share)
    launch(stage_kernel, programs, *arguments, STAGE=stage.shape, PLAN=plan, tiles=tiles)


def input_span(plan: Plan, index: int) -> Span:
    """How the inputs of one of `Plan.maps` lie: in a table, or in the activations before."""
    return (plan.user.mlp, plan.item.mlp)[index] if index < 2 else plan.maps[index].inputs.scratch


def store_weight_gradient(
    shares: Tensor, deltas: Tensor, source: RowSource, index: int, plan: Plan
) -> None:
    """Store each share of the gradient of one of `Plan.maps`. The users' half has the bias."""
    layer = plan.maps[index]
    tiles = tiling.of_weight_gradient(plan.precision, len(deltas), layer)
    launch(
        weight_gradient_kernel,
        (layer.inputs.chunks, layer.outputs.chunks, len(shares)),
        *(shares, deltas, source, len(deltas), len(source.matrix)),
        SOURCE=input_span(plan, index),
        LAYER=layer,
        HAS_BIAS=index != 1,
        PLAN=plan,
        tiles=tiles,
    )
