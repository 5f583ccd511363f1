"""Score a fitted model on held-out interactions, given under the user's own ids."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Model, Table

from ..common.limits import MAX_K, MAX_NEGATIVES, checked_count
from ..common.messages import counted, logger
from ..data import Ids, Interactions
from ..data.interactions import rows_of
from ..data.lists import Lists
from . import metrics
from .record import Fitted, HoldsFitted, fitted_of
from .scorer import Scorer


class HeldOut(NamedTuple):
    users: np.ndarray  # rows, ascending
    relevant: Lists  # for each of them, the held-out items that the model knows
    totals: np.ndarray  # and how many there are, known or not

    def subset(self, chosen: np.ndarray) -> "HeldOut":
        return HeldOut(self.users[chosen], self.relevant.of_users(chosen), self.totals[chosen])


def _warn(text: str, count: int | np.integer, noun: str) -> None:
    if count:
        logger.warning(text, counted(int(count), noun))


def held_out(test: Interactions, user_ids: Ids, item_ids: Ids, seen: Lists) -> HeldOut:
    users, items = rows_of(test, user_ids, item_ids)
    known = users >= 0
    if not known.any():
        raise ValueError("none of the held-out users occurs in the training data")
    users, places, totals = np.unique(users[known], return_inverse=True, return_counts=True)
    items = items[known]
    repeats = np.count_nonzero(seen.of_users(users).find(places, items) >= 0)
    _warn("skipped %s that training never saw", test.num_users - len(users), "held-out user")
    unknown = np.count_nonzero(items < 0)
    _warn("%s with an item that training never saw: counted as missed", unknown, "held-out pair")
    repeated = "%s also in the training data: full ranking counts those as missed"
    _warn(repeated, repeats, "held-out pair")
    return HeldOut(users, Lists.of(places[items >= 0], items[items >= 0], len(users)), totals)


def _drawn_negatives(fitted: Fitted, test: HeldOut, count: int, seed: int | None) -> Lists:
    rng = np.random.default_rng(seed)
    taken = fitted.seen.of_users(test.users).union(test.relevant)
    lists = []
    for items in np.split(taken.items, taken.offsets[1:-1]):
        free = len(fitted.item_ids) - len(items)
        nth = np.sort(rng.choice(free, min(count, free), replace=False, shuffle=False))
        lists.append(nth + np.searchsorted(items - np.arange(len(items)), nth, "right"))
    return Lists(np.cumsum([0, *map(len, lists)]), np.concatenate(lists).astype(np.int32))


def _listed_negatives(fitted: Fitted, test: HeldOut, listed: Interactions) -> tuple[HeldOut, Lists]:
    users, items = rows_of(listed, fitted.user_ids, fitted.item_ids)
    covered = np.flatnonzero(np.isin(test.users, users))
    if not len(covered):
        raise ValueError("no held-out user has a list of negatives")
    _warn("skipped %s with no list of negatives", len(test.users) - len(covered), "held-out user")
    test = test.subset(covered)
    tested = np.isin(users, test.users)
    places, items = np.searchsorted(test.users, users[tested]), items[tested]
    _warn("left out %s that training never saw", np.count_nonzero(items < 0), "negative")
    usable = (items >= 0) & (test.relevant.find(places, items) < 0)
    return test, Lists.of(places[usable], items[usable], len(test.users))


def popularity(fitted: Fitted) -> Scorer:
    """MF with one factor: 1 for every user, and each item's number of users."""
    counts = torch.from_numpy(np.bincount(fitted.seen.items, minlength=len(fitted.item_ids)))
    items = counts.to(fitted.module.item_embedding.weight.device, torch.float32)[:, None]
    users = items.new_ones(len(fitted.user_ids), 1)
    shape = Architecture(1, 0, (), has_output=False)
    return Scorer(Model(shape, Table(None, users), Table(None, items), items.new_empty(0)), "auto")


def evaluate(
    recommender: HoldsFitted,
    test: Interactions,
    *,
    k: int | Iterable[int] = 10,
    negatives: int | Interactions | None = None,
    baseline: bool = False,
    random_state: int | None = None,
) -> dict[str, float]:
    """Metrics at each k, over the whole catalog less the user's training items.

    Args:
        recommender: A fitted `Recommender`.
        test: Held-out pairs, under the same ids as the training data.
        k: The length of a list, or several lengths.
        negatives: Rank a held-out item only among this many unseen items, or among those that
            these `Interactions` list for its user. The keys then start with "sampled_".
        baseline: Whether to add the same metrics for ranking by popularity, under keys that start
            with "popularity_".
        random_state: Seed of the drawn negatives.
    """
    asked = dict.fromkeys(k if isinstance(k, Iterable) else [k])  # each once, in the order given
    ks = [checked_count("k", length, MAX_K) for length in asked]
    if not ks:
        raise ValueError("k must hold at least one cut-off")
    fitted = fitted_of(recommender)
    held = held_out(test, fitted.user_ids, fitted.item_ids, fitted.seen)
    measure: Callable[..., dict[str, float]] = metrics.sampled_ranking
    if negatives is None:
        measure = metrics.full_ranking
        lists = fitted.seen
    elif isinstance(negatives, Interactions):
        held, lists = _listed_negatives(fitted, held, negatives)
    else:
        count = checked_count("negatives", negatives, MAX_NEGATIVES)
        lists = _drawn_negatives(fitted, held, count, random_state)
    scorers = {"": fitted.scorer()}
    if baseline:
        scorers["popularity_"] = popularity(fitted)
    results: dict[str, float] = {}
    for prefix, scorer in scorers.items():
        values = measure(scorer, held.users, lists, held.relevant, held.totals, ks)
        results |= {prefix + name: value for name, value in values.items()}
    return results
