"""One thread's scratch for one tile of users: small enough to stay in its cache."""

from typing import NamedTuple

from ..architecture import Architecture
from .jit import inlined
from .matrix import Arena, Matrix, padded, round_up
from .network import Network, PackedWeights, Projection, describe
from .simd import BLOCK_ROWS


class GatheredRows(NamedTuple):
    """Gathered rows, of users or of items, and what belongs to each."""

    mlp: Matrix
    gmf: Matrix  # of unit length under cosine
    mlp_gradient: Matrix
    gmf_gradient: Matrix
    norms: int  # of the GMF part, under cosine
    l2_weights: int  # the summed weight of the terms that read the row, for l2


class Norms(NamedTuple):
    """What BatchNorm keeps from the forward pass for the backward."""

    inputs: int  # laid out as the activations
    moments: Matrix  # a few rows, with a column for each of the projections' padded outputs
    units: int  # in the whole tower


class Workspace(NamedTuple):
    net: Network
    weights: PackedWeights
    head_gradient: int  # in padded form
    tile_users: int
    capacity: int  # pairs in a tile, in whole blocks
    users: GatheredRows
    items: GatheredRows
    shared: GatheredRows
    weighted_users: Matrix  # h * p
    shared_transposed: Matrix  # [factors, K]
    shared_offsets: Matrix  # one row of K, from which every user's shared scores start
    shared_scores: Matrix  # [users, K], then their gradients
    links: int  # int32 chains of the shared negatives: K first links, then each one's next
    activations: int
    deltas: int
    scores: int
    d_scores: int  # d loss / d score
    margins: int  # per term: its argument, then its derivative
    term_weights: int
    zeros: Matrix
    # Numba compiles for the type of this, and drops the branches that None rules out.
    norms: Norms | None


def tile_pairs(architecture: Architecture, shared: int) -> int:
    """Enough to pay for a tile's calls, and for a pass over any weights. Tuned on EPYCs."""
    if shared or architecture.head_size > 8192:
        return 48 if shared > 512 else 128  # so that the shared scores stay in the cache
    return 96 if architecture.hidden else 64


def new_workspace(
    architecture: Architecture, columns: int, shared: int, fewest: int
) -> tuple[Workspace, Arena]:
    arena = Arena()
    net = describe(architecture, arena)
    users = max(fewest, tile_pairs(architecture, shared) // max(columns, 1))
    if columns <= 32:
        users = round_up(users, BLOCK_ROWS)
    pairs = round_up(users * columns, BLOCK_ROWS)

    def side(rows: int) -> GatheredRows:
        mlp, gmf, mlp_gradient, gmf_gradient = (
            arena.matrix(rows, width) for width in (net.mlp_dim, net.factors) * 2
        )
        return GatheredRows(
            mlp, gmf, mlp_gradient, gmf_gradient, arena.floats(rows), arena.floats(rows)
        )

    norms = None
    if architecture.batch_norm:
        moments = arena.matrix(4, net.columns)
        norms = Norms(arena.floats(pairs * net.columns), moments, sum(architecture.hidden))
    widest = max(net.mlp_dim, net.factors, shared, *architecture.hidden)
    of_users = side(users)
    weighted_users = arena.matrix(users, net.factors) if architecture.has_output else of_users.gmf
    workspace = Workspace(
        net=net,
        weights=PackedWeights(arena.floats(net.packed_size), arena.floats(net.transposed_size)),
        head_gradient=arena.floats(net.packed_size),
        tile_users=users,
        capacity=pairs,
        users=of_users,
        items=side(pairs),
        shared=side(shared),
        weighted_users=weighted_users,
        shared_transposed=arena.matrix(net.factors, shared),
        shared_offsets=Matrix(arena.floats(padded(shared)), 0),
        shared_scores=arena.matrix(users, shared),
        links=arena.floats(2 * shared),
        activations=arena.floats(pairs * net.columns),
        deltas=arena.floats(pairs * net.columns),
        scores=arena.floats(pairs),
        d_scores=arena.floats(pairs),
        margins=arena.floats(pairs),
        term_weights=arena.floats(pairs),
        zeros=Matrix(arena.floats(padded(widest)), 0),
        norms=norms,
    )
    return workspace, arena


@inlined
def outputs_in(block: int, ws: Workspace, layer: Projection) -> Matrix:
    """A projection's share of `ws.activations` or `ws.deltas`."""
    return Matrix(block + 4 * ws.capacity * layer.first_column, 4 * padded(layer.outputs))
