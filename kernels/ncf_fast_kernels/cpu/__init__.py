"""The Numba back end. `operations` and `steps` are its entrances, and `fused` is the pass."""

import torch
from torch import Tensor

from .operations import bind_loss, bind_updates, loss, sample, score, top_k, update_rows
from .searching import search
from .steps import bind_steps, steps_per_call

NAME = "numba"
CHUNK_FACTOR = 1
MOST_SHARED = 16384  # beyond this, a thread's scratch leaves the cache


def unsupported_table(table: Tensor) -> str | None:
    if not table.is_cpu:
        return f"it runs on the CPU, and the tensors are on {table.device}"
    if table.dtype not in (torch.float32, torch.bfloat16):
        return f"it takes float32 or bfloat16 tables, not {table.dtype}"
    return None
