"""Epochs, early stopping, and where a run stands when it is saved."""

import math
from collections.abc import Callable, Mapping
from dataclasses import InitVar, asdict, dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from ncf_fast_kernels.compiling import working_time

from ..errors import DivergenceError
from ..fitted.record import Fitted
from ..fitted.storage import Snapshot, under
from .checkpoints import BestWeights, Interruption
from .progress import Display
from .schedule import Callback
from .trainer import Trainer
from .validation import SCORE

# An untrained model's loss is about 1. Weights of 1e6 leave it finite, but far above this.
DIVERGED_LOSS = 1e4


@dataclass
class Position:
    """How far one phase of a fit has come. A checkpoint holds these fields under these names."""

    phase: str  # a fit has "train", and perhaps "tower" and "final"; `partial_fit` has "partial"
    epochs: int  # the most that the phase may take
    epoch: int = 0  # how many are finished
    done: int = 0  # how many positives of the next one are finished
    best_epoch: int = 0
    best_score: float = -1.0

    def resumed(self, progress: Mapping[str, Any]) -> "Position":
        """The same phase and limit, at the point where a checkpoint stands."""
        names = "epoch", "done", "best_epoch", "best_score"
        return replace(self, **{name: progress[name] for name in names})


@dataclass
class Run:
    """One phase of a fit. It trains `fitted` in place, and moves `position` along.

    Args:
        validate: Gives the validation scores, after each epoch.
        patience: Stop after this many epochs without a better validation score, and go back to
            the best weights.
        callback: Gets each epoch's record, and ends the phase by returning True.
        save: Writes a checkpoint. It is called after each epoch, and on Ctrl-C or SIGTERM.
        saved_tensors: The tensors of the snapshot that `position` was resumed from.
    """

    fitted: Fitted
    trainer: Trainer
    position: Position
    display: Display
    validate: Callable[[], dict[str, float]] | None = None
    patience: int | None = None
    callback: Callback | None = None
    save: Callable[[Snapshot], None] | None = None
    saved_tensors: InitVar[Mapping[str, Tensor] | None] = None

    def __post_init__(self, saved_tensors: Mapping[str, Tensor] | None) -> None:
        self.stopped_by_callback = False
        self.best = None if self.patience is None else BestWeights(self.fitted.weights())
        if saved_tensors is not None:
            self._restore(saved_tensors)

    def _restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.trainer.load_state_dict(tensors)
        if self.best is None:
            return
        if best_weights := under("best", tensors):
            self.best.keep(best_weights)
        else:  # the interrupted run kept none, so its best epoch cannot be gone back to
            self.position.best_epoch = 0
            self.position.best_score = -1.0

    def snapshot(self) -> Snapshot:
        """What resuming needs beyond the module, which this brings up to date."""
        self.trainer.publish()
        tensors = self.trainer.state_dict()
        if self.best is not None and self.position.best_epoch:
            tensors |= {f"best.{name}": value for name, value in self.best.copy().items()}
        return Snapshot(asdict(self.position) | {"is_finished": self._is_over}, tensors)

    @property
    def _is_over(self) -> bool:
        position = self.position
        is_stale = (
            self.patience is not None
            and position.best_epoch > 0
            and position.epoch - position.best_epoch >= self.patience
        )
        return is_stale or position.epoch >= position.epochs or self.stopped_by_callback

    def run(self) -> None:
        with Interruption().held(active=self.save is not None) as interruption:
            while not self._is_over:
                self._finish_epoch(self.train_epoch(interruption))
        if self.best is not None and 0 < self.position.best_epoch < self.position.epoch:
            self.best.restore()
            self.display.say(f"kept the weights of epoch {self.position.best_epoch}")

    def train_epoch(self, interruption: Interruption | None = None) -> dict[str, Any]:
        """Train to the end of the current epoch, and return its record."""
        position, trainer = self.position, self.trainer
        started = working_time()
        resumed_at = position.done
        self.display.stage(position.phase)

        def rate() -> float:
            triples = (position.done - resumed_at) * trainer.settings.negatives
            return triples / (working_time() - started)

        for done in trainer.epoch(position.epoch, resumed_at):
            position.done = done
            self.display.advance(trainer, position.epoch + 1, done, rate())
            if self.save is None or interruption is None:
                continue
            if trainer.agree(interruption.received is not None):
                self.save(self.snapshot())
                interruption.stop_if_asked()
                raise SystemExit("another rank was interrupted")
        loss = float(trainer.learner.loss_sum) / position.done  # which waits for a GPU
        record = {
            "epoch": position.epoch + 1,
            "phase": position.phase,
            "loss": loss,
            "seconds": working_time() - started,
            "triples_per_second": rate(),
        }
        position.epoch += 1
        position.done = 0
        return record

    def _finish_epoch(self, record: dict[str, Any]) -> None:
        self._check_converging(record["loss"])
        self.trainer.publish()
        if self.validate is not None:
            record |= self._validate(self.validate)
        self.fitted.history.append(record)
        if self.save is not None:
            self.save(self.snapshot())
        self.display.finish(record, self.trainer.served_by)
        if self.callback is not None:
            answer = self.callback(dict(record))
            self.stopped_by_callback = answer is True or answer is np.True_

    def _validate(self, validate: Callable[[], dict[str, float]]) -> dict[str, float]:
        self.display.stage("validation")
        started = working_time()
        scores = validate()
        scores["validation_seconds"] = working_time() - started
        score = scores[SCORE]
        if score > self.position.best_score:
            self.position.best_epoch = self.position.epoch
            self.position.best_score = score
            if self.best is not None:
                self.best.keep()
        return scores

    def _check_converging(self, loss: float) -> None:
        weights = self.trainer.examples.weights
        mean_weight = 1 if weights is None else max(float(weights.mean()), 1e-30)
        is_bounded = math.isfinite(loss) and loss <= DIVERGED_LOSS * mean_weight
        if not is_bounded or not self.trainer.model.head.isfinite().all():
            rate = self.trainer.settings.learning_rate
            raise DivergenceError(
                f"training diverged in epoch {self.position.epoch} (loss {loss:.3g}); "
                f"use a lower learning_rate (--learning-rate) than {rate:g}"
            )
