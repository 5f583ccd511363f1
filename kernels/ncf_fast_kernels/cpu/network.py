"""A model as the kernels see it: run-time widths, so that one compile serves every shape.

The tower is a list of projections: the first layer's user half (with its bias), its item half, and
then the other layers. The flat head is copied into padded form before use, and its gradient is
summed in that same form.
"""

from typing import NamedTuple

import numpy as np

from ..architecture import Architecture
from ..counter import drop_threshold
from . import simd
from .jit import helper, inlined
from .matrix import Arena, Matrix, copy, padded, round_up, transpose
from .simd import BLOCK_ROWS

USER_HALF, ITEM_HALF = 0, 1


class Projection(NamedTuple):
    inputs: int
    outputs: int
    first_unit: int
    head_weight: int  # offsets into the flat head
    head_stride: int
    head_bias: int  # -1 for the item half
    packed: int  # offset of its bias row and then its weights, in the padded form
    transposed: int
    first_column: int  # padded outputs of the projections before it


class Network(NamedTuple):
    factors: int
    mlp_dim: int
    last_width: int
    cosine: bool
    drop_threshold: int
    keep_scale: float
    projections: int  # address of the list
    num_projections: int
    head_output: int  # offset of the output weights in the flat head; -1 for MF
    packed_output: int  # and in the padded form: the tower's, GMF's, the bias
    packed_size: int
    transposed_size: int
    columns: int  # padded outputs of all projections


class PackedWeights(NamedTuple):
    packed: int
    transposed: int  # every weight matrix again, as [inputs, outputs]


class OutputLayer(NamedTuple):
    tower: Matrix  # the weights that read the tower's last layer
    gmf: Matrix  # those that read the GMF product
    bias: Matrix


def describe(architecture: Architecture, arena: Arena) -> Network:
    projections = []
    packed = transposed = columns = 0
    for index, layer in enumerate(architecture.layers):
        inputs, outputs = layer.inputs if index else architecture.mlp_dim, layer.outputs
        for weight in range(layer.weight, layer.weight + layer.inputs, inputs):  # or two halves
            in_head = weight, layer.inputs, layer.bias if weight == layer.weight else -1
            places = packed, transposed, columns
            projections.append(Projection(inputs, outputs, layer.first_unit, *in_head, *places))
            packed += padded(outputs) + round_up(outputs, BLOCK_ROWS) * padded(inputs)
            transposed += inputs * padded(outputs)
            columns += padded(outputs)
    table = np.array(projections, np.int64)
    arena.blocks.append(table)
    last_width = architecture.hidden[-1] if projections else 0
    return Network(
        factors=architecture.factors,
        mlp_dim=architecture.mlp_dim,
        last_width=last_width,
        cosine=architecture.cosine,
        drop_threshold=drop_threshold(architecture.dropout),
        keep_scale=1 / (1 - architecture.dropout),
        projections=table.ctypes.data,
        num_projections=len(projections),
        head_output=architecture.tower_output if architecture.has_output else -1,
        packed_output=packed,
        packed_size=packed + padded(last_width) + padded(architecture.factors) + padded(1),
        transposed_size=transposed,
        columns=columns,
    )


@inlined
def has_output(net: Network) -> bool:
    return net.head_output >= 0


@inlined
def projection(net: Network, index: int) -> Projection:
    f = simd.int64s(net.projections + 9 * 8 * index)
    return Projection(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8])


@inlined
def bias_in(packed: int, layer: Projection) -> Matrix:
    return Matrix(packed + 4 * layer.packed, 0)


@inlined
def weight_in(packed: int, layer: Projection) -> Matrix:
    return Matrix(packed + 4 * (layer.packed + padded(layer.outputs)), 4 * padded(layer.inputs))


@inlined
def transposed_weight(weights: PackedWeights, layer: Projection) -> Matrix:
    return Matrix(weights.transposed + 4 * layer.transposed, 4 * padded(layer.outputs))


@inlined
def output_in(packed: int, net: Network) -> OutputLayer:
    tower = packed + 4 * net.packed_output
    gmf = tower + 4 * padded(net.last_width)
    bias = gmf + 4 * padded(net.factors)
    return OutputLayer(Matrix(tower, 0), Matrix(gmf, 0), Matrix(bias, 0))


@helper
def _move(padded_form: Matrix, flat: Matrix, rows: int, width: int, packing: bool) -> None:
    out, source = (padded_form, flat) if packing else (flat, padded_form)
    copy(out, source, rows, width)


@helper
def exchange(net: Network, packed: int, head: int, packing: bool) -> None:
    """Copy a flat head into the padded form, or back."""
    for index in range(net.num_projections):
        layer = projection(net, index)
        weight = Matrix(head + 4 * layer.head_weight, 4 * layer.head_stride)
        _move(weight_in(packed, layer), weight, layer.outputs, layer.inputs, packing)
        if layer.head_bias >= 0:
            bias = Matrix(head + 4 * layer.head_bias, 0)
            _move(bias_in(packed, layer), bias, 1, layer.outputs, packing)
    if has_output(net):
        offset, widths = net.head_output, (net.last_width, net.factors, 1)
        for index, part in enumerate(output_in(packed, net)):
            _move(part, Matrix(head + 4 * offset, 0), 1, widths[index], packing)
            offset += widths[index]


@helper
def pack(net: Network, weights: PackedWeights, head: int) -> None:
    exchange(net, weights.packed, head, True)
    for index in range(net.num_projections):
        layer = projection(net, index)
        weight = weight_in(weights.packed, layer)
        transpose(transposed_weight(weights, layer), weight, layer.outputs, layer.inputs)
    if not has_output(net):
        ones = simd.floats(output_in(weights.packed, net).gmf.address)
        for factor in range(net.factors):
            ones[factor] = 1
