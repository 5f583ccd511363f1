"""The Triton back end. docs/kernels.md describes its designs."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from .. import reference
from ..contract import (
    Batch,
    BoundUpdates,
    Draws,
    Learner,
    Objective,
    RowState,
    Rule,
    TableGradient,
    Trained,
)
from ..reference.steps import Operations, each_step, loop_over_steps, steps_per_call
from . import first_use, operations, ranking, steps, updates
from .launch import INTERPRETED, is_abstract, raise_flagged_index_error, raise_pending_index_error

P = ParamSpec("P")
T = TypeVar("T")

NAME = "triton"
CHUNK_FACTOR = 32  # each chunk of items costs a dozen launches
SMALL_TABLE = 1 << 16  # elements; below this, a launch costs more than its arithmetic
MAX_ROWS = 2**31 - 1024  # row numbers are 32 bits wide, also those that a last tile masks
MOST_SHARED = 1 << 30  # the kernels sweep the negatives themselves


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


def _checked(check: Callable[P, None], operation: Callable[P, T]) -> Callable[P, T]:
    """The operation, which runs only once its variant has passed the first-use check."""

    @torch.no_grad()
    def run(*arguments: P.args, **named: P.kwargs) -> T:
        check(*arguments, **named)
        return operation(*arguments, **named)

    return run


score = _checked(first_use.check_score, operations.score)
loss = _checked(first_use.check_loss, operations.loss)
top_k = _checked(first_use.check_top_k, ranking.top_k)
update_rows = _checked(first_use.check_update, operations.update_rows)
sample = _checked(first_use.check_sample, operations.sample)


def _update_from_copy(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    """The kernels sum the gradients of equal ids in place."""
    operations.update_rows(table, state, ids, gradients if ids is None else gradients.clone(), rule)


OPERATIONS = Operations(sample, loss, update_rows, check_update=first_use.check_update)


def _take_steps(
    learner: Learner, examples: Draws | Batch, objective: Objective, batch_size: int
) -> list[Tensor | None]:
    if not steps.is_fusable(learner):
        return loop_over_steps(OPERATIONS, learner, examples, objective, batch_size)
    each = each_step(examples, objective, batch_size)
    for arguments in each:  # a KernelError must come before anything has changed
        first_use.check_step(learner, *arguments)
    with torch.no_grad():
        return [steps.step(learner, *arguments) for arguments in each]


bind_loss = partial(reference.bind_loss, operations=OPERATIONS)
bind_steps = partial(reference.bind_steps, loop=_take_steps)


def bind_updates(tables: Sequence[Trained]) -> BoundUpdates:
    """A head's many small tensors take one call to torch's fused Adam between them."""
    one_by_one = OPERATIONS._replace(update_rows=_update_from_copy)
    is_small = [
        table.dtype == torch.float32 and table.numel() < SMALL_TABLE and table.is_contiguous()
        for table, _, _ in tables
    ]

    def update(gradients: Sequence[TableGradient], rule: Rule) -> None:
        small: list[int] = []
        others: list[int] = []
        for place, gradient in enumerate(gradients):
            is_fused = rule.kind == "adam" and is_small[place] and gradient.indices is None
            (small if is_fused else others).append(place)
        update_others = reference.bind_updates([tables[place] for place in others], one_by_one)
        update_others([gradients[place] for place in others], rule)
        if small:
            rows = [gradients[place].rows for place in small]
            updates.fused_adam([tables[place] for place in small], rows, rule)

    return update
