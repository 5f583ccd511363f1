"""Optimizers whose cost follows the batch, not the table. Each takes sparse and dense gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from . import nn
from .common.limits import checked_number
from .ops.fused_step import BoundStep, keeps_head_by_rows, refusal
from .ops.optimizer import RowOptimizer

__all__ = ["FusedStep", "LazyAdam", "RowWiseAdagrad"]


class LazyAdam(RowOptimizer):
    """torch's SparseAdam on sparse gradients and its Adam on dense ones.

    Args:
        params: Parameters, or dicts that define groups of them.
        lr: The learning rate, as a number or a tensor.
        betas: Decay rates of the running means of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Coupled. It reaches only the rows that a sparse gradient touches.
        backend: "auto", "triton", "numba" or "reference".
    """

    _kind = "adam"
    _mean_name = "exp_avg"
    _square_name = "exp_avg_sq"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        backend: str = "auto",
    ) -> None:
        if len(betas) != 2:
            raise ValueError(f"betas must be two numbers, not {betas!r}")
        for beta in betas:
            checked_number("each of betas", beta, below=1)
        super().__init__(params, backend, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


class RowWiseAdagrad(RowOptimizer):
    """Adagrad with one accumulator per row, of its mean squared gradient: almost no memory.

    Args:
        params: Parameters, or dicts that define groups of them.
        lr: The learning rate, as a number or a tensor.
        eps: Added to the denominator.
        weight_decay: Coupled. It reaches only the rows that a sparse gradient touches.
        backend: "auto", "triton", "numba" or "reference".
    """

    _kind = "adagrad"
    _mean_name = None
    _square_name = "sum"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        backend: str = "auto",
    ) -> None:
        super().__init__(params, backend, lr=lr, eps=eps, weight_decay=weight_decay)


class FusedStep:
    """`zero_grad`, `backward` and `step` in one call, by the kernels that `Recommender.fit` runs.

    Call it as you would the criterion. It returns the loss from before the update, and leaves no
    gradients. Its state is the optimizer's, so schedulers, `state_dict` and ordinary steps between
    its own all work. What it cannot do raises ValueError, before any weight has changed.

    Args:
        criterion: One of `nn`'s losses, with the reduction "mean" or "sum".
        optimizer: A `LazyAdam` or a `RowWiseAdagrad` that has all of the model's parameters.
    """

    def __init__(self, criterion: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, RowOptimizer):
            found = type(optimizer).__name__
            raise TypeError(f"FusedStep takes a LazyAdam or a RowWiseAdagrad, not {found}")
        nn.check_is_plain_loss(criterion)
        self.criterion: Any = criterion
        self.optimizer = optimizer
        self._bound: BoundStep | None = None
        self._check_reduction()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bound": None}

    def __call__(self, *batch: Tensor, weight: Tensor | None = None, **named: Tensor) -> Tensor:
        """Take one step.

        Args:
            *batch: The criterion's arguments.
            weight: The criterion's `weight`.
            **named: Any of its arguments that are given by name.
        """
        criterion, optimizer = self.criterion, self.optimizer
        self._check_reduction()
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise refusal("an optimizer with step hooks")
        bound = self._bound
        if bound is None or not bound.is_valid(criterion, optimizer):
            self._bound = None  # which frees its scratch first
            if keeps_head_by_rows(optimizer, criterion.model.head):
                return self._ordinary_step(*batch, weight=weight, **named)
            bound = self._bound = BoundStep(criterion, optimizer)
        objective = nn.objective_of(criterion, weight)
        loss = bound.step(objective, batch, named if weight is None else named | {"weight": weight})
        if loss is None:
            return self._ordinary_step(*batch, weight=weight, **named)
        optimizer._opt_called = True  # type: ignore[attr-defined]  # a scheduler looks for this
        return loss

    def _check_reduction(self) -> None:
        if self.criterion.reduction not in ("mean", "sum"):
            raise refusal(f"the reduction {self.criterion.reduction!r}")

    @torch.enable_grad()
    def _ordinary_step(self, *batch: Tensor, **named: Tensor | None) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.criterion(*batch, **named)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
