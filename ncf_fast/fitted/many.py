"""The lists of many users, as frames."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..data import Ids
from ..data.arrays import TEXT, id_column
from ..data.lists import Lists
from .record import Fitted
from .requests import Asked, ListsByUser, as_list, item_list, rows_of
from .scorer import Scorer
from .serving import Limits, Server

BLOCK_ROWS = 1 << 18  # of recommendations at a time
GPU_BLOCK_ROWS = 1 << 22  # thousands of users even for lists of a thousand items
FEWEST_TOGETHER = 8  # users who repay laying the items out for all of them


def _users(ids: Ids, users: Any, unknown: str) -> tuple[np.ndarray, pa.Array]:
    """The row of each user who gets a list, or -1, and the id under which they get it."""
    if users is None:
        return np.arange(len(ids)), ids.to_arrow()
    users = as_list(users)
    rows = rows_of(ids, users, "user", unknown)
    if unknown != "popular" or (rows >= 0).all():
        rows = rows[rows >= 0]
        return rows, ids.to_arrow().take(rows)
    labels = id_column(users, "user ids").combine_chunks()
    return rows, labels if ids.are_integers else labels.cast(TEXT)


class ManyLists:
    """Iterates over at least one frame. Arguments are checked before the first is asked for.

    A position is a user's place in the request.
    """

    def __init__(self, fitted: Fitted, users: Any, asked: Asked) -> None:
        self.server = Server(fitted, asked)
        self.fitted = fitted
        self.rows, self.labels = _users(fitted.user_ids, users, asked.unknown)
        allowed, self.allowed_by_user = self._shared_or_by_user(asked.items)
        denied, self.denied_by_user = self._shared_or_by_user(asked.exclude)
        self.shared = Limits(allowed, denied)
        self.length = min(int(asked.k), len(fitted.item_ids))

    def _shared_or_by_user(self, given: Any) -> tuple[np.ndarray | None, ListsByUser | None]:
        fitted, unknown = self.fitted, self.server.asked.unknown
        if isinstance(given, Mapping):
            return None, ListsByUser(given, self.labels, fitted.user_ids, fitted.item_ids, unknown)
        return item_list(fitted.item_ids, given, unknown), None

    def __iter__(self) -> Iterator[pd.DataFrame]:
        rows = BLOCK_ROWS if self.server.catalog.model.head.is_cpu else GPU_BLOCK_ROWS
        step = max(1, rows // self.length)
        for start in range(0, max(len(self.rows), 1), step):
            yield self._frame(np.arange(start, min(start + step, len(self.rows))))

    def _limits(self, position: int) -> Limits:
        limits = self.shared
        if self.allowed_by_user is not None:
            limits = limits._replace(allowed=self.allowed_by_user.of_one(position))
        if self.denied_by_user is not None:
            limits = limits.denying(self.denied_by_user.of_one(position))
        return limits

    def _go_together(self, positions: np.ndarray) -> np.ndarray:
        """Which of these users are ranked as a batch, all among the same items."""
        together = (self.rows[positions] >= 0) & (self.server.gmf_part is None)
        if self.allowed_by_user is not None:
            together &= ~self.allowed_by_user.has_list[positions]
        is_worth_it = together.sum() >= FEWEST_TOGETHER or not self.server.catalog.model.head.is_cpu
        return together & is_worth_it

    def _ranked_together(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = self.rows[positions]
        masked: Lists | None = None
        if self.server.asked.exclude_seen:
            masked = self.fitted.seen.of_users(rows)
        if self.denied_by_user is not None:
            denied = self.denied_by_user.of_many(positions)
            masked = denied if masked is None else masked.union(denied)
        scorer = Scorer(self.server.catalog.model, self.fitted.module.backend)
        return scorer.top_k_within(rows, self.length, masked, *self.shared)

    def _frame(self, positions: np.ndarray) -> pd.DataFrame:
        dtype = np.dtype(f"f{self.server.catalog.model.head.itemsize}")
        scores = np.zeros((len(positions), self.length), dtype)
        items = np.full(scores.shape, -1)
        together = self._go_together(positions)
        if together.any():
            values, rows = self._ranked_together(positions[together])
            scores[together, : rows.shape[1]] = values
            items[together, : rows.shape[1]] = rows
        for alone in np.flatnonzero(~together):
            position = int(positions[alone])
            values, rows = self.server.for_user(self.rows[position], self._limits(position))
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
