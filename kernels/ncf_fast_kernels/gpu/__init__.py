"""The Triton back end. docs/kernels.md describes its designs."""

from functools import cache

import torch
from torch import Tensor

from ..contract import (
    Batch,
    Draws,
    Halves,
    Learner,
    Model,
    Objective,
    Pairs,
    Result,
    RowState,
    Rule,
    Seen,
)
from ..reference.steps import Operations, loop_over_steps, steps_per_call
from . import first_use, operations, ranking, steps
from .launch import INTERPRETED, is_abstract, raise_flagged_index_error, raise_pending_index_error

__all__ = [
    "CHUNK_FACTOR",
    "NAME",
    "SUMS_IN_PLACE",
    "loss",
    "raise_flagged_index_error",
    "raise_pending_index_error",
    "sample",
    "score",
    "steps_per_call",
    "top_k",
    "train_steps",
    "unsupported",
    "unsupported_table",
    "update_rows",
]

NAME = "triton"
SUMS_IN_PLACE = True
CHUNK_FACTOR = 32  # each chunk of items costs a dozen launches
MAX_ROWS = 2**31 - 1024  # row numbers are 32 bits wide, also those that a last tile masks


@cache
def unsupported_device(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None if INTERPRETED else "CPU tensors need TRITON_INTERPRET=1, set before import"
    if device.type != "cuda" or torch.version.hip:
        return f"the Triton kernels need an NVIDIA GPU, which {device} is not"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the Triton kernels need sm_80 (Ampere) or newer, and {device} is sm_{major}{minor}"
    return None


def unsupported_table(table: Tensor) -> str | None:
    if table.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"the Triton kernels take float32, bfloat16 and float16, not {table.dtype}"
    if len(table) > MAX_ROWS:
        return f"the Triton kernels take tables of up to {MAX_ROWS:,} rows"
    return None if is_abstract(table) else unsupported_device(table.device)


def unsupported(model: Model) -> str | None:
    tensors = *model.user.parts, *model.item.parts, model.head
    return next(filter(None, map(unsupported_table, tensors)), None)


@torch.no_grad()
def score(model: Model, batch: Batch) -> Result:
    first_use.check_score(model, batch)
    return operations.score(model, batch)


@torch.no_grad()
def loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
    first_use.check_loss(model, batch, objective, gradients)
    return operations.loss(model, batch, objective, gradients)


@torch.no_grad()
def top_k(
    model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
) -> tuple[Tensor, Tensor]:
    first_use.check_top_k(model, users, items, seen, k)
    return ranking.top_k(model, users, items, seen, k)


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    first_use.check_update(table, state, ids, gradients, rule)
    operations.update_rows(table, state, ids, gradients, rule)


def sample(pairs: Pairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
    first_use.check_sample(pairs, positions, seed)
    return operations.sample(pairs, positions, negatives, seed)


def train_steps(
    learner: Learner, examples: Draws | Batch, objective: Objective, batch_size: int
) -> Tensor | None:
    if not steps.is_lean(learner):
        separate = Operations(sample, loss, update_rows, check_update=first_use.check_update)
        return loop_over_steps(separate, learner, examples, objective, batch_size)
    each = steps.each_step(examples, objective, batch_size)
    for arguments in each:  # a KernelError must come before anything has changed
        first_use.check_step(learner, *arguments)
    with torch.no_grad():
        results = [steps.step(learner, *arguments) for arguments in each]
    statistics = [result for result in results if result is not None]
    return torch.stack(statistics) if statistics else None
