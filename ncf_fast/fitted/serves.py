"""The methods of `Recommender` that answer requests."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ncf_fast_kernels.contract import Model

from ..data.lists import Lists
from . import export, serving
from .record import Fitted, HoldsFitted, fitted_of
from .scorer import Scorer
from .serving import Ranked


class Serves(HoldsFitted):
    def _folded_in(self, fitted: Fitted, history: Lists, weights: np.ndarray | None) -> Model:
        """The model with one user, who liked `history`. `Recommender` trains that user's row."""
        raise NotImplementedError

    def predict(self, users: Any, items: Any) -> np.ndarray:
        """The logit of each (user, item) pair.

        Args:
            users: User ids, or one that goes with all of the items.
            items: As many item ids, or one that goes with all of the users.
        """
        return serving.pair_scores(fitted_of(self), users, items)

    def recommend(
        self,
        user: Any,
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
    ) -> Ranked:
        """A user's best item ids and their scores, best first.

        Args:
            user: The id of a user who was in training.
            k: The most items to return.
            exclude_seen: Whether to leave out the user's training items.
            items: Recommend only these.
            exclude: Never recommend these.
        """
        fitted = fitted_of(self)
        rows = fitted.user_ids.rows([user])
        masked = fitted.seen.of_users(rows) if exclude_seen else None
        return serving.one_list(
            fitted.scorer(), fitted.item_ids, rows[0], k, masked, allowed=items, denied=exclude
        )

    def recommend_many(
        self,
        users: Iterable[Any] | None = None,
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        output: str | os.PathLike[str] | None = None,
        escape_formulas: bool = False,
    ) -> pd.DataFrame | None:
        """Many users' lists, as a frame of user, item, rank and score.

        Args:
            users: User ids. None is every user.
            k: The most items for each user.
            exclude_seen: Whether to leave out each user's training items.
            items: Recommend only these.
            exclude: Never recommend these.
            output: A CSV or Parquet file to stream the rows to. Nothing is returned then.
            escape_formulas: Whether to put ' before CSV text that a spreadsheet would run.
        """
        frames = serving.many_lists(
            fitted_of(self), users, k, exclude_seen, allowed=items, denied=exclude
        )
        if output is None:
            return pd.concat(frames, ignore_index=True)
        export.write_frames(frames, output, escape_formulas)
        return None

    def recommend_from_history(
        self,
        history: Iterable[Any],
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
    ) -> Ranked:
        """`recommend` for someone who was not in training. The model does not change.

        Args:
            history: The ids of the items that they liked. Unknown ones are left out.
            k: The most items to return.
            exclude_seen: Whether to leave out the items of the history.
            items: Recommend only these.
            exclude: Never recommend these.
        """
        fitted = fitted_of(self)
        seen = serving.history_of(fitted, history)
        scorer = Scorer(self._folded_in(fitted, seen, None), fitted.module.backend)
        masked = seen if exclude_seen else None
        return serving.one_list(
            scorer, fitted.item_ids, 0, k, masked, allowed=items, denied=exclude
        )

    def similar_items(
        self,
        item: Any,
        k: int = 10,
        *,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
    ) -> Ranked:
        """The ids of the other items that are most like this one, and their cosines with it.

        Args:
            item: The id of an item that was in training.
            k: The most items to return.
            items: Return only these.
            exclude: Never return these.
        """
        fitted = fitted_of(self)
        rows = fitted.item_ids.rows([item], "item")
        itself = Lists.of(np.zeros_like(rows), rows, 1)
        scorer = serving.similarity(fitted)
        return serving.one_list(
            scorer, fitted.item_ids, rows[0], k, itself, allowed=items, denied=exclude
        )
