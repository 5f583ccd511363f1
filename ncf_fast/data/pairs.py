"""Numbered (user, item) pairs, and the array work of merging and filtering them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..common.messages import counted, logger
from .ids import Ids, number_ids
from .values import check_weights


@dataclass(frozen=True)
class Events:
    """The rows that were merged into pairs, by pair and then in the order of the input."""

    is_new_pair: np.ndarray
    weights: np.ndarray | None
    timestamps: np.ndarray | None
    input_order: np.ndarray
    log_weights: bool = False  # A pair's weight is log(1 + sum), and not the sum.

    @property
    def pair_rows(self) -> np.ndarray:
        return np.cumsum(self.is_new_pair) - 1

    def per_pair(self, reduction: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce a value for each event to one for each pair."""
        if self.is_new_pair.all():
            return values
        return reduction.reduceat(values, np.flatnonzero(self.is_new_pair))

    def ranks_in_time(self) -> np.ndarray:
        """Each event's place in time, ties going by the order of the input."""
        assert self.timestamps is not None
        ranks = np.empty(len(self.timestamps), np.int64)
        ranks[np.lexsort((self.input_order, self.timestamps))] = np.arange(len(ranks))
        return ranks

    def additive_weights(self) -> np.ndarray | None:
        """What each event added to its pair's weight when it happened."""
        if self.weights is None or not self.log_weights:
            return self.weights
        in_time = np.argsort(self.ranks_in_time())
        sums = np.empty_like(self.weights)
        sums[in_time] = pd.Series(self.weights[in_time]).groupby(self.pair_rows[in_time]).cumsum()
        return np.log1p(self.weights / (1 + sums - self.weights))

    def select(self, keep: np.ndarray) -> Events:
        is_new_pair = np.diff(self.pair_rows[keep], prepend=-1) > 0
        weights, timestamps = _take(self.weights, keep), _take(self.timestamps, keep)
        return Events(is_new_pair, weights, timestamps, self.input_order[keep], self.log_weights)


