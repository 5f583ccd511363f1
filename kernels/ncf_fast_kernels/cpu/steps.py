"""Many whole training steps in one call, so that Python costs nothing at small batches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..architecture import Architecture
from ..contract import Batch, Draws, Learner, Objective
from ..reference.steps import Operations, drawn_batch, drawn_objective, loop_over_steps
from ..tasks import run_tasks
from . import operations, slopes, slots, step_kernels, turns
from .fused import packed_table
from .jit import call
from .losses import raw_objective
from .matrix import Arena, matrix_of, padded, scalar_of
from .operations import check_batch, flops_per_positive, new_statistics, raw_inputs
from .row_updates import update_rows
from .slopes import Slopes
from .step_kernels import Buffers, Steps, Summed, Targets
from .threads import threads_for
from .updates import raw_rule, target_of
from .workspace import per_thread, workspace_for

CALL_FLOPS = 4e9  # about 0.1 s between looks at the progress bar and Ctrl-C
FEWEST_SHARED = 32
LEAST_STEP_FLOPS = 4e6  # for each thread, which meets the others twice in a step
# A share that sums its own rows and head leaves more for the update to sum, so it must be larger.
LEAST_SUMMING_FLOPS = 4e8
MOST_SHARES = 16  # for each thread
# With fewer columns or less work, sorting a step's pairs for `slopes` costs more than it saves.
FEWEST_SLOPE_COLUMNS, LEAST_SLOPE_FLOPS = 5, 8e6
# `last_uses` pays where the rows of a step would leave the cache, and those of the tables have.
LARGE_STEP_BYTES, LARGE_TABLES_BYTES = 1 << 20, 1 << 26
STRETCH_BYTES = 1 << 16  # of rows, which with their gradients stay in L2


class Division(NamedTuple):
    """How the work of a step is shared out."""

    threads: int
    shares: int
    by_slopes: bool = False
    by_user: bool = False  # only for batches in their users' order
    stretch: int = 0  # only for an MF in one share, with neither of those and no shared negatives


def new_buffers(
    shape: Architecture, positives: int, columns: int, shared: int, division: Division
) -> tuple[Buffers, Arena]:
    arena = Arena()
    threads, shares, by_slopes, by_user, _ = division
    item_rows = positives * columns + shares * shared

    def summed(rows: int) -> Summed:
        return Summed(arena.floats(2 * rows), arena.unpadded(rows, shape.width), arena.floats(rows))

    kept = slopes.new_slopes(arena, positives, item_rows, shape.width) if by_slopes else Slopes()
    scratch = max(slots.scratch_size(item_rows, shape.width), by_user * positives * shape.width)
    buffers = Buffers(
        users=summed(positives),
        items=summed(0 if by_slopes else item_rows),
        slopes=kept,
        groups=slopes.new_groups(arena, item_rows if by_slopes else 0),
        head_gradients=arena.unpadded(shares, padded(shape.head_size)),
        scratch=arena.unpadded(threads, padded(scratch)),
        staging=arena.unpadded(threads, padded(shape.width)),
    )
    return buffers, arena


_buffers = per_thread(new_buffers)


def targets_of(learner: Learner, steps: Steps) -> Targets:
    staging = steps.buffers.staging.address
    trained = zip(learner.parameters, learner.states, strict=True)
    return Targets(*(target_of(table, state, staging) for table, state in trained))


def _stretch(learner: Learner, positives: int, columns: int) -> int:
    """The positives between two updates by `last_uses`, or 0 if the step is too small to gain."""
    user, item, _ = learner.parameters
    bytes_per_positive = 4 * learner.architecture.width * (1 + columns)
    is_large_step = positives * bytes_per_positive > LARGE_STEP_BYTES
    if is_large_step and user.nbytes + item.nbytes > LARGE_TABLES_BYTES:
        return max(1, STRETCH_BYTES // bytes_per_positive)
    return 0


def division_of(learner: Learner, batch: Batch, batch_size: int, by_user: bool = False) -> Division:
    """It follows from sizes alone, so that the order of every sum does too."""
    shape = learner.architecture
    if shape.batch_norm:  # threads would have to meet at every layer
        return Division(threads=1, shares=1)
    positives, columns = batch.items.shape
    shared = 0 if batch.shared is None else batch.shared.shape[-1]
    flops = flops_per_positive(shape, columns, shared)
    step_flops = min(batch_size, positives) * flops
    is_worth_sorting = columns >= FEWEST_SLOPE_COLUMNS and step_flops >= LEAST_SLOPE_FLOPS
    by_slopes = is_worth_sorting and not shape.hidden and not shared
    threads = max(1, min(threads_for(positives * flops), int(step_flops / LEAST_STEP_FLOPS)))
    may_stretch = threads == 1 and not (shape.has_output or shared or by_slopes)
    if may_stretch and (stretch := _stretch(learner, min(batch_size, positives), columns)):
        return Division(threads=1, shares=1, stretch=stretch)
    least = LEAST_STEP_FLOPS if by_slopes else LEAST_SUMMING_FLOPS
    is_cut = threads > 1 or (by_slopes and by_user)  # then a share's users stay in the cache
    each = min(MOST_SHARES, max(1, int(step_flops / threads / least))) if is_cut else 1
    return Division(threads, threads * each, by_slopes, by_user)


def describe_steps(
    learner: Learner, batch: Batch, objective: Objective, batch_size: int, division: Division
) -> Steps:
    """Without room for BatchNorm's statistics. `batch.shared` may be [steps, K]."""
    shape = learner.architecture
    user, item, head = learner.parameters
    inputs = raw_inputs(packed_table(user, shape), packed_table(item, shape), head, batch)
    positives, columns = batch.items.shape
    shared = inputs.shared_count
    largest = min(batch_size, positives)
    return Steps(
        inputs=inputs,
        shared_stride=8 * shared if batch.shared is not None and batch.shared.dim() == 2 else 0,
        statistics=matrix_of(None),
        objective=raw_objective(objective, columns),
        positives=positives,
        batch_size=batch_size,
        first_step=learner.rule.step.data_ptr(),
        threads=division.threads,
        shares=division.shares,
        by_user=division.by_user,
        stretch=division.stretch,
        rule=raw_rule(learner.rule),
        head_rule=raw_rule(learner.head_rule),
        buffers=_buffers(shape, largest, columns, shared, division),
    )


