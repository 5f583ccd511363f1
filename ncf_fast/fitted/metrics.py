"""Ranking metrics on rows and arrays. A tie always counts against the relevant item."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from ..data.lists import Lists
from .scorer import Scorer

BLOCK_ENTRIES = 1 << 20  # of ranked lists at a time


def hits_of(relevant: Lists, items: np.ndarray) -> np.ndarray:
    """Which items of each user's row are in that user's list."""
    return relevant.find(np.arange(len(items))[:, None], items) >= 0


def ranked_lists(
    scorer: Scorer,
    users: np.ndarray,
    seen: Lists,
    relevant: Lists,
    k: int,
    candidates: Tensor | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The top k items, and which are relevant. `seen` and `relevant` have a list for each user."""
    scores, items = scorer.top_k(users, k + 1, seen, candidates)
    hits = hits_of(relevant, items)
    if items.shape[1] > k:
        # A tie across the cut hides rivals that must go first. Fetch them in the others' place.
        tied = np.flatnonzero((scores[:, k - 1] == scores[:, k]) & (items[:, k] >= 0))
        if len(tied):
            masked = seen.of_users(tied).union(relevant.of_users(tied))
            rival_scores, rivals = scorer.top_k(users[tied], k + 1, masked, candidates)
            both = np.hstack([rival_scores, np.where(hits[tied], scores[tied], -np.inf)])
            order = np.argsort(-both, 1, kind="stable")[:, : k + 1]
            scores[tied] = np.take_along_axis(both, order, 1)
            items[tied] = np.take_along_axis(np.hstack([rivals, items[tied]]), order, 1)
            hits = hits_of(relevant, items)
    order = np.lexsort((hits, -scores))[:, :k]
    return np.take_along_axis(items, order, 1), np.take_along_axis(hits, order, 1)


def per_user(hits: np.ndarray, totals: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """From [users, at most k] hits and each user's number of relevant items."""
    ranks, found = np.arange(1, hits.shape[1] + 1), hits.sum(1)
    ideal_lengths = np.minimum(totals, k)
    ideal = np.cumsum(1 / np.log2(np.arange(ideal_lengths.max()) + 2))[ideal_lengths - 1]
    return {
        "hr": found > 0,
        "recall": found / totals,
        "precision": found / k,
        "ndcg": (hits / np.log2(ranks + 1)).sum(1) / ideal,
        "mrr": (hits / ranks).max(1),
        "map": (hits * hits.cumsum(1) / ranks).sum(1) / totals,
    }


def by_user(hits: np.ndarray, totals: np.ndarray, ks: Sequence[int]) -> pd.DataFrame:
    """A row for each user, and a column for each metric at each k."""
    at_each = {k: per_user(hits[:, :k], totals, k) for k in ks}
    columns = {f"{name}@{k}": values for k in ks for name, values in at_each[k].items()}
    return pd.DataFrame(columns, dtype=float)


def full_ranking(
    scorer: Scorer,
    users: np.ndarray,
    seen: Lists,
    relevant: Lists,
    totals: np.ndarray,
    ks: Sequence[int],
    candidates: Tensor | None = None,
) -> tuple[pd.DataFrame, np.ndarray]:
    """The metrics `by_user`, and each item's best place in anyone's list, from 0.

    `seen` is by user row. `relevant` and `totals` follow `users`; totals include sure misses.
    """
    num_items = scorer.model.item.rows
    longest = min(max(ks), num_items if candidates is None else len(candidates))
    best_places = np.full(num_items + 1, max(ks))  # the spare entry takes the padding
    blocks = []
    step = max(1, BLOCK_ENTRIES // max(longest, 16))
    for start in range(0, len(users), step):
        block = np.arange(start, min(start + step, len(users)))
        lists = seen.of_users(users[block]), relevant.of_users(block)
        items, hits = ranked_lists(scorer, users[block], *lists, longest, candidates)
        np.minimum.at(best_places, items.ravel(), np.tile(np.arange(items.shape[1]), len(items)))
        blocks.append(by_user(hits, totals[block], ks))
    return pd.concat(blocks), best_places[:-1]


def _sorting_keys(scorer: Scorer, users: np.ndarray, lists: Lists) -> np.ndarray:
    """An integer for each entry, which orders them by user and then by falling score."""
    owners = lists.users
    scores = scorer.scores(users[owners], lists.items).astype(np.float32, copy=False)
    bits = (0 - scores).view(np.int32)  # the subtraction also makes the two zeros one
    # A negative float's bits fall as it rises, unless all but the sign are flipped.
    return (owners.astype(np.int64) << 32) + (bits ^ (bits >> 31 & 0x7FFFFFFF))


def sampled_ranking(
    scorer: Scorer,
    users: np.ndarray,
    negatives: Lists,
    relevant: Lists,
    totals: np.ndarray,
    ks: Sequence[int],
) -> dict[str, float]:
    """Each relevant item among its user's negatives, averaged within a user and summed over all."""
    rivals = np.sort(_sorting_keys(scorer, users, negatives))
    owners = relevant.users
    places = rivals.searchsorted(_sorting_keys(scorer, users, relevant), "right")
    ahead = places - negatives.offsets[owners]
    shares = 1 / totals[owners]
    sums = {}
    for k in ks:
        sums[f"sampled_hr@{k}"] = float(shares[ahead < k].sum())
        sums[f"sampled_ndcg@{k}"] = float((shares / np.log2(ahead + 2))[ahead < k].sum())
    return sums
