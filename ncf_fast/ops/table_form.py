"""Any parameter as a table, and its gradient as rows of that table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ncf_fast_kernels.summing import TableGradient

from .allocation import as_dtype, compute_dtype
from .checks import check_contiguous


def as_table(values: Tensor) -> Tensor:
    """Any parameter as [rows, width] or as [rows], which is how its state is shaped too."""
    if values.ndim in (1, 2):
        return values
    return values.flatten(1) if values.dim() else values.reshape(1)


class GradientForm:
    """What a back end takes as the gradient of a table, whose parameter has this shape."""

    def __init__(self, table: Tensor, parameter_shape: torch.Size) -> None:
        self.parameter_shape = parameter_shape
        self.row_shape = table.shape[1:]
        self.shape, self.dtype, self.device = table.shape, compute_dtype(table), table.device

    def _is_ready(self, rows: Tensor, shape: Sequence[int]) -> bool:
        return (
            type(rows) is Tensor
            and rows.dtype is self.dtype
            and rows.shape == shape
            and rows.device == self.device
            and rows.is_contiguous()
        )

    def rows_of(self, gradient: Tensor) -> TableGradient:
        """The rows that a gradient touches, or None for all of them, and its checked values."""
        if gradient.shape != self.parameter_shape:
            shapes = f"{list(gradient.shape)} for a parameter of {list(self.parameter_shape)}"
            raise ValueError(f"a gradient does not fit its parameter: it is {shapes}")
        indices, rows = None, gradient
        shape: Sequence[int] = self.shape
        if gradient.layout is not torch.strided:
            if gradient.is_sparse and gradient.sparse_dim() == 1:
                # Not coalesced, which would wait for the host.
                indices, rows = gradient._indices().contiguous(), gradient._values()
                shape = (indices.shape[1], *self.row_shape)
            else:
                rows = gradient.to_dense()
        if not self._is_ready(rows, shape):
            rows = as_dtype(rows, self.dtype).reshape(shape).contiguous()
            check_contiguous("the gradient", rows, shape, self.dtype, self.device)
        return TableGradient(indices, rows)
