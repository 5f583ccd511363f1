"""Optimizers whose cost follows the batch, not the table. Each takes sparse and dense gradients."""

from collections.abc import Callable
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from ncf_fast_kernels.contract import RowState, Rule
from ncf_fast_kernels.traits import RuleKind

from .common.limits import BACKENDS, check_choice, checked_number
from .ops import allocation
from .ops.door import Door

__all__ = ["LazyAdam", "RowWiseAdagrad"]

SMALL_PARAMETER = 1 << 16  # elements; below this, a call costs more than its arithmetic


def _as_table(values: Tensor) -> Tensor:
    return values.flatten(1) if values.dim() > 1 else values.reshape(-1)


def _is_small_and_plain(parameter: Any, device: torch.device) -> bool:
    return (
        not parameter.grad.is_sparse
        and parameter.numel() < SMALL_PARAMETER
        and parameter.dtype == parameter.grad.dtype == torch.float32
        and parameter.device == device
        and device.type in ("cpu", "cuda")
        and parameter.is_contiguous()
        and parameter.grad.is_contiguous()
    )


class _RowOptimizer(torch.optim.Optimizer):
    _kind: RuleKind
    _state_names: tuple[str | None, str]  # of RowState's mean and square, in the state dict

    def __init__(self, params: ParamsT, backend: str, **defaults: Any) -> None:
        check_choice("backend", backend, BACKENDS)
        checked_number("lr", float(defaults["lr"]))
        checked_number("eps", defaults["eps"])
        checked_number("weight_decay", defaults["weight_decay"])
        super().__init__(params, {**defaults, "backend": backend})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._update_all(
                [p for p in group["params"] if p.grad is not None and p.numel()], group
            )
        return loss

    def _update_all(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            self._update(parameter, parameter.grad, group)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state.update(self._initial_state(_as_table(parameter.detach())))
        return state

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        dtype, device, ids = allocation.compute_dtype(parameter), parameter.device, None
        values = parameter.detach().contiguous()
        table = _as_table(values)
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            # Not coalesced, which would wait for the host.
            ids, gradient = gradient._indices()[0].contiguous(), gradient._values()
        gradient = gradient.to_dense().to(dtype).reshape(-1, *table.shape[1:]).contiguous()

        state = self._state_of(parameter)
        state["step"] += 1
        # Scratch stays out of `self.state`, and so out of checkpoints.
        rows = self.__dict__.setdefault("_rows", {}).setdefault(parameter, RowState())
        rows.mean, rows.square = (state[name] if name else None for name in self._state_names)
        lr = group["lr"]
        lr = (
            lr.to(device, dtype)
            if torch.is_tensor(lr)
            else torch.full((), lr, dtype=dtype, device=device)
        )
        betas = group.get("betas", (0.0, 0.0))
        rule = Rule(
            self._kind, state["step"], lr, tuple(betas), group["eps"], group["weight_decay"]
        )

        Door(group["backend"]).update_rows(table, rows, ids, gradient, rule, keep_gradients=True)
        if not parameter.is_contiguous():
            parameter.copy_(values)
        torch.autograd.graph.increment_version(parameter)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this class's state or, for LazyAdam, that of torch's Adam or SparseAdam."""
        saved = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        ours = chain.from_iterable(group["params"] for group in self.param_groups)
        states = {
            parameter: self._restored(parameter, state_dict["state"][index])
            for index, parameter in zip(saved, ours, strict=False)  # torch compares the lengths
            if state_dict["state"].get(index)
        }
        groups = self.param_groups
        # torch would cast the state to each parameter's dtype, but a bf16 table's must stay fp32.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(states)
        self.__dict__.pop("_rows", None)
        for before, group in zip(groups, self.param_groups, strict=True):
            group.setdefault("weight_decay", 0.0)
            group["backend"] = before["backend"]  # a matter of the machine, not of the run

    def _initial_state(self, table: Tensor) -> dict[str, Tensor]:
        fresh = allocation.new_state(self._kind, table)
        named = zip(self._state_names, (fresh.mean, fresh.square), strict=True)
        state = {name: tensor for name, tensor in named if name and tensor is not None}
        return {**state, "step": torch.zeros((), dtype=torch.int64, device=table.device)}

    def _restored(self, parameter: Tensor, saved: dict[str, Any]) -> dict[str, Tensor]:
        state = self._initial_state(_as_table(parameter.detach()))
        for name, tensor in state.items():
            value = torch.as_tensor(saved.get(name, ()))
            if value.numel() != tensor.numel():
                found = list(value.shape) if name in saved else "missing"
                shapes = f"{name} is {found} for a parameter of {list(parameter.shape)}"
                raise ValueError(f"the saved optimizer state does not fit: {shapes}")
            tensor.copy_(value.reshape(tensor.shape))
        return state


class LazyAdam(_RowOptimizer):
    """torch's SparseAdam on sparse gradients and its Adam on dense ones.

    `weight_decay` is coupled, and reaches only the rows that a sparse gradient touches.
    """

    _kind, _state_names = "adam", ("exp_avg", "exp_avg_sq")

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

    def _update_all(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """A head's many small tensors take one call to torch's fused Adam between them."""
        small: list[Tensor] = []
        for parameter in parameters:
            if group["backend"] == "auto" and _is_small_and_plain(parameter, parameters[0].device):
                small.append(parameter)
            else:
                self._update(parameter, parameter.grad, group)
        if not small:
            return
        states = [self._state_of(parameter) for parameter in small]
        means, squares, steps = (
            [state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adam(
            small,
            [cast(Tensor, parameter.grad) for parameter in small],
            [mean.view_as(parameter) for mean, parameter in zip(means, small, strict=True)],
            [square.view_as(parameter) for square, parameter in zip(squares, small, strict=True)],
            [],
            list(torch.stack(steps).float().unbind()),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "eps", "weight_decay")},
        )
        torch._foreach_add_(steps, 1)
        torch.autograd.graph.increment_version(small)


class RowWiseAdagrad(_RowOptimizer):
    """Adagrad with one accumulator a row, of its mean squared gradient: almost no memory."""

    _kind, _state_names = "adagrad", (None, "sum")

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
