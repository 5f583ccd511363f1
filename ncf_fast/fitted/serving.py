"""One request's answer, under the user's own ids."""

from typing import Any, NamedTuple

import numpy as np

from ncf_fast_kernels.contract import Model

from ..common.limits import check_choice
from ..ops import ranking
from .catalog import Catalog, catalog_of, popularity_of
from .record import Fitted
from .requests import NO_ROWS, UNKNOWN, Asked, as_list, item_list, list_of, rows_of
from .scorer import Scorer

Ranked = tuple[np.ndarray, np.ndarray]  # item ids and their scores, best first
Best = tuple[np.ndarray, np.ndarray]  # scores and item rows, best first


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
