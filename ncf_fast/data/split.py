"""Divide interactions into a training side and a test side."""

from dataclasses import replace
from functools import partial
from numbers import Integral, Real

import numpy as np

from ..common.messages import option
from .interactions import (
    Interactions,
    check_is_interactions,
    of_pairs,
    pairs_of,
    select_events,
)

SPLIT_METHODS = ("random", "last", "time")


def split(
    data: Interactions,
    *,
    method: str | None = None,
    test_size: float = 0.2,
    random_state: int | np.random.Generator | None = None,
) -> tuple[Interactions, Interactions]:
    """Return ``(train, test)``, with every event on exactly one side.

    A split in time cuts at the first held-out pair, so a pair that recurs after the cut is on both
    sides, each with the weights and times of its own events.

    Args:
        data: The pairs to divide.
        method: "random" and "last" hold out each user's random or latest pairs, and leave every
            user one to train on. "time" holds out the latest pairs of all. None is "last" if
            there are timestamps that differ, and else "random".
        test_size: A float is a share. An integer is a count per user, or for "time" a count in all.
        random_state: A seed or a NumPy generator, for "random".
    """
    check_is_interactions(data)
    if method is None:
        method = "last" if _has_order_in_time(data) else "random"
    if method not in SPLIT_METHODS:
        raise ValueError(f"{option('method')} must be random, last or time, not {method!r}")
    _check_test_size(test_size)
    if method == "random":
        held = hold_out(data.user_rows, test_size, np.random.default_rng(random_state))
    else:
        held = _late_events(data, method, test_size)
    if not held.any():
        raise ValueError(
            f"the test side would be empty: {option('test_size')} is too small, "
            "or no user has two interactions"
        )
    select = data.select if method == "random" else partial(select_events, data)
    # A fit cuts its own hold-out in the same way, since that is what it will be judged by.
    return of_pairs(replace(pairs_of(select(~held)), split_method=method)), select(held)


def hold_out(user_rows: np.ndarray, test_size: float, rng: np.random.Generator) -> np.ndarray:
    """Mark a random share or count of each user's pairs, never all. ``user_rows`` is sorted."""
    _check_test_size(test_size)
    return _hold_out_latest(user_rows, rng.permutation(len(user_rows)), test_size)


def _check_test_size(test_size: float) -> None:
    is_count = isinstance(test_size, Integral) and not isinstance(test_size, bool)
    if not (test_size >= 1 if is_count else isinstance(test_size, Real) and 0 < test_size < 1):
        raise ValueError(
            f"{option('test_size')} must be a share between 0 and 1 or a whole count, "
            f"not {test_size!r}"
        )


def _has_order_in_time(data: Interactions) -> bool:
    earliest, latest = data.timestamps, data.latest_timestamps
    return earliest is not None and latest is not None and earliest.min() < latest.max()


def _late_events(data: Interactions, method: str, test_size: float) -> np.ndarray:
    """Mark the events from the first held-out pair on: each user's own, or the first of all."""
    pairs = pairs_of(data)
    if pairs.timestamps is None:
        raise ValueError(
            f"the {method!r} split needs timestamps, but the data has none; read it with "
            f"{option('timestamp')}, or ordered=True (--ordered) if its rows are in time order"
        )
    if not _has_order_in_time(data):
        raise ValueError(
            f"the {method!r} split needs timestamps that differ, but all are "
            f"{pairs.timestamps[0]}; pass {option('method', 'random')}"
        )
    if method == "time" and pairs.has_row_times:
        raise ValueError(f"ordered rows do not compare two users; pass {option('method', 'last')}")
    if method == "time" and isinstance(test_size, Integral) and test_size >= len(data):
        raise ValueError(f"{option('test_size')} must be below the {len(data):,} pairs")
    groups = data.user_rows if method == "last" else np.zeros(len(data), np.int32)
    events = pairs.events()
    ranks = events.ranks_in_time()
    first_ranks = events.per_pair(np.minimum, ranks)
    held = _hold_out_latest(groups, first_ranks, test_size)
    cuts = np.full(groups[-1] + 1, len(ranks))
    np.minimum.at(cuts, groups[held], first_ranks[held])
    return ranks >= cuts[groups][events.pair_rows]


def _hold_out_latest(groups: np.ndarray, ranks: np.ndarray, test_size: float) -> np.ndarray:
    """Mark the highest ranks in each group. ``groups`` is sorted; ``ranks`` are distinct."""
    sizes = np.bincount(groups)
    sizes = sizes[sizes > 0]
    ends = np.cumsum(sizes)
    if isinstance(test_size, Integral):
        quotas = np.full(len(sizes), min(int(test_size), len(groups)))
    else:
        # Rounding the running total keeps the overall share, even when every user is small.
        quotas = np.diff(np.floor(ends * test_size + 0.5).astype(np.int64), prepend=0)
    last_kept = ends - 1 - np.minimum(quotas, sizes - 1)
    keys = groups.astype(np.int64) * (ranks.max(initial=0) + 1) + ranks
    return keys > np.repeat(np.sort(keys)[last_kept], sizes)
