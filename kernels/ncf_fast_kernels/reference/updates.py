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

    change = gradients
    if rule.kind == "adam":
        assert state.mean is not None
        assert state.square is not None
        beta1, beta2 = rule.betas
        state.mean[rows] = mean = state.mean[rows].lerp(gradients, 1 - beta1)
        state.square[rows] = square = state.square[rows].lerp(gradients.square(), 1 - beta2)
        # 1 - beta^step, in a form that keeps its digits in fp32.
        step = rule.step.to(gradients.dtype)
        first, second = (-torch.expm1(step * log_beta(beta)) for beta in rule.betas)
        eps = rule.eps * second.sqrt() if ids is None else rule.eps
        change = second.sqrt() / first * mean / (square.sqrt() + eps)
    elif rule.kind == "adagrad":
        assert state.square is not None
        squares = gradients.square() if table.dim() == 1 else gradients.square().mean(1)
        state.square[rows] = total = state.square[rows] + squares
        change = gradients / ((total if table.dim() == 1 else total[:, None]).sqrt() + rule.eps)
    values = values - rule.lr * change

    if table.dtype == torch.bfloat16:
        numbers = torch.arange(len(table), device=table.device) if ids is None else ids
        as_rows = values[:, None] if table.dim() == 1 else values
        values = round_to_bf16(as_rows, rule.step, numbers).view_as(values)
    table[rows] = values.to(table.dtype)


def log_beta(beta: float) -> float:
    return math.log(max(beta, 1e-300))
