"""BatchNorm after one layer's ReLU, on a tile that holds the whole batch of n pairs.

With c = x - mean and r = 1 / sqrt(variance + eps), the output is y = c r scale + shift. So

    d shift = the sum of d y                 d scale = r times the sum of c d y
    d x     = r scale (d y - d shift / n - c r d scale / n)
"""

from typing import NamedTuple

from ..architecture import BATCH_NORM_EPS
from . import simd
from .elementary import sqrt
from .jit import helper, inlined
from .matrix import Matrix, add, at, clear, corner, load, load_part, store, store_part
from .network import ITEM_HALF, USER_HALF, Network, Projection, projection
from .simd import LANES, Vector
from .workspace import Norms, Workspace, outputs_in

MEAN, INVERSE_DEVIATION, SUM, CENTRED_SUM = range(4)  # the rows of `Norms.moments`
CHUNK = 64  # rows that stay in the cache, and whose sum is made apart, which keeps its digits


class Extras(NamedTuple):
    """What BatchNorm and dropout need of a call, beside the tile."""

    head: int  # flat, like its gradient
    head_gradient: int
    statistics: int  # [2, units]
    seed: int


@inlined
def _moments(norms: Norms, layer: Projection) -> Matrix:
    return corner(norms.moments, 0, layer.first_column)


@inlined
def _scale_and_shift(net: Network, index: int, head: int) -> Matrix:
    """[2, outputs] of a flat head, where they follow the layer's bias."""
    layer = projection(net, USER_HALF if index == ITEM_HALF else index)
    return Matrix(head + 4 * (layer.head_bias + layer.outputs), 4 * layer.outputs)


@inlined
def _centred(x: Matrix, moments: Matrix, pair: int, unit: int) -> Vector:
    return load(x, pair, unit) - load(moments, MEAN, unit)


@helper
def _sum_columns(moments: Matrix, values: Matrix, x: Matrix, pairs: int, width: int) -> None:
    """The column sums of `values` and of `values * (x - mean)`, into those rows of `moments`."""
    clear(at(moments, SUM, 0), width)
    clear(at(moments, CENTRED_SUM, 0), width)
    for first in range(0, pairs, CHUNK):
        for unit in range(0, width, LANES):
            plain = simd.splat(0)
            centred = simd.splat(0)
            for pair in range(first, min(first + CHUNK, pairs)):
                plain += load(values, pair, unit)
                centred += load(values, pair, unit) * _centred(x, moments, pair, unit)
            add(moments, SUM, unit, plain)
            add(moments, CENTRED_SUM, unit, centred)


@helper
def forward(ws: Workspace, norms: Norms, index: int, pairs: int, extras: Extras) -> None:
    """Normalise a projection's activations in place. `norms.inputs` keeps what they were."""
    layer = projection(ws.net, index)
    width, moments = layer.outputs, _moments(norms, layer)
    y, x = outputs_in(ws.activations, ws, layer), outputs_in(norms.inputs, ws, layer)
    _sum_columns(moments, y, y, pairs, width)
    for unit in range(0, width, LANES):
        store(moments, MEAN, unit, load(moments, SUM, unit) / pairs)
    for pair in range(pairs):
        for unit in range(0, width, LANES):
            store(x, pair, unit, load(y, pair, unit))
            store(y, pair, unit, _centred(y, moments, pair, unit))

    _sum_columns(moments, y, x, pairs, width)
    statistics = Matrix(extras.statistics + 4 * layer.first_unit, 4 * norms.units)
    weights = _scale_and_shift(ws.net, index, extras.head)
    for unit in range(0, width, LANES):
        variance = load(moments, CENTRED_SUM, unit) / pairs
        store_part(at(statistics, 0, unit), width - unit, load(moments, MEAN, unit))
        store_part(at(statistics, 1, unit), width - unit, variance)
        store(moments, INVERSE_DEVIATION, unit, 1 / sqrt(variance + BATCH_NORM_EPS))
    for first in range(0, pairs, CHUNK):
        for unit in range(0, width, LANES):
            scale = load_part(at(weights, 0, unit), width - unit)
            shift = load_part(at(weights, 1, unit), width - unit)
            gain = scale * load(moments, INVERSE_DEVIATION, unit)
            for pair in range(first, min(first + CHUNK, pairs)):
                store(y, pair, unit, load(y, pair, unit) * gain + shift)


@helper
def backward(ws: Workspace, norms: Norms, index: int, pairs: int, extras: Extras) -> None:
    """Turn a projection's d y into its delta, through the norm and the ReLU before it."""
    layer = projection(ws.net, index)
    width, moments = layer.outputs, _moments(norms, layer)
    delta, x = outputs_in(ws.deltas, ws, layer), outputs_in(norms.inputs, ws, layer)
    weights = _scale_and_shift(ws.net, index, extras.head)
    gradients = _scale_and_shift(ws.net, index, extras.head_gradient)
    _sum_columns(moments, delta, x, pairs, width)
    for unit in range(0, width, LANES):
        d_scale = load(moments, CENTRED_SUM, unit) * load(moments, INVERSE_DEVIATION, unit)
        store_part(at(gradients, 0, unit), width - unit, d_scale)
        store_part(at(gradients, 1, unit), width - unit, load(moments, SUM, unit))
    for first in range(0, pairs, CHUNK):
        for unit in range(0, width, LANES):
            inverse = load(moments, INVERSE_DEVIATION, unit)
            gain = inverse * load_part(at(weights, 0, unit), width - unit)
            mean_d_y = load(moments, SUM, unit) / pairs
            slope = load(moments, CENTRED_SUM, unit) * inverse * inverse / pairs
            for pair in range(first, min(first + CHUNK, pairs)):
                along = slope * _centred(x, moments, pair, unit)
                d_x = gain * (load(delta, pair, unit) - mean_d_y - along)
                store(delta, pair, unit, simd.if_less(0, load(x, pair, unit), d_x, 0))
