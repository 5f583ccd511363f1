"""Many whole training steps in one call, so that Python costs nothing at small batches.

Unlike `loss`, a step here sums the gradients of equal ids as it makes them, so what it writes
follows the distinct rows and stays in the cache however many negatives there are.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ..architecture import Architecture
from ..contract import Batch, Model, Objective, RowState, Rule
from . import fused, simd, slots, updates
from .fused import Job, Outputs
from .jit import helper, kernel
from .launch import check_batch, flops_per_pair, job_of
from .losses import BPR, SOFTMAX, Goal, goal_of
from .matrix import Arena, Matrix, at, padded
from .rows import Sink
from .threads import run_tasks, threads_for
from .updates import RuleNumbers, Target, numbers_of, target_of
from .workspace import Workspace, per_thread, workspace_for

CALL_FLOPS = 4e9  # about 0.1 s between looks at the progress bar and Ctrl-C


class Summed(NamedTuple):
    """A step's gradients for one table. Each thread fills the start of its own range of rows."""

    ids: int
    rows: Matrix
    slots: int


class Steps(NamedTuple):
    job: Job
    goal: Goal
    positives: int
    batch_size: int
    first_step: int
    parts: int  # threads
    rule: RuleNumbers
    head_rule: RuleNumbers
    users: Summed
    items: Summed
    heads: Matrix  # a gradient for each thread
    scratch: Matrix  # a row for each thread


@helper
def _sink(summed: Summed, ids: int, start: int, stop: int, scratch: int) -> tuple[Sink, int]:
    mine = summed.ids + 8 * start
    distinct = slots.assign(ids + 8 * start, stop - start, scratch, summed.slots + 4 * start, mine)
    for unused in range(distinct, stop - start):
        simd.int64s(mine)[unused] = -1
    return Sink(Matrix(at(summed.rows, start, 0), summed.rows.stride), summed.slots), distinct


@kernel
def _differentiate(ws: Workspace, s: Steps, number: int, part: int) -> tuple[float, int, int]:
    """One thread's share of a step: its loss x positives, and its distinct users and items."""
    job, goal, columns, first = s.job, s.goal, s.job.columns, number * s.batch_size
    size = min(s.batch_size, s.positives - first)
    start, stop = size * part // s.parts, size * (part + 1) // s.parts
    users = job.users + 8 * first
    items = job.items + 8 * first * columns
    scratch = at(s.scratch, part, 0)
    user_sink, user_count = _sink(s.users, users, start, stop, scratch)
    item_sink, item_count = _sink(s.items, items, start * columns, stop * columns, scratch)

    terms = columns - 1 if goal.kind == BPR else 1 if goal.kind == SOFTMAX else columns
    weight = goal.weight + 4 * first * terms if goal.weight else 0
    mean = Goal(goal.kind, goal.target, weight, goal.l2, goal.temperature, 1 / (size * terms))
    seed = job.seed + s.first_step + number
    batch = Job(job.user_table, job.item_table, job.head, users, items, columns, 0, 0, seed)
    out = Outputs(0, user_sink, item_sink, user_sink, at(s.heads, part, 0), True)
    return size * fused.run(ws, batch, mean, out, start, stop), user_count, item_count


@kernel
def _update(
    s: Steps, targets: tuple[Target, Target, Target], number: int, part: int, users: int, items: int
) -> None:
    step, scratch = s.first_step + number, at(s.scratch, part, 0) if s.parts > 1 else 0
    for target, summed, count in ((targets[0], s.users, users), (targets[1], s.items, items)):
        updates.update(target, s.rule, step, summed.ids, count, summed.rows, scratch, part, s.parts)
    if part == 0:
        for other in range(1, s.parts):
            for index in range(targets[2].table.width):
                simd.floats(s.heads.address)[index] += simd.floats(at(s.heads, other, 0))[index]
        # `part` is 0 here; a literal would make Numba compile `update` again.
        updates.update(targets[2], s.head_rule, step, part, part + 1, s.heads, part, part, s.parts)


@kernel
def _alone(ws: Workspace, s: Steps, targets: tuple[Target, Target, Target]) -> float:
    total, part = 0.0, s.parts - 1
    for number in range(-(-s.positives // s.batch_size)):
        loss, users, items = _differentiate(ws, s, number, part)
        _update(s, targets, number, part, users, items)
        total += loss
    return total


def _together(model: Model, s: Steps, targets: list[tuple[Target, ...]], number: int) -> float:
    size, losses = min(s.batch_size, s.positives - number * s.batch_size), [0.0] * s.parts

    def differentiate(part: int) -> None:
        ws = workspace_for(model.architecture, s.job.columns, 0)
        losses[part] = _differentiate(ws, s, number, part)[0]

    run_tasks(differentiate, s.parts)
    run_tasks(
        lambda part: _update(s, targets[part], number, part, size, size * s.job.columns), s.parts
    )
    return sum(losses)


@per_thread
def _buffers(
    shape: Architecture, size: int, columns: int, parts: int
) -> tuple[tuple[Any, ...], Arena]:
    """The last four fields of `Steps`, and a staging row for each thread."""
    arena = Arena()
    summed = [
        Summed(arena.floats(2 * rows), arena.unpadded(rows, shape.width), arena.floats(rows))
        for rows in (size, size * columns)
    ]
    widths = (shape.head_size, slots.scratch_size(size * columns, shape.width), shape.width)
    return (*summed, *(arena.unpadded(parts, padded(width)) for width in widths)), arena


def steps_a_call(model: Model, batch_size: int, columns: int) -> int:
    return max(1, int(CALL_FLOPS / (batch_size * columns * flops_per_pair(model.architecture))))


def train_steps(
    model: Model,
    parameters: list[Tensor],
    states: list[RowState],
    batch: Batch,
    objective: Objective,
    rule: Rule,
    head_rule: Rule,
    batch_size: int,
) -> float:
    """Cut `batch` into steps on the mean loss, and return the sum of loss x positives.

    `parameters` are the model's packed user table, packed item table and head. The first step is
    `rule.step`, and a step's dropout seed is `batch.seed` plus its number. `objective.weight`
    covers the whole batch, and `objective.target` one step.
    """
    check_batch(model, batch)
    (count, columns), shape = batch.items.shape, model.architecture
    size = min(batch_size, count)
    parts = threads_for(batch_size * columns * flops_per_pair(shape) / 2)  # two hand-overs a step
    *buffers, staging = _buffers(shape, size, columns, parts)
    steps = Steps(
        job_of(model, batch),
        goal_of(objective),
        count,
        batch_size,
        int(rule.step),
        parts,
        numbers_of(rule),
        numbers_of(head_rule),
        *buffers,
    )
    targets = [
        tuple(
            target_of(*pair, at(staging, part, 0)) for pair in zip(parameters, states, strict=True)
        )
        for part in range(parts)
    ]
    if parts == 1:
        return _alone(workspace_for(shape, columns, 0), steps, targets[0])
    return sum(
        _together(model, steps, targets, number) for number in range(-(-count // batch_size))
    )
