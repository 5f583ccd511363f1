"""The concat-MLP on one tile, forward and backward. The user's half is done once per user.

A layer is y = dropout(relu(z)) with z = x W^T + b, and its delta is d loss / d z. So

    delta = d y * keep_scale where y > 0, and 0 elsewhere
    d W  += delta^T x        d b += the column sums of delta        d x = delta W

For the last layer d y = d_score h, and d h is the sum of d_score y. The first layer's z is the
user's half plus the item's half, so the user's delta is the sum of the deltas of the user's pairs.
Any BatchNorm comes between the ReLU and the dropout, and `norms` has its formulas.
"""

import numpy as np

from . import norms as batch_norm
from . import simd
from .elementary import random_bits, relu, row_key
from .jit import helper
from .matrix import Matrix, add, add_transposed_product, at, dot, load, multiply, store
from .network import (
    ITEM_HALF,
    USER_HALF,
    Projection,
    bias_in,
    output_in,
    projection,
    transposed_weight,
    weight_in,
)
from .norms import Extras
from .simd import LANES
from .workspace import Norms, Workspace, outputs_in


@helper
def project(ws: Workspace, layer: Projection, inputs: Matrix, rows: int) -> Matrix:
    out = outputs_in(ws.activations, ws, layer)
    bias, weight = bias_in(ws.weights.packed, layer), transposed_weight(ws.weights, layer)
    multiply(out, bias, inputs, weight, rows, layer.inputs, layer.outputs)
    return out


@helper
def drop(ws: Workspace, layer: Projection, x: Matrix, pairs: int, first: int, seed: int) -> None:
    scale = np.float32(ws.net.keep_scale)
    for pair in range(pairs):
        key, units = row_key(seed, first + pair), simd.floats(at(x, pair, 0))
        for unit in range(layer.outputs):
            kept = random_bits(key, layer.first_unit + unit) >> 8 >= ws.net.drop_threshold
            units[unit] *= scale if kept else np.float32(0)


@helper
def forward(
    ws: Workspace, norms: Norms | None, users: int, columns: int, first_pair: int, extras: Extras
) -> None:
    """scores += h . tower([p; q])."""
    net, pairs = ws.net, users * columns
    layer = projection(net, ITEM_HALF)
    user_half = project(ws, projection(net, USER_HALF), ws.users.mlp, users)
    x = project(ws, layer, ws.items.mlp, pairs)
    for unit in range(0, layer.outputs, LANES):
        for user in range(users):
            half = load(user_half, user, unit)
            for pair in range(user * columns, (user + 1) * columns):
                store(x, pair, unit, relu(load(x, pair, unit) + half))
    for index in range(ITEM_HALF, net.num_projections):
        layer = projection(net, index)
        if index > ITEM_HALF:
            x = project(ws, layer, x, pairs)
            for address in range(x.address, at(x, pairs, 0), 4 * LANES):
                # Without the sum, LLVM stores only the zeros, under a mask, which is slow on AMD.
                simd.store_all(address, relu(simd.load_all(address)) + 0)
        if norms is not None:
            batch_norm.forward(ws, norms, index, pairs, extras)
        if net.drop_threshold:
            drop(ws, layer, x, pairs, first_pair, extras.seed)
    h, scores = output_in(ws.weights.packed, net).tower, simd.floats(ws.scores)
    for pair in range(pairs):
        scores[pair] += dot(x, pair, h, 0, net.last_width)


@helper
def project_back(ws: Workspace, layer: Projection, inputs: Matrix, out: Matrix, rows: int) -> None:
    """From a projection's deltas: add its weights' gradients, and write its inputs' to `out`."""
    delta = outputs_in(ws.deltas, ws, layer)
    weight_gradient = weight_in(ws.head_gradient, layer)
    add_transposed_product(weight_gradient, delta, inputs, layer.outputs, rows, layer.inputs)
    if layer.head_bias >= 0:
        for unit in range(0, layer.outputs, LANES):
            column_sum = simd.splat(0)
            for row in range(rows):
                column_sum += load(delta, row, unit)
            add(bias_in(ws.head_gradient, layer), 0, unit, column_sum)
    weight = weight_in(ws.weights.packed, layer)
    multiply(out, ws.zeros, delta, weight, rows, layer.outputs, layer.inputs)


@helper
def backward(
    ws: Workspace, norms: Norms | None, users: int, columns: int, first_pair: int, extras: Extras
) -> None:
    """From `ws.d_scores` to the gradients of the MLP parts and of the tower's weights."""
    net = ws.net
    pairs = users * columns
    d_scores = simd.floats(ws.d_scores)
    layer = projection(net, net.num_projections - 1)
    x, delta = outputs_in(ws.activations, ws, layer), outputs_in(ws.deltas, ws, layer)
    for unit in range(0, net.last_width, LANES):
        h = load(output_in(ws.weights.packed, net).tower, 0, unit)
        d_h = simd.splat(0)
        for pair in range(pairs):
            d_h += load(x, pair, unit) * d_scores[pair]
            store(delta, pair, unit, h * d_scores[pair])
        add(output_in(ws.head_gradient, net).tower, 0, unit, d_h)

    for index in range(net.num_projections - 1, USER_HALF, -1):
        layer = projection(net, index)
        # `delta` holds the layer's d y so far.
        if norms is None:  # a unit passes gradient if it is positive: ReLU and dropout both zero it
            for offset in range(0, pairs * x.stride // 4, LANES):
                passed = load(delta, 0, offset) * net.keep_scale
                store(delta, 0, offset, simd.if_less(0, load(x, 0, offset), passed, 0))
        else:
            if net.drop_threshold:
                drop(ws, layer, delta, pairs, first_pair, extras.seed)
            batch_norm.backward(ws, norms, index, pairs, extras)
        if index > ITEM_HALF:
            below = projection(net, index - 1)
            x, delta = outputs_in(ws.activations, ws, below), outputs_in(ws.deltas, ws, below)
            project_back(ws, layer, x, delta, pairs)

    user_half = projection(net, USER_HALF)
    user_delta = outputs_in(ws.deltas, ws, user_half)
    for unit in range(0, user_half.outputs, LANES):
        for user in range(users):
            summed = simd.splat(0)
            for pair in range(user * columns, (user + 1) * columns):
                summed += load(delta, pair, unit)
            store(user_delta, user, unit, summed)
    project_back(ws, projection(net, ITEM_HALF), ws.items.mlp, ws.items.mlp_gradient, pairs)
    project_back(ws, user_half, ws.users.mlp, ws.users.mlp_gradient, users)
