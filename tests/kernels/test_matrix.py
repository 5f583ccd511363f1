"""The CPU kernels' linear algebra, at sizes on either side of every kind of block."""

import ctypes
from itertools import product

import numpy as np
from numba import njit

from ncf_fast_kernels.cpu import matrix
from ncf_fast_kernels.cpu.simd import BLOCK_ROWS

ROWS = (1, 5, 12, 13, 24, 31)
WIDTHS = (1, 8, 16, 17, 33, 49, 64, 100, 130)
DEPTHS = (1, matrix.STRIP_DEPTH, 2 * matrix.STRIP_DEPTH + 3)


def random_matrix(arena, rows, width):
    """A scratch matrix, a view of its values, and one of the spare block of rows below it."""
    height = matrix.round_up(rows, BLOCK_ROWS)
    raw = arena.matrix(height + BLOCK_ROWS, width)
    pointer = ctypes.cast(raw.address, ctypes.POINTER(ctypes.c_float))
    whole = np.ctypeslib.as_array(pointer, (height + BLOCK_ROWS, raw.stride // 4))
    whole[:rows, :width] = np.random.default_rng([rows, width]).integers(-3, 4, (rows, width))
    whole[height:] = 77
    return raw, whole[:rows, :width], whole[height:]


def test_both_products_are_exact_on_whole_numbers_and_stay_within_their_padding():
    multiply = njit(lambda *arguments: matrix.multiply(*arguments))
    add_product = njit(lambda *arguments: matrix.add_transposed_product(*arguments))
    for rows, depth, width in product(ROWS, DEPTHS, WIDTHS):
        arena = matrix.Arena()
        out, result, spare = random_matrix(arena, rows, width)
        bias, bias_values, _ = random_matrix(arena, 1, width)
        a, a_values, _ = random_matrix(arena, rows, depth)
        c, c_values, _ = random_matrix(arena, depth, rows)
        b, b_values, _ = random_matrix(arena, depth, width)

        multiply(out, bias._replace(stride=0), a, b, rows, depth, width)
        add_product(out, c, b, rows, depth, width)

        expected = bias_values + (a_values + c_values.T) @ b_values
        np.testing.assert_array_equal(result, expected, str((rows, depth, width)))
        assert (spare == 77).all()


def test_a_weighted_sum_of_rows_is_exact_on_whole_numbers():
    weighted_sum = njit(lambda *arguments: matrix.weighted_sum(*arguments))
    for depth, width in product((1, 2, 9), WIDTHS):
        arena = matrix.Arena()
        out, result, _ = random_matrix(arena, 2, width)
        weights, weight_values, _ = random_matrix(arena, 1, depth)
        b, b_values, _ = random_matrix(arena, depth, width)
        expected = result.copy()
        expected[0] += weight_values[0] @ b_values

        weighted_sum(out.address, out.address, weights.address, b, depth, width)

        np.testing.assert_array_equal(result, expected, str((depth, width)))


def test_transpose():
    transpose = njit(lambda *arguments: matrix.transpose(*arguments))
    for rows, width in product(WIDTHS, WIDTHS):
        arena = matrix.Arena()
        source, values, _ = random_matrix(arena, rows, width)
        out, result, spare = random_matrix(arena, width, rows)
        result[:] = np.nan
        transpose(out, source, rows, width)
        np.testing.assert_array_equal(result, values.T)
        assert (spare == 77).all()
