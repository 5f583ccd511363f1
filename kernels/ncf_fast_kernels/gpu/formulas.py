"""Device helpers for the model and its losses, shared by every design."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .. import architecture
from ..contract import Objective
from .blocks import dot, load_vector, load_weights, random_bits
from .launch import inline

COSINE_EPS = tl.constexpr(architecture.COSINE_EPS)


class Terms(NamedTuple):
    """An objective as a kernel argument. What is None is compiled out."""

    target: Tensor | None
    weight: Tensor | None
    l2: float | None
    sharpness: float  # 1 / temperature
    scale: float

    @classmethod
    def of(cls, objective: Objective) -> "Terms":
        _, target, weight, l2, temperature, scale, _ = objective
        return cls(target, weight, float(l2) or None, 1 / temperature, float(scale))


@inline
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@inline
def drop(
    x: tl.tensor, seed: tl.tensor, pairs: tl.tensor, first_unit: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    if PLAN.drop_below > 0:
        units = first_unit + tl.arange(0, x.shape[1])
        bits = random_bits(tl.load(seed), pairs[:, None], units[None, :])
        x = tl.where(bits >> 8 >= PLAN.drop_below, x * PLAN.keep_scale, 0.0)
    return x


@inline
def through_gate(gradient: tl.tensor, activation: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Back through ReLU and dropout at once: a unit that either one stopped is zero."""
    return tl.where(activation > 0, gradient * PLAN.keep_scale, 0.0)


@inline
def affine(x: tl.tensor, head: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    product = dot(x, tl.trans(load_weights(head, LAYER)), PLAN.precision)
    return product + load_vector(head, LAYER.outputs)


@inline
def inverse_norm(squares: tl.tensor) -> tl.tensor:
    return 1.0 / tl.maximum(tl.sqrt(squares), COSINE_EPS)


@inline
def direction(x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """A GMF part as the product reads it."""
    if PLAN.cosine:
        x = x * inverse_norm(tl.sum(x * x, 1))[:, None]
    return x


@inline
def through_direction(gradient: tl.tensor, x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.cosine:
        shrink = inverse_norm(tl.sum(x * x, 1))[:, None]
        unit = x * shrink
        gradient = (gradient - unit * tl.sum(gradient * unit, 1)[:, None]) * shrink
    return gradient


@inline
def weighted(x: tl.tensor, head: tl.tensor, PLAN: tl.constexpr, first: tl.tensor = 0) -> tl.tensor:
    """x times the GMF's output weights."""
    if PLAN.has_output:
        x = x * load_vector(head, PLAN.gmf_output, first)
    return x


@inline
def with_bias(scores: tl.tensor, head: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.has_output:
        scores += tl.load(head + PLAN.output.outputs.start)
    return scores


@inline
def softplus(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """And its slope, the sigmoid. Neither overflows."""
    small = tl.exp(-tl.abs(x))
    return relu(x) + tl.log(1.0 + small), tl.where(x >= 0, 1.0, small) / (1.0 + small)


@inline
def term_weight(terms: tl.tuple, index: tl.tensor, counted: tl.tensor) -> tl.tensor:
    weight = tl.where(counted, terms.scale, 0.0)
    if terms.weight is not None:
        weight *= tl.load(terms.weight + index, counted, other=0.0)
    return weight


@inline
def columns_ahead(columns: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """How many columns must be scored before any term is known."""
    return columns if KIND == "softmax" else tl.minimum(columns, 1)


@inline
def look_ahead(
    anchor: tl.tensor, score: tl.tensor, column: tl.tensor, terms: tl.tuple, KIND: tl.constexpr
) -> tl.tensor:
    """The anchor is the positive's score under BPR, and a running log-sum-exp under softmax."""
    if KIND == "softmax":
        score *= terms.sharpness
        joined = tl.maximum(anchor, score) + tl.log(1.0 + tl.exp(-tl.abs(anchor - score)))
        score = tl.where(column == 0, score, joined)
    return score


class Tally(NamedTuple):
    """Sums over a user's columns so far, each [users]."""

    loss: tl.tensor
    slope: tl.tensor  # of d loss / d score
    weight: tl.tensor  # of the terms' weights, each of which reads the user's row


@inline
def empty_tally(TILE: tl.constexpr) -> Tally:
    nothing = tl.full((TILE,), 0.0, tl.float32)
    return Tally(nothing, nothing, nothing)


@inline
def add_term(
    tally: Tally,
    score: tl.tensor,
    anchor: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    terms: tl.tuple,
    KIND: tl.constexpr,
) -> tuple[Tally, tl.tensor, tl.tensor]:
    """The new tally, d loss / d score, and the weight of the terms that read this item's row.

    Column 0 comes last: under BPR and softmax its slope is minus the sum of the others.
    """
    positive = column == 0
    if KIND == "bpr":
        weight = term_weight(terms, rows * (columns - 1) + column - 1, valid & (column != 0))
        loss, slope = softplus(score - anchor)
        slope = tl.where(positive, -tally.slope, weight * slope)
        reads = tl.where(positive, tally.weight, weight)
    elif KIND == "softmax":
        reads = term_weight(terms, rows, valid)
        weight = tl.where(positive, reads, 0.0)
        loss = anchor - score * terms.sharpness
        slope = tl.where(positive, -tally.slope, reads * terms.sharpness * tl.exp(-loss))
    else:
        weight = term_weight(terms, rows * columns + column, valid)
        slope = tl.load(terms.target + rows * columns + column, valid, other=0.0)
        loss = slope * score
        if KIND == "bce":
            soft, probability = softplus(score)
            loss, slope = soft - loss, probability - slope
        slope, reads = weight * slope, weight
    slope = tl.where(valid, slope, 0.0)
    return (
        Tally(tally.loss + weight * loss, tally.slope + slope, tally.weight + weight),
        slope,
        reads,
    )
