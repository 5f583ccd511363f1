"""A whole fit: choose settings, train once, and let validation decide what follows."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import numpy as np
from torch import Tensor

from ..data.interactions import pairs_of
from ..fitted.record import Fitted, PairValues
from ..fitted.storage import Saved, Snapshot
from ..options import TERMS, Options, checked_values
from . import memory, tag_rows, tower, validation
from .checkpoints import checked_inputs, resumed_settings
from .defaults import continuing_rate_share
from .device_lists import DeviceLists, deleted, moved, on_device, on_host
from .examples import examples_of
from .initial import joined_module, joined_options, start_spectrally
from .loop import Position, Run
from .processes import OneProcess
from .progress import Display
from .recipe import DataSizes
from .schedule import FitArguments, Length, length_of, saved_schedule, schedule_for, usual_boost
from .selection import Trials
from .settings import HOLD_OUT, Settings, seed_for
from .smoothing import Smoother, gmf_sides
from .tags import report_unused, with_cold_ids, with_features
from .terms import TermMaker, TermWeights
from .timeline import check_has_times, timed, times_of
from .trainer import Trainer
from .validation import Carved, Validation

CATCH_UP_VISITS = 3  # more to each held-out pair, in the final epoch
ANNEALED_SHARE = 0.25  # of the rate, for the final epoch of a run that validation stopped


class Fit:
    """Making one checks everything that can be checked before training; `run` then trains.

    The stages are the start, the "train" epochs, the trials, a "final" epoch that includes the
    fit's own hold-out, the smoothing and the terms. Only "train" writes checkpoints. What follows
    it is short and depends on nothing else, so resuming repeats it.
    """

    def __init__(
        self, options: Options, arguments: FitArguments, processes: OneProcess | None = None
    ) -> None:
        data = arguments.data
        processes = processes or OneProcess()
        if arguments.init is not None:
            options = joined_options(options, arguments.init, data)
        sizes = DataSizes(data.num_users, data.num_items, len(processes.whole(data.item_rows)))
        settings = processes.settings(options, arguments, sizes)
        schedule = schedule_for(options, settings, sizes)
        if arguments.checkpoint is not None:
            processes.check_can_save(arguments.checkpoint, arguments.resume)
        tags = arguments.features.sizes((data.num_users, data.num_items), {})
        shards, per_device = processes.shards, processes.per_device
        memory.check_fits(settings, *sizes, shards=shards, processes=per_device, tags=tags)
        resumed = None
        if arguments.resume and arguments.checkpoint is not None:
            resumed = processes.load(arguments.checkpoint, data, settings.device)
        progress = None
        if resumed is not None and resumed.snapshot is not None:
            progress = resumed.snapshot.progress
            settings = resumed_settings(options, settings, resumed.fitted.settings)
            schedule = saved_schedule(progress)
            resumed.fitted.module.backend = settings.backend

        self.options, self.arguments, self.processes = options, arguments, processes
        self.data, self.settings, self.schedule = data, settings, schedule
        self.length = length_of(schedule, settings.epochs, arguments, progress)
        self.inputs = checked_inputs(arguments, progress or {}, processes.whole)
        self.seen = processes.seen(data)
        # The only copies of the pairs that go to the device.
        self.pairs = on_device(self.seen, settings.device)
        weights = None if data.weights is None else processes.whole(data.weights.copy())
        self.weights = None if weights is None else moved(weights, settings.device)
        self.timeline, self.values = timed(self.pairs, weights, times_of(data))
        self.follows_time = self._follows_time()
        self.given_terms = self._given_terms(sizes)
        self.resumed = resumed  # until training has taken it up
        self.history = [] if resumed is None else resumed.fitted.history
        self.display = Display(arguments.show_progress)

    def _follows_time(self) -> bool:
        """Whether the future is wanted, which a random split's test side is not."""
        if self.timeline is None or not self.schedule.follows_time:
            return False
        if self.options.recency or self.options.trend:
            return True
        is_random = pairs_of(self.data).split_method == "random"
        return not (is_random or self.timeline.follows_ids(self.pairs, self.data.num_items))

    def _given_terms(self, sizes: DataSizes) -> dict[str, float | None]:
        """Each term's weight, or None where validation may set it."""
        given = {name: checked_values(self.options)[name] for name in TERMS}
        check_has_times(given, self.timeline)
        is_open = dict.fromkeys(TERMS, self.schedule.adds_terms and self.follows_time)
        share = self.processes.per_device / self.processes.shards
        has_room = partial(memory.has_room_for_neighbours, self.settings, sizes, share)
        is_open["item_to_item"] = self.schedule.adds_terms and self.processes.once(has_room)
        return {name: w if is_open[name] else w or 0.0 for name, w in given.items()}

    def _carve(self, rng: np.random.Generator) -> Carved | None:
        pairs, timeline, num_items = self.pairs, self.timeline, self.data.num_items
        if timeline is None or not self.follows_time:
            return validation.carved(pairs, num_items, self.schedule.fewest_validation_users, rng)
        # A period may have too few users to say when training should stop.
        by_period = timeline.is_clock and self.length.patience is None
        by_period &= pairs_of(self.data).split_method != "last"
        return validation.carved_in_time(pairs, num_items, timeline, by_period, rng)

    def run(self) -> Fitted:
        with self.display:
            rng = np.random.default_rng(seed_for(self.settings.random_state, HOLD_OUT))
            carved = self._carve(rng) if self.length.holds_out else None
            fitted, weights = (
                self._fit_to_all_pairs(rng) if carved is None else self._fit_around(carved)
            )
            fitted.values = self.values
            self.display.stage("terms")
            TermMaker(fitted, self.pairs, self.timeline).add_terms(weights)
            self.display.conclude()
        fitted = with_cold_ids(fitted)
        report_unused(fitted, self.arguments.features, of_all_ids=True)
        return fitted

    def _fit_to_all_pairs(self, rng: np.random.Generator) -> tuple[Fitted, TermWeights]:
        length, given = self.length, None
        if length.holds_out:
            length = Length(length.epochs_if_blind)
            self.display.say(f"too few pairs to validate on; training for {length.epochs} epochs")
        elif self.arguments.validation is not None:
            fewest = self.schedule.fewest_validation_users
            test = self.arguments.validation
            given = validation.given(test, self.data, self.pairs, rng, fewest, self.seen)
        fitted, _ = self._train(length, self.pairs, self.weights, given)
        if given is not None:
            whole = Carved(given, given.users[:0], self.timeline)
            return fitted, self._run_trials(fitted, whole, self.weights)[1]
        if self.schedule.trains_gmf_first:
            self.display.say("left the tower out, since there is no validation set to judge it")
        self._smooth(fitted, *self._wanted_smoothing())
        return fitted, self._unjudged_terms()

    def _fit_around(self, carved: Carved) -> tuple[Fitted, TermWeights]:
        """Train and choose without the hold-out, and give it to the last epoch."""
        own = carved.validation
        weights = None if self.weights is None else deleted(self.weights, carved.entries)
        self.display.say(f"holding out {len(carved.entries):,} pairs until the final epoch")
        length = self.length._replace(epochs=max(1, self.length.epochs - 1))
        stops_early = length.patience is not None
        fitted, end = self._train(length, own.seen, weights, own if stops_early else None)
        smoother, term_weights = self._run_trials(fitted, carved, weights)
        chosen = fitted.settings["smoothing"], fitted.settings["popularity_boost"]
        if smoother is not None:
            smoother.undo()

        epoch = end.best_epoch if stops_early else end.epoch
        share = ANNEALED_SHARE if stops_early else continuing_rate_share(self.settings)
        settings = replace(
            self.settings,
            learning_rate=share * self.settings.learning_rate,
            head_learning_rate=share * self.settings.head_learning_rate,
        )
        trainer = self._trainer(fitted, settings, self.pairs, self.weights)
        trainer.repeat(carved.entries, CATCH_UP_VISITS)
        position = Position("final", epoch + 1, epoch)
        Run(fitted, trainer, position, self.display, callback=self.arguments.callback).run()
        del trainer  # and its optimizer's state, before the smoothing needs room
        self._smooth(fitted, *chosen)
        return fitted, term_weights

    def _first_model(self, pairs: DeviceLists) -> Fitted:
        data, settings = self.data, self.settings
        if self.resumed is not None:
            return replace(self.resumed.fitted, seen=self.seen, settings=asdict(settings))
        if self.arguments.init is not None:
            module = joined_module(self.arguments.init, settings)
        else:
            module = self.processes.new_module(settings, data)
            if self.schedule.trains_gmf_first:
                tower.zero_tower_output(module)
            if settings.initialization == "spectral":
                self.display.stage("spectral start")
                start_spectrally(*gmf_sides(module, pairs))
                self.display.say(f"made a spectral start of {settings.factors} factors")
        ids = data.user_ids, data.item_ids
        fitted = self.processes.record(module, *ids, self.seen, asdict(settings), self.history)
        fitted = with_features(fitted, self.arguments.features)
        tag_rows.start_tags(fitted)
        return fitted

    def _trainer(
        self, fitted: Fitted, settings: Settings, pairs: DeviceLists, weights: Tensor | None
    ) -> Trainer:
        module, tags = fitted.module, tag_rows.tag_rows_of(fitted)
        if self.schedule.trains_gmf_first:
            module, settings, tags = tower.gmf_part(fitted, settings)
        examples = examples_of(pairs, self.data.num_items, settings, weights)
        return self.processes.trainer(module, examples, settings, tags)

    def _train(
        self,
        length: Length,
        pairs: DeviceLists,
        weights: Tensor | None,
        held_out: Validation | None,
    ) -> tuple[Fitted, Position]:
        """A model trained on `pairs`, which goes on from the checkpoint if there is one."""
        fitted = self._first_model(pairs)
        fitted.item_move = fitted.item_move._replace(damping=self.schedule.damping)
        snapshot = None if self.resumed is None else self.resumed.snapshot
        self.resumed = None
        position = Position("train", length.epochs)
        run = Run(
            fitted,
            self._trainer(fitted, self.settings, pairs, weights),
            position if snapshot is None else position.resumed(snapshot.progress),
            self.display,
            validate=None if held_out is None else partial(self._validate, fitted, held_out),
            patience=length.patience,
            callback=self.arguments.callback,
            save=self._saver(fitted, length.holds_out),
            saved_tensors=None if snapshot is None else snapshot.tensors,
        )
        del snapshot  # a copy of the optimizer's state
        run.run()
        return fitted, run.position

    def _validate(self, fitted: Fitted, held_out: Validation) -> dict[str, float]:
        return self.processes.once(lambda: held_out.judge(fitted.scorer()).means)

    def _wanted_smoothing(self) -> tuple[float, float]:
        """The smoothing and the popularity boost, until validation knows better."""
        smoothing, boost = self.options.smoothing, self.options.popularity_boost
        if smoothing is None:
            smoothing = self.schedule.smoothing
        if boost is None:
            damping = self.schedule.damping
            boost = usual_boost(smoothing, vars(self.settings), damping) if smoothing else 0.0
        return float(smoothing), float(boost)

    def _smooth(self, fitted: Fitted, smoothing: float, boost: float) -> None:
        if smoothing or boost:
            self.display.stage("smoothing")
            Smoother(fitted, self.pairs, self.weights).apply(smoothing, boost)
            self.display.say(f"smoothed by {smoothing:g}, with a popularity boost of {boost:g}")

    def _unjudged_terms(self) -> TermWeights:
        recency, item_to_item, trend = (self.given_terms[name] or 0.0 for name in TERMS)
        return TermWeights(recency, item_to_item, trend, is_sequential=self.follows_time)

    def _run_trials(
        self, fitted: Fitted, carved: Carved, weights: Tensor | None
    ) -> tuple[Smoother | None, TermWeights]:
        """Leave the tables as they would be served. Return any smoother, and the terms' weights."""
        held_out = carved.validation
        trials = Trials(fitted, held_out, self.processes, self.display, carved.is_period)
        smoothing, boost = self._wanted_smoothing()
        smoother = None
        if smoothing or boost:
            smoother = Smoother(fitted, held_out.seen, weights)
            trials.choose_smoothing(smoother, smoothing, self.options)
        if self.schedule.trains_gmf_first:
            record = trials.try_tower(weights)
            if self.arguments.callback is not None:
                self.arguments.callback(dict(record))
        if None not in self.given_terms.values():
            return smoother, self._unjudged_terms()
        ages = None if carved.timeline is None else on_host(carved.timeline.ages)
        seen, entries, kept = self.seen, carved.entries.cpu(), self.values.weights
        values = PairValues(None if kept is None else deleted(kept, entries), ages=ages)
        offsets = seen.offsets - entries.numpy().searchsorted(seen.offsets)
        seen = seen._replace(offsets=offsets, items=deleted(seen.items, entries))
        earlier = replace(fitted, seen=seen, values=values)
        maker = TermMaker(earlier, held_out.seen, carved.timeline)
        return smoother, trials.choose_terms(maker, self.given_terms)

    def _saver(self, fitted: Fitted, holds_out: bool) -> Callable[[Snapshot], None] | None:
        checkpoint = self.arguments.checkpoint
        if checkpoint is None:
            return None
        about_run = self.inputs | {"data": self.processes.fingerprint(self.data)}
        about_run |= {"schedule": self.schedule._asdict(), "holds_out": holds_out}
        options = checked_values(self.options)

        def save(snapshot: Snapshot) -> None:
            snapshot = snapshot._replace(progress=snapshot.progress | about_run)
            self.processes.save(checkpoint, Saved(fitted, options, snapshot))

        return save
