"""Any parameter as a table, and its gradient as rows of that table."""

import torch
from torch import Tensor

from ncf_fast_kernels.summing import TableGradient

from .allocation import as_dtype


def as_table(values: Tensor) -> Tensor:
    """Any parameter as [rows, width] or as [rows], which is how its state is shaped too."""
    if values.ndim in (1, 2):
        return values
    return values.flatten(1) if values.dim() else values.reshape(1)


def gradient_rows(gradient: Tensor, table: Tensor, dtype: torch.dtype) -> TableGradient:
    """The rows that a gradient touches, or None for all of them, and its values there."""
    ids, rows = None, gradient
    if gradient.layout is not torch.strided:
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            # Not coalesced, which would wait for the host.
            ids, rows = gradient._indices().ravel(), gradient._values()
        else:
            rows = gradient.to_dense()
    rows = as_dtype(rows, dtype)
    if rows.ndim != table.ndim:
        rows = rows.reshape(-1, *table.shape[1:])
    return TableGradient(ids, rows.contiguous())
