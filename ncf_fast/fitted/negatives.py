"""Draw distinct items that are not in a user's list, for many users at once."""

import numpy as np

from ..data.lists import Lists, pair_keys

# With this many times more to choose from than is drawn, few draws collide.
ROOMY = 4


def _distinct_below(limits: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """For each limit, a sorted row of `count` distinct numbers below it."""
    numbers = (rng.random((len(limits), count)) * limits[:, None]).astype(np.int32)
    unsettled = np.arange(len(limits))
    while len(unsettled):
        rows = np.sort(numbers[unsettled])
        row, column = np.divmod(np.flatnonzero(rows[:, 1:] == rows[:, :-1]), max(1, count - 1))
        rows[row, column] = rng.integers(limits[unsettled[row]])
        numbers[unsettled] = rows
        unsettled = unsettled[np.unique(row)]
    return numbers


def drawn_outside(taken: Lists, num_items: int, count: int, rng: np.random.Generator) -> Lists:
    """For each list, `count` of the items that it lacks, or all of them if there are fewer."""
    free = num_items - taken.counts
    lengths = np.minimum(free, count)
    places = np.zeros((len(free), lengths.max()), np.int32)  # among a user's free items
    is_roomy = free >= ROOMY * count
    places[is_roomy] = _distinct_below(free[is_roomy], places.shape[1], rng)
    for user in np.flatnonzero(~is_roomy):
        chosen = rng.choice(free[user], lengths[user], replace=False, shuffle=False)
        places[user, : lengths[user]] = np.sort(chosen)
    drawn = Lists(
        np.append(0, np.cumsum(lengths)), places[np.arange(places.shape[1]) < lengths[:, None]]
    )
    # The nth free item is n, plus one for each taken item with at most n free ones before it.
    owners, drawers = taken.users, drawn.users
    free_before = taken.items - (np.arange(len(owners)) - taken.offsets[owners])
    passed = pair_keys(owners, free_before).searchsorted(pair_keys(drawers, drawn.items), "right")
    return drawn._replace(items=(drawn.items + passed - taken.offsets[drawers]).astype(np.int32))
