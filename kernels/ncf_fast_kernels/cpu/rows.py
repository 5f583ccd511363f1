"""Table rows into a tile, and their gradients out of it. Cosine and l2 both act here.

Under cosine the tile holds u = x / |x|, so d x = (d u - (d u . u) u) / |x|. A row x whose l2
weight is w adds l2 w |x|^2 to the loss, and 2 l2 w x to its gradient.
"""

from typing import NamedTuple

import numpy as np

from ..architecture import COSINE_EPS
from . import simd
from .jit import helper, inlined
from .matrix import Matrix, RawRows, at, dot, load, prefetch_row, read_row, store, whole_vectors
from .network import Network
from .simd import LANES, int64, single
from .workspace import GatheredRows

PREFETCH_DISTANCE = 16


class RawTable(NamedTuple):
    """A `Table`, by address."""

    mlp: RawRows
    gmf: RawRows


class Sink(NamedTuple):
    """Where row gradients go: one row per position, or summed by id as `slots.assign` says."""

    rows: Matrix = Matrix(0, 0)
    slots: int = 0


class Multiples(NamedTuple):
    """GMF gradients as multiples of some rows, each of which serves `uses` positions in turn."""

    rows: Matrix
    uses: int
    scales: int  # one for each position; 0 if all are 1


@helper
def _gather_part(out: Matrix, table: RawRows, ids_address: int, count: int, known: int) -> None:
    ids = simd.int64s(ids_address)
    for row in range(count):
        if row + PREFETCH_DISTANCE < known:
            prefetch_row(table, ids[row + PREFETCH_DISTANCE])
        read_row(at(out, row, 0), table, ids[row])


@helper
def gather(
    net: Network, side: GatheredRows, table: RawTable, ids: int, count: int, known: int
) -> None:
    """Read the rows of the first `count` ids, and prefetch those of the `known` ids after them."""
    if net.mlp_dim:
        _gather_part(side.mlp, table.mlp, ids, count, known)
    if net.factors:
        _gather_part(side.gmf, table.gmf, ids, count, known)
    if net.cosine:
        norms = simd.floats(side.norms)
        for row in range(count):
            length = np.sqrt(dot(side.gmf, row, side.gmf, row, net.factors))
            norms[row] = max(length, np.float32(COSINE_EPS))
        for row in range(count):  # apart, so that no row waits for its own square root
            scale = np.float32(1) / norms[row]
            for column in range(0, net.factors, LANES):
                store(side.gmf, row, column, load(side.gmf, row, column) * scale)


@helper
def squared_norms(net: Network, side: GatheredRows, count: int) -> float:
    """The sum of |row|^2, each times its `l2_weights`."""
    l2_weights = simd.floats(side.l2_weights)
    norms = simd.floats(side.norms)
    squares = simd.splat(0)
    for row in range(count):
        square = simd.splat(0)
        for column in range(0, net.factors, LANES):
            square += load(side.gmf, row, column) * load(side.gmf, row, column)
        if net.cosine:
            square *= norms[row] * norms[row]
        for column in range(0, net.mlp_dim, LANES):
            square += load(side.mlp, row, column) * load(side.mlp, row, column)
        squares += square * l2_weights[row]
    return simd.total(squares)


@inlined
def _put(
    target: int, width: int, adding: int, gradient: int, scale: float, values: int, decay: float
) -> None:
    """Write scale * gradient + decay * values to a row's part, or add it."""
    whole = whole_vectors(width)
    for offset in range(0, 4 * whole, 4 * LANES):
        value = scale * simd.load_all(gradient + offset) + decay * simd.load_all(values + offset)
        simd.store_all(target + offset, value + simd.load_all(target + offset) if adding else value)
    if whole < width:
        offset, rest = 4 * whole, width - whole
        value = scale * simd.load_all(gradient + offset) + decay * simd.load_all(values + offset)
        if adding:
            value += simd.load_first(target + offset, rest)
        simd.store_first(target + offset, rest, value)


@inlined
def own_gradients(side: GatheredRows) -> Multiples:
    return Multiples(side.gmf_gradient, int64(1), int64(0))


@helper
def emit_gradients(
    net: Network,
    side: GatheredRows,
    of_gmf: Multiples,
    out: Sink,
    first: int,
    count: int,
    l2: float,
) -> None:
    """Write the tile's gradient rows as those of the batch's positions from `first` on."""
    l2_weights = simd.floats(side.l2_weights)
    norms = simd.floats(side.norms)
    slots = simd.int32s(out.slots)
    source, uses = 0, 0
    for row in range(count):
        slot = slots[first + row] if out.slots else 2 * (first + row)
        target = at(out.rows, slot >> 1, 0)
        adding = slot & 1
        decay = np.float32(2 * l2) * l2_weights[row]
        gradient, values = at(side.mlp_gradient, row, 0), at(side.mlp, row, 0)
        _put(target, net.mlp_dim, adding, gradient, single(1), values, decay)
        scale = simd.floats(of_gmf.scales)[row] if of_gmf.scales else single(1)
        if net.cosine:  # scaling to unit length removes the gradient's part along the row
            scale /= norms[row]
            along = dot(of_gmf.rows, source, side.gmf, row, net.factors)
            decay = decay * norms[row] - along * scale
        gradient, values = at(of_gmf.rows, source, 0), at(side.gmf, row, 0)
        _put(target + 4 * net.mlp_dim, net.factors, adding, gradient, scale, values, decay)
        uses += 1
        if uses == of_gmf.uses:
            source, uses = source + 1, 0
