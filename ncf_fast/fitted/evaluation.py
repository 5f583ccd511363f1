"""Score a fitted model, or finished lists, on held-out interactions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Model, Table

from ..common.limits import MAX_K, MAX_NEGATIVES, check_choice, checked_count
from ..common.messages import warn_of
from ..data import Ids, Interactions
from ..data.ids import number_ids
from ..data.interactions import check_is_interactions, rows_of
from ..data.lists import Lists, pair_keys, seen_in
from . import metrics
from .cache import popularity_of
from .finished_lists import hits_in
from .record import Fitted, HoldsFitted, fitted_of
from .requests import as_list
from .scorer import Scorer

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


def _are_new(users: np.ndarray, items: np.ndarray, masked: Lists) -> np.ndarray:
    """Which pairs are not `masked`. No list can hold the others, whatever the model."""
    is_new = masked.find(users, items) < 0
    if not is_new.any():
        raise ValueError(
            "every held-out pair is also in the training data; hold some out with split, "
            "or evaluate repeats with exclude_seen=False"
        )
    repeated = "skipped %s also in the training data; evaluate counts those with exclude_seen=False"
    warn_of(repeated, np.count_nonzero(~is_new), "held-out pair")
    return is_new


def held_out(test: Interactions, user_ids: Ids, item_ids: Ids, masked: Lists) -> HeldOut:
    """Known users' pairs that are not `masked`."""
    users, items = rows_of(test, user_ids, item_ids)
    is_known = users >= 0
    if not is_known.any():
        raise ValueError("none of the held-out users occurs in the training data")
    unknown_users = len(np.unique(test.user_rows[~is_known]))
    users, items = users[is_known], items[is_known]
    is_new = _are_new(users, items, masked)
    users, places, totals = np.unique(users[is_new], return_inverse=True, return_counts=True)
    items = items[is_new]
    warn_of("skipped %s that training never saw", unknown_users, "held-out user")
    unknown = np.count_nonzero(items < 0)
    warn_of("%s with an item that training never saw: counted as missed", unknown, "held-out pair")
    return HeldOut(users, Lists.of(places[items >= 0], items[items >= 0], len(users)), totals)


