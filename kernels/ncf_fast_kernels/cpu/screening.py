"""Rule out the items that cannot be among one user's best, by reading only their int8 codes.

An item's row is q = scale * (codes + errors), where no error is above 1/2. So u . q lies within
scale * |u|_1 / 2 of scale * (u . codes). An item whose upper bound is below the k-th best of the
lower bounds is beaten by k others.
"""

from typing import NamedTuple

import numpy as np

from ..screen import LARGEST, LARGEST_CODE, SMALLEST, TILE
from . import simd
from .jit import helper, inlined
from .matrix import start_of
from .ranking import EMPTY, key_of, replace_worst, score_of
from .simd import LANES, single

# What fp32's rounding can add to a code's error, in both products and the norms, for each factor.
ROUNDING = LARGEST_CODE * 2.0**-22
GAVE_UP = -1

byte_products = simd.byte_products(TILE)


class RawScreen(NamedTuple):
    """`Screen`, by address, with the one row of scales that the model needs."""

    codes: int = 0
    scales: int = 0


@helper
def is_among(ascending: np.ndarray, row: int) -> bool:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low < len(ascending) and ascending[low] == row


@inlined
def _still_in_reach(rows: np.ndarray, uppers: np.ndarray, count: int, threshold: float) -> int:
    kept = 0
    for place in range(count):
        if not uppers[place] < threshold:
            rows[kept] = rows[place]
            uppers[kept] = uppers[place]
            kept += 1
    return kept


@helper
def survivors(
    screen: RawScreen,
    user: int,
    factors: int,
    bias: float,
    denied: np.ndarray,
    first: int,
    last: int,
    heap: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Fill `rows` with the items that may be among the best `len(heap)`, and count them.

    `user` is the address of u, and `first` starts a tile. If too many survive for `rows`, or u
    is beyond the sizes that the bound allows for, the result is GAVE_UP.
    """
    length = 0.0
    for factor in range(factors):
        length += abs(simd.floats(user)[factor])
    if not SMALLEST <= length <= LARGEST:
        return GAVE_UP
    slack = single(length * (0.5 + ROUNDING * (factors + 8)))
    products = np.empty(TILE, np.float32)
    uppers = np.empty(len(rows), np.float32)
    for place in range(len(heap)):
        heap[place] = EMPTY
    threshold = single(-np.inf)
    count = 0

    for start in range(first, last, TILE):
        out = start_of(products)
        scales = screen.scales + 4 * start
        byte_products(out, screen.codes + start * factors, user, factors)
        entrants = 0  # a bit for each item of the tile whose upper bound beats the threshold
        for item in range(0, TILE, LANES):
            upper = (simd.load_all(out + 4 * item) + slack) * simd.load_all(scales + 4 * item)
            entrants |= simd.lanes_above(upper + bias, threshold) << item
        while entrants:
            item = simd.lowest_bit(entrants)
            entrants &= entrants - 1
            if start + item >= last or is_among(denied, start + item):
                continue
            scale = simd.floats(scales)[item]
            rows[count] = start + item
            uppers[count] = (products[item] + slack) * scale + bias
            count += 1
            lower = (products[item] - slack) * scale + bias
            if lower > threshold:  # never NaN
                replace_worst(start_of(heap), len(heap), key_of(lower, start + item))
                threshold = score_of(heap[0])
        if count + TILE > len(rows):
            count = _still_in_reach(rows, uppers, count, threshold)
            if 2 * count > len(rows):
                return GAVE_UP
    return _still_in_reach(rows, uppers, count, threshold)
