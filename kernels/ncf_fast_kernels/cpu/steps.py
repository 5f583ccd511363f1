"""Many whole training steps in one call, so that Python costs nothing at small batches."""

import torch
from torch import Tensor

from ..contract import Batch, Model, Objective, RowState, Rule
from . import fused, updates
from .fused import Job, Outputs
from .launch import check_batch, flops_per_pair, job_of
from .losses import BPR, SOFTMAX, Goal, goal_of
from .matrix import Matrix, matrix_of
from .simd import kernel
from .threads import threads_for
from .updates import Settings, Target, scratch_size, settings_of, target_of
from .workspace import Workspace, workspace_for

CALL_FLOPS = 2e9  # about 50 ms between looks at the progress bar and Ctrl-C


@kernel
def _train(
    ws: Workspace,
    job: Job,
    goal: Goal,
    out: Outputs,
    targets: tuple[Target, Target, Target],
    rule: Settings,
    head_rule: Settings,
    step: int,
    scratch: int,
    count: int,
    batch_size: int,
) -> float:
    columns, total = job.columns, 0.0
    terms = columns - 1 if goal.kind == BPR else 1 if goal.kind == SOFTMAX else columns
    absent, single = scratch * 0, scratch * 0 + 1  # not literals, which would compile a variant
    for first in range(0, count, batch_size):
        size = min(batch_size, count - first)
        users, items = job.users + 8 * first, job.items + 8 * first * columns
        batch = Job(
            job.user_table, job.item_table, job.head, users, items, columns, 0, 0, job.seed + step
        )
        weight = goal.weight + 4 * first * terms if goal.weight else 0
        mean = Goal(goal.kind, goal.target, weight, goal.l2, goal.temperature, 1 / (size * terms))
        total += size * fused.run(ws, batch, mean, out, absent, size)
        updates.update(targets[0], rule, step, users, size, out.user_rows, scratch, absent, single)
        pairs = size * columns
        updates.update(targets[1], rule, step, items, pairs, out.item_rows, scratch, absent, single)
        head = Matrix(out.head, 0)
        updates.update(targets[2], head_rule, step, absent, single, head, scratch, absent, single)
        step += 1
    return total


def steps_a_call(model: Model, batch_size: int, columns: int) -> int:
    """0 when a step is long enough to repay spreading it over threads from Python."""
    flops = batch_size * columns * flops_per_pair(model.architecture)
    return 0 if threads_for(flops / 3) > 1 else max(1, int(CALL_FLOPS / flops))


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
    (count, columns), architecture = batch.items.shape, model.architecture
    size, width = min(batch_size, count), architecture.width
    user_rows, item_rows = torch.empty(size, width), torch.empty(size * columns, width)
    head, staging = torch.empty_like(model.head), torch.empty(width)
    scratch = torch.empty(scratch_size(size * columns), dtype=torch.int32)
    return _train(
        workspace_for(architecture, columns, 0),
        job_of(model, batch),
        goal_of(objective),
        Outputs(
            0, matrix_of(user_rows), matrix_of(item_rows), head=head.data_ptr(), gradients=True
        ),
        tuple(target_of(*pair, staging) for pair in zip(parameters, states, strict=True)),
        settings_of(rule),
        settings_of(head_rule),
        int(rule.step),
        scratch.data_ptr(),
        count,
        batch_size,
    )
