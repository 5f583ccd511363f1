"""Divide interactions into a training side and a test side."""

from numbers import Integral, Real

import numpy as np

from ..common.messages import option
from .interactions import Interactions, pairs_of

SPLIT_METHODS = ("random", "last", "time")


def split(
    data: Interactions,
    *,
    method: str = "random",
    test_size: float = 0.2,
    random_state: int | np.random.Generator | None = None,
) -> tuple[Interactions, Interactions]:
    """Return ``(train, test)``, with every pair on exactly one side.

    Args:
        data: The pairs to divide.
        method: "random" and "last" hold out each user's random or latest pairs, and leave every
            user one to train on. "time" holds out the latest pairs of all.
        test_size: A float is a share. An integer is a count per user, or for "time" a count in all.
        random_state: A seed or a NumPy generator, for "random".
    """
    if method not in SPLIT_METHODS:
        raise ValueError(f"{option('method')} must be random, last or time, not {method!r}")
    _check_test_size(test_size)
    if method == "random":
        held = hold_out(data.user_rows, test_size, np.random.default_rng(random_state))
    elif method == "last":
        held = _hold_out_latest(data.user_rows, _rank_in_time(data, method), test_size)
    else:
        held = _hold_out_latest(
            np.zeros(len(data), np.int32), _rank_in_time(data, method), test_size
        )
        if isinstance(test_size, Integral) and test_size >= len(data):
            raise ValueError(f"{option('test_size')} must be below the {len(data):,} pairs")
    if not held.any():
        raise ValueError(
            f"the test side would be empty: {option('test_size')} is too small, "
            "or no user has two interactions"
        )
    return data.select(~held), data.select(held)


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


def _rank_in_time(data: Interactions, method: str) -> np.ndarray:
    """Each pair's place in time, ties going by the order of the input."""
    pairs = pairs_of(data)
    if pairs.timestamps is None or pairs.input_order is None:
        raise ValueError(f"the {method!r} split needs timestamps, but {pairs.why_no_timestamps}")
    if (pairs.timestamps == pairs.timestamps[0]).all():
        raise ValueError(
            f"the {method!r} split needs timestamps that differ, but all are "
            f"{pairs.timestamps[0]}; pass {option('method', 'random')}"
        )
    ranks = np.empty(len(pairs), np.int64)
    ranks[np.lexsort((pairs.input_order, pairs.timestamps))] = np.arange(len(pairs))
    return ranks


def _hold_out_latest(groups: np.ndarray, ranks: np.ndarray, test_size: float) -> np.ndarray:
    """Mark the highest ranks in each group. ``groups`` is sorted; ``ranks`` is a permutation."""
    sizes = np.bincount(groups)
    sizes = sizes[sizes > 0]
    ends = np.cumsum(sizes)
    if isinstance(test_size, Integral):
        quotas = np.full(len(sizes), min(int(test_size), len(groups)))
    else:
        # Rounding the running total keeps the overall share, even when every user is small.
        quotas = np.diff(np.floor(ends * test_size + 0.5).astype(np.int64), prepend=0)
    last_kept = ends - 1 - np.minimum(quotas, sizes - 1)
    keys = groups.astype(np.int64) * len(groups) + ranks
    return keys > np.repeat(np.sort(keys)[last_kept], sizes)
