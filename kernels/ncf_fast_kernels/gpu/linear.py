"""One layer at a time, at any width: tiled matmuls with the gather and the activation built in."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import tiling
from .blocks import (
    dot,
    load_ids,
    load_rows,
    load_vector,
    load_weights,
    locate_weights,
    store_rows,
    tile_rows,
    zeros,
)
from .formulas import drop, relu, through_gate
from .launch import inline, launch
from .plan import Dense, Plan, Span

ROUNDS = 4  # tiles in the weight gradient's inner loop, whose constant length lets it be pipelined


class Rows(NamedTuple):
    """A matrix, or with `ids` those rows of a table."""

    matrix: Tensor
    span: Span
    ids: Tensor | None = None
    fault: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self.matrix) if self.ids is None else self.ids.numel()

    @property
    def pointers(self) -> tuple[Tensor | None, ...]:
        return self.matrix, self.ids, self.fault


class Finish(NamedTuple):
    """What is applied to a product, in this order. What is None is compiled out."""

    addend: Tensor | None = None  # [users, outputs]: the user's half of layer 1
    seed: Tensor | None = None  # dropout
    gate: Tensor | None = None  # backward: the activations whose ReLU and dropout to undo


@inline
def source_rows(
    source: tl.tuple, rows: tl.tensor, live: tl.tensor, limit: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if source[1] is not None:
        rows, live = load_ids(source[1] + rows, live, limit, source[2])
    return rows, live


@triton.jit(do_not_specialize=["size", "limit", "columns"])
def linear_kernel(
    out: tl.tensor,
    source: tl.tuple,
    head: tl.tensor,
    finish: tl.tuple,
    size: tl.int64,
    limit: tl.int64,
    columns: tl.int32,
    OUT: tl.constexpr,
    SOURCE: tl.constexpr,
    LAYER: tl.constexpr,
    MODE: tl.constexpr,
    FIRST_UNIT: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, live = tile_rows(size, TILE)
    ids = source_rows(source, rows, live, limit)
    first = tl.program_id(1) * OUT.block
    total = zeros(TILE, OUT.block)
    for inner in range(0, SOURCE.width, SOURCE.block):
        if MODE == "backward":
            weights = load_weights(head, LAYER, inner, first)
        else:
            weights = tl.trans(load_weights(head, LAYER, first, inner))
        total = dot(load_rows(source[0], SOURCE, *ids, inner), weights, PLAN.precision, total)

    if finish.addend is not None:
        total += load_rows(finish.addend, OUT, rows // columns, live, first)
    elif MODE != "backward":
        total += load_vector(head, LAYER.outputs, first)
    if MODE == "relu":
        total = relu(total)
    if finish.seed is not None:
        total = drop(total, finish.seed, rows, FIRST_UNIT + first, PLAN)
    if finish.gate is not None:
        total = through_gate(total, load_rows(finish.gate, OUT, rows, live, first), PLAN)
    store_rows(out, OUT, rows, live, total, first)


@triton.jit(do_not_specialize=["size", "limit"])
def weight_gradient_kernel(
    partials: tl.tensor,  # [splits, replica_stride]; a split takes every so many spans of rows
    deltas: tl.tensor,
    source: tl.tuple,
    size: tl.int64,
    limit: tl.int64,
    DELTAS: tl.constexpr,
    SOURCE: tl.constexpr,
    LAYER: tl.constexpr,
    BIAS: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    # The split is the slowest axis, so that programs which read the same rows run together.
    first_input, first_output = tl.program_id(0) * SOURCE.block, tl.program_id(1) * DELTAS.block
    split = tl.program_id(2).to(tl.int64)
    total, bias = zeros(DELTAS.block, SOURCE.block), zeros(TILE, DELTAS.block)
    start = split * (TILE * ROUNDS)
    while start < size:
        for offset in range(0, TILE * ROUNDS, TILE):
            rows = start + offset + tl.arange(0, TILE)
            delta = load_rows(deltas, DELTAS, rows, rows < size, first_output)
            ids = source_rows(source, rows, rows < size, limit)
            x = load_rows(source[0], SOURCE, *ids, first_input)
            total = dot(tl.trans(delta), x, PLAN.precision, total)
            bias += delta
        start += tl.num_programs(2) * (TILE * ROUNDS)

    partial = partials + split * PLAN.replica_stride
    pointers, mask = locate_weights(partial, LAYER, first_output, first_input)
    tl.store(pointers, total, mask)
    if BIAS:
        units = first_output + tl.arange(0, DELTAS.block)
        mine = (units < DELTAS.width) & (first_input == 0)
        tl.store(partial + LAYER.outputs.start + units, tl.sum(bias, 0), mine)


@triton.jit(do_not_specialize=["size"])
def dropout_kernel(
    out: tl.tensor,
    x: tl.tensor,
    seed: tl.tensor,
    size: tl.int64,
    SPAN: tl.constexpr,
    FIRST_UNIT: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, live = tile_rows(size, TILE)
    first = tl.program_id(1) * SPAN.block
    kept = drop(load_rows(x, SPAN, rows, live, first), seed, rows, FIRST_UNIT + first, PLAN)
    store_rows(out, SPAN, rows, live, kept, first)


def linear(
    out: Rows,
    source: Rows,
    head: Tensor,
    layer: Dense,
    plan: Plan,
    mode: str,
    finish: Finish = Finish(),  # noqa: B008
    first_unit: int = 0,
) -> Rows:
    """Fill `out` with x W^T + b ("affine"), its ReLU ("relu"), or x W ("backward")."""
    size = source.size
    columns = 1 if finish.addend is None else size // len(finish.addend)
    tiles = tiling.layered(plan.precision, size, max(out.span.block, source.span.block))
    launch(
        linear_kernel,
        (tiles.programs(size), out.span.chunks),
        *(out.matrix, source.pointers, head, finish, size, len(source.matrix), columns),
        OUT=out.span,
        SOURCE=source.span,
        LAYER=layer,
        MODE=mode,
        FIRST_UNIT=first_unit,
        PLAN=plan,
        TILE=tiles.rows,
        num_warps=tiles.warps,
        num_stages=tiling.stages(plan.precision),
    )
    return out


def weight_gradient(
    partials: Tensor, deltas: Rows, source: Rows, layer: Dense, plan: Plan, *, bias: bool
) -> None:
    """Store each split's share of the layer's gradient. No atomics, so the bits repeat."""
    size = source.size
    tiles = tiling.layered(
        plan.precision, -(-size // ROUNDS), max(deltas.span.block, source.span.block)
    )
    launch(
        weight_gradient_kernel,
        (source.span.chunks, deltas.span.chunks, len(partials)),
        *(partials, deltas.matrix, source.pointers, size, len(source.matrix)),
        DELTAS=deltas.span,
        SOURCE=source.span,
        LAYER=layer,
        BIAS=bias,
        PLAN=plan,
        TILE=tiles.rows,
        ROUNDS=ROUNDS,
        num_warps=tiles.warps,
        num_stages=tiling.stages(plan.precision),
    )


def dropout(x: Rows, seed: Tensor, first_unit: int, plan: Plan) -> Rows:
    out = x._replace(matrix=x.matrix.new_empty(x.matrix.shape))
    tiles = tiling.streaming(x.size, x.span.block)
    launch(
        dropout_kernel,
        (tiles.programs(x.size), x.span.chunks),
        *(out.matrix, x.matrix, seed, x.size),
        SPAN=x.span,
        FIRST_UNIT=first_unit,
        PLAN=plan,
        TILE=tiles.rows,
        num_warps=tiles.warps,
    )
    return out
