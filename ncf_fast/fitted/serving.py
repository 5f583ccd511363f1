"""Answer requests under the user's own ids: for one user, or for many as frames."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from ncf_fast_kernels.contract import Table

from ..data import Ids
from ..data.arrays import TEXT, id_column
from ..data.ids import number_ids
from ..data.lists import Lists
from ..ops import ranking
from .cache import cache_of, popularity_of
from .caps import Caps
from .record import Fitted
from .requests import (
    NO_ROWS,
    ListsByUser,
    RequestOptions,
    as_list,
    histories_of,
    item_list,
    items_of,
    requested_rows,
)
from .scorer import Scorer
from .visitors import FoldIn, for_visitors, with_recent

Recommendations = tuple[np.ndarray, np.ndarray]  # item ids and their scores, best first
TopK = tuple[np.ndarray, np.ndarray]  # scores and item rows, best first

BLOCK_ROWS = 1 << 18  # of recommendations at a time
GPU_BLOCK_ROWS = 1 << 22  # thousands of users even for lists of a thousand items
MIN_BATCH_USERS = 8  # users who repay laying the items out for all of them


class ItemFilter(NamedTuple):
    """Which item rows one user may get. Each list is ascending."""

    allowed: np.ndarray | None
    denied: np.ndarray | None

    def denying(self, rows: np.ndarray | None) -> "ItemFilter":
        if rows is None or self.denied is None:
            return ItemFilter(self.allowed, self.denied if rows is None else rows)
        return ItemFilter(self.allowed, np.sort(np.concatenate([self.denied, rows])))


class Ranker:
    """A fitted model and the arguments of one request, which may be for many users."""

    def __init__(self, fitted: Fitted, options: RequestOptions) -> None:
        options.check()
        self.fitted = fitted
        self.options = options
        self.cache = cache_of(fitted.module)
        self.scorer = fitted.scorer(self.cache.model)
        self.dtype = np.dtype(f"f{self.cache.model.head.itemsize}")
        self.caps = None
        if options.max_per_group is not None:
            self.caps = Caps(fitted.item_ids, options.groups, int(options.max_per_group))
        self.shortlister = None
        if options.shortlist is not None and self.scorer.has_tower:
            self.shortlister = self.cache.gmf_part

    @property
    def seen(self) -> Lists:
        """The items of the scorer's users."""
        assert self.scorer.histories is not None
        return self.scorer.histories.lists

    def recommend(self, user: Any, recent: Any, fold_in: FoldIn) -> Recommendations:
        fitted = self.fitted
        (row,) = requested_rows(fitted.user_ids, [user], "user", self.options.unknown)
        if recent is not None and row < 0:
            return self.recommend_from_history(recent, fold_in)
        if recent is not None:
            events = histories_of(fitted.item_ids, [recent], "skip")
            if len(events.lists.items):
                self.scorer, row = with_recent(fitted, self.scorer, row, events, fold_in), 0
        return self._with_ids(self.for_user(row, self._item_filter()))

    def take_visitors(self, given: Sequence[Any], fold_in: FoldIn) -> np.ndarray:
        """Rank for these histories from now on. Return each one's row, or -1 if it has no items."""
        histories = histories_of(self.fitted.item_ids, given, self.options.unknown)
        self.scorer = for_visitors(self.fitted, self.scorer, histories, fold_in)
        return np.where(histories.lists.counts > 0, np.arange(len(given)), -1)

    def recommend_from_history(self, history: Any, fold_in: FoldIn) -> Recommendations:
        (row,) = self.take_visitors([history], fold_in)
        return self._with_ids(self.for_user(row, self._item_filter()))

    def similar_items(self, item: Any) -> Recommendations:
        (row,) = requested_rows(self.fitted.item_ids, [item], "item", self.options.unknown)
        item_filter = self._item_filter()
        if row < 0:
            return self._with_ids(self.for_user(row, item_filter))
        others = item_filter.denying(np.array([row], np.int64))
        scorer = Scorer(self.cache.similarity, self.scorer.backend)
        return self._with_ids(self._capped(lambda k: self.search(scorer, row, k, others)))

    def _item_filter(self) -> ItemFilter:
        ids, options = self.fitted.item_ids, self.options
        allowed = item_list(ids, options.items, options.unknown)
        return ItemFilter(allowed, item_list(ids, options.exclude, options.unknown))

    def _with_ids(self, best: TopK) -> Recommendations:
        scores, rows = best
        return self.fitted.item_ids.take(rows), scores

    def search(self, scorer: Scorer, row: int, k: int, item_filter: ItemFilter) -> TopK:
        """By any model that has the catalog's items."""
        allowed, denied = item_filter
        is_screened = allowed is None and not scorer.has_tower
        screen = self.cache.screen if is_screened else None
        return scorer.search(
            int(row), int(k), NO_ROWS if denied is None else denied, allowed, screen
        )

    def _capped(self, top_k: Callable[[int], TopK]) -> TopK:
        if self.caps is None:
            return top_k(self.options.k)

        def rank(_: np.ndarray, k: int) -> TopK:
            scores, rows = top_k(k)
            return scores[None], rows[None]

        scores, rows = self.caps.best(rank, np.zeros(1, int), int(self.options.k), self.dtype)
        return scores[rows >= 0], rows[rows >= 0]

    def for_user(self, row: int, item_filter: ItemFilter) -> TopK:
        return self._capped(partial(self._uncapped, row, item_filter))

    def _uncapped(self, row: int, item_filter: ItemFilter, k: int) -> TopK:
        if row < 0:
            return self._popular(item_filter, k)
        if self.options.exclude_seen:
            item_filter = item_filter.denying(items_of(self.seen, row))
        if self.shortlister is not None and self.options.shortlist is not None:
            model = self.shortlister._replace(user=Table(None, self.scorer.model.user.gmf))
            scorer = self.scorer._replace(model=model)
            _, shortlist = self.search(scorer, row, max(k, self.options.shortlist), item_filter)
            item_filter = ItemFilter(np.sort(shortlist), None)
        return self.search(self.scorer, row, k, item_filter)

    def _popular(self, item_filter: ItemFilter, k: int) -> TopK:
        """Nothing, or under "popular" the most popular items of late, scored by their users."""
        if self.options.unknown != "popular":
            return np.empty(0, np.float32), NO_ROWS
        users, order = popularity_of(self.fitted)
        allowed, denied = item_filter
        if allowed is not None:
            order = allowed[np.argsort(-users[allowed], kind="stable")]
        denied = NO_ROWS if denied is None else denied
        rows = order[: k + len(denied)].astype(np.int64)
        rows = rows[~np.isin(rows, denied)][:k]
        return users[rows], rows


