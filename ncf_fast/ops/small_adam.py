"""A head's many small tensors take one call to torch's fused Adam between them."""

from typing import Any

import torch
from torch import Tensor

from ncf_fast_kernels.contract import RowState

from . import checks
from .checks import as_table
from .guard import Pinned, are_same
from .optimizer import learning_rate

SMALL_PARAMETER = 1 << 16  # elements; below this, a call costs more than its arithmetic
_STATE_NAMES = ("exp_avg", "exp_avg_sq", "step")


def suits(parameter: Any, device: torch.device) -> bool:
    """Whether it is small, and it and its gradient are plain dense float32 on this device."""
    gradient = parameter.grad
    return (
        gradient.layout is torch.strided
        and parameter.dtype is gradient.dtype is torch.float32
        and parameter.shape == gradient.shape
        and parameter.device == gradient.device == device
        and (parameter.is_cpu or parameter.is_cuda)
        and parameter.numel() < SMALL_PARAMETER
        and parameter.is_contiguous()
        and gradient.is_contiguous()
    )


def _tensors(parameters: list[Tensor], states: list[dict[str, Any]]) -> list[Any]:
    return parameters + [state.get(name) for name in _STATE_NAMES for state in states]


class SmallAdam:
    """Parameters that `suits` accepts, and their state. torch's kernel takes addresses too."""

    def __init__(self, parameters: list[Tensor], states: list[dict[str, Any]]) -> None:
        for parameter, state in zip(parameters, states, strict=True):
            checks.check_memory("a parameter", parameter, parameter.numel())
            moments = RowState(state.get("exp_avg"), state.get("exp_avg_sq"))
            checks.check_state(as_table(parameter), moments, "adam")
        self.pinned = Pinned(_tensors(parameters, states))
        count, aliases = len(parameters), self.pinned.aliases
        self.parameters = aliases[:count]
        self.means = list(map(Tensor.view_as, aliases[count : 2 * count], parameters))
        self.squares = list(map(Tensor.view_as, aliases[2 * count : 3 * count], parameters))
        self.steps = aliases[3 * count :]
        self.ones = [torch.ones_like(self.steps[0])] * count

    def serves(self, parameters: list[Tensor], states: list[dict[str, Any]]) -> bool:
        """Whether these are still the tensors that were checked."""
        return are_same(_tensors(parameters, states), self.pinned.tensors) and self.pinned.holds()

    def step(self, gradients: list[Any], group: dict[str, Any]) -> None:
        first, lr = self.parameters[0], group["lr"]
        beta1, beta2 = group["betas"]
        torch._foreach_add_(self.steps, self.ones)
        # On a GPU the kernel reads the counts as float32.
        steps = self.steps if first.is_cpu else list(torch.stack(self.steps).float().unbind())
        torch._fused_adam_(
            self.parameters,
            gradients,
            self.means,
            self.squares,
            [],
            steps,
            lr=learning_rate(lr, first) if isinstance(lr, Tensor) else lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
        torch.autograd.graph.increment_version(self.parameters)
