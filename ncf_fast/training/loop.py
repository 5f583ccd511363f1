"""Epochs, early stopping, and where a run stands when it is saved."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ..data.lists import Lists
from ..errors import DivergenceError
from ..fitted.evaluation import HeldOut
from ..fitted.record import Fitted
from ..fitted.storage import Snapshot, under
from . import validation
from .best import BestWeights
from .interruption import Interruption
from .progress import Display
from .trainer import Trainer

Callback = Callable[[dict[str, Any]], Any]
# An untrained model's loss is about 1. Weights of 1e6 leave it finite, but far above this.
DIVERGED_LOSS = 1e4


@dataclass
class Position:
    """Within one phase of a fit."""

    phase: str  # "search" finds the number of epochs on a hold-out; "train" gives the model
    epochs: int  # at most
    epoch: int = 0  # finished
    done: int = 0  # positives of the next
    best_epoch: int = 0
    best_score: float = -1.0


@dataclass
class Run:
    """One phase. With `patience` it stops early, and in training ends on its best weights."""

    fitted: Fitted
    trainer: Trainer
    position: Position
    display: Display
    held: HeldOut | None = None
    seen: Lists | None = None  # what validation masks
    patience: int | None = None
    callback: Callback | None = None
    save: Callable[[Snapshot], None] | None = None
    stopped_by_callback: bool = False
    best: BestWeights | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.patience is not None and self.position.phase == "train":
            self.best = BestWeights(self.fitted.module.state_dict())

    def restore(self, snapshot: Snapshot) -> None:
        self.trainer.load_state_dict(snapshot.tensors)
        if self.best is not None and (best := under("best", snapshot.tensors)):
            self.best.keep(best)
        elif self.best is not None:  # the interrupted run kept none
            self.position.best_epoch, self.position.best_score = 0, -1.0

    def _checkpoint(self) -> None:
        if self.save is not None:
            self.trainer.publish()
            tensors = self.trainer.state_dict()
            if self.best is not None and self.position.best_epoch:
                tensors |= {f"best.{name}": value for name, value in self.best.copy().items()}
            self.save(Snapshot(asdict(self.position), tensors))

    @property
    def _is_over(self) -> bool:
        at = self.position
        stale = (
            self.patience is not None
            and at.best_epoch > 0
            and at.epoch - at.best_epoch >= self.patience
        )
        return stale or at.epoch >= at.epochs or self.stopped_by_callback

    def run(self) -> None:
        at = self.position
        try:
            with Interruption(active=self.save is not None) as interruption:
                while not self._is_over:
                    self._epoch(interruption)
            if self.best is not None and 0 < at.best_epoch < at.epoch:
                self.best.restore()
                self.display.say(f"kept the weights of epoch {at.best_epoch}")
        finally:
            if self.best is not None:
                self.best.file.close()

    def _epoch(self, interruption: Interruption) -> None:
        at, trainer = self.position, self.trainer
        started, resumed_at = time.perf_counter(), at.done
        for at.done in trainer.epoch(at.epoch, at.done):  # noqa: B020
            self.display.advance(trainer, at.epoch + 1, at.done, started)
            if self.save is not None and trainer.agree(interruption.received is not None):
                self._checkpoint()
                interruption.stop_if_asked()
                raise SystemExit("another rank was interrupted")
        loss = float(trainer.learner.loss_sum) / at.done
        seconds = time.perf_counter() - started
        triples = (at.done - resumed_at) * trainer.settings.negatives
        at.epoch, at.done = at.epoch + 1, 0
        self._check_converging(loss)
        trainer.publish()
        record = {"epoch": at.epoch, "phase": at.phase, "loss": loss, "seconds": seconds}
        record["triples_per_second"] = triples / seconds
        if (held := self.held) is not None:
            seen = self.seen or self.fitted.seen
            scores = trainer.once(lambda: validation.measure(self.fitted, seen, held))
            record |= scores
            if (score := scores[f"validation_{validation.METRIC}"]) > at.best_score:
                at.best_epoch, at.best_score = at.epoch, score
                if self.best is not None:
                    self.best.keep()
        self.fitted.history.append(record)
        self._checkpoint()
        self.display.finish(record, trainer.served_by)
        answer = None if self.callback is None else self.callback(dict(record))
        self.stopped_by_callback = answer is True or answer is np.True_

    def _check_converging(self, loss: float) -> None:
        weights, settings = self.trainer.examples.weights, self.trainer.settings
        limit = DIVERGED_LOSS * (1 if weights is None else max(float(weights.mean()), 1e-30))
        if not (math.isfinite(loss) and loss <= limit and self.trainer.model.head.isfinite().all()):
            raise DivergenceError(
                f"training diverged in epoch {self.position.epoch} (loss {loss:.3g}); "
                f"use a lower learning_rate (--learning-rate) than {settings.learning_rate:g}"
            )
