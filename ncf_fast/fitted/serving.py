"""Answer requests under the user's own ids: for one user, or for many as frames."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ncf_fast_kernels.contract import Model

from ..common.limits import check_choice
from ..data import Ids
from ..data.arrays import TEXT, id_column
from ..data.lists import Lists
from ..ops import ranking
from .cache import Catalog, catalog_of, popularity_of
from .record import Fitted
from .requests import NO_ROWS, UNKNOWN, Asked, ListsByUser, as_list, item_list, list_of, rows_of
from .scorer import Scorer

Ranked = tuple[np.ndarray, np.ndarray]  # item ids and their scores, best first
Best = tuple[np.ndarray, np.ndarray]  # scores and item rows, best first
BLOCK_ROWS = 1 << 18  # of recommendations at a time
GPU_BLOCK_ROWS = 1 << 22  # thousands of users even for lists of a thousand items
FEWEST_TOGETHER = 8  # users who repay laying the items out for all of them


class Limits(NamedTuple):
    """Which item rows one user may get. Each list is ascending."""

    allowed: np.ndarray | None
    denied: np.ndarray | None

    def denying(self, rows: np.ndarray | None) -> "Limits":
        if rows is None or self.denied is None:
            return Limits(self.allowed, self.denied if rows is None else rows)
        return Limits(self.allowed, np.sort(np.concatenate([self.denied, rows])))


class Server:
    """A fitted model and the arguments of one request, which may be for many users."""

    def __init__(self, fitted: Fitted, asked: Asked) -> None:
        asked.check()
        self.fitted = fitted
        self.asked = asked
        self.catalog: Catalog = catalog_of(fitted.module)
        self.gmf_part = None
        if asked.shortlist is not None and self.catalog.model.architecture.hidden:
            self.gmf_part = self.catalog.gmf_part

    def limits(self) -> Limits:
        ids, asked = self.fitted.item_ids, self.asked
        allowed = item_list(ids, asked.items, asked.unknown)
        return Limits(allowed, item_list(ids, asked.exclude, asked.unknown))

    def named(self, best: Best) -> Ranked:
        scores, rows = best
        return self.fitted.item_ids.take(rows), scores

    def search(self, model: Model, row: int, k: int, limits: Limits) -> Best:
        """By any model that has the catalog's items."""
        allowed, denied = limits
        is_screened = allowed is None and not model.architecture.hidden
        screen = self.catalog.screen if is_screened else None
        scorer = Scorer(model, self.fitted.module.backend)
        return scorer.search(
            int(row), int(k), NO_ROWS if denied is None else denied, allowed, screen
        )

    def for_user(self, row: int, limits: Limits) -> Best:
        if row < 0:
            return self.for_stranger(limits)
        if self.asked.exclude_seen:
            limits = limits.denying(list_of(self.fitted.seen, row))
        if self.gmf_part is not None and self.asked.shortlist is not None:
            _, shortlist = self.search(self.gmf_part, row, self.asked.shortlist, limits)
            limits = Limits(np.sort(shortlist), None)
        return self.search(self.catalog.model, row, self.asked.k, limits)

    def for_item(self, row: int, limits: Limits) -> Best:
        if row < 0:
            return self.for_stranger(limits)
        others = limits.denying(np.array([row], np.int64))
        return self.search(self.catalog.similarity, row, self.asked.k, others)

    def for_stranger(self, limits: Limits) -> Best:
        """Nothing, or under "popular" the items with the most users, which are their scores."""
        if self.asked.unknown != "popular":
            return np.empty(0, np.float32), NO_ROWS
        users, order = popularity_of(self.fitted)
        denied = NO_ROWS if limits.denied is None else limits.denied
        if limits.allowed is not None:
            order = limits.allowed[np.argsort(-users[limits.allowed], kind="stable")]
        rows = order[: self.asked.k + len(denied)].astype(np.int64)
        rows = rows[~np.isin(rows, denied)][: self.asked.k]
        return users[rows], rows


def pair_scores(fitted: Fitted, users: Any, items: Any, unknown: str) -> np.ndarray:
    check_choice("unknown", unknown, UNKNOWN)
    user_rows = rows_of(fitted.user_ids, as_list(users), "user", unknown)
    item_rows = rows_of(fitted.item_ids, as_list(items), "item", unknown)
    lengths = len(user_rows), len(item_rows)
    if lengths[0] != lengths[1] and 1 not in lengths:
        raise ValueError(f"users and items differ in length: {lengths[0]} and {lengths[1]}")
    user_rows, item_rows = np.broadcast_arrays(user_rows, item_rows)
    known = (user_rows >= 0) & (item_rows >= 0)
    scorer = Scorer(catalog_of(fitted.module).model, fitted.module.backend)
    values = scorer.scores(user_rows[known], item_rows[known])
    scores = np.full(len(known), np.nan, values.dtype)
    scores[known] = values
    return scores


def vectors(fitted: Fitted, *, of_users: bool) -> np.ndarray:
    """In memory of their own, which the caller may write to."""
    model = catalog_of(fitted.module).gmf_part
    return np.array(ranking.gmf_halves(model, of_users=of_users).cpu().numpy(), np.float32)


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
