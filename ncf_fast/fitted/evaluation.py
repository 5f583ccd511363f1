"""Score a fitted model on held-out interactions, given under the user's own ids."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Model, Table

from ..common.limits import MAX_K, MAX_NEGATIVES, checked_count
from ..common.messages import counted, logger
from ..data import Ids, Interactions
from ..data.interactions import rows_of
from ..data.lists import Lists, pair_keys
from . import metrics
from .record import Fitted, HoldsFitted, fitted_of
from .scorer import Scorer
from .serving import as_list

REDRAW_RATIO = 4  # with this many free items for each one drawn, few draws collide
BLOCK_NEGATIVES = 1 << 16  # which stay in the cache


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


def draw_negatives(taken: Lists, num_items: int, count: int, rng: np.random.Generator) -> Lists:
    """For each list, `count` of the items that it lacks, or all of them if there are fewer."""
    free = num_items - taken.counts
    lengths = np.minimum(free, count)
    places = np.zeros((len(free), lengths.max()), np.int32)  # among a user's free items
    can_redraw = free >= REDRAW_RATIO * count
    places[can_redraw] = _distinct_below(free[can_redraw], places.shape[1], rng)
    for user in np.flatnonzero(~can_redraw):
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


class HeldOut(NamedTuple):
    users: np.ndarray  # rows, ascending
    relevant: Lists  # for each of them, the held-out items that the model knows
    totals: np.ndarray  # and how many there are, known or not

    def subset(self, chosen: np.ndarray) -> "HeldOut":
        return HeldOut(self.users[chosen], self.relevant.of_users(chosen), self.totals[chosen])


def _warn(text: str, count: int | np.integer, noun: str) -> None:
    if count:
        logger.warning(text, counted(int(count), noun))


def held_out(
    test: Interactions,
    user_ids: Ids,
    item_ids: Ids,
    mdistinct: Lists,
    among: np.ndarray | None = None,
) -> HeldOut:
    """Known users' pairs that are not `mdistinct`, or only those with item rows `among` these."""
    users, items = rows_of(test, user_ids, item_ids)
    counted_pairs = users >= 0
    if not counted_pairs.any():
        raise ValueError("none of the held-out users occurs in the training data")
    unknown_users = len(np.unique(test.user_rows[~counted_pairs]))
    if among is not None:
        counted_pairs &= np.isin(items, among)
        if not counted_pairs.any():
            raise ValueError("no held-out pair of a known user has one of the given items")
    users, items = users[counted_pairs], items[counted_pairs]
    is_new = mdistinct.find(users, items) < 0  # No list can hold the others, whatever the model.
    if not is_new.any():
        raise ValueError(
            "every held-out pair is also in the training data; hold some out with split, "
            "or evaluate repeats with exclude_seen=False"
        )
    users, places, totals = np.unique(users[is_new], return_inverse=True, return_counts=True)
    items = items[is_new]
    _warn("skipped %s that training never saw", unknown_users, "held-out user")
    unknown = np.count_nonzero(items < 0)
    _warn("%s with an item that training never saw: counted as missed", unknown, "held-out pair")
    repeated = "skipped %s also in the training data; evaluate counts those with exclude_seen=False"
    _warn(repeated, np.count_nonzero(~is_new), "held-out pair")
    return HeldOut(users, Lists.of(places[items >= 0], items[items >= 0], len(users)), totals)


def _with_drawn_negatives(
    test: HeldOut, mdistinct: Lists, num_items: int, count: int, seed: int | None
) -> Iterator[tuple[HeldOut, Lists]]:
    """A block of users at a time, so that memory does not grow with their number."""
    rng = np.random.default_rng(seed)
    step = max(1, BLOCK_NEGATIVES // min(count, num_items))
    for start in range(0, len(test.users), step):
        block = test.subset(np.arange(start, min(start + step, len(test.users))))
        taken = mdistinct.of_users(block.users).union(block.relevant)
        yield block, draw_negatives(taken, num_items, count, rng)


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


def popularity_scorer(fitted: Fitted) -> Scorer:
    """MF with one factor: 1 for every user, and each item's number of users."""
    counts = torch.from_numpy(np.bincount(fitted.seen.items, minlength=len(fitted.item_ids)))
    items = counts.to(fitted.module.item_embedding.weight.device, torch.float32)[:, None]
    users = items.new_ones(len(fitted.user_ids), 1)
    shape = Architecture(1, 0, (), has_output=False)
    return Scorer(Model(shape, Table(None, users), Table(None, items), items.new_empty(0)), "auto")


def _sampled_means(
    scorers: dict[str, Scorer], blocks: Iterable[tuple[HeldOut, Lists]], ks: list[int]
) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    users = 0
    for held, lists in blocks:
        users += len(held.users)
        for prefix, scorer in scorers.items():
            values = metrics.sampled_ranking(
                scorer, held.users, lists, held.relevant, held.totals, ks
            )
            for name, value in values.items():
                sums[prefix + name] += value
    return {name: min(1.0, total / users) for name, total in sums.items()}


def evaluate(
    recommender: HoldsFitted,
    test: Interactions,
    *,
    k: int | Iterable[int] = 10,
    negatives: int | Interactions | None = None,
    baseline: bool = False,
    random_state: int | None = None,
    exclude_seen: bool = True,
    items: Iterable[Any] | None = None,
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
        exclude_seen: Whether a user's training items are left out. Pass False where people take
            the same item again, as with groceries.
        items: Rank only the items with these ids, such as new ones, and count only the held-out
            pairs that have one of them.
    """
    distinct = dict.fromkeys(k if isinstance(k, Iterable) else [k])  # each once, in the order given
    ks = [checked_count("k", length, MAX_K) for length in distinct]
    if not ks:
        raise ValueError("k must hold at least one cut-off")
    if items is not None and negatives is not None:
        raise ValueError("items and negatives both say what to rank among, so give only one")
    fitted = fitted_of(recommender)
    mdistinct = fitted.seen if exclude_seen else Lists.empty(len(fitted.user_ids))
    among = None if items is None else np.unique(fitted.item_ids.rows(as_list(items), "item"))
    held = held_out(test, fitted.user_ids, fitted.item_ids, mdistinct, among)
    scorers = {"": fitted.scorer()}
    if baseline:
        scorers["popularity_"] = popularity_scorer(fitted)

    if isinstance(negatives, Interactions):
        return _sampled_means(scorers, [_listed_negatives(fitted, held, negatives)], ks)
    if negatives is not None:
        count = checked_count("negatives", negatives, MAX_NEGATIVES)
        blocks = _with_drawn_negatives(held, mdistinct, len(fitted.item_ids), count, random_state)
        return _sampled_means(scorers, blocks, ks)
    device = scorers[""].model.head.device
    candidates = None if among is None else torch.from_numpy(among).to(device, torch.int64)
    results: dict[str, float] = {}
    for prefix, scorer in scorers.items():
        values = metrics.full_ranking(
            scorer, held.users, mdistinct, held.relevant, held.totals, ks, candidates
        )
        results |= {prefix + name: value for name, value in values.items()}
    return results
