"""Fit, then recommend, under your own ids.

A request reads the fitted model once, so one that `partial_fit` swaps in cannot mix with it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from .common.limits import MAX_EPOCHS, checked_count, checked_switch
from .common.locks import lock_of
from .data import Features, Interactions
from .data.interactions import as_interactions
from .data.readers.source import NoRowsError
from .data.write import write_frames
from .fitted import serving, storage
from .fitted.cache import cache_of, stop_caching
from .fitted.evaluation import evaluate
from .fitted.record import HoldsFitted, fitted_of
from .fitted.requests import RequestOptions
from .fitted.serving import Ranker, RecommendationFrames, Recommendations
from .fitted.storage import Place
from .nn import NCF
from .ops import backends
from .options import OPTION_NAMES, Options, checked_values
from .training.explanation import explanation, history_of
from .training.fit import Fit
from .training.fold_in import fold_in
from .training.initial import adopted
from .training.partial_fit import continued
from .training.schedule import Callback, FitArguments, PathLike
from .training.settings import device_of
from .training.tags import GivenFeatures, with_added_ids, with_cold_ids, without_ids

Data: TypeAlias = Interactions | pd.DataFrame | PathLike


def _check_no_target(y: object) -> None:
    if y is not None:
        raise TypeError("y must be None, since the pairs are the targets; validation= is a keyword")


def _delivered(
    frames: RecommendationFrames, output: PathLike | None, escape_formulas: bool
) -> pd.DataFrame | None:
    if output is None:
        return pd.concat(list(frames), ignore_index=True)
    write_frames(frames, output, escape_formulas)
    return None


class Recommender(Options, HoldsFitted):
    """MF, GMF, MLP or NeuMF on implicit feedback, under your own user and item ids.

    Each user and each item has a row of weights. Its GMF part is multiplied with the other's, and
    its MLP part goes through a tower of layers. All weights outside the rows are the head.

    An option left at None is the library's choice, which `settings_` shows after a fit. A width
    for a part that the model lacks has no effect.

    Args:
        model: "mf" (a dot product), "gmf" (a weighted one), "mlp" (the tower) or "neumf" (both).
        factors: Width of a row's GMF part.
        mlp_dim: Width of a row's MLP part.
        hidden: Widths of the tower's layers.
        batch_norm: Whether BatchNorm follows each of the tower's ReLUs.
        dropout: Share of the tower's units that training drops.
        cosine: Whether GMF parts are scaled to unit length. Smoothed rows are served unscaled.
        initialization: "spectral" starts the GMF parts from the leading singular vectors of the
            pairs' matrix, and "random" from noise.
        smoothing: Weight of a last pass that moves each GMF part towards those of its neighbours:
            a user's items, an item's users. 0 leaves it out.
        smoothing_ridge: Penalty of the regression by which smoothing moves a user's GMF part.
        popularity_boost: After training, each item's GMF part is multiplied by its number of
            users to this power.
        recency: Weight of a user's latest items in their GMF part, against 1 for the trained row.
        item_to_item: Weight of a sparse term for the items that follow, or go with, a user's own.
        trend: Weight of an item's recent popularity. For all three, 0 turns the term off.
        loss: "bpr", "bce" or "softmax".
        negatives: How many items that the user has not seen are drawn for each positive.
        shared_negatives: Under softmax, draw one set for a whole batch. It may hold seen items.
        negative_sampling: "uniform", or "popularity" to favour items with many users.
        popularity_correction: Whether softmax allows for the chances of "popularity" sampling.
        temperature: What the softmax loss divides the scores by.
        epochs: Passes over the data. None takes as many as help.
        batch_size: Positives in a step.
        learning_rate: Step size of the rows.
        head_learning_rate: Step size of the head.
        learning_rate_decay: Share of both rates that is lost after each epoch.
        optimizer: "lazy_adam", "rowwise_adagrad" or "sgd", which update only a batch's rows, or
            the paper's "adam", which updates them all.
        l2: Penalty on the squared norms of the rows that each loss term reads.
        weight_decay: The optimizer's coupled weight decay.
        precision: "fp32", "tf32" or "bf16", for training's matmuls on a GPU.
        table_dtype: "fp32", or "bf16" to halve the rows' memory.
        device: Where to train. None is CUDA if there is one, and otherwise the CPU.
        backend: "triton", "numba" or "reference", which run or raise; or "auto", which takes the
            device's kernels and warns once if it must fall back to plain PyTorch.
        random_state: Seed of the first weights, the shuffles, the negatives and dropout.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The options, as they were given.

        Args:
            deep: Has no effect; scikit-learn passes it.
        """
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def set_params(self, **params: Any) -> Self:
        """Change options for the next `fit` or `partial_fit`.

        Args:
            **params: New values by name. That call checks them, as scikit-learn's searches expect.
        """
        if unknown := params.keys() - set(OPTION_NAMES):
            raise ValueError(f"Recommender has no option {min(unknown)!r}")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        arguments = [repr(self.model)]
        for option in fields(Options):
            value = repr(getattr(self, option.name))
            if option.kw_only and value != repr(option.default):
                arguments.append(f"{option.name}={value}")
        return f"Recommender({', '.join(arguments)})"

    @property
    def module_(self) -> NCF:
        """The trained PyTorch module, which takes row numbers and lacks the three terms.

        Its weights may be changed, so from now on requests keep nothing and read them all anew.
        """
        return stop_caching(fitted_of(self).module)

    @property
    def user_ids_(self) -> np.ndarray:
        """The id of each row of the user table."""
        return fitted_of(self).user_ids.values

    @property
    def item_ids_(self) -> np.ndarray:
        """The id of each row of the item table."""
        return fitted_of(self).item_ids.values

    @property
    def history_(self) -> list[dict[str, Any]]:
        """A dict for each epoch, with its loss, its time and any validation scores."""
        return fitted_of(self).history

    @property
    def settings_(self) -> dict[str, Any]:
        """The options as trained, with the library's choices filled in."""
        return fitted_of(self).settings_as_options()

    def fit(
        self,
        data: Data,
        y: None = None,
        *,
        validation: Data | None = None,
        patience: int | None = None,
        callback: Callback | None = None,
        show_progress: bool | None = None,
        init: "tuple[Recommender, Recommender] | None" = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        item_features: Features | None = None,
        user_features: Features | None = None,
    ) -> Self:
        """Train a new model. If that fails, an earlier model is kept.

        Validation chooses the smoothing and the terms' weights, says whether a tower is worth
        keeping and, unless the epochs are given or planned, stops at the best weights. With no
        `epochs` or `validation`, the fit holds out up to 3% of `data` until its final epoch.

        Args:
            data: The pairs to learn from, as `Interactions`, a frame or a file's path.
            y: Must be None. scikit-learn passes it.
            validation: Held-out pairs, which are measured after each epoch.
            patience: Stop after this many epochs without a better validation score.
            callback: Gets each epoch's record, and ends the phase by returning True.
            show_progress: Whether to report on stderr. None does so only on a terminal.
            init: A fitted GMF and a fitted MLP, from whose weights a NeuMF starts.
            checkpoint: A file that is saved after each epoch, and on Ctrl-C or SIGTERM.
            resume: Whether to go on from `checkpoint`, if that exists.
            item_features: Tags, whose rows are learned too. An item that has them and no pairs is
                part of the model.
            user_features: The same for users.
        """
        _check_no_target(y)
        checked_values(self)
        arguments = FitArguments(
            as_interactions(data),
            validation=None if validation is None else as_interactions(validation),
            patience=patience,
            callback=callback,
            show_progress=show_progress,
            init=None if init is None else (fitted_of(init[0]), fitted_of(init[1])),
            checkpoint=checkpoint,
            resume=resume,
            features=GivenFeatures(user_features, item_features),
        )
        self._fitted = Fit(self, arguments).run()
        return self

    def partial_fit(
        self,
        data: Data,
        y: None = None,
        *,
        epochs: int | None = None,
        show_progress: bool | None = None,
        item_features: Features | None = None,
        user_features: Features | None = None,
    ) -> Self:
        """Learn from more interactions. Before any fit, this is `fit`.

        Args:
            data: The new pairs, which may bring new users and items. A frame or a file with no
                rows changes nothing, and nor do timestamped events that the model already has.
            y: Must be None. scikit-learn passes it.
            epochs: Passes over them, each with a sample of the old pairs. None lets the library
                choose, and fit anew once the pairs have grown by half.
            show_progress: Whether to report on stderr. None does so only on a terminal.
            item_features: Tags for new items, and for known items in place of those that they had.
            user_features: The same for users.
        """
        _check_no_target(y)
        checked_values(self)
        features = GivenFeatures(user_features, item_features)
        if epochs is not None:
            checked_count("epochs", epochs, MAX_EPOCHS, 0)
        try:
            pairs = as_interactions(data)
        except NoRowsError:
            if self._fitted is None:
                raise
            pairs = None
        with lock_of(self):
            if self._fitted is None:
                assert pairs is not None
                options = self if epochs is None else replace(self, epochs=epochs)
                arguments = FitArguments(pairs, show_progress=show_progress, features=features)
                self._fitted = Fit(options, arguments).run()
            else:
                self._fitted = continued(self._fitted, self, pairs, epochs, show_progress, features)
        return self

    def add_items(self, item_features: Features) -> Self:
        """Add items by their tags alone, with no training.

        Args:
            item_features: Their tags. A known item takes these in place of those that it had, but
                if it has pairs, it keeps its row.
        """
        with lock_of(self):
            self._fitted = with_added_ids(fitted_of(self), "item", item_features)
        return self

    def add_users(self, user_features: Features) -> Self:
        """Add users by their tags alone, with no training.

        Args:
            user_features: Their tags. A known user takes these in place of those that they had,
                but if they have pairs, they keep their row.
        """
        with lock_of(self):
            self._fitted = with_added_ids(fitted_of(self), "user", user_features)
        return self

    def remove_users(self, ids: Any, *, unknown: str = "raise") -> Self:
        """Take users out of the model, with their rows, pairs and tags. Others' lists stay.

        Args:
            ids: One user's id, or several.
            unknown: Unless this is "raise", an id that the model lacks is passed over.
        """
        with lock_of(self):
            self._fitted = without_ids(fitted_of(self), "user", ids, unknown)
        return self

    def remove_items(self, ids: Any, *, unknown: str = "raise") -> Self:
        """Take items out of the model, with their rows, pairs and tags.

        Args:
            ids: One item's id, or several.
            unknown: Unless this is "raise", an id that the model lacks is passed over.
        """
        with lock_of(self):
            self._fitted = without_ids(fitted_of(self), "item", ids, unknown)
        return self

    def history(self, user: Any, *, unknown: str = "raise") -> np.ndarray:
        """The ids of a user's training items, oldest first if their order is known.

        Args:
            user: The user's id.
            unknown: Unless this is "raise", an unknown user has no items.
        """
        return history_of(fitted_of(self), user, unknown)

    def explain(
        self, user: Any, item: Any, k: int = 3, *, unknown: str = "raise"
    ) -> tuple[np.ndarray, np.ndarray]:
        """The user's own items that most raise this item's score, and their shares of all that do.

        Args:
            user: The user's id.
            item: The item's id.
            k: The most items to return.
            unknown: Unless this is "raise", an unknown id gives no items.
        """
        return explanation(fitted_of(self), user, item, k, unknown)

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
        recent: Iterable[Any] | None = None,
        groups: Mapping[Any, Any] | pd.Series | None = None,
        max_per_group: int | None = None,
    ) -> Recommendations:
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
            recent: The user's items since training, oldest first, which count as seen. Unknown
                ones are left out, and the model does not change.
            groups: Each item's group, such as its category. An item that it lacks is in none.
            max_per_group: The most items of one group in a list.
        """
        options = RequestOptions(
            k, items, exclude, unknown, groups, max_per_group, exclude_seen, shortlist
        )
        return Ranker(fitted_of(self), options).recommend(user, recent, fold_in)

    def recommend_many(
        self,
        users: Iterable[Any] | None = None,
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | Mapping[Any, Iterable[Any]] | None = None,
        exclude: Iterable[Any] | Mapping[Any, Iterable[Any]] | None = None,
        output: PathLike | None = None,
        escape_formulas: bool = True,
        unknown: str = "raise",
        shortlist: int | None = None,
        groups: Mapping[Any, Any] | pd.Series | None = None,
        max_per_group: int | None = None,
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
            groups: Each item's group, such as its category. An item that it lacks is in none.
            max_per_group: The most items of one group in a list.
        """
        options = RequestOptions(
            k, items, exclude, unknown, groups, max_per_group, exclude_seen, shortlist
        )
        frames = RecommendationFrames.of_users(fitted_of(self), users, options)
        return _delivered(frames, output, escape_formulas)

    def recommend_from_history(
        self,
        history: Iterable[Any] | Mapping[Any, float],
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        unknown: str = "raise",
        groups: Mapping[Any, Any] | pd.Series | None = None,
        max_per_group: int | None = None,
    ) -> Recommendations:
        """`recommend` for someone who was not in training. The model does not change.

        Args:
            history: The ids of the items that they liked, oldest first, or a mapping from those to
                weights. Unknown ones are left out.
            k: The most items to return.
            exclude_seen: Whether to leave out the items of the history.
            items: Recommend only these.
            exclude: Never recommend these.
            unknown: As for `recommend`, where a history with no known item is an unknown user.
            groups: Each item's group, such as its category. An item that it lacks is in none.
            max_per_group: The most items of one group in a list.
        """
        options = RequestOptions(k, items, exclude, unknown, groups, max_per_group, exclude_seen)
        return Ranker(fitted_of(self), options).recommend_from_history(history, fold_in)

    def recommend_from_histories(
        self,
        histories: Mapping[Any, Any],
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | Mapping[Any, Iterable[Any]] | None = None,
        exclude: Iterable[Any] | Mapping[Any, Iterable[Any]] | None = None,
        output: PathLike | None = None,
        escape_formulas: bool = True,
        unknown: str = "raise",
        groups: Mapping[Any, Any] | pd.Series | None = None,
        max_per_group: int | None = None,
    ) -> pd.DataFrame | None:
        """`recommend_many` for visitors, whose names go into the column of users.

        Args:
            histories: A history for each name, as `recommend_from_history` takes it.
            k: The most items for each visitor.
            exclude_seen: Whether to leave out the items of each history.
            items: Recommend only these. A mapping gives visitors their own lists.
            exclude: Never recommend these. A mapping gives visitors their own lists.
            output: A CSV, JSON-lines or Parquet file to stream the rows to, instead of returning.
            escape_formulas: Whether to put ' before CSV text that a spreadsheet would run.
            unknown: As for `recommend`, where a history with no known item is an unknown user.
            groups: Each item's group, such as its category. An item that it lacks is in none.
            max_per_group: The most items of one group in a list.
        """
        options = RequestOptions(k, items, exclude, unknown, groups, max_per_group, exclude_seen)
        frames = RecommendationFrames.of_visitors(fitted_of(self), histories, options, fold_in)
        return _delivered(frames, output, escape_formulas)

    def similar_items(
        self,
        item: Any,
        k: int = 10,
        *,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        unknown: str = "raise",
        groups: Mapping[Any, Any] | pd.Series | None = None,
        max_per_group: int | None = None,
    ) -> Recommendations:
        """The ids of the other items that are most like this one, and their cosines with it.

        Args:
            item: The item's id.
            k: The most items to return.
            items: Return only these.
            exclude: Never return these.
            unknown: As for `recommend`, with `item` in the user's place.
            groups: Each item's group, such as its category. An item that it lacks is in none.
            max_per_group: The most items of one group in a list.
        """
        options = RequestOptions(k, items, exclude, unknown, groups, max_per_group)
        return Ranker(fitted_of(self), options).similar_items(item)

    def user_vectors(self) -> np.ndarray:
        """A float32 row for each of `user_ids_`, to search an index of `item_vectors` with.

        The inner product of the two is the score, recency and trend included, less the output bias,
        the item-to-item term and any trained tower.
        """
        return serving.vectors(fitted_of(self), of_users=True)

    def item_vectors(self) -> np.ndarray:
        """A float32 row for each of `item_ids_`, for an index that searches by inner product."""
        return serving.vectors(fitted_of(self), of_users=False)

    def score(self, test: Data, y: None = None) -> float:
        """NDCG@10 over the whole catalog, by which scikit-learn's tools compare models.

        Args:
            test: Held-out pairs.
            y: Must be None. scikit-learn passes it.
        """
        _check_no_target(y)
        return evaluate(self, as_interactions(test))["ndcg@10"]

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=False))

    def save(self, path: Place) -> None:
        """Write the model, with its ids and options, as one safetensors file.

        Args:
            path: A path or a binary stream. A crash leaves the old file or the new one, whole.
        """
        storage.save(path, storage.Saved(fitted_of(self), checked_values(self)))

    @classmethod
    def from_module(cls, module: NCF, data: Interactions) -> Self:
        """A fitted model with a copy of weights that were trained elsewhere.

        Args:
            module: Trained on `data.user_rows` and `data.item_rows`.
            data: What gives each row its id, and each user the items that they have seen.
        """
        fitted, options = adopted(module, data)
        recommender = cls(**options)
        recommender._fitted = fitted
        return recommender

    @classmethod
    def load(cls, path: Place, *, device: Any = None, mmap: bool = False) -> Self:
        """Open a model. A damaged or impossible file raises ValueError.

        Args:
            path: A saved model or a checkpoint, of this release or an earlier one, as a path or a
                binary stream.
            device: Where to put it. None is CUDA if there is one, and otherwise the CPU.
            mmap: Whether to map the file, so that all processes that load it share one copy. It
                must then be replaced only by a rename, as `save` does.
        """
        target = device_of(device)
        fitted, options, snapshot = storage.load(path, target, mmap=checked_switch("mmap", mmap))
        # Of what described the machine that trained it, keep only what holds here too.
        if device is not None or options["device"] != target.type:
            options["device"] = device
        table = fitted.module.user_embedding.weight
        if options["backend"] != "auto" and backends.why_not(options["backend"], table):
            options["backend"] = "auto"
        fitted.module.backend = options["backend"]
        if snapshot is not None:  # a run adds the ids that have no pairs only at its end
            fitted = with_cold_ids(fitted)
        _ = cache_of(fitted.module).screen  # made before any fork, so that workers share it
        recommender = cls(**options)
        recommender._fitted = fitted
        return recommender
