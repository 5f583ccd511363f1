"""Negatives from the unseen items, by the bisection that `reference.sampling` explains."""

from typing import NamedTuple

import numpy as np

from . import simd
from .elementary import random_bits, row_key
from .jit import helper, inlined, kernel

LOCKSTEP = 64  # searches that advance together, so that their cache misses overlap


class RawPairs(NamedTuple):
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
def item_at(pairs: RawPairs, point: int) -> int:
    """The item whose mass covers this point."""
    low, span = 0, pairs.num_items
    while span > 1:
        half = span >> 1
        low += half * (simd.int64s(pairs.item_mass)[low + half] <= point)
        span -= half
    return low


@kernel
def draw(
    pairs: RawPairs, positions: np.ndarray, seed: int, users: np.ndarray, items: np.ndarray
) -> None:
    seen, offsets = simd.int32s(pairs.items), simd.int64s(pairs.offsets)
    item_mass, seen_mass = pairs.item_mass, pairs.seen_mass
    negatives = items.shape[1] - 1
    everything = mass_at(item_mass, pairs.num_items)
    block = max(1, LOCKSTEP // max(negatives, 1))
    lows, spans, points = np.empty((3, block * negatives), np.int64)
    for row in range(len(positions)):
        users[row] = simd.int32s(pairs.users)[positions[row]]
        items[row, 0] = seen[positions[row]]

    for first in range(0, len(positions), block):
        last = min(first + block, len(positions))
        searches = 0
        longest = 0
        for row in range(first, last):
            start, end = offsets[users[row]], offsets[users[row] + 1]
            key = row_key(seed, positions[row])
            cut = mass_at(seen_mass, start)
            unseen = everything - mass_at(seen_mass, end) + cut
            longest = max(longest, end - start)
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
                items[row, column] = item_at(pairs, point) if item_mass else point
                search += 1


@kernel
def draw_shared(pairs: RawPairs, first_seed: int, items: np.ndarray) -> None:
    """A row of `items` for each seed from `first_seed` on."""
    everything = mass_at(pairs.item_mass, pairs.num_items)
    for step in range(items.shape[0]):
        key = row_key(first_seed + step, first_seed + step)
        for column in range(items.shape[1]):
            point = random_bits(key, column) * everything >> 32
            items[step, column] = item_at(pairs, point) if pairs.item_mass else point
