"""Negatives from the unseen items, by the bisection that `reference.sampling` explains."""

from typing import NamedTuple

import numpy as np

from . import simd
from .elementary import random_bits, row_key
from .jit import helper, inlined, kernel

LOCKSTEP = 64  # searches that advance together, so that their cache misses overlap


class Catalog(NamedTuple):
    """`Pairs`, by address."""

    users: int
    items: int
    offsets: int
    num_items: int
    item_mass: int
    seen_mass: int


@inlined
def mass_at(masses: int, index: int) -> int:
    return simd.int64s(masses)[index] if masses else index


@helper
def item_at(catalog: Catalog, point: int) -> int:
    """The item whose mass covers this point."""
    low, span = 0, catalog.num_items
    while span > 1:
        half = span >> 1
        low += half * (simd.int64s(catalog.item_mass)[low + half] <= point)
        span -= half
    return low


@kernel
def draw(
    catalog: Catalog, positions: np.ndarray, seed: int, users: np.ndarray, items: np.ndarray
) -> None:
    seen, offsets = simd.int32s(catalog.items), simd.int64s(catalog.offsets)
    item_mass, seen_mass = catalog.item_mass, catalog.seen_mass
    negatives, everything = items.shape[1] - 1, mass_at(item_mass, catalog.num_items)
    block = max(1, LOCKSTEP // max(negatives, 1))
    lows, spans, points = np.empty((3, block * negatives), np.int64)
    for row in range(len(positions)):
        users[row], items[row, 0] = simd.int32s(catalog.users)[positions[row]], seen[positions[row]]

    for first in range(0, len(positions), block):
        last, searches, longest = min(first + block, len(positions)), 0, 0
        for row in range(first, last):
            start, end = offsets[users[row]], offsets[users[row] + 1]
            cut, key = mass_at(seen_mass, start), row_key(seed, positions[row])
            unseen, longest = everything - mass_at(seen_mass, end) + cut, max(longest, end - start)
            for column in range(negatives):
                # Less `cut`, so that it compares with running sums over all users' pairs.
                points[searches] = (random_bits(key, column) * unseen >> 32) - cut
                lows[searches], spans[searches] = start, end - start
                searches += 1
        # The last round looks at the entry it has arrived at; the others halve the span.
        while longest:
            final = longest == 1
            for search in range(searches):
                half = spans[search] >> 1
                entry = lows[search] + half
                before = mass_at(item_mass, seen[entry]) - mass_at(seen_mass, entry)
                lows[search] += (half + final) * (before <= points[search])
                spans[search] -= half
            longest = 0 if final else longest - (longest >> 1)
        search = 0
        for row in range(first, last):
            for column in range(1, negatives + 1):
                point = points[search] + mass_at(seen_mass, lows[search])
                items[row, column] = item_at(catalog, point) if item_mass else point
                search += 1
