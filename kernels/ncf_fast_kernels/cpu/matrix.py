"""Matrices in raw memory, and the linear algebra that the kernels are written in.

Scratch matrices are padded, to whole vectors across and whole blocks down, so only the callers'
own tensors need the `_part` functions. A hot loop takes a row's `whole_vectors` first, with a
constant count from which the tests of length drop out, and then what is left.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..pages import CACHE_LINE, HUGE_PAGE, zero_bytes
from . import simd
from .jit import helper, inlined
from .simd import (
    BLOCK_ROWS,
    FREE_MASKS,
    LANES,
    LINE_VECTORS,
    SHORT_ROWS,
    TALL_ROWS,
    WIDE_VECTORS,
    Vector,
)

STRIP_DEPTH = 4096 // (WIDE_VECTORS * LANES)  # so that a strip of a matmul takes 16 KB
_C_TYPES: dict[torch.dtype, Any] = {
    torch.int64: ctypes.c_int64,
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
}


class Matrix(NamedTuple):
    address: int  # 0 for a matrix that is absent
    stride: int  # bytes from row to row


class RawRows(NamedTuple):
    """One part of an embedding table."""

    address: int
    stride: int
    width: int
    element_size: int  # 2 for bf16


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def scalar_of(tensor: Tensor) -> Any:
    """Its `value` reads and writes the tensor's one element, for a tenth of torch's cost."""
    return _C_TYPES[tensor.dtype].from_address(tensor.data_ptr())


def matrix_of(tensor: Tensor | None) -> Matrix:
    return Matrix(0, 0) if tensor is None else Matrix(tensor.data_ptr(), 4 * tensor.stride(0))


def rows_of(part: Tensor | None) -> RawRows:
    if part is None:
        return RawRows(0, 0, 0, 4)
    size = part.itemsize
    return RawRows(part.data_ptr(), size * part.stride(0), part.shape[1], size)


@inlined
def start_of(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inlined
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@inlined
def whole_vectors(width: int) -> int:
    """The floats of a row that fill vectors."""
    return width & -LANES


@inlined
def padded(width: int) -> int:
    """Floats in a scratch row. Long rows get a spare vector, or they would share cache sets."""
    whole = round_up(width, LANES)
    return whole + LANES if whole >= 128 else whole


class Arena:
    """Hands out zeroed scratch, and keeps it alive while kernels hold its addresses."""

    def __init__(self, block_bytes: int = HUGE_PAGE) -> None:
        self.blocks: list[np.ndarray] = []
        self.block_bytes = block_bytes
        self.free = 0  # the address of the last block's unused part
        self.end = 0

    def floats(self, count: int) -> int:
        """The address of this many floats, with a spare vector after them."""
        size = round_up(4 * (count + LANES), CACHE_LINE)
        if self.free + size > self.end:
            block = zero_bytes(max(size, self.block_bytes))
            self.blocks.append(block)
            self.free = block.ctypes.data
            self.end = self.free + len(block)
        self.free += size
        return self.free - size

    def matrix(self, rows: int, width: int) -> Matrix:
        return Matrix(self.floats(round_up(rows, BLOCK_ROWS) * padded(width)), 4 * padded(width))

    def unpadded(self, rows: int, width: int) -> Matrix:
        return Matrix(self.floats(rows * width), 4 * width)


@inlined
def at(matrix: Matrix, row: int, column: int) -> int:
    return matrix.address + row * matrix.stride + 4 * column


@inlined
def load(matrix: Matrix, row: int, column: int) -> Vector:
    return simd.load_all(at(matrix, row, column))


@inlined
def store(matrix: Matrix, row: int, column: int, value: Vector) -> None:
    simd.store_all(at(matrix, row, column), value)


@inlined
def add(matrix: Matrix, row: int, column: int, value: Vector) -> None:
    store(matrix, row, column, load(matrix, row, column) + value)


@inlined
def load_part(address: int, count: int) -> Vector:
    """A vector of at most `count` floats, padded with zeros."""
    if FREE_MASKS or count < LANES:
        return simd.load_first(address, count)
    return simd.load_all(address)


@inlined
def store_part(address: int, count: int, value: Vector) -> None:
    if FREE_MASKS or count < LANES:
        simd.store_first(address, count, value)
    else:
        simd.store_all(address, value)


@inlined
def read_row(out: int, table: RawRows, row: int) -> None:
    """Copy a table's row into scratch, as fp32 and padded with zeros."""
    source, width = table.address + row * table.stride, table.width
    if table.element_size == 4:
        whole = whole_vectors(width)
        for offset in range(0, 4 * whole, 4 * LANES):
            simd.store_all(out + offset, simd.load_all(source + offset))
        if whole < width:
            simd.store_all(out + 4 * whole, simd.load_first(source + 4 * whole, width - whole))
    else:
        for column in range(0, width, LANES):
            value = simd.load_first_bf16(source + 2 * column, width - column)
            simd.store_all(out + 4 * column, value)


