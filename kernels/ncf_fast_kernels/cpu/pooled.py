"""`pooling.PooledSteps`: the two halves of a fused step, between pooling and its transpose."""

import numpy as np

from ..contract import Draws, Learner, Objective
from ..pooling import BothBags, finished_tables
from ..reference.steps import drawn_objective
from ..tasks import run_tasks
from . import step_kernels, turns
from .bags import RawBags, Share, pool, raw_bags, spread_and_update
from .jit import call, helper, kernel
from .matrix import at, scalar_of
from .operations import check_batch
from .step_kernels import Steps, Targets
from .steps import Division, all_batches, describe_steps, division_of, targets_of
from .updates import Target
from .workspace import Workspace, workspace_for

GROUP_FLOATS = 1 << 15  # of summed gradients, which are used while they are still in the cache
POOL, DIFFERENTIATE, UPDATE, PHASES = range(4)
BothRawBags = tuple[RawBags, RawBags]


@helper
def _pool_batch(
    steps: Steps, bags: BothRawBags, targets: Targets, number: int, share: Share
) -> None:
    inputs, first = steps.inputs, number * steps.batch_size
    positives = min(steps.batch_size, steps.positives - first)
    lists = (
        (0, inputs.users + 8 * first, positives),
        (1, inputs.items + 8 * first * inputs.columns, positives * inputs.columns),
        (1, inputs.shared + number * steps.shared_stride, inputs.shared_count),
    )
    staging = at(steps.buffers.staging, share.thread, 0)
    for side, ids, count in lists:
        if bags[side].offsets:
            pool(bags[side], targets[side].table, staging, ids, count, share)


@helper
def _update_pooled(
    steps: Steps,
    bags: BothRawBags,
    targets: Targets,
    counts: tuple[int, int],
    sums: np.ndarray,
    share: Share,
) -> None:
    staging = at(steps.buffers.staging, share.thread, 0)
    for side, summed in enumerate((steps.buffers.users, steps.buffers.items)):
        if bags[side].offsets:
            table, mean, square, elementwise, _ = targets[side]
            target = Target(table, mean, square, elementwise, staging)
            spread_and_update(bags[side], target, steps.rule, summed, counts[side], sums, share)


@kernel
def _take_steps(
    ws: Workspace,
    steps: Steps,
    bags: BothRawBags,
    targets: Targets,
    board: np.ndarray,
    losses: np.ndarray,
    sums: np.ndarray,
    worker: int,
) -> None:
    """`step_kernels.take_steps`, with one more phase in each step."""
    threads, counters = steps.threads, int(board.ctypes.data)
    users = items = 0
    for phase in range(PHASES * -(-steps.positives // steps.batch_size)):
        number = phase // PHASES
        step = step_kernels.step_at(steps, number)
        if threads > 1:
            users, items = step_kernels.listed_rows(steps, number)
        for _ in range(threads):
            thread = turns.claim(counters, worker, threads, phase, threads)
            if thread < 0:
                break
            share = Share(step, steps.inputs.seed + step, thread, threads)
            if phase % PHASES == POOL:
                _pool_batch(steps, bags, targets, number, share)
            elif phase % PHASES == DIFFERENTIATE:
                loss, users, items = step_kernels.differentiate(
                    ws, steps, targets, number, thread, thread
                )
                losses[thread] += loss
            else:
                plain_users = 0 if bags[0].offsets else users
                plain_items = 0 if bags[1].offsets else items
                step_kernels.update(
                    steps, targets, number, thread, thread, plain_users, plain_items
                )
                _update_pooled(steps, bags, targets, (users, items), sums, share)
            turns.report_done(counters)
        turns.wait_for(counters, (phase + 1) * threads)


def pooled_steps(
    learner: Learner, bags: BothBags, draws: Draws, objective: Objective, batch_size: int
) -> None:
    shape = learner.architecture
    batch = all_batches(learner, draws, batch_size)
    user, item = finished_tables(learner, bags)
    check_batch(batch, len(user), len(item))
    objective = drawn_objective(learner, draws, objective)
    threads = division_of(learner, batch, batch_size).threads
    as_read = learner._replace(parameters=(user, item, learner.parameters[2]))
    steps = describe_steps(as_read, batch, objective, batch_size, Division(threads, threads))
    raw = tuple(raw_bags(side, own) for side, own in enumerate(bags))
    targets = targets_of(learner, steps)
    board, losses = turns.new_board(threads), np.zeros(threads)

    def take_steps(worker: int) -> None:
        largest = min(batch_size, steps.positives)
        ws = workspace_for(shape, steps.inputs.columns, steps.inputs.shared_count, largest)
        sums = np.empty((max(1, GROUP_FLOATS // shape.width), shape.width), np.float32)
        call(_take_steps, None, ws, steps, raw, targets, board, losses, sums, worker)

    run_tasks(take_steps, threads)
    scalar_of(learner.loss_sum).value += losses.sum()
    scalar_of(learner.rule.step).value += -(-steps.positives // batch_size)
