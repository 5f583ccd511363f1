"""Many whole training steps in one call, so that Python costs nothing at small batches."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from .. import reference
from ..architecture import Architecture
from ..contract import Batch, Draws, Learner, Mirror, Objective, Result
from ..reference.steps import Operations, drawn_batch, drawn_objective, loop_over_steps
from ..tasks import run_tasks, threads_for
from . import fused, operations, simd, slots, step_kernels
from .fused import RawOutputs
from .jit import call, code_of, helper, kernel
from .matrix import Arena, matrix_of, padded, scalar_of
from .operations import (
    check_batch,
    fewest_users,
    flops_per_positive,
    inputs_of,
    new_statistics,
    raw_objective,
    raw_rule,
)
from .slots import Summed
from .step_kernels import Buffers, Steps, Targets
from .tags import step_tags
from .threads import new_counters
from .updates import target_of
from .workspace import Workspace, new_workspace

CALL_FLOPS = 4e9  # about 0.1 s between looks at the progress bar and Ctrl-C
FEWEST_SHARED = 32
LEAST_STEP_FLOPS = 4e6  # for each thread, which meets the others twice in a step
# A share that sums its own rows and head leaves more for the update to sum, so it must be larger.
LEAST_SUMMING_FLOPS = 4e8
MOST_SHARES = 16  # for each thread


class Division(NamedTuple):
    """How the work of a step is shared out."""

    threads: int
    shares: int
    by_user: bool = False  # only for batches in their users' order


class StepScratch(NamedTuple):
    buffers: Buffers
    workspaces: tuple[Workspace, ...]  # one for each worker, like the one below
    staging: list[int]  # for its targets
    arenas: tuple[Arena, ...]  # which keep them alive


def new_scratch(
    shape: Architecture, positives: int, columns: int, shared: int, division: Division
) -> StepScratch:
    arena = Arena()
    threads, shares, by_user = division
    item_rows = positives * columns + shares * shared

    def summed(rows: int) -> Summed:
        return Summed(arena.floats(2 * rows), arena.unpadded(rows, shape.width), arena.floats(rows))

    scratch = max(slots.scratch_size(item_rows, shape.width), by_user * positives * shape.width)
    buffers = Buffers(
        users=summed(positives),
        items=summed(item_rows),
        head_gradients=arena.unpadded(shares, padded(shape.head_size)),
        scratch=arena.unpadded(threads, padded(scratch)),
    )
    sizes = shape, columns, shared, fewest_users(shape, positives)
    workspaces, arenas = zip(*(new_workspace(*sizes) for _ in range(threads)), strict=True)
    staging = [arena.floats(padded(shape.width)) for _ in range(threads)]
    return StepScratch(buffers, workspaces, staging, (arena, *arenas))


def division_of(learner: Learner, batch: Batch, batch_size: int, by_user: bool = False) -> Division:
    """It follows from sizes alone, so that the order of every sum does too."""
    shape = learner.architecture
    if shape.batch_norm:  # threads would have to meet at every layer
        return Division(threads=1, shares=1)
    positives, columns = batch.items.shape
    shared = 0 if batch.shared is None else batch.shared.shape[-1]
    flops = flops_per_positive(shape, columns, shared)
    step_flops = min(batch_size, positives) * flops
    threads = max(1, min(threads_for(positives * flops), int(step_flops / LEAST_STEP_FLOPS)))
    if any(learner.tags):
        return Division(threads, shares=threads)
    each = min(MOST_SHARES, max(1, int(step_flops / threads / LEAST_SUMMING_FLOPS)))
    return Division(threads, threads * each if threads > 1 else 1, by_user)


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


@helper
def _copy_pieces(pieces: np.ndarray, flat: int, into_flat: bool) -> None:
    """Each row of `pieces` is an address and a length."""
    for index in range(len(pieces)):
        piece, length = pieces[index, 0], pieces[index, 1]
        target, source = (flat, piece) if into_flat else (piece, flat)
        for place in range(length):
            simd.floats(target)[place] = simd.floats(source)[place]
        flat += 4 * length


@kernel
def _begin(
    indices: np.ndarray, pieces: np.ndarray, flat: int, counters: np.ndarray, losses: np.ndarray
) -> bool:
    """Whether the batch is in range. A row of `indices` is an address, a count and a limit."""
    for index in range(len(indices)):
        if not slots.are_below(indices[index, 0], indices[index, 1], indices[index, 2]):
            return False
    _copy_pieces(pieces, flat, True)
    for index in range(len(counters)):
        counters[index, 0] = 0
    for index in range(len(losses)):
        losses[index] = 0
    return True


@kernel
def _end(pieces: np.ndarray, flat: int, counts: np.ndarray, losses: np.ndarray) -> float:
    _copy_pieces(pieces, flat, False)
    for index in range(len(counts)):
        counts[index] += 1
    total = 0.0
    for loss in losses:
        total += loss
    return total


class FusedSteps:
    """`bind_steps`. It works out a batch's addresses once, however often that is refilled."""

    def __init__(self, learner: Learner, mirror: Mirror | None = None) -> None:
        self.learner, self.model = learner, learner.model
        separate = Operations(operations.sample, operations.loss, operations.update_rows)
        self.unfused = reference.bind_steps(learner, mirror, partial(loop_over_steps, separate))
        self.is_fusable = not learner.is_dense and not (
            learner.architecture.batch_norm and any(learner.tags)
        )
        self.scratch_for = lru_cache(maxsize=2)(new_scratch)
        self.pieces = [] if mirror is None else mirror.pieces
        self.counts = None if mirror is None else mirror.counts.numpy()
        self.last: tuple[Batch, Objective, tuple[int, int]] | None = None  # what is described

    def __call__(self, examples: Draws | Batch, objective: Objective, batch_size: int) -> Result:
        learner, shape = self.learner, self.learner.architecture
        repeats_shared = (
            isinstance(examples, Draws) and examples.shared and not shape.shares_negatives
        )
        if repeats_shared or not self.is_fusable:
            return self.unfused(examples, objective, batch_size)
        if isinstance(examples, Draws):
            by_user = not shape.dropout and not any(learner.tags)  # a mask follows the row
            draws = _in_users_order(examples, batch_size) if by_user else examples
            objective = drawn_objective(learner, draws, objective)
            batch = all_batches(learner, draws, batch_size)
            self._describe(batch, objective, batch_size, by_user)
            return self._run(batch)
        sizes, last = (batch_size, torch.get_num_threads()), self.last
        if last is None or examples is not last[0] or objective is not last[1] or sizes != last[2]:
            self._describe(examples, objective, batch_size, by_user=False)
            self.last = examples, objective, sizes
        return self._run(examples)

    def _describe(self, batch: Batch, objective: Objective, batch_size: int, by_user: bool) -> None:
        """`batch.shared` may be [steps, K]."""
        self.last = None
        learner, inputs = self.learner, inputs_of(self.model, batch)
        (positives, columns), shared = batch.items.shape, inputs.shared_count
        division = division_of(learner, batch, batch_size, by_user)
        largest = min(batch_size, positives)
        self.scratch = self.scratch_for(learner.architecture, largest, columns, shared, division)
        raw = raw_objective(objective, columns)
        of_pass = self.scratch.workspaces[0], inputs, raw, RawOutputs(), 0, 0
        self.steps = Steps(
            inputs=inputs,
            shared_stride=8 * shared if batch.shared is not None and batch.shared.dim() == 2 else 0,
            statistics=matrix_of(None),
            objective=raw,
            positives=positives,
            batch_size=batch_size,
            first_step=learner.rule.step.data_ptr(),
            threads=division.threads,
            shares=division.shares,
            by_user=division.by_user,
            rule=raw_rule(learner.rule),
            head_rule=raw_rule(learner.head_rule),
            buffers=self.scratch.buffers,
            fused_pass=code_of(fused.run, learner.architecture.batch_norm, *of_pass),
        )
        self.tags = step_tags(learner, division.threads)
        trained = list(zip(learner.parameters, learner.states, strict=True))
        self.targets = [
            Targets(*(target_of(table, state, staging) for table, state in trained))
            for staging in self.scratch.staging
        ]
        users, items = self.model.user.rows, self.model.item.rows
        limits = (batch.users, users), (batch.items, items), (batch.shared, items)
        indices = [(ids.data_ptr(), ids.numel(), rows) for ids, rows in limits if ids is not None]
        self.indices = np.array(indices, np.int64)
        places = [(piece.data_ptr(), len(piece)) for piece in self.pieces]
        self.places = np.array(places, np.int64).reshape(-1, 2)
        self.counters, self.losses = new_counters(division.threads), np.zeros(division.shares)
        self.next_step = scalar_of(learner.rule.step)
        self.rates = scalar_of(learner.rule.lr), scalar_of(learner.head_rule.lr)

    def _run(self, batch: Batch) -> Result:
        learner, steps, counters, losses = self.learner, self.steps, self.counters, self.losses
        if (steps.rule.lr, steps.head_rule.lr) != (self.rates[0].value, self.rates[1].value):
            rule, head_rule = raw_rule(learner.rule), raw_rule(learner.head_rule)
            steps = self.steps = steps._replace(rule=rule, head_rule=head_rule)
        if batch.seed is not None:
            steps = steps._replace(inputs=steps.inputs._replace(seed=int(batch.seed)))
        count = -(-steps.positives // steps.batch_size)
        statistics = new_statistics(learner.architecture, count)
        if statistics is not None:
            steps = steps._replace(statistics=matrix_of(statistics))
        if not _begin(self.indices, self.places, steps.inputs.head, counters, losses):
            check_batch(batch, self.model.user.rows, self.model.item.rows)  # which names the index
        variant = statistics is None, self.tags is None

        def work(worker: int) -> None:
            arguments = self.scratch.workspaces[worker], steps, self.tags, self.targets[worker]
            call(step_kernels.take_steps, variant, *arguments, counters, losses, worker)

        run_tasks(work, steps.threads)
        self.next_step.value += count
        if self.counts is None:
            scalar_of(learner.loss_sum).value += losses.sum()
            return Result(learner.loss_sum, statistics)
        total = _end(self.places, steps.inputs.head, self.counts, losses)
        return Result(operations.holding(total / steps.positives), statistics)


bind_steps = FusedSteps
