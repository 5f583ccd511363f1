"""Progress, on stderr: a line for each epoch and each choice, and on a terminal a bar as well."""

import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ncf_fast_kernels.compiling import CLOCK

from .trainer import Trainer
from .validation import METRIC, SCORE


class Display:
    """With `shown=None` it reports only on a terminal, but for the line about compiling."""

    def __init__(self, shown: bool | None) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self.shown = self.console.is_terminal if shown is None else shown
        self.announces_compiling = shown is not False
        self.bar = Progress(
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
            BarColumn(20),
            TextColumn("{task.fields[figures]}"),
            console=self.console,
            transient=True,
            disable=not (self.shown and self.console.is_terminal),
            redirect_stdout=sys.stdout.isatty(),
        )
        self.task = self.bar.add_task("preparing", total=None, figures="")
        self.started = time.perf_counter()
        self.stage_name = ""
        self.loss = float("nan")
        self.best_score = -1.0
        self.validation_seconds = 0.0

    def __enter__(self) -> "Display":
        CLOCK.listeners.append(self._compiling)
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        CLOCK.listeners.remove(self._compiling)
        if not self.bar.disable:
            self.bar.stop()

    def _compiling(self) -> None:
        if self.announces_compiling:
            self.announces_compiling = False
            self._print("compiling kernels, which takes up to a minute; later runs reuse them")

    def _print(self, text: str) -> None:
        self.console.print(f"{text}  [{time.perf_counter() - self.started:.1f} s]")

    def say(self, text: str) -> None:
        if self.shown:
            self._print(text)

    def stage(self, name: str) -> None:
        """Name the work that begins now."""
        self.stage_name = name
        self.bar.update(self.task, description=name, completed=0, figures="")

    def advance(self, trainer: Trainer, epoch: int, done: int, rate: float) -> None:
        if self.bar.disable:
            return
        if trainer.device.type == "cpu":  # a GPU's loss is read only once per epoch
            self.loss = float(trainer.learner.loss_sum) / done
        figures = _figures(self.loss, rate, trainer.served_by)
        total = trainer.count + 1  # a finished task would stop its clock
        name = f"epoch {epoch} {self.stage_name}"
        self.bar.update(self.task, description=name, completed=done, total=total, figures=figures)

    def _validated(self, score: float, seconds: float) -> str:
        self.best_score = max(self.best_score, score)
        self.validation_seconds += seconds
        return f"validation {METRIC} {score:.4f} in {seconds:.1f} s, best {self.best_score:.4f}"

    def finish(self, record: dict[str, Any], backend: str) -> None:
        self.loss = record["loss"]
        parts = [
            f"epoch {record['epoch']:<3} {record['phase']}",
            _figures(self.loss, record["triples_per_second"], backend),
        ]
        if SCORE in record:
            parts.append(self._validated(record[SCORE], record["validation_seconds"]))
        self.say("  ".join(parts))

    def trial(self, outcome: str, score: float, seconds: float) -> None:
        self.say(f"{outcome}  {self._validated(score, seconds)}")

    def conclude(self) -> None:
        if self.validation_seconds:
            self.say(f"validation took {self.validation_seconds:.1f} s in all")


def _figures(loss: float, rate: float, backend: str) -> str:
    return f"loss {loss:.4f}  {rate:,.0f} triples/s  {backend}"