def pair_scores(fitted: Fitted, users: Any, items: Any, unknown: str) -> np.ndarray:
    user_rows = requested_rows(fitted.user_ids, as_list(users), "user", unknown)
    item_rows = requested_rows(fitted.item_ids, as_list(items), "item", unknown)
    lengths = len(user_rows), len(item_rows)
    if lengths[0] != lengths[1] and 1 not in lengths:
        raise ValueError(f"users and items differ in length: {lengths[0]} and {lengths[1]}")
    user_rows, item_rows = np.broadcast_arrays(user_rows, item_rows)
    known = (user_rows >= 0) & (item_rows >= 0)
    scorer = fitted.scorer(cache_of(fitted.module).model)
    values = scorer.scores(user_rows[known], item_rows[known])
    scores = np.full(len(known), np.nan, values.dtype)
    scores[known] = values
    return scores


def vectors(fitted: Fitted, *, of_users: bool) -> np.ndarray:
    """In memory of their own, which the caller may write to. A trend is one more column."""
    scorer = fitted.scorer(cache_of(fitted.module).gmf_part)
    scorer = scorer._replace(terms=scorer.terms._replace(neighbours=None))
    models, trend = [scorer.model], scorer.terms.trend
    if of_users and scorer.terms.recency:
        users = np.arange(len(fitted.user_ids))
        models = [scorer.query(users[block]).model for block in scorer.blocks(len(users))]
    rows = torch.cat([ranking.gmf_halves(model, of_users=of_users) for model in models]).float()
    if trend is not None:
        rows = torch.column_stack([rows, rows.new_ones(len(rows)) if of_users else trend])
    return rows.cpu().numpy()


def _users(ids: Ids, users: Any, unknown: str) -> tuple[np.ndarray, pa.Array]:
    """The row of each user who gets a list, or -1, and the id under which they get it."""
    if users is None:
        return np.arange(len(ids)), ids.to_arrow()
    users = as_list(users)
    rows = requested_rows(ids, users, "user", unknown)
    if unknown != "popular" or (rows >= 0).all():
        rows = rows[rows >= 0]
        return rows, ids.to_arrow().take(rows)
    labels = id_column(users, "user ids").combine_chunks()
    return rows, labels if ids.are_integers else labels.cast(TEXT)


