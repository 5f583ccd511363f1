"""The model and the batches that every implementation is given."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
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
from ncf_fast.training.recipe import DataSizes
from ncf_fast.training.settings import Settings, device_of
from ncf_fast.training.trainer import Trainer
from ncf_fast_kernels.contract import Batch
from ncf_fast_kernels.reference.sampling import sample_shared

from .shapes import options_of, shape_named, tables_named

ZIPF_EXPONENT = 0.8
LEARNING_RATE = 1e-3
POOL_PAIRS = 1 << 20  # more rows than any cache holds, so large tables are read from memory
DEFAULT = "default"  # as a shape: what a default fit trains first, on data of the case's sizes
DEFAULT_PAIRS = 1_000_000  # in such data, if it is generated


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

    @property
    def is_default(self) -> bool:
        return self.shape == DEFAULT

    def settings(self, **options: Any) -> Settings:
        """The paper's optimizer settings, and nothing that a plain baseline would lack."""
        values: dict[str, Any] = {"device": self.device, "precision": self.precision}
        values |= {"l2": 0.0, "learning_rate_decay": 0.0, "random_state": 0}
        values |= {"learning_rate": LEARNING_RATE, "head_learning_rate": LEARNING_RATE}
        if self.is_default:
            values |= {"model": "mf"}
        else:
            values |= options_of(shape_named(self.shape))
            values |= {"loss": "bpr", "cosine": False, "negatives": 1}
        values |= {name: value for name, value in options.items() if value is not None}
        pairs = DEFAULT_PAIRS if self.data is None else len(self.data)
        return resolve(Options(**values), DataSizes(self.num_users, self.num_items, pairs))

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
    for shape in set(shapes) - {DEFAULT}:
        shape_named(shape)
    data = None if arguments.data is None else read_data([arguments.data], arguments)
    for size in sizes if data is None else [(data.num_users, data.num_items)]:
        for shape in shapes:
            yield Case(shape, *size, device, precision, data)


class Workload:
    """One model and its optimizer state, which all implementations train in turn.

    Sharing them keeps large cases within memory, and gives the baselines huge pages too.
    """

    def __init__(
        self, case: Case, batch_size: int | None, *, updates: bool = True, **options: Any
    ) -> None:
        self.case = case
        self.updates = updates  # without it, a step is only forward and backward
        self.settings = settings = case.settings(batch_size=batch_size, **options)
        self.batch_size, self.negatives = settings.batch_size, settings.negatives
        if settings.shared_negatives and settings.model != "mf":
            raise ValueError("only an MF, such as the shape mf, is timed with shared negatives")
        columns = 2 if settings.shared_negatives else 1 + self.negatives
        self.batches = max(4, POOL_PAIRS // (self.batch_size * columns))
        count = self.batches * self.batch_size
        check_fits(settings, case.num_users, case.num_items, count)
        self.module = new_module(settings, case.num_users, case.num_items).train()
        self.module.user_embedding.sparse = self.module.item_embedding.sparse = True
        self.seen = case.seen(DEFAULT_PAIRS if case.is_default else count)
        self.trainer = Trainer(
            self.module, examples_of(self.seen, case.num_items, settings), settings
        )
        order = self.trainer.examples.shuffled(0).long()
        self.pool = self.trainer.draw(order.repeat(-(-count // len(order)))[:count])
        self.shared = self._shared_negatives() if settings.shared_negatives else None
        self.cursor = 0

    def _shared_negatives(self) -> list[Tensor]:
        """A set for each batch."""
        seeds = torch.arange(self.batches, device=self.case.device)
        return [sample_shared(self.trainer.examples.pairs, self.negatives, seed) for seed in seeds]

    @cached_property
    def labels(self) -> Tensor:
        """For the whole pool, or for any batches of it."""
        labels = torch.zeros_like(self.pool.items, dtype=torch.float32)
        labels[:, 0] = 1
        return labels

    @property
    def is_plain(self) -> bool:
        """Whether it is a case that other libraries have a model for."""
        return self.settings.loss == "bpr" and not self.settings.batch_norm

    def describe(self) -> dict[str, Any]:
        """A row that names no loss is of BPR."""
        settings = self.settings
        row = self.case.describe() | {"factors": settings.factors}
        row |= {"batch_size": self.batch_size, "negatives": self.negatives}
        if settings.batch_norm:
            row["shape"] = f"{self.case.shape} with BatchNorm"
        if settings.loss != "bpr":
            row["loss"] = f"shared {settings.loss}" if settings.shared_negatives else settings.loss
        return row

    def take(self, steps: int = 1) -> Batch:
        """The next batches, as one: up to `steps`, fewer at the end of the pool."""
        first = self.cursor % self.batches
        self.cursor = min(first + steps, self.batches)
        rows = slice(first * self.batch_size, self.cursor * self.batch_size)
        shared = None if self.shared is None else self.shared[first]
        return Batch(self.pool.users[rows], self.pool.items[rows], shared)

    @torch.no_grad()
    def restart(self, head: Tensor) -> Batch:
        """Put what the first batch touches into one known state, and return that batch."""
        self.cursor, trainer = 0, self.trainer
        batch, generator = self.take(), torch.Generator().manual_seed(0)
        for index, ids in enumerate((batch.users.unique(), batch.item_ids.unique(), slice(None))):
            table, state = trainer.learner.parameters[index], trainer.learner.states[index]
            # Rows large enough that a wrong formula would give another loss.
            rows = torch.randn(table[ids].shape, generator=generator).to(table) / 4
            table[ids] = rows if table.dim() == 2 else head
            for moment in (state.mean, state.square):
                if moment is not None:
                    moment[ids] = 0
        trainer.publish()
        return batch
