"""The fused pass: gather, GMF, tower, loss and backward, one cache-sized tile after another."""

from typing import NamedTuple

from ..contract import Table
from . import gmf, losses, rows, simd, tower
from .jit import helper, kernel
from .losses import BPR, SCORES, SOFTMAX, Goal
from .matrix import Matrix, Rows, clear, copy, rows_of, transpose
from .network import exchange, output_in, pack
from .rows import Sink
from .workspace import Workspace


class Job(NamedTuple):
    """A model and a batch, by address."""

    user_table: tuple[Rows, Rows]
    item_table: tuple[Rows, Rows]
    head: int
    users: int
    items: int
    columns: int
    shared: int
    shared_count: int
    seed: int


class Outputs(NamedTuple):
    """`shared_rows` and `head` receive sums over the users of one call."""

    scores: int = 0
    user_rows: Sink = Sink()
    item_rows: Sink = Sink()
    shared_rows: Sink = Sink()
    head: int = 0
    gradients: bool = False


def parts_of(table: Table) -> tuple[Rows, Rows]:
    return rows_of(table.mlp), rows_of(table.gmf)


@helper
def forward(ws: Workspace, job: Job, first: int, users: int, last: int) -> None:
    net, columns = ws.net, job.columns
    rows.gather(net, ws.users, job.user_table, job.users + 8 * first, users, last - first)
    items, known = job.items + 8 * first * columns, (last - first) * columns
    rows.gather(net, ws.items, job.item_table, items, users * columns, known)
    if net.factors:
        gmf.forward(ws, users, columns, job.shared_count)
    else:
        clear(ws.scores, users * columns)
    if net.num_projections:
        tower.forward(ws, users, columns, first * columns, job.seed)


@helper
def backward(ws: Workspace, job: Job, out: Outputs, first: int, users: int, l2: float) -> None:
    net, columns = ws.net, job.columns
    rows.prefetch_sink(out.item_rows, first * columns, users * columns)
    gmf.backward(ws, users, columns, job.shared_count)
    if net.num_projections:
        tower.backward(ws, users, columns)
    rows.emit_gradients(net, ws.users, out.user_rows, first, users, l2)
    rows.emit_gradients(net, ws.items, out.item_rows, first * columns, users * columns, l2)


@kernel
def run(ws: Workspace, job: Job, goal: Goal, out: Outputs, start: int, stop: int) -> float:
    """The loss of the batch's users from `start` up to `stop`."""
    flags = simd.flush_denormals(simd.FLUSH)
    net, columns, shared = ws.net, job.columns, job.shared_count
    pack(net, ws.weights, job.head)
    clear(ws.head_gradient, net.packed_size)
    rows.gather(net, ws.shared, job.item_table, job.shared, shared, shared)
    transpose(ws.shared_transposed, ws.shared.gmf, shared, net.factors)
    clear(ws.shared.gmf_gradient.address, shared * ws.shared.gmf_gradient.stride // 4)
    bias = simd.floats(output_in(ws.weights.packed, net)[2].address)[0]

    loss = bias_gradient = shared_reads = 0.0
    for first in range(start, stop, ws.tile_users):
        users = min(ws.tile_users, stop - first)
        pairs = users * columns
        forward(ws, job, first, users, stop)
        if goal.kind == BPR:
            loss += losses.bpr(ws, goal, first, users, columns)
        elif goal.kind == SOFTMAX:
            loss += losses.softmax(ws, goal, first, users, columns, shared)
            for user in range(users):
                shared_reads += simd.floats(ws.users.reads)[user]
        else:  # only here does the bias not cancel
            losses.shift(ws.scores, pairs, bias)
            if goal.kind == SCORES:
                copy(Matrix(out.scores + 4 * first * columns, 0), Matrix(ws.scores, 0), 1, pairs)
                continue
            loss += losses.pointwise(ws, goal, first, users, columns)
            for pair in range(pairs):
                bias_gradient += simd.floats(ws.slopes)[pair]
        if goal.l2:
            loss += goal.l2 * rows.squared_norms(net, ws.users, users)
            loss += goal.l2 * rows.squared_norms(net, ws.items, pairs)
        if out.gradients:
            backward(ws, job, out, first, users, goal.l2)

    for row in range(shared):
        simd.floats(ws.shared.reads)[row] = shared_reads
    loss += goal.l2 * rows.squared_norms(net, ws.shared, shared)
    if out.gradients:
        rows.emit_gradients(net, ws.shared, out.shared_rows, 0, shared, goal.l2)
        simd.floats(output_in(ws.head_gradient, net)[2].address)[0] = bias_gradient
        exchange(net, ws.head_gradient, out.head, False)
    simd.flush_denormals(flags)
    return loss
