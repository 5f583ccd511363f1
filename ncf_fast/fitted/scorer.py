"""Scores and top-k lists of a model and its terms, for NumPy arrays of rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Model, Seen
from ncf_fast_kernels.screen import Request, Screen

from ..data.lists import Lists
from ..ops import ranking
from ..ops.backends import CheckedBackend
from ..ops.sharding import Sharded
from .terms import (
    NO_TERMS,
    Histories,
    SparseRows,
    Terms,
    ascending,
    directions,
    item_to_item,
    keys_of,
    places_in,
    turned,
    upload,
)

SCORE_BLOCK = 1 << 18  # pairs
# Users whose terms are made at a time.
CPU_QUERY_USERS = 1 << 10
GPU_QUERY_USERS = 1 << 14
SPARE_ITEMS = 32  # ranked beyond k, so that few of the item-to-item term's entries need a score
NAN_SCORES = "the model gives NaN scores; train it again, with a lower learning_rate"


class Query(NamedTuple):
    """Some users, with their terms made, on the model's device. An owner is a place among them."""

    model: Model
    backend: str
    users: Tensor  # their rows in `model`
    trend: Tensor | None
    sparse: SparseRows | None  # the item-to-item term, by owner

    def scores(self, owners: Tensor, items: Tensor) -> Tensor:
        """Of [n] owners, each with a row of the [n, m] items."""
        batch = Batch(self.users[owners], items)
        scores = CheckedBackend(self.backend).score(self.model, batch).value
        if self.trend is not None:
            scores = scores + self.trend[items]
        return scores if self.sparse is None else scores + self.sparse.at(owners[:, None], items)

    def dense_top_k(
        self, k: int, seen: Seen | None, candidates: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """By all but the item-to-item term."""
        return ranking.top_k(self.model, self.users, k, self.backend, seen, candidates, self.trend)

    def with_sparse(
        self, scores: Tensor, items: Tensor, k: int, masked: Lists | None, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The exact top k, from a longer `dense_top_k`.

        The term is never negative, and no other item's dense score is above the last of these. So
        only those can enter whose term makes up the distance from there to the k-th total.
        """
        sparse, k = self.sparse, min(k, scores.shape[1])
        if sparse is None or not k:
            return scores[:, :k], items[:, :k]
        owners = torch.arange(len(scores), device=scores.device)[:, None]
        totals = scores + sparse.at(owners, items)
        least = totals.topk(k).values[:, -1]
        rivals = sparse.values >= (least - scores[:, -1])[sparse.rows]
        sparse = SparseRows(sparse.keys[rivals], sparse.values[rivals])

        is_open = ~places_in(ascending(keys_of(owners, items).flatten()), sparse.keys)[1]
        if masked is not None and len(masked.items):
            entries = masked.users.astype(np.int64), masked.items
            closed = keys_of(*(upload(part, scores.device) for part in entries))
            is_open &= ~places_in(closed, sparse.keys)[1]
        if candidates is not None:
            is_open &= places_in(candidates, sparse.items)[1]
        their_owners, their_items = sparse.rows[is_open], sparse.items[is_open]
        if len(their_items):
            their_totals = self.scores(their_owners, their_items[:, None])[:, 0]
            enters = their_totals >= least[their_owners]
            their_owners = their_owners[enters]
            columns = torch.arange(len(their_owners), device=scores.device)
            columns -= torch.searchsorted(their_owners, their_owners)
            width = int(columns.max()) + 1 if len(columns) else 0
            totals = F.pad(totals, (width, 0), value=-torch.inf)
            items = F.pad(items, (width, 0), value=-1)
            totals[their_owners, columns] = their_totals[enters]
            items[their_owners, columns] = their_items[enters]
        items, by_row = items.sort(1)  # so that a tie goes to the lower row
        totals, order = totals.gather(1, by_row).sort(dim=1, descending=True, stable=True)
        return totals[:, :k], items.gather(1, order[:, :k])


class Scorer(NamedTuple):
    """A model and its terms behind NumPy arrays of rows. A NaN score is an error."""

    model: Model
    backend: str
    terms: Terms = NO_TERMS
    histories: Histories | None = None  # of the model's users

    @property
    def has_tower(self) -> bool:
        return bool(self.model.architecture.hidden)

    @property
    def reads_histories(self) -> bool:
        return self.terms.recency > 0 or self.terms.neighbours is not None

    def _tensor(self, array: np.ndarray) -> Tensor:
        return upload(array, self.model.head.device)

    def blocks(self, users: int) -> Iterator[slice]:
        """Of as many users as one query may have."""
        size = CPU_QUERY_USERS if self.model.head.is_cpu else GPU_QUERY_USERS
        size = size if self.reads_histories else max(users, 1)
        return (slice(start, start + size) for start in range(0, max(users, 1), size))

    def query(self, users: np.ndarray) -> Query:
        model, terms, rows, sparse = self.model, self.terms, self._tensor(users).long(), None
        if self.reads_histories:
            assert self.histories is not None
            history = self.histories.weighted(users, terms.decay, rows.device)
            sparse = item_to_item(terms, history)
            if terms.recency:
                share = terms.recency / (1 + terms.recency)
                model = turned(model, rows, directions(model, terms, history), share)
                rows = torch.arange(len(rows), device=rows.device)
        return Query(model, self.backend, rows, terms.trend, sparse)

    def top_k(
        self, users: np.ndarray, k: int, masked: Lists | None, candidates: Tensor | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores and item rows, padded with -1. `masked` has a list for each of `users`."""
        results = []
        for block in self.blocks(len(users)):
            query, lists, seen = self.query(users[block]), None, None
            if masked is not None:
                lists = masked.of_users(np.arange(len(users))[block])
                offsets = self._tensor(lists.offsets)
                seen = Seen(offsets[:-1], offsets[1:], self._tensor(lists.items))
            best = query.dense_top_k(k + SPARE_ITEMS * (query.sparse is not None), seen, candidates)
            results.append(query.with_sparse(*best, k, lists, candidates))
        scores, items = (torch.cat(parts).cpu().numpy() for parts in zip(*results, strict=True))
        return _without_nan(scores), items

    def top_k_within(
        self,
        users: np.ndarray,
        k: int,
        masked: Lists | None,
        allowed: np.ndarray | None,
        denied: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`top_k` with an allow list and a deny list of item rows, which all the users share."""
        # The denied join each user's mask, unless that would take more than listing the others.
        if denied is not None and len(users) * len(denied) <= self.model.item.rows:
            owners = np.repeat(np.arange(len(users)), len(denied))
            lists = Lists.of(owners, np.tile(denied, len(users)), len(users))
            masked = lists if masked is None else masked.union(lists)
            denied = None
        tensors = (None if rows is None else self._tensor(rows) for rows in (allowed, denied))
        return self.top_k(users, k, masked, ranking.candidates_of(self.model, *tensors))

    def search(
        self,
        user: int,
        k: int,
        denied: np.ndarray,
        allowed: np.ndarray | None,
        screen: Screen | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """One user's scores and item rows, with no padding. The lists are ascending int64 rows."""
        backend, trend = CheckedBackend(self.backend), self.terms.trend
        if isinstance(self.model.item.parts[0], Sharded) or not backend.can_search(self.model):
            masked = Lists.of(np.zeros_like(denied), denied, 1)
            scores, items = self.top_k_within(np.array([user]), k, masked, allowed, None)
            return scores[items >= 0], items[items >= 0]
        if not self.reads_histories:
            scores, items = backend.search(
                self.model, Request(user, k, denied, allowed, screen, trend)
            )
            return _without_nan(scores), items
        query = self.query(np.array([user]))
        request = Request(int(query.users), k + SPARE_ITEMS, denied, allowed, screen, trend)
        dense = (torch.from_numpy(part[None]) for part in backend.search(query.model, request))
        masked = Lists(np.array([0, len(denied)]), denied)
        candidates = None if allowed is None else torch.from_numpy(allowed)
        best = query.with_sparse(next(dense), next(dense), k, masked, candidates)
        return _without_nan(best[0][0].numpy()), best[1][0].numpy()

    def scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        owners = np.arange(len(users))
        if self.reads_histories:
            users, owners = np.unique(users, return_inverse=True)
        order = np.argsort(owners, kind="stable")
        owners, scores = owners[order], np.empty(len(items), f"f{self.model.head.itemsize}")
        for block in self.blocks(len(users)):
            query = self.query(users[block])
            first, last = np.searchsorted(owners, [block.start, block.stop])
            for start in range(first, last, SCORE_BLOCK):
                pairs = slice(start, min(start + SCORE_BLOCK, last))
                their_items = self._tensor(items[order[pairs], None]).long()
                values = query.scores(self._tensor(owners[pairs] - block.start), their_items)
                scores[order[pairs]] = values[:, 0].cpu().numpy()
        return _without_nan(scores)


def _without_nan(scores: np.ndarray) -> np.ndarray:
    if np.isnan(scores).any():
        raise ValueError(NAN_SCORES)
    return scores
