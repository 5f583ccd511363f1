"""Numbered (user, item) pairs, and the array work of merging and filtering them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..common.messages import counted, logger
from .ids import Ids, number_ids
from .values import check_weights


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
    why_no_timestamps: str = "the data has none"

    def __len__(self) -> int:
        return len(self.user_rows)

    def select(self, keep: np.ndarray) -> Pairs:
        """Keep the pairs where the mask is true, and only the ids that they use."""
        user_ids, user_rows = _renumber(self.user_ids, self.user_rows[keep])
        item_ids, item_rows = _renumber(self.item_ids, self.item_rows[keep])
        extras = (self.weights, self.timestamps, self.input_order)
        weights, timestamps, order = (None if extra is None else extra[keep] for extra in extras)
        why = self.why_no_timestamps
        return Pairs(user_ids, item_ids, user_rows, item_rows, weights, timestamps, order, why)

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
        starts = np.flatnonzero(is_first)
        if self.weights is not None:
            check_weights(self.weights)
            sums = np.add.reduceat(self.weights[order], starts)
            check_weights(sums)
            merged = replace(merged, weights=sums.astype(np.float32))
        if self.timestamps is not None:
            earliest = np.minimum.reduceat(self.timestamps[order], starts)
            first_seen = np.minimum.reduceat(order, starts)
            merged = replace(merged, timestamps=earliest, input_order=first_seen)
        return merged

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


def _sort_with_order(keys: np.ndarray) -> np.ndarray:
    """Sort non-negative ``keys`` in place, and return where each one came from."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = np.argsort(keys)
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
