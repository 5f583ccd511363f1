"""The GMF product on one tile, forward and backward, with or without shared negatives."""

from . import simd
from .jit import helper
from .matrix import add, add_transposed_product, dot, load, multiply, store
from .network import output_in
from .simd import LANES
from .workspace import Workspace


@helper
def forward(ws: Workspace, users: int, columns: int, shared: int) -> None:
    """scores = (h * p) . q."""
    factors, scores = ws.net.factors, simd.floats(ws.scores)
    h = output_in(ws.weights.packed, ws.net)[1]
    for factor in range(0, factors, LANES):
        weights = load(h, 0, factor)
        for user in range(users):
            store(ws.weighted_users, user, factor, weights * load(ws.users.gmf, user, factor))
    for user in range(users):
        for pair in range(user * columns, (user + 1) * columns):
            scores[pair] = dot(ws.weighted_users, user, ws.items.gmf, pair, factors)
    if shared:
        negatives = ws.shared_transposed
        multiply(ws.shared_scores, ws.zeros, ws.weighted_users, negatives, users, factors, shared)


@helper
def backward(ws: Workspace, users: int, columns: int, shared: int) -> None:
    factors, slopes, pulls = ws.net.factors, simd.floats(ws.slopes), ws.users.gmf_gradient
    if shared:
        weighted, gradient = ws.weighted_users, ws.shared.gmf_gradient
        multiply(pulls, ws.zeros, ws.shared_scores, ws.shared.gmf, users, shared, factors)
        add_transposed_product(gradient, ws.shared_scores, weighted, shared, users, factors)
    for factor in range(0, factors, LANES):
        h = load(output_in(ws.weights.packed, ws.net)[1], 0, factor)
        h_gradient = simd.splat(0)
        for user in range(users):
            hp = load(ws.weighted_users, user, factor)
            pull = load(pulls, user, factor) if shared else simd.splat(0)  # d loss / d (h * p)
            for pair in range(user * columns, (user + 1) * columns):
                pull += slopes[pair] * load(ws.items.gmf, pair, factor)
                store(ws.items.gmf_gradient, pair, factor, slopes[pair] * hp)
            h_gradient += pull * load(ws.users.gmf, user, factor)
            store(pulls, user, factor, pull * h)
        add(output_in(ws.head_gradient, ws.net)[1], 0, factor, h_gradient)
