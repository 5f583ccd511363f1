"""Device helpers that apply an optimizer's rule to a tile of rows.

Several warps may hold copies of one value, above all of a row's accumulator. A barrier between each
load and its store keeps a slow warp from reading what a fast one has written.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from ..contract import RowState, Rule
from ..reference.updates import log_beta
from .blocks import (
    Rows,
    divide,
    load_each,
    load_rows,
    nan_where,
    random_bits,
    store_each,
    store_rows,
)
from .launch import inline


class Trainable(NamedTuple):
    """A table with its optimizer's state."""

    weights: Tensor | None
    means: Tensor | None
    squares: Tensor | None

    @classmethod
    def of(cls, weights: Tensor, state: RowState) -> "Trainable":
        return cls(weights, state.mean, state.square)


class RuleArgument(NamedTuple):
    """A `Rule` in the form that a kernel takes. 1 - beta and log(beta) are taken in fp64."""

    step: Tensor
    lr: Tensor
    eps: float
    weight_decay: float | None
    mean_rate: float
    square_rate: float
    log_beta1: float
    log_beta2: float

    @classmethod
    def of(cls, rule: Rule) -> "RuleArgument":
        beta1, beta2 = map(float, rule.betas)
        return cls(
            step=rule.step,
            lr=rule.lr,
            eps=float(rule.eps),
            weight_decay=float(rule.weight_decay) or None,
            mean_rate=1 - beta1,
            square_rate=1 - beta2,
            log_beta1=log_beta(beta1),
            log_beta2=log_beta(beta2),
        )


class StepSize(NamedTuple):
    """The scalars of one step, which a program works out once."""

    step: tl.tensor
    rate: tl.tensor  # with Adam's corrections
    eps: tl.tensor


@inline
def bias_correction(step: tl.tensor, log_beta: tl.tensor) -> tl.tensor:
    """1 - beta^step. Near zero a series keeps the digits that the subtraction would lose."""
    x = step.to(tl.float32) * log_beta
    return tl.where(x > -0.1, -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))), 1 - tl.exp(x))


@inline
def step_size(rule: tl.tuple, RULE: tl.constexpr, IS_DENSE: tl.constexpr) -> StepSize:
    """Adam on every row is torch's Adam, which scales eps. On some rows it is SparseAdam."""
    step, rate, eps = tl.load(rule.step), tl.load(rule.lr), rule.eps
    if RULE == "adam":
        root = tl.sqrt(bias_correction(step, rule.log_beta2))
        rate *= root / bias_correction(step, rule.log_beta1)
        if IS_DENSE:
            eps *= root
    return StepSize(step, rate, eps)


@inline
def with_weight_decay(gradient: tl.tensor, values: tl.tensor, rule: tl.tuple) -> tl.tensor:
    if rule.weight_decay is not None:
        gradient += rule.weight_decay * values
    return gradient


@inline
def accumulate(table: tl.tuple, rows: Rows, mean_squares: tl.tensor) -> tl.tensor:
    """Add to Adagrad's one accumulator a row, and give the new totals."""
    totals = load_each(table.squares, rows) + mean_squares
    tl.debug_barrier()
    store_each(table.squares, rows, totals)
    return totals


@inline
def round_at_random(values: tl.tensor, seed: tl.tensor, rows: Rows, first: tl.tensor) -> tl.tensor:
    """Do as `counter.round_to_bf16` does, but keep the result as fp32."""
    columns = first + tl.arange(0, values.shape[1])
    noise = (random_bits(seed, rows.numbers[:, None], columns[None, :]) >> 16).to(tl.int32)
    # A GPU's NaN has every mantissa bit set, and the noise would carry it over to zero.
    bits = nan_where(values != values, values).to(tl.int32, bitcast=True)
    return ((bits + noise) & -0x10000).to(tl.float32, bitcast=True)


@inline
def update_block(
    table: tl.tuple,
    rows: Rows,
    first: tl.tensor,
    values: tl.tensor,
    gradient: tl.tensor,
    totals: tl.tensor,  # Adagrad's
    rule: tl.tuple,
    size: StepSize,
    SPAN: tl.constexpr,
    STATE: tl.constexpr,  # the same columns of Adam's moments
    RULE: tl.constexpr,
) -> None:
    """Update the columns from `first`, which hold `values`. The gradient has its weight decay."""
    if RULE == "adam":
        mean = load_rows(table.means, STATE, rows, first)
        square = load_rows(table.squares, STATE, rows, first)
        mean += rule.mean_rate * (gradient - mean)
        square += rule.square_rate * (gradient * gradient - square)
        tl.debug_barrier()
        store_rows(table.means, STATE, rows, mean, first)
        store_rows(table.squares, STATE, rows, square, first)
        values -= size.rate * divide(mean, tl.sqrt(square) + size.eps)
    elif RULE == "adagrad":
        tl.debug_barrier()
        values -= divide(size.rate, tl.sqrt(totals) + size.eps)[:, None] * gradient
    else:
        tl.static_assert(RULE == "sgd", "unknown update rule")
        tl.debug_barrier()
        values -= size.rate * gradient
    if table.weights.dtype.element_ty == tl.bfloat16:
        values = round_at_random(values, size.step, rows, STATE.start + first)
    store_rows(table.weights, SPAN, rows, values, first)


@inline
def update_at_once(
    table: tl.tuple,
    rows: Rows,
    values: tl.tensor,
    gradient: tl.tensor,
    rule: tl.tuple,
    size: StepSize,
    SPAN: tl.constexpr,
    STATE: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    """For one block that holds whole rows, or any part of them if the rule has no row sums."""
    gradient, totals = with_weight_decay(gradient, values, rule), 0.0
    if RULE == "adagrad":
        totals = accumulate(table, rows, tl.sum(gradient * gradient, 1) / SPAN.width)
    update_block(table, rows, 0, values, gradient, totals, rule, size, SPAN, STATE, RULE)
