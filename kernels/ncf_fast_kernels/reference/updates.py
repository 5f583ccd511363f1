"""Optimizer steps on the rows that a batch touched."""

import math

import torch
from torch import Tensor

from ..contract import RowState, Rule, check_indices
from ..counter import round_to_bf16


def sum_duplicates(ids: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Sorted ids, each with the sum over its equals.

    Duplicates stay, and go on to write equal values: dropping them would read a count back to the
    host.
    """
    ordered = ids.sort().values
    sums = torch.zeros_like(gradients).index_add_(0, torch.searchsorted(ordered, ids), gradients)
    return ordered, sums[torch.searchsorted(ordered, ordered)]


def log_beta(beta: float) -> float:
    return math.log(max(beta, 1e-300))


def _adam_change(state: RowState, rows: Tensor | slice, gradients: Tensor, rule: Rule) -> Tensor:
    assert state.mean is not None
    assert state.square is not None
    beta1, beta2 = rule.betas
    mean = state.mean[rows].lerp(gradients, 1 - beta1)
    square = state.square[rows].lerp(gradients.square(), 1 - beta2)
    state.mean[rows] = mean
    state.square[rows] = square
    # The bias corrections are 1 - beta^step, in a form that keeps its digits in fp32.
    step = rule.step.to(gradients.dtype)
    mean_correction = -torch.expm1(step * log_beta(beta1))
    root_correction = (-torch.expm1(step * log_beta(beta2))).sqrt()
    # torch's Adam adds eps after the correction, and its SparseAdam before.
    eps = rule.eps * root_correction if isinstance(rows, slice) else rule.eps
    return root_correction / mean_correction * mean / (square.sqrt() + eps)


def _adagrad_change(state: RowState, rows: Tensor | slice, gradients: Tensor, rule: Rule) -> Tensor:
    assert state.square is not None
    has_columns = gradients.dim() == 2
    squares = gradients.square().mean(1) if has_columns else gradients.square()
    total = state.square[rows] + squares
    state.square[rows] = total
    return gradients / ((total[:, None] if has_columns else total).sqrt() + rule.eps)


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    if ids is not None:
        check_indices(ids, len(table), "row")
        ids, gradients = sum_duplicates(ids, gradients)
    rows = slice(None) if ids is None else ids
    values = table[rows].to(gradients.dtype)
    if rule.weight_decay:
        gradients = gradients + rule.weight_decay * values

    if rule.kind == "sgd":
        change = gradients
    elif rule.kind == "adam":
        change = _adam_change(state, rows, gradients, rule)
    elif rule.kind == "adagrad":
        change = _adagrad_change(state, rows, gradients, rule)
    else:
        raise ValueError(f"unknown update rule {rule.kind!r}")
    values = values - rule.lr * change

    if table.dtype == torch.bfloat16:
        numbers = torch.arange(len(table), device=table.device) if ids is None else ids
        as_rows = values[:, None] if table.dim() == 1 else values
        values = round_to_bf16(as_rows, rule.step, numbers).view_as(values)
    table[rows] = values.to(table.dtype)
