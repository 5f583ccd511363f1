"""Scores and top-k lists for NumPy arrays of rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Model, Seen
from ncf_fast_kernels.screen import Request, Screen

from ..data.lists import Lists
from ..ops import ranking
from ..ops.backends import CheckedBackend

SCORE_BLOCK = 1 << 18  # pairs
NAN_SCORES = "the model gives NaN scores; train it again, with a lower learning_rate"


class Scorer(NamedTuple):
    """A model behind NumPy arrays of rows. A NaN score is an error."""

    model: Model
    backend: str

    @property
    def has_tower(self) -> bool:
        return bool(self.model.architecture.hidden)

    def _tensor(self, array: np.ndarray) -> Tensor:
        """CUDA stages the bytes before it returns, so the copy need not wait for the device."""
        head = self.model.head
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.to(head.device, non_blocking=head.is_cuda)

    def top_k(
        self, users: np.ndarray, k: int, masked: Lists | None, candidates: Tensor | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores and item rows, padded with -1. `masked` has a list for each of `users`."""
        seen = None
        if masked is not None:
            offsets = self._tensor(masked.offsets)
            seen = Seen(offsets[:-1], offsets[1:], self._tensor(masked.items))
        scores, items = ranking.top_k(
            self.model, self._tensor(users).long(), k, self.backend, seen, candidates
        )
        return _without_nan(scores.cpu().numpy()), items.cpu().numpy()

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
        backend = CheckedBackend(self.backend)
        if backend.can_search(self.model):
            scores, items = backend.search(self.model, Request(user, k, denied, allowed, screen))
            return _without_nan(scores), items
        masked = Lists.of(np.zeros_like(denied), denied, 1)
        scores, items = self.top_k_within(np.array([user]), k, masked, allowed, None)
        return scores[items >= 0], items[items >= 0]

    def scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        blocks = []
        for start in range(0, max(len(users), 1), SCORE_BLOCK):
            pairs = slice(start, start + SCORE_BLOCK)
            batch = Batch(
                self._tensor(users[pairs]).long(), self._tensor(items[pairs, None]).long()
            )
            result = CheckedBackend(self.backend).score(self.model, batch)
            blocks.append(_without_nan(result.value[:, 0].cpu().numpy()))
        return np.concatenate(blocks)


def _without_nan(scores: np.ndarray) -> np.ndarray:
    if np.isnan(scores).any():
        raise ValueError(NAN_SCORES)
    return scores
