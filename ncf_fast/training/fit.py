"""A whole fit: choose settings, find how many epochs help, then train on everything."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from ..data.lists import Lists, seen_in
from ..fitted.record import Fitted
from ..fitted.storage import Saved, Snapshot
from ..nn import NCF
from ..options import Options, checked_values
from . import pretraining, seeds, validation
from .arguments import FitArguments
from .checkpoints import fingerprint, resumed_settings
from .examples import examples_of
from .initial import new_module
from .loop import Position, Run
from .processes import OneProcess
from .progress import Display
from .validation import Validation

PATIENCE = 5
MOST_EPOCHS = 200  # when validation decides
EPOCHS_WITHOUT_VALIDATION = 30


class Fit:
    """Making one checks everything that can be checked before training; `run` then trains.

    A fit has one or two phases, each of which is a `Run`. A search finds the number of epochs on a
    hold-out, if nothing else decides it. Training then gives the model.
    """

    def __init__(
        self, options: Options, arguments: FitArguments, processes: OneProcess | None = None
    ) -> None:
        data = arguments.data
        processes = processes or OneProcess()
        if arguments.init is not None:
            options = pretraining.joined_options(options, arguments.init, data)
        settings = processes.settings(options, data)
        if arguments.checkpoint is not None:
            processes.check_can_save(arguments.checkpoint)
        processes.check_memory(settings, data)
        resumed = None
        if arguments.resume and arguments.checkpoint is not None:
            resumed = processes.load(arguments.checkpoint, data, settings.device)
        if resumed is not None:
            settings = resumed_settings(options, settings, resumed.fitted.settings)
            resumed.fitted.module.backend = settings.backend

        self.options = options
        self.arguments = arguments
        self.processes = processes
        self.settings = settings
        self.data = data
        self.seen = seen_in(data)
        self.resumed = resumed  # until a phase has taken it up
        self.history = [] if resumed is None else resumed.fitted.history
        self.display = Display(arguments.show_progress)

    def run(self) -> Fitted:
        epochs, patience = self.settings.epochs, self.arguments.patience
        if epochs is None:
            epochs = MOST_EPOCHS
            patience = patience or PATIENCE
        with self.display:
            given = None
            if self.arguments.validation is not None:
                given = validation.given(
                    self.arguments.validation, self.data, self.seen, self._hold_out_rng()
                )
            elif patience is not None:
                epochs = self._best_number_of_epochs(epochs, patience)
                patience = None
            start = Position("train", epochs)
            run = self._new_run(start, self.seen, self.data.weights, given, patience)
            run.run()
        return run.fitted

    def _hold_out_rng(self) -> np.random.Generator:
        return np.random.default_rng(seeds.seed_for(self.settings.random_state, seeds.HOLD_OUT))

    def _best_number_of_epochs(self, most: int, patience: int) -> int:
        """Found by a trial on all but a hold-out, so that the model can have those pairs too."""
        if self.resumed is not None and self.resumed.snapshot is not None:
            progress = self.resumed.snapshot.progress
            if progress["phase"] == "train":  # the search is over
                if progress["best_epoch"]:
                    raise ValueError("cannot resume without the validation set that the run had")
                return progress["epochs"]
        if self.arguments.init is not None:
            raise ValueError(
                "with init= (--init), give epochs or validation: "
                "its models have seen every pair that fit could hold out"
            )
        carved = validation.carved(self.seen, self.data.num_items, self._hold_out_rng())
        if carved is None:
            epochs = self.settings.epochs or EPOCHS_WITHOUT_VALIDATION
            self.display.say(f"too few pairs to validate on; training for {epochs} epochs")
            return epochs

        own, entries = carved
        weights = None if self.data.weights is None else np.delete(self.data.weights, entries)
        self.display.say(f"finding the number of epochs, with {len(entries):,} pairs held out")
        search = self._new_run(Position("search", most), own.seen, weights, own, patience)
        search.run()
        self.display.say(f"training on all pairs for {search.position.best_epoch} epochs")
        return search.position.best_epoch

    def _new_run(
        self,
        position: Position,
        pairs: Lists,
        weights: np.ndarray | None,
        held_out: Validation | None,
        patience: int | None,
    ) -> Run:
        """A phase that trains on `pairs`. The first phase goes on from the checkpoint, if any."""
        data, settings = self.data, self.settings
        resumed = self.resumed
        self.resumed = None
        snapshot = None if resumed is None else resumed.snapshot
        if snapshot is not None:
            position = position.resumed(snapshot.progress)
        module = self._first_module() if resumed is None else resumed.fitted.module
        fitted = Fitted(
            module, data.user_ids, data.item_ids, self.seen, asdict(settings), self.history
        )
        examples = examples_of(pairs, data.num_items, settings, weights)
        return Run(
            fitted,
            self.processes.trainer(module, examples, settings),
            position,
            self.display,
            validation=held_out,
            patience=patience,
            callback=self.arguments.callback,
            save=self._saver(fitted),
            saved_tensors=None if snapshot is None else snapshot.tensors,
        )

    def _first_module(self) -> NCF:
        if self.arguments.init is not None:
            return pretraining.joined_module(self.arguments.init, self.settings)
        return new_module(self.settings, self.data.num_users, self.data.num_items)

    def _saver(self, fitted: Fitted) -> Callable[[Snapshot], None] | None:
        checkpoint = self.arguments.checkpoint
        if checkpoint is None:
            return None
        about_data = {"data": fingerprint(self.data)}
        options = checked_values(self.options)

        def save(snapshot: Snapshot) -> None:
            snapshot = snapshot._replace(progress=snapshot.progress | about_data)
            self.processes.save(checkpoint, Saved(fitted, options, snapshot))

        return save
