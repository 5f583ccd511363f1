"""Scores and top-k lists for NumPy arrays of rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Model, Seen

from ..data.lists import Lists
from ..ops import ranking
from ..ops.door import Door

SCORE_BLOCK = 1 << 18  # pairs


class Scorer(NamedTuple):
    """A model behind NumPy arrays of rows. A NaN score is an error."""

    model: Model
    backend: str

    @property
    def has_tower(self) -> bool:
        return bool(self.model.architecture.hidden)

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
        blocks = []
        for start in range(0, max(len(users), 1), SCORE_BLOCK):
            pairs = slice(start, start + SCORE_BLOCK)
            batch = Batch(
                self._tensor(users[pairs]).long(), self._tensor(items[pairs, None]).long()
            )
            result = Door(self.backend).score(self.model, batch)
            blocks.append(_without_nan(result.value[:, 0]))
        return np.concatenate(blocks)


def _without_nan(scores: Tensor) -> np.ndarray:
    values = scores.cpu().numpy()
    if np.isnan(values).any():
        raise ValueError("the model gives NaN scores; train it again, with a lower learning_rate")
    return values
