"""The GMF product on one tile, forward and backward, with or without shared negatives.

A score is (h * p) . q, for output weights h, a user's part p and an item's part q. So

    d q       = d_score (h * p)
    d (h * p) = the sum of d_score q over the user's items
    d p       = d (h * p) * h
    d h       = the sum of d (h * p) * p over the users

A pair's d q is a multiple of a row that is at hand, so `rows` makes it as it writes it out.
An MF has no h, so there h * p is the user's row itself.
"""

from . import simd
from .jit import helper
from .matrix import (
    add,
    add_transposed_product,
    at,
    corner,
    dot,
    load,
    multiply,
    store,
    weighted_sum,
)
from .network import has_output, output_in
from .simd import LANES
from .workspace import Workspace


@helper
def forward(ws: Workspace, users: int, columns: int, shared: int) -> None:
    """scores = (h * p) . q."""
    factors, scores = ws.net.factors, simd.floats(ws.scores)
    h = output_in(ws.weights.packed, ws.net).gmf
    for user in range(users):
        if has_output(ws.net):
            for factor in range(0, factors, LANES):
                weighted_user = load(h, 0, factor) * load(ws.users.gmf, user, factor)
                store(ws.weighted_users, user, factor, weighted_user)
        for pair in range(user * columns, (user + 1) * columns):
            scores[pair] = dot(ws.weighted_users, user, ws.items.gmf, pair, factors)
    if shared:
        negatives, offsets = ws.shared_transposed, ws.shared_offsets
        multiply(ws.shared_scores, offsets, ws.weighted_users, negatives, users, factors, shared)


@helper
def backward(ws: Workspace, users: int, columns: int, shared: int) -> None:
    """From `ws.d_scores` to the gradients of h, and of the users' and shared GMF parts."""
    factors = ws.net.factors
    d_users = ws.users.gmf_gradient
    if shared:
        d_shared_scores = ws.shared_scores
        # For now `d_users` holds what the shared negatives add to d (h * p).
        multiply(d_users, ws.zeros, d_shared_scores, ws.shared.gmf, users, shared, factors)
        add_transposed_product(
            ws.shared.gmf_gradient, d_shared_scores, ws.weighted_users, shared, users, factors
        )
    h = output_in(ws.weights.packed, ws.net).gmf
    d_h = output_in(ws.head_gradient, ws.net).gmf
    so_far = d_users if shared else ws.zeros
    for user in range(users):  # row by row, since a tile of wide rows is larger than L1
        items = corner(ws.items.gmf, user * columns, 0)
        d_scores = ws.d_scores + 4 * user * columns
        weighted_sum(at(d_users, user, 0), at(so_far, user, 0), d_scores, items, columns, factors)
        if has_output(ws.net):
            for factor in range(0, factors, LANES):
                d_weighted_user = load(d_users, user, factor)
                add(d_h, 0, factor, d_weighted_user * load(ws.users.gmf, user, factor))
                store(d_users, user, factor, d_weighted_user * load(h, 0, factor))
