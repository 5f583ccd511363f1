"""Many whole training steps in one call, so that Python costs nothing at small batches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..architecture import Architecture
from ..contract import Batch, BothBags, Draws, Learner, Mirror, Objective, finished_tables
from ..reference.steps import Operations, drawn_batch, drawn_objective, loop_over_steps
from ..tasks import run_tasks, threads_for
from . import operations, simd, slopes, slots, step_kernels
from .fused import packed_table
from .jit import call, helper, kernel
from .losses import raw_objective
from .matrix import Arena, at, matrix_of, padded, scalar_of
from .operations import check_batch, flops_per_positive, new_statistics, raw_inputs, update_rows
from .slopes import Slopes
from .step_kernels import Buffers, Steps, Summed, Targets
from .tags import RawBags, Share, pool, raw_bags, spread_and_update
from .threads import claim, new_board, report_done, wait_for
from .updates import Target, raw_rule, target_of
from .workspace import Workspace, new_workspace, per_thread, workspace_for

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
    board, losses = new_board(steps.threads), np.zeros(steps.shares)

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
            thread = claim(counters, worker, threads, phase, threads)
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
            report_done(counters)
        wait_for(counters, (phase + 1) * threads)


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
    board, losses = new_board(threads), np.zeros(threads)

    def take_steps(worker: int) -> None:
        largest = min(batch_size, steps.positives)
        ws = workspace_for(shape, steps.inputs.columns, steps.inputs.shared_count, largest)
        sums = np.empty((max(1, GROUP_FLOATS // shape.width), shape.width), np.float32)
        call(_take_steps, None, ws, steps, raw, targets, board, losses, sums, worker)

    run_tasks(take_steps, threads)
    scalar_of(learner.loss_sum).value += losses.sum()
    scalar_of(learner.rule.step).value += -(-steps.positives // batch_size)


SCALARS_AT_ONCE = 32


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
    indices: np.ndarray, pieces: np.ndarray, flat: int, board: np.ndarray, losses: np.ndarray
) -> bool:
    """Whether the batch is in range. A row of `indices` is an address, a count and a limit."""
    for index in range(len(indices)):
        if not slots.are_below(indices[index, 0], indices[index, 1], indices[index, 2]):
            return False
    _copy_pieces(pieces, flat, True)
    board.fill(0)
    losses.fill(0)
    return True


@kernel
def _end(pieces: np.ndarray, flat: int, counts: np.ndarray, losses: np.ndarray) -> float:
    _copy_pieces(pieces, flat, False)
    for index in range(len(counts)):
        counts[index] += 1
    return losses[0]


def _blank_scalars() -> list[tuple[np.ndarray, Tensor]]:
    """Tensors, each with the array that fills it. One made alone costs twice as much."""
    arrays = [np.empty((), np.float32) for _ in range(SCALARS_AT_ONCE)]
    with torch.inference_mode(False):  # they outlast the mode of this step
        return [(array, torch.from_numpy(array)) for array in arrays]


class _Step:
    copier = staticmethod(slots.copier)

    def __init__(
        self, learner: Learner, mirror: Mirror, batch: Batch, objective: Objective
    ) -> None:
        shape = learner.architecture
        positives, columns = batch.items.shape
        shared = 0 if batch.shared is None else len(batch.shared)
        division = division_of(learner, batch, positives)
        # Scratch of its own, since a thread's is replaced when that thread meets other shapes.
        buffers, self.buffer_memory = new_buffers(shape, positives, columns, shared, division)
        self.workspace, self.workspace_memory = new_workspace(shape, columns, shared, 1)
        steps = describe_steps(learner, batch, objective, positives, division)
        self.steps = steps._replace(buffers=buffers)
        self.targets = targets_of(learner, self.steps)
        self.batch = batch
        self.objective = objective  # kept alive, since `steps` has its addresses
        self.learner = learner
        self.rows = len(learner.parameters[0]), len(learner.parameters[1])
        users, items = self.rows
        limits = (batch.users, users), (batch.items, items), (batch.shared, items)
        indices = [(ids.data_ptr(), ids.numel(), rows) for ids, rows in limits if ids is not None]
        self.indices = np.array(indices, np.int64)
        places = [(piece.data_ptr(), len(piece)) for piece in mirror.pieces]
        self.pieces = np.array(places, np.int64).reshape(-1, 2)
        self.counts = mirror.counts.numpy()
        self.board = new_board(1)
        self.losses = np.zeros(1)
        self.blanks: list[tuple[np.ndarray, Tensor]] = []
        self.next_step = scalar_of(learner.rule.step)
        self.rates = scalar_of(learner.rule.lr), scalar_of(learner.head_rule.lr)

    def _next_steps(self) -> step_kernels.Steps:
        steps = self.steps
        if (steps.rule.lr, steps.head_rule.lr) != (self.rates[0].value, self.rates[1].value):
            rule, head_rule = raw_rule(self.learner.rule), raw_rule(self.learner.head_rule)
            steps = self.steps = steps._replace(rule=rule, head_rule=head_rule)
        if self.batch.seed is not None:
            steps = steps._replace(inputs=steps.inputs._replace(seed=int(self.batch.seed)))
        return steps

    def __call__(self) -> Tensor:
        steps = self._next_steps()
        board, losses = self.board, self.losses
        if not _begin(self.indices, self.pieces, steps.inputs.head, board, losses):
            check_batch(self.batch, *self.rows)  # which names the index
        call(step_kernels.take_steps, False, self.workspace, steps, self.targets, board, losses, 0)
        loss_sum = _end(self.pieces, steps.inputs.head, self.counts, losses)
        self.next_step.value += 1
        self.blanks = self.blanks or _blank_scalars()
        value, loss = self.blanks.pop()
        value[()] = loss_sum / steps.positives
        return loss


def prepare_step(
    learner: Learner, mirror: Mirror, batch: Batch, objective: Objective
) -> _Step | None:
    """None for the kinds of step that are long enough not to care."""
    is_divided = division_of(learner, batch, len(batch.users)).threads > 1
    if learner.is_dense or learner.architecture.batch_norm or is_divided:
        return None
    return _Step(learner, mirror, batch, objective)
