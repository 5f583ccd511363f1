"""A trained model with what it needs to serve: its users' ids, and what each has seen."""

from dataclasses import dataclass, field
<<<<<<< Updated upstream
from typing import Any

from ..data import Ids
from ..data.lists import Lists
from ..errors import NotFittedError
from ..nn import NCF, as_model
from .scorer import Scorer
=======
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Model, Seen

from . import dispatch, ranking
from .data import Ids
from .nn import NCF

SCORE_BLOCK = 1 << 18  # pairs


class Lists(NamedTuple):
    """Item rows by user row, as CSR. Each user's are sorted and distinct."""

    offsets: np.ndarray  # [users + 1] int64
    items: np.ndarray  # int32

    @classmethod
    def of_sorted(cls, users: np.ndarray, items: np.ndarray, num_users: int) -> "Lists":
        return cls(np.searchsorted(users, np.arange(num_users + 1, dtype=users.dtype)), items)

    @classmethod
    def of(cls, users: np.ndarray, items: np.ndarray, num_users: int) -> "Lists":
        keys = np.sort(pair_keys(users, items))
        keys = keys[np.diff(keys, prepend=-1) != 0]
        return cls.of_sorted(keys >> 32, keys.astype(np.int32), num_users)

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def users(self) -> np.ndarray:
        """Of each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), self.counts)

    def of_users(self, users: np.ndarray) -> "Lists":
        """The lists of these users, numbered as they come."""
        starts = self.offsets[users]
        counts = self.offsets[users + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(counts)])
        entries = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
        return Lists(offsets, self.items[entries])

    def find(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Each pair's entry, or -1."""
        keys, wanted = np.append(pair_keys(self.users, self.items), -2), pair_keys(users, items)
        entries = np.searchsorted(keys[:-1], wanted)
        return np.where((keys[entries] == wanted) & (items >= 0), entries, -1)

    def union(self, other: "Lists") -> "Lists":
        users, items = np.append(self.users, other.users), np.append(self.items, other.items)
        return Lists.of(users, items, max(len(self.offsets), len(other.offsets)) - 1)


def pair_keys(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return users.astype(np.int64) << 32 | items


class Scorer(NamedTuple):
    """A model behind NumPy arrays of rows. A NaN score is an error."""

    model: Model
    backend: str

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.model.head.device)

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
        return _without_nan(scores), items.cpu().numpy()

    def scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        def block(start: int) -> np.ndarray:
            rows = (
                self._tensor(x[start : start + SCORE_BLOCK]).long() for x in (users, items[:, None])
            )
            batch = Batch(*rows)
            result = dispatch.run(self.backend, self.model, lambda b: b.score(self.model, batch))
            return _without_nan(result.value[:, 0])

        return np.concatenate([block(start) for start in range(0, max(len(users), 1), SCORE_BLOCK)])


def _without_nan(scores: Tensor) -> np.ndarray:
    values = scores.cpu().numpy()
    if np.isnan(values).any():
        raise ValueError("the model gives NaN scores; train it again, with a lower learning_rate")
    return values
>>>>>>> Stashed changes


@dataclass
class Fitted:
    module: NCF
    user_ids: Ids
    item_ids: Ids
    seen: Lists
    settings: dict[str, Any]  # as trained, with every default filled in
    history: list[dict[str, Any]] = field(default_factory=list)

    def scorer(self) -> Scorer:
<<<<<<< Updated upstream
        return Scorer(as_model(self.module), self.module.backend)


class HoldsFitted:
    """A base of `Recommender`, through which the layers below it reach its model."""

    _fitted: Fitted | None = None


def fitted_of(recommender: HoldsFitted) -> Fitted:
    if recommender._fitted is None:
        raise NotFittedError("this Recommender is not fitted: call fit, or Recommender.load")
    return recommender._fitted
=======
        return Scorer(self.module._as_model(), self.module.backend)
>>>>>>> Stashed changes
