"""The Numba back end. `launch` holds its operations, `fused` the pass, `simd` the intrinsics."""

import torch
from torch import Tensor

from ..contract import Model
from .launch import loss, sample, score, top_k, update_rows

__all__ = ["loss", "sample", "score", "top_k", "update_rows"]

NAME = "numba"
SUMS_IN_PLACE = False


def unsupported_table(table: Tensor) -> str | None:
    if not table.is_cpu:
        return f"it runs on the CPU, and the tensors are on {table.device}"
    if table.dtype not in (torch.float32, torch.bfloat16):
        return f"it takes float32 or bfloat16 tables, not {table.dtype}"
    return None


def unsupported(model: Model) -> str | None:
    if model.architecture.batch_norm:
        return "it does not train BatchNorm"
    return next(filter(None, map(unsupported_table, model.user.parts + model.item.parts)), None)
