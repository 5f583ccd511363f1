"""Fit, then recommend, under your own ids."""

import os
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from .common.limits import MAX_EPOCHS, checked_count
from .data import Interactions
from .data.lists import Lists
from .fitted import export, serving, storage
from .fitted.record import HoldsFitted, fitted_of
from .fitted.scorer import Scorer
from .fitted.serving import Ranked
from .nn import NCF
from .ops import dispatch
from .options import SHAPE_OPTIONS, Options, checked_values
from .training.fit import Fit
from .training.fold_in import fold_in
from .training.incremental import continued
from .training.loop import Callback
from .training.settings import Settings, device_of

PathLike = str | os.PathLike[str]
_FIXED_BY_FIT = (*SHAPE_OPTIONS, "table_dtype", "loss", "shared_negatives", "optimizer")


class Recommender(Options, HoldsFitted):
    """MF, GMF, MLP or NeuMF on implicit feedback. None leaves an option to the library."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(Options)}

    def set_params(self, **params: Any) -> Self:
        if unknown := sorted(params.keys() - self.get_params().keys()):
            raise ValueError(f"Recommender has no option {unknown[0]!r}")
        Options(**self.get_params() | params)  # raises before anything has changed
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        changed = (
            o.name for o in fields(Options)[1:] if repr(getattr(self, o.name)) != repr(o.default)
        )
        given = [f"{name}={getattr(self, name)!r}" for name in changed]
        return f"Recommender({', '.join([repr(self.model), *given])})"

    def _settings(self, **changes: Any) -> Settings:
        module = fitted_of(self).module
        here = {"device": str(module.user_embedding.weight.device), "backend": module.backend}
        return Settings(**{**fitted_of(self).settings, **here, **changes})

    @property
    def module_(self) -> NCF:
        return fitted_of(self).module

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
        """A dict for each epoch."""
        return fitted_of(self).history

    @property
    def settings_(self) -> dict[str, Any]:
        """The options as trained, with the library's choices filled in."""
        settings = fitted_of(self).settings
        return settings | {
            name: settings[name] or None for name in ("factors", "mlp_dim", "hidden")
        }

    def fit(
        self,
        data: Interactions,
        *,
        validation: Interactions | None = None,
        patience: int | None = None,
        callback: Callback | None = None,
        show_progress: bool | None = None,
        init: "tuple[Recommender, Recommender] | None" = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
    ) -> Self:
        """Train from scratch, or from a fitted (GMF, MLP) pair given as `init`.

        Without `epochs`, or with `patience`, training stops on `validation` and keeps its best
        weights. Given no validation set, it finds the number of epochs on a hold-out of its own,
        then trains that long on all of `data`. `callback` gets each epoch's record, and ends the
        phase by returning True.
        """
        parts = None if init is None else (fitted_of(init[0]), fitted_of(init[1]))
        job = Fit(
            self, data, validation, patience, callback, show_progress, parts, checkpoint, resume
        )
        self._fitted = job.run()
        return self

    def partial_fit(
        self, data: Interactions, *, epochs: int | None = None, show_progress: bool | None = None
    ) -> Self:
        """Learn from more interactions, which may bring new users and items."""
        if epochs is not None:
            checked_count("epochs", epochs, MAX_EPOCHS, 0)
        if self._fitted is None:
            options = self if epochs is None else replace(self, epochs=epochs)
            self._fitted = Fit(options, data, show_progress=show_progress).run()
            return self
        given = {name: value for name, value in checked_values(self).items() if value is not None}
        for name in _FIXED_BY_FIT:
            value, was = given.pop(name, None), self.settings_[name]
            if value and was is not None and value != was:
                raise ValueError(f"partial_fit cannot change {name} from {was!r} to {value!r}")
        settings = self._settings(**given)
        self._fitted = continued(self._fitted, settings, data, epochs, show_progress)
        return self

    def predict(self, users: Any, items: Any) -> np.ndarray:
        """The logit of each (user, item) pair. A lone user or item goes with all of the others."""
        fitted = fitted_of(self)
        user_rows = fitted.user_ids.rows(serving.as_list(users))
        item_rows = fitted.item_ids.rows(serving.as_list(items), "item")
        if len(user_rows) != len(item_rows) and 1 not in (len(user_rows), len(item_rows)):
            raise ValueError(
                f"users and items differ in length: {len(user_rows)} and {len(item_rows)}"
            )
        return fitted.scorer().scores(
            *(rows.copy() for rows in np.broadcast_arrays(user_rows, item_rows))
        )

    def recommend(
        self,
        user: Any,
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
    ) -> Ranked:
        """At most k (items, scores), best first. `items` and `exclude` allow and deny."""
        fitted = fitted_of(self)
        rows = fitted.user_ids.rows([user])
        masked = fitted.seen.of_users(rows) if exclude_seen else None
        return serving.one_list(
            fitted.scorer(), fitted.item_ids, rows[0], k, masked, items, exclude
        )

    def recommend_many(
        self,
        users: Iterable[Any] | None = None,
        k: int = 10,
        *,
        exclude_seen: bool = True,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        output: PathLike | None = None,
        escape_formulas: bool = False,
    ) -> pd.DataFrame | None:
        """A frame of user, item, rank and score; for all users if none are named.

        With `output`, the rows are streamed to that CSV or Parquet file and nothing is returned.
        `escape_formulas` then puts ' before CSV text that a spreadsheet would run.
        """
        frames = serving.many_lists(fitted_of(self), users, k, exclude_seen, items, exclude)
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
        """`recommend` for someone who was not in training. The model does not change."""
        fitted = fitted_of(self)
        seen = serving.history_of(fitted, history)
        scorer = Scorer(fold_in(fitted, self._settings(), seen), fitted.module.backend)
        return serving.one_list(
            scorer, fitted.item_ids, 0, k, seen if exclude_seen else None, items, exclude
        )

    def similar_items(
        self,
        item: Any,
        k: int = 10,
        *,
        items: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
    ) -> Ranked:
        """Other items, by the cosine of their embeddings."""
        fitted = fitted_of(self)
        rows = fitted.item_ids.rows([item], "item")
        itself = Lists.of(np.zeros_like(rows), rows, 1)
        return serving.one_list(
            serving.similarity(fitted), fitted.item_ids, rows[0], k, itself, items, exclude
        )

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. A crash leaves the old file or the new one, whole."""
        storage.save(path, storage.Saved(fitted_of(self), checked_values(self)))

    @classmethod
    def load(cls, path: PathLike, *, device: Any = None) -> Self:
        """Open a saved model or a checkpoint on `device`: by default CUDA, if there is one."""
        target = device_of(device)
        fitted, options, _ = storage.load(path, target)
        # Of what described the machine that trained it, keep only what holds here too.
        if device is not None or options["device"] != target.type:
            options["device"] = device
        table = fitted.module.user_embedding.weight
        if options["backend"] != "auto" and dispatch.why_not(options["backend"], table):
            options["backend"] = "auto"
        fitted.module.backend = options["backend"]
        options["hidden"] = options["hidden"] and tuple(options["hidden"])
        recommender = cls(**options)
        recommender._fitted = fitted
        return recommender
