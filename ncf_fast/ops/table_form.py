"""Any parameter as a table, and its gradient as rows of that table."""

import torch
from torch import Tensor

from ncf_fast_kernels.summing import TableGradient

from .allocation import as_dtype, compute_dtype


def as_table(values: Tensor) -> Tensor:
    """Any parameter as [rows, width] or as [rows], which is how its state is shaped too."""
    if values.ndim in (1, 2):
        return values
    return values.flatten(1) if values.dim() else values.reshape(1)


def gradient_rows(gradient: Tensor, table: Tensor) -> TableGradient:
    """The rows that a gradient touches, or None for all of them, and its values there."""
    ids = None
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        # Not coalesced, which would wait for the host.
        ids = gradient._indices().reshape(-1).contiguous()
        gradient = gradient._values()
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    rows = as_dtype(gradient, compute_dtype(table))
    if rows.ndim != table.ndim:
        rows = rows.reshape(-1, *table.shape[1:])
    return TableGradient(ids, rows.contiguous())
