"""The model and the batches that every implementation is given."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ncf_fast import Interactions
from ncf_fast.cli.files import read_data
from ncf_fast.data.lists import Lists
from ncf_fast.options import Options
from ncf_fast.training.defaults import resolve
from ncf_fast.training.examples import examples_of
from ncf_fast.training.initial import new_module
from ncf_fast.training.memory import check_fits
from ncf_fast.training.recipe import Sizes
from ncf_fast.training.settings import Settings, device_of
from ncf_fast.training.trainer import Trainer
from ncf_fast_kernels.contract import Batch

from .shapes import options_of, shape_named, tables_named

ZIPF_EXPONENT = 0.8
LEARNING_RATE = 1e-3


def zipf(rows: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Ids whose frequency falls with rank, with the popular ones scattered over the table."""
    power = 1 - ZIPF_EXPONENT
    ranks = (1 + ((rows + 1) ** power - 1) * rng.random(count)) ** (1 / power) - 1
    return ranks.astype(np.int64) * 2_147_483_647 % rows  # a prime, so this permutes the ids


def zipf_lists(num_users: int, num_items: int, count: int) -> Lists:
    rng = np.random.default_rng(0)
    return Lists.of(zipf(num_users, count, rng), zipf(num_items, count, rng), num_users)


@dataclass
class Case:
    shape: str
    num_users: int
    num_items: int
    device: torch.device
    precision: str = "fp32"
    data: Interactions | None = None

    def settings(self, **options: Any) -> Settings:
        """The paper's optimizer settings, and nothing that a plain baseline would lack."""
        plain = {"loss": "bpr", "l2": 0.0, "learning_rate_decay": 0.0, "random_state": 0}
        plain |= {"learning_rate": LEARNING_RATE, "head_learning_rate": LEARNING_RATE}
        here = {"device": self.device, "precision": self.precision}
        values: dict[str, Any] = options_of(shape_named(self.shape)) | plain | here | options
        return resolve(Options(**values), Sizes(self.num_users, self.num_items, self.num_users))

    def seen(self, pairs: int) -> Lists:
        if self.data is None:
            return zipf_lists(self.num_users, self.num_items, pairs)
        return Lists.of_sorted(self.data.user_rows, self.data.item_rows, self.num_users)

    def describe(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "users": self.num_users,
            "items": self.num_items,
            "ids": "zipf" if self.data is None else "file",
            "device": self.device.type,
            "precision": self.precision,
            "threads": torch.get_num_threads(),
        }


def cases(arguments: Namespace, shapes: Sequence[str], tables: Sequence[str]) -> Iterator[Case]:
    """Those that the flags ask for, else these. Sets torch's matmuls to the same precision."""
    device = device_of(arguments.device)
    precision = (arguments.precision or "tf32") if device.type == "cuda" else "fp32"
    if device.type == "cuda":
        torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")
    shapes = arguments.shape or shapes
    sizes = [tables_named(name) for name in arguments.tables or tables]
    for shape in shapes:
        shape_named(shape)
    data = None if arguments.data is None else read_data(arguments.data, arguments)
    for size in sizes if data is None else [(data.num_users, data.num_items)]:
        for shape in shapes:
            yield Case(shape, *size, device, precision, data)


class Workload:
    """One model and its optimizer state, which all implementations train in turn.

    Sharing them keeps large cases within memory, and gives the baselines huge pages too.
    """

    def __init__(self, case: Case, batch_size: int, negatives: int = 1, **options: Any) -> None:
        self.case, self.batch_size, self.negatives = case, batch_size, negatives
        self.settings = settings = case.settings(
            batch_size=batch_size, negatives=negatives, **options
        )
        # More rows than any cache holds, so that large tables really are read from memory.
        self.batches = max(4, (1 << 20) // (batch_size * (1 + negatives)))
        count = self.batches * batch_size
        check_fits(settings, case.num_users, case.num_items, count)
        self.module = new_module(settings, case.num_users, case.num_items)
        self.seen = case.seen(count)
        self.trainer = Trainer(
            self.module, examples_of(self.seen, case.num_items, settings), settings
        )
        order = self.trainer.examples.shuffled(0)
        self.pool = self.trainer.draw(order.repeat(-(-count // len(order)))[:count])
        self.cursor = 0

    def take(self, steps: int = 1) -> Batch:
        """The next batches, as one: up to `steps`, fewer at the end of the pool."""
        first = self.cursor % self.batches
        self.cursor = min(first + steps, self.batches)
        rows = slice(first * self.batch_size, self.cursor * self.batch_size)
        return Batch(self.pool.users[rows], self.pool.items[rows])

    @torch.no_grad()
    def restart(self, head: Tensor) -> Batch:
        """Put what the first batch touches into one known state, and return that batch."""
        self.cursor, trainer = 0, self.trainer
        batch, generator = self.take(), torch.Generator().manual_seed(0)
        for index, ids in enumerate((batch.users.unique(), batch.items.unique(), slice(None))):
            table, state = trainer.learner.parameters[index], trainer.learner.states[index]
            # Rows large enough that a wrong formula would give another loss.
            rows = torch.randn(table[ids].shape, generator=generator).to(table) / 4
            table[ids] = rows if table.dim() == 2 else head
            for moment in (state.mean, state.square):
                if moment is not None:
                    moment[ids] = 0
        trainer.publish()
        return batch
