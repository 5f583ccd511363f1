"""The methods of `Recommender` that answer requests.

Each reads the fitted model once, so one that `partial_fit` swaps in meanwhile cannot mix with it.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ncf_fast_kernels.contract import Model

from ..data.lists import Lists
from . import export, serving
from .many import ManyLists
from .record import Fitted, HoldsFitted, fitted_of
from .requests import Asked, history_of, list_of, rows_of
from .serving import Ranked, Server


class Serves(HoldsFitted):
    def _folded_in(self, fitted: Fitted, history: Lists, weights: np.ndarray | None) -> Model:
        """The model with one user, who liked `history`. `Recommender` trains that user's row."""
        raise NotImplementedError

    def predict(self, users: Any, items: Any, *, unknown: str = "raise") -> np.ndarray:
        """The logit of each (user, item) pair.

        Args:
            users: User ids, or one that goes with all of the items.
            items: As many item ids, or one that goes with all of the users.
            unknown: Unless this is "raise", a pair with an unknown id gets NaN.
        """
        return serving.pair_scores(fitted_of(self), users, items, unknown)

    def recommend(
        self,
        user: Any,
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        unknown: str = "raise",
        shortlist: int | None = None,
    ) -> Ranked:
        """A user's best item ids and their scores, best first.

        Args:
            user: The user's id.
            k: The most items to return.
            exclude_seen: Whether to leave out the user's training items.
            items: Recommend only these.
            exclude: Never recommend these.
            unknown: What an id that training never saw does. "raise" is an error. "skip" leaves
                it out, so such a user gets no items. "popular" gives them the most popular.
            shortlist: Put only this many items through the tower: the best by the GMF part.
        """
        fitted = fitted_of(self)
        server = Server(fitted, Asked(k, items, exclude, unknown, exclude_seen, shortlist))
        (row,) = rows_of(fitted.user_ids, [user], "user", unknown)
        return server.named(server.for_user(row, server.limits()))

    def recommend_many(
        self,
        users: Iterable[Any] | None = None,
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | Mapping[Any, Iterable[Any]] | None = None,
        exclude: Iterable[Any] | Mapping[Any, Iterable[Any]] | None = None,
        output: str | os.PathLike[str] | None = None,
        escape_formulas: bool = True,
        unknown: str = "raise",
        shortlist: int | None = None,
    ) -> pd.DataFrame | None:
        """Many users' lists, as a frame of user, item, rank and score.

        Args:
            users: User ids. None is every user.
            k: The most items for each user.
            exclude_seen: Whether to leave out each user's training items.
            items: Recommend only these. A mapping gives users their own lists, and does not limit
                those that it lacks.
            exclude: Never recommend these. A mapping gives users their own lists.
            output: A CSV, JSON-lines or Parquet file to stream the rows to, instead of returning.
            escape_formulas: Whether to put ' before CSV text that a spreadsheet would run.
            unknown: "raise", "skip" or "popular", as for `recommend`.
            shortlist: Put only this many items through the tower: the best by the GMF part.
        """
        asked = Asked(k, items, exclude, unknown, exclude_seen, shortlist)
        frames = ManyLists(fitted_of(self), users, asked)
        if output is None:
            return pd.concat(list(frames), ignore_index=True)
        export.write_frames(frames, output, escape_formulas)
        return None

    def recommend_from_history(
        self,
        history: Iterable[Any] | Mapping[Any, float],
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        unknown: str = "raise",
    ) -> Ranked:
        """`recommend` for someone who was not in training. The model does not change.

        Args:
            history: The ids of the items that they liked, or a mapping from those to weights.
                Unknown ones are left out.
            k: The most items to return.
            exclude_seen: Whether to leave out the items of the history.
            items: Recommend only these.
            exclude: Never recommend these.
            unknown: As for `recommend`, where a history with no known item is an unknown user.
        """
        fitted = fitted_of(self)
        server = Server(fitted, Asked(k, items, exclude, unknown))
        liked = history_of(fitted.item_ids, history, unknown)
        limits = server.limits()
        if liked is None:
            return server.named(server.for_stranger(limits))
        if exclude_seen:
            limits = limits.denying(list_of(liked.items, 0))
        model = self._folded_in(fitted, liked.items, liked.weights)
        return server.named(server.search(model, 0, k, limits))

    def similar_items(
        self,
        item: Any,
        k: int = 10,
        *,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        unknown: str = "raise",
    ) -> Ranked:
        """The ids of the other items that are most like this one, and their cosines with it.

        Args:
            item: The item's id.
            k: The most items to return.
            items: Return only these.
            exclude: Never return these.
            unknown: As for `recommend`, with `item` in the user's place.
        """
        fitted = fitted_of(self)
        server = Server(fitted, Asked(k, items, exclude, unknown))
        (row,) = rows_of(fitted.item_ids, [item], "item", unknown)
        return server.named(server.for_item(row, server.limits()))

    def user_vectors(self) -> np.ndarray:
        """A float32 row for each of `user_ids_`, to search an index of `item_vectors` with.

        The inner product of the two is the GMF part of the score, less the output bias. It ranks as
        the model does unless the model has a trained tower.
        """
        return serving.vectors(fitted_of(self), of_users=True)

    def item_vectors(self) -> np.ndarray:
        """A float32 row for each of `item_ids_`, for an index that searches by inner product."""
        return serving.vectors(fitted_of(self), of_users=False)
