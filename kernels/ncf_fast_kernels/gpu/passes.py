"""The forward and backward pass of one tile of pairs, wholly in registers.

`ids` is what `load_ids` returns. A part that the model lacks is a scalar that nothing reads.
"""

import triton.language as tl

from .blocks import block_of, dot, load_rows, load_vector, load_weights, locate_weights
from .formulas import (
    affine,
    direction,
    drop,
    relu,
    through_direction,
    through_gate,
    weighted,
    with_bias,
)
from .launch import inline


@inline
def embed_users(
    table: tl.tuple, ids: tl.tuple, head: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What all of a user's pairs share: their half of layer 1, and h * p."""
    half, gmf = 0.0, 0.0
    if PLAN.depth > 0:
        half = affine(load_rows(table.mlp, PLAN.user.mlp, *ids), head, PLAN.user.half, PLAN)
    if PLAN.gmf_output.width > 0:
        gmf = weighted(direction(load_rows(table.gmf, PLAN.user.gmf, *ids), PLAN), head, PLAN)
    return half, gmf


@inline
def forward(
    user: tl.tuple,
    table: tl.tuple,
    ids: tl.tuple,
    pairs: tl.tensor,
    head: tl.tensor,
    seed: tl.tensor,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """Logits of embedded users with one item each, every layer's activations, and q."""
    activations: tl.tuple = ()
    score, q = tl.full(pairs.shape, 0.0, tl.float32), 0.0
    if PLAN.depth > 0:
        x = load_rows(table.mlp, PLAN.item.mlp, *ids)
        x = dot(x, tl.trans(load_weights(head, PLAN.item.half)), PLAN.precision, user[0])
        x = drop(relu(x), seed, pairs, 0, PLAN)
        activations = (x,)
        for index in tl.static_range(PLAN.depth - 1):
            x = relu(affine(x, head, PLAN.layers[index], PLAN))
            x = drop(x, seed, pairs, PLAN.layers[index].first_unit, PLAN)
            activations += (x,)
        score += tl.sum(x * load_vector(head, PLAN.output.inputs), 1)
    if PLAN.gmf_output.width > 0:
        q = direction(load_rows(table.gmf, PLAN.item.gmf, *ids), PLAN)
        score += tl.sum(user[1] * q, 1)
    return with_bias(score, head, PLAN), activations, q


@inline
def squared_norms(table: tl.tuple, ids: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    squares = tl.full(ids[0].shape, 0.0, tl.float32)
    if SIDE.mlp.width > 0:
        x = load_rows(table.mlp, SIDE.mlp, *ids)
        squares += tl.sum(x * x, 1)
    if SIDE.gmf.width > 0:
        x = load_rows(table.gmf, SIDE.gmf, *ids)
        squares += tl.sum(x * x, 1)
    return squares


@inline
def add_vector_gradient(replica: tl.tensor, SPAN: tl.constexpr, rows: tl.tensor) -> None:
    slots = block_of(SPAN, 0, SPAN.start)
    tl.atomic_add(replica + slots, tl.sum(rows, 0), slots < SPAN.start + SPAN.width, sem="relaxed")


@inline
def add_weight_gradient(
    replica: tl.tensor, LAYER: tl.constexpr, delta: tl.tensor, x: tl.tensor, PLAN: tl.constexpr
) -> None:
    """Added at once: a sum kept in registers from column to column would spill."""
    # Always true. Triton gives each warp 16 rows of every dot in a chain, which suits the tile's
    # pairs but would copy this small product into all warps. A branch takes it out of the chain.
    if tl.num_programs(0) > 0:
        pointers, mask = locate_weights(replica, LAYER, 0, 0)
        tl.atomic_add(pointers, dot(tl.trans(delta), x, PLAN.precision), mask, sem="relaxed")


@inline
def backward_tower(
    slope: tl.tensor, activations: tl.tuple, head: tl.tensor, replica: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Add the gradients of all weights after layer 1, and return layer 1's delta."""
    x = activations[PLAN.depth - 1]
    add_vector_gradient(replica, PLAN.output.inputs, slope[:, None] * x)
    delta = through_gate(slope[:, None] * load_vector(head, PLAN.output.inputs), x, PLAN)
    for index in tl.static_range(PLAN.depth - 2, -1, -1):
        x = activations[index]
        add_vector_gradient(replica, PLAN.layers[index].outputs, delta)
        add_weight_gradient(replica, PLAN.layers[index], delta, x, PLAN)
        delta = dot(delta, load_weights(head, PLAN.layers[index]), PLAN.precision)
        delta = through_gate(delta, x, PLAN)
    return delta


@inline
def with_decay(gradient: tl.tensor, x: tl.tensor, reads: tl.tensor, terms: tl.tuple) -> tl.tensor:
    if terms.l2 is not None:
        gradient += (2 * terms.l2 * reads)[:, None] * x
    return gradient


@inline
def backward_mlp(
    delta: tl.tensor,
    table: tl.tuple,
    ids: tl.tuple,
    reads: tl.tensor,
    terms: tl.tuple,
    head: tl.tensor,
    replica: tl.tensor,
    SIDE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Add the gradient of one half of layer 1, and return that of the rows' MLP part."""
    x = load_rows(table.mlp, SIDE.mlp, *ids)  # again, from cache: cheaper than its registers
    add_weight_gradient(replica, SIDE.half, delta, x, PLAN)
    return with_decay(dot(delta, load_weights(head, SIDE.half), PLAN.precision), x, reads, terms)


@inline
def backward_item_gmf(
    gradient: tl.tensor,
    table: tl.tuple,
    ids: tl.tuple,
    reads: tl.tensor,
    terms: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """From the gradient of q as the product reads it, to that of the rows' GMF part."""
    q = load_rows(table.gmf, PLAN.item.gmf, *ids)
    return with_decay(through_direction(gradient, q, PLAN), q, reads, terms)


@inline
def backward_user_gmf(
    pull: tl.tensor,
    table: tl.tuple,
    ids: tl.tuple,
    reads: tl.tensor,
    terms: tl.tuple,
    head: tl.tensor,
    replica: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """From the sum of slope * q, add h's gradient and return that of the rows' GMF part."""
    p = load_rows(table.gmf, PLAN.user.gmf, *ids)
    if PLAN.has_output:
        add_vector_gradient(replica, PLAN.gmf_output, pull * direction(p, PLAN))
    return with_decay(through_direction(weighted(pull, head, PLAN), p, PLAN), p, reads, terms)


@inline
def own_replica(replicas: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return replicas + (tl.program_id(0) % count).to(tl.int64) * PLAN.replica_stride
