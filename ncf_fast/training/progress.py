"""The progress bar, on stderr. Off a terminal it is one line per epoch."""

import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from .trainer import Trainer
from .validation import METRIC


class Display:
    def __init__(self, shown: bool | None) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self.shown = self.console.is_terminal if shown is None else shown
        columns = (
            TextColumn("{task.description}"),
            BarColumn(20),
            TextColumn("{task.fields[figures]}"),
        )
        live = self.shown and self.console.is_terminal
        self.bar = Progress(
            *columns,
            console=self.console,
            transient=True,
            disable=not live,
            redirect_stdout=sys.stdout.isatty(),
        )
        self.task = self.bar.add_task("compiling kernels", total=None, figures="")
        self.loss = float("nan")

    def __enter__(self) -> "Display":
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def say(self, text: str) -> None:
        if self.shown:
            self.console.print(text)

    def advance(self, trainer: Trainer, epoch: int, done: int, started: float) -> None:
        if self.bar.disable:
            return
        if trainer.device.type == "cpu":  # a GPU's loss is read only once per epoch
            self.loss = float(trainer.learner.loss_sum) / done
        rate = done * trainer.settings.negatives / (time.perf_counter() - started)
        figures = _figures(self.loss, rate, trainer.served_by)
        total = trainer.examples.count
        self.bar.update(
            self.task, description=f"epoch {epoch}", completed=done, total=total, figures=figures
        )

    def finish(self, record: dict[str, Any], backend: str) -> None:
        self.loss = record["loss"]
        figures = _figures(self.loss, record["triples_per_second"], backend)
        score = record.get(f"validation_{METRIC}")
        validation = "" if score is None else f"  validation {METRIC} {score:.4f}"
        self.say(f"epoch {record['epoch']:<3} {figures}{validation}")


def _figures(loss: float, rate: float, backend: str) -> str:
    return f"loss {loss:.4f}  {rate:,.0f} triples/s  {backend}"
