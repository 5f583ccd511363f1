"""A whole fit: choose settings, find how many epochs help, then train on everything."""

import os
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..common.files import check_writable
from ..common.limits import MAX_EPOCHS, checked_count
from ..common.messages import logger
from ..data import Interactions
from ..data.interactions import check_is_interactions
from ..data.lists import Lists
from ..fitted import storage
from ..fitted.record import Fitted
from ..fitted.storage import Saved, Snapshot
from ..nn import NCF, module_holding
from ..options import Options, checked_values
from . import memory, validation
from .defaults import resolve
from .examples import Examples, examples_of
from .initial import new_module
from .loop import Callback, Position, Run
from .progress import Display
from .seeds import seed_for
from .settings import Settings
from .trainer import Trainer

PATIENCE = 5
MOST_EPOCHS = 200  # when validation decides
EPOCHS_WITHOUT_VALIDATION = 30
FINE_TUNING_RATE = 1e-3  # the rate for new weights would undo the pre-training
_MAY_CHANGE_ON_RESUME = ("epochs", "device", "backend", "precision")
_HOLD_OUT = 1 << 33  # for `seed_for`, clear of epoch numbers


def fingerprint(data: Interactions) -> int:
    checksum = 0
    for array in (data.user_rows, data.item_rows, data.weights):
        checksum = checksum if array is None else zlib.crc32(array.data, checksum)
    return checksum


