"""The fused pass: gather, GMF, tower, loss and backward, one cache-sized tile after another."""

from typing import NamedTuple

from . import gmf, losses, rows, simd, tower
from .jit import helper, kernel
from .losses import SCORES, RawObjective
from .matrix import Matrix, clear, copy, transpose
from .network import exchange, output_in, pack
from .norms import Extras
from .rows import Multiples, RawTable, Sink, own_gradients
from .simd import int64
from .workspace import Workspace


class RawInputs(NamedTuple):
    """A model and a batch, by address."""

    user_table: RawTable
    item_table: RawTable
    head: int
    users: int
    items: int
    columns: int
    shared: int
    shared_count: int
    seed: int


class RawOutputs(NamedTuple):
    """`shared_rows` and `head` receive sums over the users of one call."""

    scores: int = 0  # or under softmax, if it is given, each user's term
    user_rows: Sink = Sink()
    item_rows: Sink = Sink()
    shared_rows: Sink = Sink()
    head: int = 0
    statistics: int = 0
    gradients: bool = False


@helper
def forward(
    ws: Workspace, inputs: RawInputs, extras: Extras, first: int, users: int, last: int
) -> None:
    net, columns = ws.net, inputs.columns
    rows.gather(net, ws.users, inputs.user_table, inputs.users + 8 * first, users, last - first)
    items = inputs.items + 8 * first * columns
    known = (last - first) * columns  # ids beyond the tile are prefetched
    rows.gather(net, ws.items, inputs.item_table, items, users * columns, known)
    if net.factors:
        gmf.forward(ws, users, columns, inputs.shared_count)
    else:
        clear(ws.scores, users * columns)
    if net.num_projections:
        tower.forward(ws, ws.norms, users, columns, first * columns, extras)


@helper
def backward(
    ws: Workspace,
    inputs: RawInputs,
    extras: Extras,
    out: RawOutputs,
    first: int,
    users: int,
    l2: float,
) -> None:
    net, columns = ws.net, inputs.columns
    gmf.backward(ws, users, columns, inputs.shared_count)
    if net.num_projections:
        tower.backward(ws, ws.norms, users, columns, first * columns, extras)
    rows.emit_gradients(net, ws.users, own_gradients(ws.users), out.user_rows, first, users, l2)
    of_gmf = Multiples(ws.weighted_users, columns, ws.d_scores)
    rows.emit_gradients(net, ws.items, of_gmf, out.item_rows, first * columns, users * columns, l2)


@kernel
def run(
    ws: Workspace,
    inputs: RawInputs,
    objective: RawObjective,
    out: RawOutputs,
    start: int,
    stop: int,
) -> float:
    """The loss of the batch's users from `start` up to `stop`."""
    flags = simd.flush_denormals(simd.FLUSH)
    net, columns, shared = ws.net, inputs.columns, inputs.shared_count
    extras = Extras(inputs.head, out.head, out.statistics, inputs.seed)
    pack(net, ws.weights, inputs.head)
    clear(ws.head_gradient, net.packed_size)
    rows.gather(net, ws.shared, inputs.item_table, inputs.shared, shared, shared)
    transpose(ws.shared_transposed, ws.shared.gmf, shared, net.factors)
    clear(ws.shared.gmf_gradient.address, shared * ws.shared.gmf_gradient.stride // 4)
    clear(ws.shared_offsets.address, shared)
    losses.correct(ws.shared_offsets.address, inputs.shared, shared, objective)
    losses.chain_shared(ws, inputs.shared, shared)
    bias = simd.floats(output_in(ws.weights.packed, net).bias.address)[0]

    loss = 0.0
    bias_gradient = 0.0
    shared_l2_weight = 0.0  # every term reads every shared negative
    for first in range(start, stop, ws.tile_users):
        users = min(ws.tile_users, stop - first)
        pairs, items = users * columns, inputs.items + 8 * first * columns
        forward(ws, inputs, extras, first, users, stop)
        if not objective.is_ranking:
            losses.shift(ws.scores, pairs, bias)
        if objective.kind == SCORES:
            copy(Matrix(out.scores + 4 * first * columns, 0), Matrix(ws.scores, 0), 1, pairs)
            continue
        losses.correct(ws.scores, items, pairs, objective)
        if shared or objective.masks_columns:
            for user in range(users):
                losses.mask(ws, user, items, columns, inputs.shared, shared)
        loss += losses.tile_loss(ws, objective, first, users, columns, shared)
        if out.scores:
            copy(Matrix(out.scores + 4 * first, 0), Matrix(ws.margins, 0), 1, users)
        if not objective.is_ranking:
            for pair in range(pairs):
                bias_gradient += simd.floats(ws.d_scores)[pair]
        if shared:
            for user in range(users):
                shared_l2_weight += simd.floats(ws.users.l2_weights)[user]
        if objective.l2:
            loss += objective.l2 * rows.squared_norms(net, ws.users, users)
            loss += objective.l2 * rows.squared_norms(net, ws.items, pairs)
        if out.gradients:
            backward(ws, inputs, extras, out, first, users, objective.l2)

    for row in range(shared):
        simd.floats(ws.shared.l2_weights)[row] = shared_l2_weight
    loss += objective.l2 * rows.squared_norms(net, ws.shared, shared)
    if out.gradients:
        of_gmf = own_gradients(ws.shared)
        rows.emit_gradients(net, ws.shared, of_gmf, out.shared_rows, int64(0), shared, objective.l2)
        simd.floats(output_in(ws.head_gradient, net).bias.address)[0] = bias_gradient
        exchange(net, ws.head_gradient, out.head, False)
    simd.flush_denormals(flags)
    return loss
