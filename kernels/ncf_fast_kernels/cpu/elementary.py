"""Elementary functions on vectors, accurate to float32's rounding, and `counter`'s hash."""

import math

import numpy as np

from ..counter import GOLDEN, MIX_FIRST, MIX_SECOND
from . import simd
from .jit import helper, inlined
from .simd import Vector

LOG2_E = 1 / math.log(2)
LN2_HIGH = 355 / 512  # so few bits that a whole exponent times it is exact
LN2_LOW = math.log(2) - LN2_HIGH
TAYLOR_EXP = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
TAYLOR_ATANH = tuple(1 / power for power in range(13, 0, -2))


@inlined
def relu(x: Vector) -> Vector:
    return simd.if_less(x, 0, 0, x)  # this way round, NaN stays NaN


@inlined
def sqrt(x: Vector) -> Vector:
    """Wide vectors take Newton's method, since they would keep Adam waiting for the divider."""
    if simd.LANES <= 8:
        return simd.square_root(x)
    inverse, half = simd.rough_inverse_sqrt(x), 0.5 * x
    inverse *= 1.5 - half * inverse * inverse
    inverse *= 1.5 - half * inverse * inverse
    root = x * inverse
    return root + (x - root * root) * (0.5 * inverse)


@inlined
def polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    c6, c5, c4, c3, c2, c1, c0 = coefficients
    return (((((c6 * x + c5) * x + c4) * x + c3) * x + c2) * x + c1) * x + c0


@inlined
def exp(x: Vector) -> Vector:
    """For x <= 0."""
    exponent = simd.floor(x * LOG2_E + 0.5)
    rest = x - exponent * LN2_HIGH - exponent * LN2_LOW
    scale = simd.power_of_two(simd.if_less(-127, exponent, exponent, -127))
    return simd.if_less(x, -87, 0, polynomial(rest, TAYLOR_EXP) * scale)


@helper
def softplus_and_sigmoid(x: Vector) -> tuple[Vector, Vector]:
    small = exp(simd.if_less(x, 0, x, 0 - x))
    ratio = small / (2 + small)  # log(1 + small) = 2 atanh(ratio)
    softplus = relu(x) + 2 * ratio * polynomial(ratio * ratio, TAYLOR_ATANH)
    return softplus, simd.if_less(x, 0, small, 1) / (1 + small)


@inlined
def mix(value: int) -> int:
    bits = np.int64(np.uint32(value))
    bits = np.int64(np.uint32((bits ^ (bits >> 16)) * MIX_FIRST))
    bits = np.int64(np.uint32((bits ^ (bits >> 13)) * MIX_SECOND))
    return bits ^ (bits >> 16)  # type: ignore[return-value]


@inlined
def row_key(seed: int, row: int) -> int:
    return mix(mix(seed) + row)


@inlined
def random_bits(key: int, column: int) -> int:
    return mix(key + column * GOLDEN)