@dataclass
class Fit:
    """The arguments of `Recommender.fit`, and the phases that they lead to."""

    options: Options
    data: Interactions
    validation: Interactions | None = None
    patience: int | None = None
    callback: Callback | None = None
    show_progress: bool | None = None
    init: tuple[Fitted, Fitted] | None = None
    checkpoint: str | os.PathLike[str] | None = None
    resume: bool = False

    def run(self) -> Fitted:
        data = self.data
        check_is_interactions(data)
        if self.patience is not None:
            checked_count("patience", self.patience, MAX_EPOCHS)
        if self.resume and self.checkpoint is None:
            raise ValueError("resume needs checkpoint= (--checkpoint)")
        if self.init is not None:
            self.options = self._options_from_init()
        self.settings = self._settings()
        self._check_room()
        self.saved = self._saved_run()
        self.seen = Lists.of_sorted(data.user_rows, data.item_rows, data.num_users)
        self.history = [] if self.saved is None else self.saved.fitted.history
        with Display(self.show_progress) as self.display:
            return self._phases()

    def _settings(self) -> Settings:
        return resolve(self.options, len(self.data), self.data.num_users)

    def _check_room(self) -> None:
        if self.checkpoint is not None:
            check_writable(self.checkpoint)
        memory.check_fits(self.settings, self.data.num_users, self.data.num_items, len(self.data))

    def _options_from_init(self) -> Options:
        assert self.init is not None
        gmf, mlp = self.init
        if self.options.model != "neumf":
            raise ValueError('init= joins a GMF and an MLP, so it needs model="neumf"')
        if (gmf.settings["model"], mlp.settings["model"]) not in (("gmf", "mlp"), ("mf", "mlp")):
            raise ValueError("init must be a fitted GMF and a fitted MLP, in that order")
        for part in self.init:
            if (part.user_ids, part.item_ids) != (self.data.user_ids, self.data.item_ids):
                raise ValueError(
                    "the models in init must have been fitted on these users and items"
                )
        shape = {name: gmf.settings[name] for name in ("factors", "cosine")}
        shape |= {name: mlp.settings[name] for name in ("mlp_dim", "hidden", "batch_norm")}
        values = checked_values(self.options)
        for name, value in shape.items():
            if values[name] and values[name] != value:
                raise ValueError(f"{name}={values[name]!r}, but the model in init has {value!r}")
        if values["learning_rate"] is None and values["optimizer"] in (None, "lazy_adam"):
            values["learning_rate"] = FINE_TUNING_RATE
        return Options(**values | shape | {"dropout": values["dropout"] or mlp.settings["dropout"]})

    def _saved_run(self) -> Saved | None:
        if not self.resume or self.checkpoint is None:
            return None
        if not Path(self.checkpoint).exists():
            logger.warning("there is no checkpoint at %s yet; starting afresh", self.checkpoint)
            return None
        saved = storage.load(self.checkpoint, torch.device(self.settings.device))
        if saved.snapshot is None:
            raise ValueError(f"cannot resume: {self.checkpoint} is a model, not a checkpoint")
        fitted, data = saved.fitted, self.data
        same_ids = (fitted.user_ids, fitted.item_ids) == (data.user_ids, data.item_ids)
        if not same_ids or saved.snapshot.progress["data"] != fingerprint(data):
            raise ValueError("cannot resume: the checkpoint was trained on other data")
        self.continue_with(fitted.settings)
        fitted.module.backend = self.settings.backend
        return saved

    def continue_with(self, saved: dict[str, Any]) -> None:
        """What the library chose then stands, even if it would now choose otherwise."""
        given = checked_values(self.options)
        kept = {name: saved[name] for name in given if name not in _MAY_CHANGE_ON_RESUME}
        for name, value in kept.items():
            if given[name] is not None and (now := getattr(self.settings, name)) != value:
                raise ValueError(f"cannot resume: the checkpoint has {name}={value!r}, not {now!r}")
        self.settings = replace(self.settings, **kept)

    def _phases(self) -> Fitted:
        epochs = self.settings.epochs
        patience = self.patience or (PATIENCE if epochs is None else None)
        limit = MOST_EPOCHS if epochs is None else epochs
        if self.validation is None and patience is not None:
            limit, patience = self._best_number_of_epochs(limit, patience), None
        run = self._start(Position("train", limit), self.seen, self.data.weights, patience)
        if self.validation is not None:
            run.held = validation.given(self.validation, run.fitted, self._rng())
        run.run()
        return run.fitted

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(seed_for(self.settings.random_state, _HOLD_OUT))

    def _best_number_of_epochs(self, limit: int, patience: int) -> int:
        """By a trial on all but a hold-out, so that the final model can have those pairs too."""
        progress = self.saved.snapshot.progress if self.saved and self.saved.snapshot else {}
        if progress.get("phase") == "train":
            if progress["best_epoch"]:
                raise ValueError("cannot resume without the validation set that the run had")
            return progress["epochs"]
        if self.init is not None:
            raise ValueError(
                "with init= (--init), give epochs or validation: "
                "its models have seen every pair that fit could hold out"
            )
        carved = validation.carved(self.seen, self.data.num_items, self._rng())
        if carved is None:
            epochs = self.settings.epochs or EPOCHS_WITHOUT_VALIDATION
            self.display.say(f"too few pairs to validate on; training for {epochs} epochs")
            return epochs
        held, entries = carved
        rest = Lists(
            self.seen.offsets - np.searchsorted(entries, self.seen.offsets),
            np.delete(self.seen.items, entries),
        )
        weights = None if self.data.weights is None else np.delete(self.data.weights, entries)
        self.display.say(f"finding the number of epochs, with {len(entries):,} pairs held out")
        run = self._start(Position("search", limit), rest, weights, patience)
        run.held, run.seen = held, rest
        run.run()
        self.display.say(f"training on all pairs for {run.position.best_epoch} epochs")
        return run.position.best_epoch

    def _module(self) -> NCF:
        if self.init is None:
            return new_module(self.settings, self.data.num_users, self.data.num_items)
        state = NCF.from_pretrained(*(part.module for part in self.init)).state_dict()
        for name in ("user_embedding.weight", "item_embedding.weight"):
            state[name] = state[name].to(self.settings.dtype)
        options: dict[str, Any] = self.settings.shape_options | {"backend": self.settings.backend}
        return module_holding(state, device=torch.device(self.settings.device), **options).eval()

    def _trainer(self, module: NCF, examples: Examples) -> Trainer:
        return Trainer(module, examples, self.settings)

    def _save(self, saved: Saved) -> None:
        assert self.checkpoint is not None
        storage.save(self.checkpoint, saved)

    def _start(
        self, position: Position, seen: Lists, weights: np.ndarray | None, patience: int | None
    ) -> Run:
        data, settings, (saved, self.saved) = self.data, self.settings, (self.saved, None)
        snapshot = None if saved is None else saved.snapshot
        if snapshot is not None:
            if snapshot.progress["phase"] != position.phase:
                raise ValueError(
                    "cannot resume with epochs or validation given: "
                    "the checkpoint was still finding its number of epochs"
                )
            names = ("epoch", "done", "best_epoch", "best_score")
            position = replace(position, **{name: snapshot.progress[name] for name in names})
        module = self._module() if saved is None else saved.fitted.module
        fitted = Fitted(
            module, data.user_ids, data.item_ids, self.seen, asdict(settings), self.history
        )
        trainer = self._trainer(module, examples_of(seen, data.num_items, settings, weights))
        run = Run(
            fitted, trainer, position, self.display, patience=patience, callback=self.callback
        )
        if self.checkpoint is not None:
            about_data, options = {"data": fingerprint(data)}, checked_values(self.options)
            run.save = lambda now: self._save(
                Saved(fitted, options, Snapshot(now.progress | about_data, now.tensors))
            )
        if snapshot is not None:
            run.restore(snapshot)
        return run
