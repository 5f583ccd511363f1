"""Negatives from the unseen items, by the bisection that `reference.sampling` explains.

Many searches advance together, a round at a time, so that their cache misses overlap.
"""

from typing import NamedTuple

import numpy as np

from . import simd
from .elementary import random_bits, row_key
from .jit import helper, inlined, kernel
from .matrix import start_of
from .simd import int64

LOCKSTEP = 256  # searches


class RawPairs(NamedTuple):
    """`SortedPairs`, by address."""

    users: int
    items: int
    offsets: int
    num_items: int
    item_mass: int
    seen_mass: int


class Searches(NamedTuple):
    """Addresses of int64s, for the negatives of a block of pairs."""

    points: int  # for each negative, like the one below
    lows: int
    spans: int  # for each pair


@inlined
def mass_at(masses: int, index: int) -> int:
    return simd.int64s(masses)[index] if masses else index


@helper
def _find_items(pairs: RawPairs, points: int, count: int, items: int) -> None:
    """Write the item whose mass covers each point."""
    masses, lows = simd.int64s(pairs.item_mass), simd.int64s(items)
    for search in range(count):
        lows[search] = 0
    span = pairs.num_items
    while span > 1:
        half = span >> 1
        span -= half
        for search in range(count):
            low = lows[search]
            low += simd.only_if(masses[low + half] <= simd.int64s(points)[search], half)
            simd.prefetch(pairs.item_mass + 8 * (low + (span >> 1)))
            lows[search] = low


@inlined
def _pass_seen(
    seen: int, item_mass: int, seen_mass: int, searches: Searches, rows: int, negatives: int
) -> None:
    """Move each search's low past the seen items that were cut out before its point."""
    points, lows = simd.int64s(searches.points), simd.int64s(searches.lows)
    spans = simd.int64s(searches.spans)
    longest = 0
    for row in range(rows):
        longest = max(longest, spans[row])
    while longest:
        # The last round looks at the entry it has arrived at; the others halve the span.
        is_last = longest == 1
        longest = 0 if is_last else longest - (longest >> 1)
        for row in range(rows):
            half = spans[row] >> 1
            spans[row] -= half
            step, next_half = half + is_last, spans[row] >> 1
            if not step:
                continue
            for search in range(row * negatives, (row + 1) * negatives):
                low = lows[search]
                item = simd.int32s(seen)[low + half]
                unseen_before = mass_at(item_mass, item) - mass_at(seen_mass, low + half)
                low += simd.only_if(unseen_before <= points[search], step)
                simd.prefetch(seen + 4 * (low + next_half))
                if seen_mass:
                    simd.prefetch(seen_mass + 8 * (low + next_half))
                lows[search] = low


@kernel
def draw(
    pairs: RawPairs, positions: np.ndarray, seed: int, users: np.ndarray, items: np.ndarray
) -> None:
    offsets = simd.int64s(pairs.offsets)
    item_mass, seen_mass, null = pairs.item_mass, pairs.seen_mass, int64(0)
    negatives = items.shape[1] - 1
    everything = mass_at(item_mass, pairs.num_items)
    for row in range(len(positions)):
        users[row] = simd.int32s(pairs.users)[positions[row]]
        items[row, 0] = simd.int32s(pairs.items)[positions[row]]
    if not negatives:
        return

    block = max(1, LOCKSTEP // negatives)
    points, lows, spans = np.empty((3, block * negatives), np.int64)
    searches = Searches(start_of(points), start_of(lows), start_of(spans))
    for first in range(0, len(positions), block):
        rows = min(block, len(positions) - first)
        for user in users[first + block : first + 2 * block]:
            simd.prefetch(pairs.offsets + 8 * user)
        for row in range(rows):
            user = users[first + row]
            start, end = offsets[user], offsets[user + 1]
            simd.prefetch(pairs.items + 4 * ((start + end) >> 1))
            key = row_key(seed, positions[first + row])
            cut = mass_at(seen_mass, start)
            unseen = everything - mass_at(seen_mass, end) + cut
            spans[row] = end - start
            for column in range(negatives):
                # Less `cut`, so that it compares with running sums over all users' pairs.
                points[row * negatives + column] = (random_bits(key, column) * unseen >> 32) - cut
                lows[row * negatives + column] = start
        if item_mass:
            _pass_seen(pairs.items, item_mass, seen_mass, searches, rows, negatives)
        else:  # a copy of its own, from which the tests for masses drop out
            _pass_seen(pairs.items, null, null, searches, rows, negatives)
        for search in range(rows * negatives):
            points[search] += mass_at(seen_mass, lows[search])
        if item_mass:
            _find_items(pairs, searches.points, rows * negatives, searches.lows)
        drawn = lows if item_mass else points
        for row in range(rows):
            for column in range(negatives):
                items[first + row, 1 + column] = drawn[row * negatives + column]
