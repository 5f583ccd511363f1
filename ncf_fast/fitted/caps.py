"""The best lists that hold at most so many items of any group."""

from collections.abc import Callable, Hashable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from ..common.messages import shown
from ..data import Ids

Rank = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]  # scores and rows, padded with -1
DEEPER = 8  # how much longer each ranking is than the last
MOST_ENTRIES = 1 << 22  # of rankings at a time
SPELLINGS = 8  # ids that show whether the groups name items as the model does
UNREAD, NO_GROUP = 0, -1


class Caps:
    """A catalog's groups are many and a request meets few, so each is looked up when it is met."""

    def __init__(self, item_ids: Ids, groups: Any, most: int) -> None:
        if not isinstance(groups, Mapping | pd.Series):
            raise TypeError("groups must be a mapping or a Series from item ids to their groups")
        if isinstance(groups, pd.Series) and not groups.index.is_unique:
            raise ValueError("groups names an item twice, but an item can have only one group")
        first = list(islice(groups.keys(), SPELLINGS))
        if first and not set(first) & set(item_ids.take(item_ids.find(first).clip(0)).tolist()):
            groups = pd.Series(groups)  # whose ids may be spelled in another way than the model's
            rows = item_ids.find(groups.index)
            if (rows < 0).all():
                raise ValueError(f"groups has none of the model's items: one is {shown(first[0])}")
            groups = groups[rows >= 0].set_axis(item_ids.take(rows[rows >= 0]))
        self.item_ids, self.groups, self.most = item_ids, groups, most
        self.codes = np.zeros(len(item_ids) + 1, np.int32)
        self.codes[-1] = NO_GROUP  # for padding
        self.numbers: dict[Hashable, int] = {}

    def _codes_of(self, rows: np.ndarray) -> np.ndarray:
        unread = np.unique(rows[self.codes[rows] == UNREAD])
        ids, numbers = self.item_ids.take(unread), self.numbers
        if isinstance(self.groups, pd.Series):
            groups = self.groups.reindex(ids).tolist()
        else:
            groups = [self.groups.get(item) for item in ids.tolist()]
        try:
            codes = [numbers.setdefault(group, len(numbers) + 1) for group in groups]
        except TypeError:
            raise ValueError(
                "an item can have only one group, such as a text or a number"
            ) from None
        self.codes[unread] = np.where(pd.isna(np.fromiter(groups, object)), NO_GROUP, codes)
        return self.codes[rows]

    def _are_within(self, rows: np.ndarray) -> np.ndarray:
        """Which items of each list are among the first of their group."""
        codes = self._codes_of(rows)
        order = codes.argsort(1, kind="stable")
        grouped, places = np.take_along_axis(codes, order, 1), np.empty_like(order)
        is_surplus = np.zeros(rows.shape, bool)
        is_surplus[:, self.most :] = grouped[:, self.most :] == grouped[:, : -self.most]
        np.put_along_axis(places, order, is_surplus, 1)
        return (rows >= 0) & ((places == 0) | (codes == NO_GROUP))

    def best(self, rank: Rank, owners: np.ndarray, k: int, dtype: Any) -> tuple[np.ndarray, ...]:
        """Going down a ranking and passing over full groups gives the best list that there is.

        Whoever is still short of k gets a longer ranking, until it holds all that they may get.
        """
        k = min(k, len(self.item_ids))
        scores, items = np.zeros((len(owners), k), dtype), np.full((len(owners), k), -1)
        short, depth = np.arange(len(owners)), k
        while len(short):
            depth, unfinished = depth * DEEPER, []
            for block in np.array_split(
                short, min(len(short), 1 + len(short) * depth // MOST_ENTRIES)
            ):
                values, rows = rank(owners[block], depth)
                is_taken = self._are_within(rows)
                places = is_taken.cumsum(1) - 1
                who, where = np.nonzero(is_taken & (places < k))
                scores[block[who], places[who, where]] = values[who, where]
                items[block[who], places[who, where]] = rows[who, where]
                unfinished.append(block[(is_taken.sum(1) < k) & ((rows >= 0).sum(1) == depth)])
            short = np.concatenate(unfinished)
        return scores, items