@inlined
def prefetch_bytes(address: int, size: int, to_write: bool = False) -> None:
    line = address & -CACHE_LINE
    while line < address + size:
        if to_write:
            simd.prefetch_to_write(line)
        else:
            simd.prefetch(line)
        line += CACHE_LINE


@inlined
def prefetch_row(table: RawRows, row: int, to_write: bool = False) -> None:
    prefetch_bytes(table.address + row * table.stride, table.width * table.element_size, to_write)


@inlined
def dot(a: Matrix, a_row: int, b: Matrix, b_row: int, width: int) -> float:
    """In two sums, so that a product seldom waits for the one before it."""
    even = odd = simd.splat(0)
    column = 0
    while column + LANES < width:
        even += load(a, a_row, column) * load(b, b_row, column)
        odd += load(a, a_row, column + LANES) * load(b, b_row, column + LANES)
        column += 2 * LANES
    if column < width:
        even += load(a, a_row, column) * load(b, b_row, column)
    return simd.total(even + odd)


@helper
def clear(address: int, count: int) -> None:
    for offset in range(0, count, LANES):
        simd.store_all(address + 4 * offset, 0)


@helper
def copy(out: Matrix, source: Matrix, rows: int, width: int) -> None:
    for row in range(rows):
        for column in range(0, width, LANES):
            value = load_part(at(source, row, column), width - column)
            store_part(at(out, row, column), width - column, value)


@helper
def transpose(out: Matrix, source: Matrix, rows: int, width: int) -> None:
    """out[:width, :rows] = source[:rows, :width].T."""
    for first in range(0, rows, LANES):
        in_blocks = whole_vectors(width) if first + LANES <= rows else 0
        for column in range(0, in_blocks, LANES):
            block = at(source, first, column)
            simd.transpose_block(at(out, column, first), out.stride, block, source.stride)
        for column in range(in_blocks, width):
            target = simd.floats(at(out, column, 0))
            for row in range(first, min(first + LANES, rows)):
                target[row] = simd.floats(at(source, row, column))[0]


@inlined
def _strip_product(
    out: Matrix, start: Matrix, a: Matrix, a_step: int, b: Matrix, rows: int, depth: int, size: int
) -> None:
    """For a strip of `b` that is `size` vectors wide, and stays in L1 while `a` passes it."""
    in_tall_blocks = rows - rows % (2 * TALL_ROWS)  # two of them end where a short block does
    row = 0
    while row < rows:
        target = (at(out, row, 0), out.stride, at(start, row, 0), start.stride)
        factors = (at(a, row, 0), a.stride, a_step, b.address, b.stride, depth)
        if size == WIDE_VECTORS and row < in_tall_blocks:
            simd.tall_block(*(target + factors))
            row += TALL_ROWS
        elif size == WIDE_VECTORS:
            simd.short_block(*(target + factors))
            row += SHORT_ROWS
        elif size == 2:
            simd.double_block(*(target + factors))
            row += BLOCK_ROWS
        else:
            simd.single_block(*(target + factors))
            row += BLOCK_ROWS


@inlined
def corner(matrix: Matrix, row: int, column: int) -> Matrix:
    """The part of a matrix that starts here."""
    return Matrix(at(matrix, row, column), matrix.stride)


@helper
def _product(
    out: Matrix, start: Matrix, a: Matrix, a_step: int, b: Matrix, rows: int, depth: int, width: int
) -> None:
    column = 0
    while column < width:
        left = round_up(width - column, LANES) // LANES
        size = WIDE_VECTORS if left >= WIDE_VECTORS else min(left, 2)
        target, so_far = corner(out, 0, column), corner(start, 0, column)
        for first in range(0, max(depth, 1), STRIP_DEPTH):
            part, strip = Matrix(a.address + first * a_step, a.stride), corner(b, first, column)
            count = min(STRIP_DEPTH, depth - first)
            _strip_product(target, so_far, part, a_step, strip, rows, count, size)
            so_far = target
        column += size * LANES


@inlined
def multiply(
    out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, width: int
) -> None:
    """out = start + a[:rows, :depth] @ b[:depth, :width]. A `start` of stride 0 is a bias."""
    _product(out, start, a, simd.int64(4), b, rows, depth, width)


@inlined
def add_transposed_product(
    out: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, width: int
) -> None:
    """out += a[:depth, :rows].T @ b[:depth, :width]."""
    _product(out, out, Matrix(a.address, 4), a.stride, b, rows, depth, width)


@inlined
def weighted_sum(out: int, start: int, weights: int, b: Matrix, depth: int, width: int) -> None:
    """out = start + weights[:depth] @ b[:depth, :width], for one row."""
    column = 0
    while column < width:
        target = (out + 4 * column, 0, start + 4 * column, 0)
        factors = (weights, 0, 4, at(b, 0, column), b.stride, depth)
        if column + LINE_VECTORS * LANES <= width:
            simd.wide_line(*(target + factors))
            column += LINE_VECTORS * LANES
        else:
            simd.single_line(*(target + factors))
            column += LANES
