"""Device helpers for the activations and the losses. No other Triton file knows a loss by name."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .. import architecture
from ..contract import Objective
from .blocks import EMULATED, Rows, load_each, random_bits
from .launch import inline

COSINE_EPS = tl.constexpr(architecture.COSINE_EPS)
# Gates two bf16 at once, where the compiler would unpack them. An activation is never negative, so
# adding 0x7FFF sets its sign bit unless it is zero, and `prmt` spreads that bit into a mask.
GATE_TWO = tl.constexpr(
    "{ .reg .b32 mask; add.u32 mask, $2, 0x7FFF7FFF; prmt.b32 mask, mask, 0, 0xBB99;"
    " and.b32 $0, $1, mask; }"
)


class ObjectiveArgument(NamedTuple):
    """An `Objective` in the form that a kernel takes. What is None is compiled out."""

    target: Tensor | None
    weight: Tensor | None
    log_probability: Tensor | None
    l2: float | None
    masked_score: float | None  # of a column that repeats the positive
    inverse_temperature: float
    scale: float

    @classmethod
    def of(cls, objective: Objective) -> "ObjectiveArgument":
        return cls(
            target=objective.target,
            weight=objective.weight,
            log_probability=objective.log_probability,
            l2=float(objective.l2) or None,
            masked_score=float("-inf") if objective.masks_columns else None,
            inverse_temperature=1 / objective.temperature,
            scale=float(objective.scale),
        )


@inline
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@inline
def drop(
    x: tl.tensor, seed: tl.tensor, pairs: Rows, first_unit: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    if PLAN.drop_below > 0:
        units = first_unit + tl.arange(0, x.shape[1])
        bits = random_bits(tl.load(seed), pairs.numbers[:, None], units[None, :])
        x = tl.where(bits >> 8 >= PLAN.drop_below, x * PLAN.keep_scale, 0.0)
    return x


@inline
def through_gate(d_activation: tl.tensor, activation: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Go back through ReLU and dropout at once: a unit that either one stopped is zero."""
    d_activation *= PLAN.keep_scale
    if activation.dtype == tl.bfloat16 and not EMULATED:
        both = d_activation.to(tl.bfloat16), activation
        delta = tl.inline_asm_elementwise(GATE_TWO, "=r,r,r", both, tl.bfloat16, True, 2)
    else:
        delta = tl.where(activation.to(tl.float32) > 0, d_activation, 0.0)
    return delta


@inline
def inverse_norm(squares: tl.tensor, rows: Rows, PLAN: tl.constexpr) -> tl.tensor:
    """What these rows' GMF parts are multiplied by: 1 / norm under cosine, and otherwise 1."""
    factor = tl.full(rows.numbers.shape, 1.0, tl.float32)
    if PLAN.cosine:
        factor /= tl.maximum(tl.sqrt(load_each(squares, rows)), COSINE_EPS)
    return factor


@inline
def softplus(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Give its derivative too, which is the sigmoid. Neither overflows."""
    small = tl.exp(-tl.abs(x))
    return relu(x) + tl.log(1.0 + small), tl.where(x >= 0, 1.0, small) / (1.0 + small)


@inline
def term_weight(objective: tl.tuple, terms: Rows) -> tl.tensor:
    weight = tl.where(terms.valid, objective.scale, 0.0)
    if objective.weight is not None:
        weight *= load_each(objective.weight, terms)
    return weight


@inline
def logit_offset(objective: tl.tuple, items: Rows) -> tl.tensor:
    """What softmax adds to an item's score over the temperature."""
    offset = tl.full(items.numbers.shape, 0.0, tl.float32)
    if objective.log_probability is not None:
        offset -= load_each(objective.log_probability, items)
    return offset


@inline
def columns_ahead(columns: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """How many columns must be read before any term is known."""
    count = 0
    if KIND == "softmax":
        count = columns
    elif KIND == "bpr":
        count = 1
    return count


@inline
def look_ahead(
    baseline: tl.tensor,
    score: tl.tensor,
    items: Rows,
    column: tl.tensor,
    objective: tl.tuple,
    KIND: tl.constexpr,
) -> tl.tensor:
    """A user's baseline is the positive's score under BPR, and the log-sum-exp under softmax."""
    if KIND == "softmax":
        logit = score * objective.inverse_temperature + logit_offset(objective, items)
        joined = tl.maximum(baseline, logit) + tl.log(1.0 + tl.exp(-tl.abs(baseline - logit)))
        score = tl.where(column == 0, logit, joined)
    return score


class Tally(NamedTuple):
    """Sums over a user's columns so far, each [users]."""

    loss: tl.tensor
    d_score: tl.tensor
    weight: tl.tensor  # of the terms, each of which reads the user's row


class Term(NamedTuple):
    """What one column adds to a `Tally`, each [users]."""

    loss: tl.tensor
    d_score: tl.tensor
    weight: tl.tensor
    item_weight: tl.tensor  # of all the terms that read this column's item


@inline
def term_of(
    tally: Tally,
    score: tl.tensor,
    baseline: tl.tensor,
    users: Rows,
    items: Rows,
    column: tl.tensor,
    columns: tl.tensor,
    objective: tl.tuple,
    KIND: tl.constexpr,
) -> Term:
    """Column 0 comes last. `users` are places in the batch, and `items` rows of the table.

    bpr:      d softplus(s - s_0) / ds = sigmoid(s - s_0)
    softmax:  d (log_sum_exp - logit_0) / ds = exp(logit - log_sum_exp) / temperature
    bce:      d (softplus(s) - target s) / ds = sigmoid(s) - target

    The first two do not change when all of a user's scores move alike, so there the positive's
    derivative is minus the sum of the others.
    """
    is_positive = column == 0
    if KIND == "bpr":
        negatives = Rows(users.numbers * (columns - 1) + column - 1, items.valid & (column != 0))
        weight = term_weight(objective, negatives)
        loss, sigmoid = softplus(score - baseline)
        d_score = tl.where(is_positive, -tally.d_score, weight * sigmoid)
        item_weight = tl.where(is_positive, tally.weight, weight)
    elif KIND == "softmax":
        item_weight = term_weight(objective, Rows(users.numbers, items.valid))
        weight = tl.where(is_positive, item_weight, 0.0)
        loss = baseline - (score * objective.inverse_temperature + logit_offset(objective, items))
        d_score = item_weight * objective.inverse_temperature * tl.exp(-loss)
        d_score = tl.where(is_positive, -tally.d_score, d_score)
        if objective.masked_score is not None:
            loss = tl.where(is_positive, loss, 0.0)  # a weight of zero would not cancel infinity
    else:
        tl.static_assert(KIND == "bce" or KIND == "given", "unknown loss")
        pairs = Rows(users.numbers * columns + column, items.valid)
        weight = term_weight(objective, pairs)
        item_weight = weight
        target = load_each(objective.target, pairs)
        if KIND == "bce":
            soft, sigmoid = softplus(score)
            loss, d_score = soft - target * score, weight * (sigmoid - target)
        else:
            loss, d_score = target * score, weight * target
    return Term(weight * loss, tl.where(items.valid, d_score, 0.0), weight, item_weight)
