"""Memory for tables and their optimizer state."""

import math

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import RowState
from ncf_fast_kernels.pages import WORTH_A_HUGE_PAGE, zero_bytes
from ncf_fast_kernels.traits import RuleKind, rule_traits


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < WORTH_A_HUGE_PAGE:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(zero_bytes(size)).view(dtype).view(shape)


def compute_dtype(table: Tensor) -> torch.dtype:
    """The dtype of the head, the gradients and the optimizer state that go with this table."""
    return torch.float64 if table.dtype == torch.float64 else torch.float32


def as_contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """For use between two calls of the kernels, where on the CPU any copy is made by NumPy.

    torch would wake its own threads, which then spin beside ours.
    """
    if not tensor.is_cpu or (tensor.dtype == dtype and tensor.is_contiguous()):
        return tensor.to(dtype).contiguous()
    result = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    np.copyto(result.numpy(), tensor.numpy())
    return result


def state_shapes(kind: RuleKind, table: Tensor) -> tuple[torch.Size | None, torch.Size | None]:
    """The shapes of `RowState.mean` and `RowState.square`, with None for one that is absent."""
    traits = rule_traits(kind)
    shapes = {"weight": table.shape, "row": table.shape[:1], None: None}
    return shapes[traits.mean_per], shapes[traits.square_per]


def new_state(kind: RuleKind, table: Tensor) -> RowState:
    mean, square = (
        None if shape is None else zeros(shape, compute_dtype(table), table.device)
        for shape in state_shapes(kind, table)
    )
    return RowState(mean, square)
