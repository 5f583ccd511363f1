"""Memory for tables and their optimizer state."""

import math

import numpy as np
import torch
from torch import Tensor

HUGE_PAGES_FROM = 1 << 22  # bytes; NumPy's own threshold
CACHE_LINE = 64


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Large CPU tensors come from NumPy, which asks for huge pages as torch does not.

    Rows are read at random, so with small pages nearly every one would miss the TLB.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < HUGE_PAGES_FROM:
        return torch.zeros(shape, dtype=dtype, device=device)
    block = np.zeros(size + CACHE_LINE, np.uint8)
    skip = -block.ctypes.data % CACHE_LINE
    return torch.from_numpy(block[skip : skip + size]).view(dtype).view(shape)


def compute_dtype(table: Tensor) -> torch.dtype:
    """Of the head, the gradients and the optimizer state that go with this table."""
    return torch.float64 if table.dtype == torch.float64 else torch.float32
