"""Copies of a batch's ids. At a small batch, torch takes twice as long over one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from . import simd
from .jit import kernel


@kernel
def copy_ids(out: int, ids: int, count: int) -> None:
    for position in range(count):
        simd.int64s(out)[position] = simd.int64s(ids)[position]


@kernel
def _copy_strided(layout: np.ndarray, source: int, row_stride: int, column_stride: int) -> None:
    """`layout` is a matrix's address, shape and strides, and then the shape of the source."""
    target, rows, columns, out_row_stride, out_column_stride, source_rows, source_columns = layout
    down = rows, out_row_stride, row_stride if source_rows > 1 else 0
    across = columns, out_column_stride, column_stride if source_columns > 1 else 0
    lines, out_line_stride, line_stride = across if rows > columns else down
    length, out_step, step = down if rows > columns else across
    for line in range(lines):
        out = simd.int64s(target + 8 * line * out_line_stride)
        ids = simd.int64s(source + 8 * line * line_stride)
        for position in range(length):
            out[position * out_step] = ids[position * step]


def copier(place: Tensor, like: Tensor) -> Callable[[Tensor], object]:
    """`preparing.PreparedStep.copier`."""
    is_plain = type(like) is Tensor and like.is_cpu
    if not is_plain or not like.dtype == place.dtype == torch.int64:
        return place.copy_
    like.expand_as(place)  # which raises unless it fits
    matrix, source = torch.atleast_2d(place, like)
    layout = np.array([matrix.data_ptr(), *matrix.shape, *matrix.stride(), *source.shape], np.int64)

    def copy(ids: Tensor) -> None:
        strides = ids.stride()
        _copy_strided(layout, ids.data_ptr(), strides[0], strides[-1])

    return copy
