"""Many whole training steps in one call, so that Python costs nothing at small batches.

Unlike `loss`, a step here sums the gradients of equal ids as it makes them, so what it writes
follows the distinct rows and stays in the cache however many negatives there are.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..architecture import Architecture
from ..contract import Batch, Draws, Learner, Objective
from ..reference.steps import Operations, drawn_batch, drawn_objective, loop_over_steps
from . import fused, operations, simd, slots, updates
from .fused import Inputs, Outputs
from .jit import helper, kernel
from .losses import RawObjective, raw_objective
from .matrix import Arena, Matrix, at, padded
from .operations import check_batch, flops_per_pair, inputs_of
from .rows import Sink
from .threads import run_tasks, threads_for
from .updates import RawRule, Target, raw_rule, target_of
from .workspace import Workspace, per_thread, workspace_for

CALL_FLOPS = 4e9  # about 0.1 s between looks at the progress bar and Ctrl-C


class Summed(NamedTuple):
    """A step's gradients for one table. Each thread fills the start of its own range of rows."""

    ids: int
    rows: Matrix
    slots: int


class Buffers(NamedTuple):
    """What one step writes, and the next writes over."""

    users: Summed
    items: Summed
    head_gradients: Matrix  # a row for each thread, like the two below
    scratch: Matrix
    staging: Matrix


class Targets(NamedTuple):
    user: Target
    item: Target
    head: Target


class Steps(NamedTuple):
    inputs: Inputs
    objective: RawObjective
    positives: int
    batch_size: int
    first_step: int
    threads: int
    rule: RawRule
    head_rule: RawRule
    buffers: Buffers


@helper
def _sink(summed: Summed, ids: int, start: int, stop: int, scratch: int) -> tuple[Sink, int]:
    """Where the gradients of positions `start` up to `stop` go, and how many ids they have."""
    own_ids = summed.ids + 8 * start
    own_slots = summed.slots + 4 * start
    distinct = slots.assign(ids + 8 * start, stop - start, scratch, own_slots, own_ids)
    for unused in range(distinct, stop - start):
        simd.int64s(own_ids)[unused] = -1
    return Sink(Matrix(at(summed.rows, start, 0), summed.rows.stride), summed.slots), distinct


@helper
def _mean_objective(whole: RawObjective, first: int, positives: int) -> RawObjective:
    """The objective of the step whose positives start at row `first`."""
    offset = 4 * first * whole.terms_per_user
    return RawObjective(
        kind=whole.kind,
        terms_per_user=whole.terms_per_user,
        is_ranking=whole.is_ranking,
        target=whole.target + offset if whole.target else 0,
        weight=whole.weight + offset if whole.weight else 0,
        l2=whole.l2,
        temperature=whole.temperature,
        scale=whole.scale / (positives * whole.terms_per_user),
        log_probability=whole.log_probability,
    )


@kernel
def _differentiate(ws: Workspace, steps: Steps, number: int, thread: int) -> tuple[float, int, int]:
    """One thread's share of a step: its loss x positives, and its distinct users and items."""
    whole, buffers = steps.inputs, steps.buffers
    first = number * steps.batch_size
    positives = min(steps.batch_size, steps.positives - first)
    columns = whole.columns
    inputs = Inputs(
        user_table=whole.user_table,
        item_table=whole.item_table,
        head=whole.head,
        users=whole.users + 8 * first,
        items=whole.items + 8 * first * columns,
        columns=columns,
        shared=0,
        shared_count=0,
        seed=whole.seed + steps.first_step + number,
    )

    start = positives * thread // steps.threads
    stop = positives * (thread + 1) // steps.threads
    scratch = at(buffers.scratch, thread, 0)
    user_sink, users = _sink(buffers.users, inputs.users, start, stop, scratch)
    item_sink, items = _sink(buffers.items, inputs.items, start * columns, stop * columns, scratch)
    outputs = Outputs(
        scores=0,
        user_rows=user_sink,
        item_rows=item_sink,
        shared_rows=user_sink,  # never written, since there are no shared negatives
        head=at(buffers.head_gradients, thread, 0),
        gradients=True,
    )
    objective = _mean_objective(steps.objective, first, positives)
    return positives * fused.run(ws, inputs, objective, outputs, start, stop), users, items


