"""A narrow tower on a tile of pairs, wholly in registers.

Layer 1 is the sum of a user's half and an item's half, so `PLAN.maps` has one map more than there
are layers. With `a = gate(W x + b)`, and `delta` the gradient at the gate's input,

    d_W = delta^T x,    d_b = the sum of delta over pairs,    d_x = delta W

All of a user's pairs share the user's half, so its deltas are summed over the columns first.
"""

from typing import NamedTuple

import triton.language as tl

from .blocks import (
    Rows,
    dot,
    in_operand_order,
    load_vector,
    load_weights,
    locate_weights,
    store_column_sums,
    zeros,
)
from .formulas import drop, relu, through_gate
from .launch import inline

USER_HALF = tl.constexpr(0)
ITEM_HALF = tl.constexpr(1)


class Operands(NamedTuple):
    """Each map's weights, as the right operand of each direction."""

    forward: tl.tuple  # [inputs, outputs]
    backward: tl.tuple  # [outputs, inputs]


class Sums(NamedTuple):
    """The gradient of the tower's weights so far. Vectors are yet to be summed over their rows."""

    weights: tl.tuple  # [outputs, inputs] for each map
    biases: tl.tuple  # [tile, outputs] for each layer after the first
    first_bias: tl.tensor
    output: tl.tensor  # [tile, the last layer's outputs]


@inline
def ordered(x: tl.tensor, IS_STAGED: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """Only staged weights are reordered, since that costs more than it saves on one use."""
    if IS_STAGED and PLAN.precision == "tf32":
        x = in_operand_order(x)
    return x


@inline
def stage_weights(head: tl.tensor, PLAN: tl.constexpr) -> Operands:
    """Load each map once, for a program's whole life. The compiler keeps them in shared memory."""
    forward: tl.tuple = ()
    backward: tl.tuple = ()
    for index in tl.static_range(PLAN.depth + 1):
        weights = load_weights(head, PLAN.maps[index])
        # The halves read gathered rows, which are no product and so stay in the plain order.
        forward += (tl.trans(weights if index <= ITEM_HALF else ordered(weights, True, PLAN)),)
        backward += (tl.trans(ordered(tl.trans(weights), True, PLAN)),)
    return Operands(forward, backward)


@inline
def times_transposed(
    x: tl.tensor,
    total: tl.tensor,
    staged: Operands,
    head: tl.tensor,
    INDEX: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """total + x W^T."""
    if staged is None:
        weights = tl.trans(load_weights(head, PLAN.maps[INDEX]))
    else:
        weights = staged.forward[INDEX]
    if INDEX > ITEM_HALF:
        x = ordered(x, staged is not None, PLAN)
    return dot(x, weights, PLAN.precision, total)


@inline
def affine(
    x: tl.tensor, staged: Operands, head: tl.tensor, INDEX: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    product = times_transposed(x, None, staged, head, INDEX, PLAN)
    return product + load_vector(head, PLAN.maps[INDEX].outputs)


@inline
def back_through(
    delta: tl.tensor, staged: Operands, head: tl.tensor, INDEX: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """delta W."""
    weights = load_weights(head, PLAN.maps[INDEX]) if staged is None else staged.backward[INDEX]
    return dot(ordered(delta, staged is not None, PLAN), weights, PLAN.precision)


@inline
def activations_of(
    item_rows: tl.tensor,
    user_half: tl.tensor,
    pairs: Rows,
    staged: Operands,
    inputs: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tuple:
    x = relu(times_transposed(item_rows, user_half, staged, inputs.head, ITEM_HALF, PLAN))
    x = drop(x, inputs.batch.seed, pairs, 0, PLAN)
    activations: tl.tuple = (x,)
    for index in tl.static_range(2, PLAN.depth + 1):
        x = relu(affine(x, staged, inputs.head, index, PLAN))
        x = drop(x, inputs.batch.seed, pairs, PLAN.maps[index].first_unit, PLAN)
        activations += (x,)
    return activations


@inline
def no_sums(TILE: tl.constexpr, PLAN: tl.constexpr) -> Sums:
    weights: tl.tuple = ()
    biases: tl.tuple = ()
    for index in tl.static_range(PLAN.depth + 1):
        weights += (zeros(PLAN.maps[index].outputs.block, PLAN.maps[index].inputs.block),)
        if index > ITEM_HALF:
            biases += (zeros(TILE, PLAN.maps[index].outputs.block),)
    first_bias = zeros(TILE, PLAN.maps[0].outputs.block)
    return Sums(weights, biases, first_bias, zeros(TILE, PLAN.tower_output.block))


@inline
def add_outer(total: tl.tensor, delta: tl.tensor, x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """total + delta^T x."""
    # Always true. Triton gives each warp 16 rows of every dot in a chain, which suits the tile's
    # pairs but would copy this small product into all warps. A branch takes it out of the chain.
    if tl.num_programs(0) > 0:
        total = dot(tl.trans(delta), x, PLAN.precision, total)
    return total


@inline
def backward_to_first_layer(
    sums: Sums,
    d_score: tl.tensor,
    item_rows: tl.tensor,
    activations: tl.tuple,
    staged: Operands,
    head: tl.tensor,
    PLAN: tl.constexpr,
) -> tuple[Sums, tl.tensor]:
    """Add one column's share to all sums but those of the user's half, and give layer 1's delta."""
    last = activations[PLAN.depth - 1]
    output = sums.output + d_score[:, None] * last
    delta = through_gate(d_score[:, None] * load_vector(head, PLAN.tower_output), last, PLAN)
    weights: tl.tuple = ()
    biases: tl.tuple = ()
    for below in tl.static_range(PLAN.depth - 2, -1, -1):  # the layer that map `below + 2` reads
        x = activations[below]
        weights = (add_outer(sums.weights[below + 2], delta, x, PLAN),) + weights  # noqa: RUF005
        biases = (sums.biases[below] + delta,) + biases  # noqa: RUF005
        delta = through_gate(back_through(delta, staged, head, below + 2, PLAN), x, PLAN)
    halves = sums.weights[USER_HALF], add_outer(sums.weights[ITEM_HALF], delta, item_rows, PLAN)
    return Sums(halves + weights, biases, sums.first_bias, output), delta


@inline
def add_user_half(sums: Sums, deltas: tl.tensor, user_rows: tl.tensor, PLAN: tl.constexpr) -> Sums:
    weights: tl.tuple = (add_outer(sums.weights[USER_HALF], deltas, user_rows, PLAN),)
    for index in tl.static_range(1, PLAN.depth + 1):
        weights += (sums.weights[index],)
    return Sums(weights, sums.biases, sums.first_bias + deltas, sums.output)


@inline
def store_layer_sums(share: tl.tensor, sums: Sums, PLAN: tl.constexpr) -> None:
    store_column_sums(share, PLAN.maps[0].outputs, sums.first_bias)
    for index in tl.static_range(PLAN.depth + 1):
        pointers, mask = locate_weights(share, PLAN.maps[index], 0, 0)
        tl.store(pointers, sums.weights[index], mask)
        if index > ITEM_HALF:
            store_column_sums(share, PLAN.maps[index].outputs, sums.biases[index - 2])