def _fused_steps(
    learner: Learner, batch: Batch, objective: Objective, batch_size: int, by_user: bool
) -> Tensor | None:
    shape = learner.architecture
    user, item, _ = learner.parameters
    check_batch(batch, user.shape[0], item.shape[0])
    division = division_of(learner, batch, batch_size, by_user)
    steps = describe_steps(learner, batch, objective, batch_size, division)
    count = -(-steps.positives // batch_size)
    statistics = new_statistics(shape, count)
    steps = steps._replace(statistics=matrix_of(statistics))
    targets = targets_of(learner, steps)
    board, losses = turns.new_board(steps.threads), np.zeros(steps.shares)

    def take_steps(worker: int) -> None:
        largest = min(batch_size, steps.positives)
        ws = workspace_for(shape, steps.inputs.columns, steps.inputs.shared_count, largest)
        call(step_kernels.take_steps, shape.batch_norm, ws, steps, targets, board, losses, worker)

    run_tasks(take_steps, steps.threads)
    scalar_of(learner.loss_sum).value += losses.sum()
    scalar_of(learner.rule.step).value += count
    return statistics


def all_batches(learner: Learner, draws: Draws, batch_size: int) -> Batch:
    """The batches of all of the steps, drawn at once."""
    if not draws.shared:
        return drawn_batch(operations.sample, learner, draws)
    count = -(-len(draws.positions) // batch_size)
    first_seed = int(draws.seed) + int(learner.rule.step)
    shared = operations.sample_shared(draws.pairs, draws.negatives, first_seed, count)
    batch = operations.sample(draws.pairs, draws.positions, 0, draws.seed)
    return batch._replace(shared=shared, seed=draws.seed)


def _in_users_order(draws: Draws, batch_size: int) -> Draws:
    """The same batches, each sorted. A pair's negatives follow from its position, not its row."""
    positions = draws.positions.numpy().copy()
    in_whole_batches = len(positions) - len(positions) % batch_size
    positions[:in_whole_batches].reshape(-1, batch_size).sort()
    positions[in_whole_batches:].sort()
    return draws._replace(positions=torch.from_numpy(positions))


def steps_per_call(learner: Learner, batch_size: int, columns: int) -> int:
    if learner.is_dense:  # its cost follows the tables
        return 1
    shape = learner.architecture
    # So many negatives are almost always shared. If they are not, a call takes a few times longer.
    shared = columns - 1 if shape.shares_negatives and columns > FEWEST_SHARED else 0
    flops = batch_size * flops_per_positive(shape, columns - shared, shared)
    return max(1, int(CALL_FLOPS / flops))


def train_steps(
    learner: Learner, examples: Draws | Batch, objective: Objective, batch_size: int
) -> Tensor | None:
    draws = examples if isinstance(examples, Draws) else None
    repeats_shared = draws and draws.shared and not learner.architecture.shares_negatives
    if learner.is_dense or repeats_shared:
        separate = Operations(operations.sample, operations.loss, update_rows)
        return loop_over_steps(separate, learner, examples, objective, batch_size)
    by_user = draws is not None and not learner.architecture.dropout  # a mask follows the row
    if isinstance(examples, Draws):
        if by_user:
            examples = _in_users_order(examples, batch_size)
        objective = drawn_objective(learner, examples, objective)
        examples = all_batches(learner, examples, batch_size)
    return _fused_steps(learner, examples, objective, batch_size, by_user)