@dataclass(frozen=True)
class Pairs:
    user_ids: Ids
    item_ids: Ids
    user_rows: np.ndarray
    item_rows: np.ndarray
    weights: np.ndarray | None = None
    timestamps: np.ndarray | None = None
    # Each pair's place in the input, kept with timestamps to break their ties.
    input_order: np.ndarray | None = None
    repeats: Events | None = None  # Kept only with timestamps, and only if some pair recurs.
    split_method: str | None = None  # Of the split whose training side this is.
    has_row_times: bool = False  # Whether the timestamps only number each user's rows.

    def __len__(self) -> int:
        return len(self.user_rows)

    def events(self) -> Events:
        """The events of merged pairs that have timestamps."""
        assert self.input_order is not None
        if self.repeats is not None:
            return self.repeats
        return Events(np.ones(len(self), bool), self.weights, self.timestamps, self.input_order)

    def select(self, keep: np.ndarray) -> Pairs:
        """Keep the pairs where the mask is true, and only the ids that they use."""
        user_ids, user_rows = _renumber(self.user_ids, self.user_rows[keep])
        item_ids, item_rows = _renumber(self.item_ids, self.item_rows[keep])
        extras = (self.weights, self.timestamps, self.input_order)
        weights, timestamps, order = (_take(extra, keep) for extra in extras)
        repeats = self.repeats and self.repeats.select(keep[self.repeats.pair_rows])
        kept = Pairs(user_ids, item_ids, user_rows, item_rows, weights, timestamps, order, repeats)
        return replace(kept, has_row_times=self.has_row_times)

    def select_events(self, keep: np.ndarray) -> Pairs:
        """The pairs as they would be if only the events where the mask is true had happened."""
        events = self.events()
        occurring = replace(self, repeats=None).select(events.per_pair(np.logical_or, keep))
        return occurring._made_of(events.select(keep))

    def with_log_weights(self) -> Pairs:
        assert self.weights is not None
        repeats = None if self.repeats is None else replace(self.repeats, log_weights=True)
        return replace(self, weights=np.log1p(self.weights), repeats=repeats)

    def retyped(self) -> Pairs:
        """Make ids integers where the only text, such as "Total", was in rows now dropped."""
        user_ids, users = number_ids(self.user_ids, "user ids")
        item_ids, items = number_ids(self.item_ids, "item ids")
        return replace(
            self,
            user_ids=user_ids,
            item_ids=item_ids,
            user_rows=users[self.user_rows],
            item_rows=items[self.item_rows],
        )

    def timed_by_row_order(self) -> Pairs:
        """Give each user's rows the times 0, 1, 2, ..., unless they have times that differ."""
        if self.timestamps is not None and (self.timestamps != self.timestamps[:1]).any():
            return self
        places = pd.Series(self.user_rows).groupby(self.user_rows, sort=False).cumcount()
        return replace(self, timestamps=places.to_numpy(np.int64), has_row_times=True)

    def merged(self) -> Pairs:
        """Sort the pairs and merge repeats: weights add up, and the earliest time stands."""
        if len(self) == 0:
            raise ValueError("there are no interactions")
        if self.weights is not None and not self.weights.all():
            return self._without_zeros(self.weights).merged()
        keys = self.user_rows.astype(np.int64)
        keys *= len(self.item_ids)
        keys += self.item_rows
        has_extras = self.weights is not None or self.timestamps is not None
        order = _sort_with_order(keys) if has_extras else None
        if order is None:
            keys.sort()
        is_first = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        if not is_first.all():
            keys = keys[is_first]
            repeats = counted(len(self) - len(keys), "row")
            logger.warning("merged %s that repeated a (user, item) pair", repeats)
        user_rows, item_rows = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
        np.divmod(keys, len(self.item_ids), out=(user_rows, item_rows), casting="unsafe")
        del keys
        merged = replace(self, user_rows=user_rows, item_rows=item_rows)
        if order is None:
            return merged
        if self.weights is not None:
            check_weights(self.weights)
        weights, timestamps = _take(self.weights, order), _take(self.timestamps, order)
        return merged._made_of(Events(is_first, weights, timestamps, order))

    def _made_of(self, events: Events) -> Pairs:
        """These pairs with the weights and times that their events give them."""
        weights = None
        if events.weights is not None:
            weights = events.per_pair(np.add, events.weights)
            check_weights(weights)
            weights = weights.astype(np.float32)
        if events.timestamps is None:
            return replace(self, weights=weights)
        recurs = not events.is_new_pair.all()
        return replace(
            self,
            weights=np.log1p(weights) if weights is not None and events.log_weights else weights,
            timestamps=events.per_pair(np.minimum, events.timestamps),
            input_order=events.input_order[events.is_new_pair] if recurs else events.input_order,
            repeats=events if recurs else None,
        )

    def _without_zeros(self, weights: np.ndarray) -> Pairs:
        """A weight of 0 is no interaction, as in a sparse matrix."""
        keep = weights != 0
        if not keep.any():
            raise ValueError("every weight is 0, so there are no interactions")
        logger.warning("dropped %s with a weight of 0", counted(int((~keep).sum()), "row"))
        return self.select(keep).retyped()

    def with_min_counts(self, min_user_count: int, min_item_count: int) -> Pairs:
        """Drop rare users and items until both minimums hold, as dropping one starves others."""
        if max(min_user_count, min_item_count) <= 1:
            return self
        keep = np.ones(len(self), bool)
        while True:
            users, items = self.user_rows[keep], self.item_rows[keep]
            enough = (np.bincount(users) >= min_user_count)[users]
            enough &= (np.bincount(items) >= min_item_count)[items]
            if enough.all():
                return self.select(keep)
            keep[keep] = enough


def _take(values: np.ndarray | None, index: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[index]


def _sort_with_order(keys: np.ndarray) -> np.ndarray:
    """Sort non-negative ``keys`` in place, and return where each one came from."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = np.argsort(keys, kind="stable")
        keys.sort()
    else:
        # Carrying the position in the low bits is several times faster than argsort.
        keys <<= bits
        keys |= np.arange(len(keys))
        keys.sort()
        order = keys & ((1 << bits) - 1)
        keys >>= bits
    return order.astype(np.int32) if bits < 32 else order


def _renumber(ids: Ids, rows: np.ndarray) -> tuple[Ids, np.ndarray]:
    occurs = np.zeros(len(ids), bool)
    occurs[rows] = True
    if occurs.all():
        return ids, rows
    return ids.subset(occurs), (np.cumsum(occurs, dtype=np.int32) - 1)[rows]
