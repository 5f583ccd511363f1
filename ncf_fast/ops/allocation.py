"""Memory for tables and their optimizer state."""

import math

import torch
from torch import Tensor

from ncf_fast_kernels.contract import RowState, RuleKind
from ncf_fast_kernels.pages import WORTH_A_HUGE_PAGE, zero_bytes


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < WORTH_A_HUGE_PAGE:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(zero_bytes(size)).view(dtype).view(shape)


def compute_dtype(table: Tensor) -> torch.dtype:
    """Of the head, the gradients and the optimizer state that go with this table."""
    return torch.float64 if table.dtype == torch.float64 else torch.float32


def new_state(kind: RuleKind, table: Tensor) -> RowState:
    def state_zeros(shape: tuple[int, ...]) -> Tensor:
        return zeros(shape, compute_dtype(table), table.device)

    if kind == "adam":
        return RowState(state_zeros(table.shape), state_zeros(table.shape))
    return RowState(None, state_zeros(table.shape[:1]) if kind == "adagrad" else None)