class RecommendationFrames:
    """Iterates over at least one frame. Arguments are checked before the first is asked for.

    A position is a user's place in the request.
    """

    def __init__(self, ranker: Ranker, rows: np.ndarray, labels: pa.Array, names: Ids) -> None:
        """`labels` go into the frames, and `names` are all that a mapping by user may have."""
        fitted, options = ranker.fitted, ranker.options
        self.ranker = ranker
        self.fitted = fitted
        self.model = ranker.scorer.model
        self.rows, self.labels, self.names = rows, labels, names
        allowed, self.allowed_by_user = self._shared_or_by_user(options.items)
        denied, self.denied_by_user = self._shared_or_by_user(options.exclude)
        self.shared = ItemFilter(allowed, denied)
        self.length = min(int(options.k), len(fitted.item_ids))

    @classmethod
    def of_users(cls, fitted: Fitted, users: Any, options: RequestOptions) -> Self:
        ranker = Ranker(fitted, options)
        return cls(ranker, *_users(fitted.user_ids, users, options.unknown), fitted.user_ids)

    @classmethod
    def of_visitors(
        cls, fitted: Fitted, histories: Any, options: RequestOptions, fold_in: FoldIn
    ) -> Self:
        if not isinstance(histories, Mapping | pd.Series):
            raise TypeError("histories must be a mapping from each visitor's name to their items")
        ranker, given = Ranker(fitted, options), dict(histories)
        if not given:
            return cls.of_users(fitted, [], options)
        names, places = number_ids(list(given), "the visitors' names")
        if len(names) < len(given):
            raise ValueError("each visitor needs a name, and no two may be the same id")
        rows = ranker.take_visitors(list(given.values()), fold_in)
        return cls(ranker, rows, names.to_arrow().take(places), names)

    def _shared_or_by_user(self, given: Any) -> tuple[np.ndarray | None, ListsByUser | None]:
        fitted, unknown = self.fitted, self.ranker.options.unknown
        if isinstance(given, Mapping):
            return None, ListsByUser(given, self.labels, self.names, fitted.item_ids, unknown)
        return item_list(fitted.item_ids, given, unknown), None

    def __iter__(self) -> Iterator[pd.DataFrame]:
        rows = BLOCK_ROWS if self.model.head.is_cpu else GPU_BLOCK_ROWS
        step = max(1, rows // self.length)
        for start in range(0, max(len(self.rows), 1), step):
            yield self._frame(np.arange(start, min(start + step, len(self.rows))))

    def _filter_of(self, position: int) -> ItemFilter:
        item_filter = self.shared
        if self.allowed_by_user is not None:
            item_filter = item_filter._replace(allowed=self.allowed_by_user.of_one(position))
        if self.denied_by_user is not None:
            item_filter = item_filter.denying(self.denied_by_user.of_one(position))
        return item_filter

    def _is_batched(self, positions: np.ndarray) -> np.ndarray:
        """Which of these users are ranked as a batch, all among the same items."""
        batched = (self.rows[positions] >= 0) & (self.ranker.shortlister is None)
        if self.allowed_by_user is not None:
            batched &= ~self.allowed_by_user.has_list[positions]
        is_worth_it = batched.sum() >= MIN_BATCH_USERS or not self.model.head.is_cpu
        return batched & is_worth_it

    def _rank_batch(self, positions: np.ndarray, k: int) -> TopK:
        rows = self.rows[positions]
        masked: Lists | None = None
        if self.ranker.options.exclude_seen:
            masked = self.ranker.seen.of_users(rows)
        if self.denied_by_user is not None:
            denied = self.denied_by_user.lists.of_users(self.denied_by_user.places[positions])
            masked = denied if masked is None else masked.union(denied)
        return self.ranker.scorer.top_k_within(rows, k, masked, *self.shared)

    def _frame(self, positions: np.ndarray) -> pd.DataFrame:
        caps, dtype = self.ranker.caps, self.ranker.dtype
        scores = np.zeros((len(positions), self.length), dtype)
        items = np.full(scores.shape, -1)
        batched = self._is_batched(positions)
        if batched.any():
            values, rows = (
                self._rank_batch(positions[batched], self.length)
                if caps is None
                else caps.best(self._rank_batch, positions[batched], self.length, dtype)
            )
            scores[batched, : rows.shape[1]] = values
            items[batched, : rows.shape[1]] = rows
        for alone in np.flatnonzero(~batched):
            position = int(positions[alone])
            values, rows = self.ranker.for_user(self.rows[position], self._filter_of(position))
            scores[alone, : len(rows)] = values
            items[alone, : len(rows)] = rows
        who, place = np.nonzero(items >= 0)
        return pd.DataFrame(
            {
                "user": self.labels.take(positions[who]).to_pandas(),
                "item": self.fitted.item_ids.to_arrow().take(items[who, place]).to_pandas(),
                "rank": place + 1,
                "score": scores[who, place],
            }
        )