def _with_drawn_negatives(
    test: HeldOut, masked: Lists, num_items: int, count: int, seed: int | None
) -> Iterator[tuple[HeldOut, Lists]]:
    """A block of users at a time, so that memory does not grow with their number."""
    rng = np.random.default_rng(seed)
    step = max(1, BLOCK_NEGATIVES // min(count, num_items))
    for start in range(0, len(test.users), step):
        block = test.subset(np.arange(start, min(start + step, len(test.users))))
        taken = masked.of_users(block.users).union(block.relevant)
        yield block, draw_negatives(taken, num_items, count, rng)


def _listed_negatives(fitted: Fitted, test: HeldOut, listed: Interactions) -> tuple[HeldOut, Lists]:
    users, items = rows_of(listed, fitted.user_ids, fitted.item_ids)
    covered = np.flatnonzero(np.isin(test.users, users))
    if not len(covered):
        raise ValueError("no held-out user has a list of negatives")
    warn_of("skipped %s with no list of negatives", len(test.users) - len(covered), "held-out user")
    test = test.subset(covered)
    tested = np.isin(users, test.users)
    places, items = np.searchsorted(test.users, users[tested]), items[tested]
    warn_of("left out %s that training never saw", np.count_nonzero(items < 0), "negative")
    usable = (items >= 0) & (test.relevant.find(places, items) < 0)
    return test, Lists.of(places[usable], items[usable], len(test.users))


def popularity_scorer(fitted: Fitted, counts: np.ndarray) -> Scorer:
    """MF with one factor: 1 for every user, and each item's count."""
    device = fitted.module.item_embedding.weight.device
    items = torch.as_tensor(counts, dtype=torch.float32, device=device)[:, None]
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


def _is_frame(side: Any) -> bool:
    return hasattr(side, "columns")


class Ranked(NamedTuple):
    by_user: pd.DataFrame
    best_places: np.ndarray  # of each item that may be listed, in anyone's list


class Evaluation:
    """Held-out pairs and how to rank for them. Metrics by user are indexed by rows of `test`."""

    def __init__(
        self,
        test: Interactions,
        sides: list[Any],
        k: Any,
        exclude_seen: bool,
        items: Any,
        unknown: str,
    ) -> None:
        check_is_interactions(test)
        check_choice("unknown", unknown, ("skip", "popular"))
        distinct = dict.fromkeys(k if isinstance(k, Iterable) else [k])  # in the order given
        self.ks = [checked_count("k", length, MAX_K) for length in distinct]
        if not self.ks:
            raise ValueError("k must hold at least one cut-off")
        self.stock = None if items is None else number_ids(as_list(items), "item ids")[0]
        if self.stock is not None:
            in_stock = (self.stock.find(test.item_ids) >= 0)[test.item_rows]
            if not in_stock.any():
                raise ValueError("no held-out pair has one of the given items")
            test = test.select(in_stock)
        if exclude_seen and (len(sides) > 1 or unknown == "popular"):
            # Every side is judged on the same pairs, so on none that any of them was trained on.
            for fitted in (fitted_of(side) for side in sides if not _is_frame(side)):
                rows = rows_of(test, fitted.user_ids, fitted.item_ids)
                test = test.select(_are_new(*rows, fitted.seen))
        self.test, self.exclude_seen, self.unknown = test, exclude_seen, unknown
        self.relevant = seen_in(test)

    def masked(self, fitted: Fitted) -> Lists:
        return fitted.seen if self.exclude_seen else Lists.empty(len(fitted.user_ids))

    def of_lists(self, lists: Any) -> pd.DataFrame:
        users, hits = hits_in(lists, self.test, max(self.ks), self.stock)
        return metrics.by_user(hits, self.relevant.counts[users], self.ks).set_axis(users)

    def of_model(self, fitted: Fitted, scorers: dict[str, Scorer]) -> dict[str, Ranked]:
        """The scorer under "" is the model's. Any other is a baseline, the same for all users."""
        test, longest = self.test, max(self.ks)
        among = np.arange(len(fitted.item_ids))
        candidates = None
        if self.stock is not None:
            among = np.flatnonzero(self.stock.find(fitted.item_ids) >= 0)
            if not len(among):
                raise ValueError("training saw none of the given items")
            warn_of("cannot rank %s that training never saw", len(self.stock) - len(among), "item")
            candidates = torch.from_numpy(among).to(scorers[""].model.head.device)
        is_visitor = (fitted.user_ids.find(test.user_ids) < 0) & (self.unknown == "popular")
        visitors, held, masked = np.flatnonzero(is_visitor), None, self.masked(fitted)
        if not is_visitor.all():
            others = test.select(~is_visitor[test.user_rows]) if len(visitors) else test
            held = held_out(others, fitted.user_ids, fitted.item_ids, masked)
        results = {}
        for prefix, scorer in scorers.items():
            frames, places = [], np.full(len(fitted.item_ids), longest)
            if held is not None:
                frame, places = metrics.full_ranking(
                    scorer, held.users, masked, held.relevant, held.totals, self.ks, candidates
                )
                frames.append(frame.set_axis(test.user_ids.find(fitted.user_ids)[held.users]))
            if len(visitors):
                if prefix:
                    order = scorer.top_k(np.zeros(1, int), longest, None, candidates)[1][0]
                else:
                    order = popularity_of(fitted).order
                top = order[np.isin(order, among)][:longest]
                places[top] = np.minimum(places[top], np.arange(len(top)))
                rows = test.item_ids.find(fitted.item_ids)[top]
                hits = self.relevant.find(visitors[:, None], rows) >= 0
                frame = metrics.by_user(hits, self.relevant.counts[visitors], self.ks)
                frames.append(frame.set_axis(visitors))
            results[prefix] = Ranked(pd.concat(frames), places[among])
        return results

    def by_user(self, side: Any) -> pd.DataFrame:
        if _is_frame(side):
            return self.of_lists(side)
        fitted = fitted_of(side)
        return self.of_model(fitted, {"": fitted.scorer()})[""].by_user


def _among_negatives(
    task: Evaluation, fitted: Fitted, scorers: dict[str, Scorer], negatives: Any, seed: int | None
) -> dict[str, float]:
    if task.unknown == "popular":
        raise ValueError('unknown="popular" ranks the whole catalog, so it takes no negatives')
    masked = task.masked(fitted)
    held = held_out(task.test, fitted.user_ids, fitted.item_ids, masked)
    if isinstance(negatives, Interactions):
        return _sampled_means(scorers, [_listed_negatives(fitted, held, negatives)], task.ks)
    count = checked_count("negatives", negatives, MAX_NEGATIVES)
    blocks = _with_drawn_negatives(held, masked, len(fitted.item_ids), count, seed)
    return _sampled_means(scorers, blocks, task.ks)


def evaluate(
    recommender: HoldsFitted | pd.DataFrame,
    test: Interactions,
    *,
    k: int | Iterable[int] = 10,
    negatives: int | Interactions | None = None,
    baseline: bool = False,
    random_state: int | None = None,
    exclude_seen: bool = True,
    items: Iterable[Any] | None = None,
    unknown: str = "skip",
) -> dict[str, float]:
    """Metrics at each k, over the whole catalog less the user's training items.

    Args:
        recommender: A fitted `Recommender`, or finished lists: a frame of user, item and rank.
        test: Held-out pairs, under the same ids as the training data.
        k: The length of a list, or several lengths.
        negatives: Rank a held-out item only among this many unseen items, or among those that
            these `Interactions` list for its user. The keys then start with "sampled_".
        baseline: Whether to add the same metrics for ranking by popularity, under keys that start
            with "popularity_" and, if training had timestamps, "recent_popularity_".
        random_state: Seed of the drawn negatives.
        exclude_seen: Whether a user's training items are left out. Pass False where people take
            the same item again, as with groceries.
        items: Rank only the items with these ids, such as those in stock, and count only the
            held-out pairs that have one of them. The model need not know them all.
        unknown: "skip" leaves out the users whom training never saw. "popular" gives them what
            `recommend` does under that option.
    """
    if items is not None and negatives is not None:
        raise ValueError("items and negatives both say what to rank among, so give only one")
    task = Evaluation(test, [recommender], k, exclude_seen, items, unknown)
    if _is_frame(recommender):
        if negatives is not None or baseline or unknown == "popular":
            raise ValueError('negatives, baseline and unknown="popular" need a model, not lists')
        frame = task.of_lists(recommender)
        warn_of("skipped %s with no list", task.test.num_users - len(frame), "held-out user")
        return frame.mean().to_dict()
    fitted = fitted_of(recommender)
    scorers = {"": fitted.scorer()}
    if baseline:
        counts = fitted.seen.item_counts(len(fitted.item_ids))
        scorers["popularity_"] = popularity_scorer(fitted, counts)
        if fitted.values.times is not None:
            scorers["recent_popularity_"] = popularity_scorer(fitted, popularity_of(fitted).users)
    if negatives is not None:
        return _among_negatives(task, fitted, scorers, negatives, random_state)
    results: dict[str, float] = {}
    for prefix, (frame, best_places) in task.of_model(fitted, scorers).items():
        for length in task.ks:
            results |= frame.filter(regex=f"@{length}$").mean().add_prefix(prefix).to_dict()
            results[f"{prefix}coverage@{length}"] = float(np.mean(best_places < length))
    return results


def compare(
    new: HoldsFitted | pd.DataFrame,
    old: HoldsFitted | pd.DataFrame,
    test: Interactions,
    *,
    k: int | Iterable[int] = 10,
    exclude_seen: bool = True,
    items: Iterable[Any] | None = None,
    unknown: str = "skip",
) -> pd.DataFrame:
    """A row for each metric: new, old, their difference, and its standard error, paired by user.

    The users are those whom `old` serves, and one whom `new` does not serve scores 0. So losing
    users is a fall, and gaining users cannot hide one.

    Args:
        new: A fitted `Recommender`, or finished lists: a frame of user, item and rank.
        old: The same, to measure it against.
        test: Held-out pairs.
        k: The length of a list, or several lengths.
        exclude_seen: Whether to leave out the pairs that either model was trained on.
        items: Rank only the items with these ids, as in `evaluate`.
        unknown: "popular" has a model serve the users whom its training never saw.
    """
    task = Evaluation(test, [new, old], k, exclude_seen, items, unknown)
    after, before = task.by_user(new), task.by_user(old)
    if len(before) < 2:
        raise ValueError("a standard error needs two held-out users whom the old side serves")
    lost, gained = before.index.difference(after.index), after.index.difference(before.index)
    warn_of("%s served only by the old side: counted as missed", len(lost), "held-out user")
    warn_of("skipped %s served only by the new side", len(gained), "held-out user")
    after = after.reindex(before.index, fill_value=0)
    means = {"new": after.mean(), "old": before.mean(), "difference": (after - before).mean()}
    return pd.DataFrame(means | {"standard_error": (after - before).sem()}).rename_axis("metric")