@kernel
def _update(
    steps: Steps, targets: Targets, number: int, thread: int, users: int, items: int
) -> None:
    """One thread's share of a step's updates, from this many rows of summed gradients."""
    buffers, threads = steps.buffers, steps.threads
    step = steps.first_step + number
    # One thread has summed all equal ids already. Several have each summed only their own.
    scratch = at(buffers.scratch, thread, 0) if threads > 1 else 0
    tables = (targets.user, buffers.users, users), (targets.item, buffers.items, items)
    for target, summed, count in tables:
        updates.update(
            target, steps.rule, step, summed.ids, count, summed.rows, scratch, thread, threads
        )
    if thread == 0:
        gradients = buffers.head_gradients
        for other in range(1, threads):
            for index in range(targets.head.table.width):
                simd.floats(gradients.address)[index] += simd.floats(at(gradients, other, 0))[index]
        # With plain literals, Numba would compile `update` a second time.
        null, one_row = np.int64(0), np.int64(1)
        updates.update(
            targets.head, steps.head_rule, step, null, one_row, gradients, null, thread, threads
        )


@kernel
def _on_one_thread(ws: Workspace, steps: Steps, targets: Targets) -> float:
    thread = np.int64(0)
    loss_sum = 0.0
    for number in range(-(-steps.positives // steps.batch_size)):
        loss, users, items = _differentiate(ws, steps, number, thread)
        _update(steps, targets, number, thread, users, items)
        loss_sum += loss
    return loss_sum


def _step_on_threads(
    shape: Architecture, steps: Steps, targets: list[Targets], number: int
) -> float:
    positives = min(steps.batch_size, steps.positives - number * steps.batch_size)
    columns = steps.inputs.columns
    losses = [0.0] * steps.threads

    def differentiate(thread: int) -> None:
        ws = workspace_for(shape, columns, 0)
        losses[thread] = _differentiate(ws, steps, number, thread)[0]

    def update(thread: int) -> None:
        _update(steps, targets[thread], number, thread, positives, positives * columns)

    run_tasks(differentiate, steps.threads)
    run_tasks(update, steps.threads)
    return sum(losses)


@per_thread
def _buffers(
    shape: Architecture, positives: int, columns: int, threads: int
) -> tuple[Buffers, Arena]:
    arena = Arena()

    def summed(rows: int) -> Summed:
        return Summed(arena.floats(2 * rows), arena.unpadded(rows, shape.width), arena.floats(rows))

    def row_per_thread(width: int) -> Matrix:
        return arena.unpadded(threads, padded(width))

    buffers = Buffers(
        users=summed(positives),
        items=summed(positives * columns),
        head_gradients=row_per_thread(shape.head_size),
        scratch=row_per_thread(slots.scratch_size(positives * columns, shape.width)),
        staging=row_per_thread(shape.width),
    )
    return buffers, arena


def _fused_steps(learner: Learner, batch: Batch, objective: Objective, batch_size: int) -> None:
    model, shape = learner.model, learner.architecture
    check_batch(model, batch)
    positives, columns = batch.items.shape
    # Threads meet twice in a step, so each half must be worth dividing.
    threads = threads_for(batch_size * columns * flops_per_pair(shape) / 2)
    buffers = _buffers(shape, min(batch_size, positives), columns, threads)
    steps = Steps(
        inputs=inputs_of(model, batch),
        objective=raw_objective(objective, columns),
        positives=positives,
        batch_size=batch_size,
        first_step=int(learner.rule.step),
        threads=threads,
        rule=raw_rule(learner.rule),
        head_rule=raw_rule(learner.head_rule),
        buffers=buffers,
    )

    def targets_for(thread: int) -> Targets:
        staging = at(buffers.staging, thread, 0)
        trained = zip(learner.parameters, learner.states, strict=True)
        return Targets(*(target_of(table, state, staging) for table, state in trained))

    targets = [targets_for(thread) for thread in range(threads)]
    count = -(-positives // batch_size)
    if threads == 1:
        loss_sum = _on_one_thread(workspace_for(shape, columns, 0), steps, targets[0])
    else:
        loss_sum = sum(_step_on_threads(shape, steps, targets, number) for number in range(count))
    learner.loss_sum.add_(loss_sum)
    learner.rule.step.add_(count)


def steps_per_call(learner: Learner, batch_size: int, columns: int) -> int:
    if learner.is_dense:  # its cost follows the tables
        return 1
    return max(1, int(CALL_FLOPS / (batch_size * columns * flops_per_pair(learner.architecture))))


def train_steps(
    learner: Learner, examples: Draws | Batch, objective: Objective, batch_size: int
) -> Tensor | None:
    shares = examples.shared if isinstance(examples, Draws) else examples.shared is not None
    if shares or learner.is_dense:
        separate = Operations(operations.sample, operations.loss, operations.update_rows)
        return loop_over_steps(separate, learner, examples, objective, batch_size)
    if isinstance(examples, Draws):
        # Own negatives do not depend on the step, so those of all steps are drawn at once.
        objective = drawn_objective(learner, examples, objective)
        examples = drawn_batch(operations.sample, learner, examples)
    _fused_steps(learner, examples, objective, batch_size)
    return None
