"""Many whole training steps in one call, so that Python costs nothing at small batches."""

from torch import Tensor

from ..architecture import Architecture
from ..contract import Batch, Draws, Learner, Objective, RowState
from ..reference.steps import Operations, drawn_batch, drawn_objective, loop_over_steps
from . import operations, slots, step_kernels
from .fused import packed_table
from .jit import call
from .losses import raw_objective
from .matrix import Arena, Matrix, at, matrix_of, padded, scalar_of
from .operations import check_batch, flops_per_positive, new_statistics, raw_inputs
from .step_kernels import Buffers, Steps, Summed, Targets
from .threads import run_tasks, share, threads_for
from .updates import raw_rule, target_of
from .workspace import per_thread, workspace_for

CALL_FLOPS = 4e9  # about 0.1 s between looks at the progress bar and Ctrl-C
FEWEST_SHARED = 32


@per_thread
def _buffers(
    shape: Architecture, positives: int, item_rows: int, threads: int
) -> tuple[Buffers, Arena]:
    arena = Arena()

    def summed(rows: int) -> Summed:
        return Summed(arena.floats(2 * rows), arena.unpadded(rows, shape.width), arena.floats(rows))

    def row_per_thread(width: int) -> Matrix:
        return arena.unpadded(threads, padded(width))

    buffers = Buffers(
        users=summed(positives),
        items=summed(item_rows),
        head_gradients=row_per_thread(shape.head_size),
        scratch=row_per_thread(slots.scratch_size(item_rows, shape.width)),
        staging=row_per_thread(shape.width),
    )
    return buffers, arena


def _targets(learner: Learner, steps: Steps, thread: int) -> Targets:
    user, item, head = learner.parameters
    user_state, item_state, head_state = learner.states
    head_start = 0
    if steps.threads > 1:
        mine = share(len(head), thread, steps.threads)
        moments = head_state.mean, head_state.square
        head_state = RowState(*(None if moment is None else moment[mine] for moment in moments))
        head = head[mine]
        head_start = mine.start
    staging = at(steps.buffers.staging, thread, 0)
    return Targets(
        target_of(user, user_state, staging),
        target_of(item, item_state, staging),
        target_of(head, head_state, staging),
        head_start,
    )


def _step_on_threads(
    shape: Architecture, steps: Steps, targets: list[Targets], number: int
) -> float:
    positives = min(steps.batch_size, steps.positives - number * steps.batch_size)
    columns, shared = steps.inputs.columns, steps.inputs.shared_count
    item_rows = positives * columns + steps.threads * shared
    losses = [0.0] * steps.threads

    def differentiate(thread: int) -> None:
        ws = workspace_for(shape, columns, shared, positives)
        losses[thread] = call(
            step_kernels.differentiate, shape.batch_norm, ws, steps, number, thread
        )[0]

    def update(thread: int) -> None:
        call(
            step_kernels.update, None, steps, targets[thread], number, thread, positives, item_rows
        )

    run_tasks(differentiate, steps.threads)
    run_tasks(update, steps.threads)
    return sum(losses)


def _fused_steps(
    learner: Learner, batch: Batch, objective: Objective, batch_size: int
) -> Tensor | None:
    """Here `batch.shared` may also be [steps, K], with a set of negatives for each step."""
    shape = learner.architecture
    user, item, head = learner.parameters
    check_batch(batch, user.shape[0], item.shape[0])
    inputs = raw_inputs(packed_table(user, shape), packed_table(item, shape), head, batch)
    positives, columns = batch.items.shape
    shared = inputs.shared_count
    count = -(-positives // batch_size)
    largest = min(batch_size, positives)
    # Threads meet twice in a step, so each half must be worth dividing.
    flops = largest * flops_per_positive(shape, columns, shared) / 2
    threads = 1 if shape.batch_norm else threads_for(flops)
    statistics = new_statistics(shape, count)
    next_step = scalar_of(learner.rule.step)
    steps = Steps(
        inputs=inputs,
        shared_stride=8 * shared if batch.shared is not None and batch.shared.dim() == 2 else 0,
        statistics=matrix_of(statistics),
        objective=raw_objective(objective, columns),
        positives=positives,
        batch_size=batch_size,
        first_step=next_step.value,
        threads=threads,
        rule=raw_rule(learner.rule),
        head_rule=raw_rule(learner.head_rule),
        buffers=_buffers(shape, largest, largest * columns + threads * shared, threads),
    )
    if threads == 1:
        ws = workspace_for(shape, columns, shared, largest)
        mine = _targets(learner, steps, 0)
        loss_sum = call(step_kernels.on_one_thread, shape.batch_norm, ws, steps, mine)
    else:
        targets = [_targets(learner, steps, thread) for thread in range(threads)]
        loss_sum = sum(_step_on_threads(shape, steps, targets, number) for number in range(count))
    scalar_of(learner.loss_sum).value += loss_sum
    next_step.value += count
    return statistics


def _all_batches(learner: Learner, draws: Draws, batch_size: int) -> Batch:
    """The batches of all of the steps, drawn at once."""
    if not draws.shared:
        return drawn_batch(operations.sample, learner, draws)
    count = -(-len(draws.positions) // batch_size)
    first_seed = int(draws.seed) + int(learner.rule.step)
    shared = operations.sample_shared(draws.pairs, draws.negatives, first_seed, count)
    batch = operations.sample(draws.pairs, draws.positions, 0, draws.seed)
    return batch._replace(shared=shared, seed=draws.seed)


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
        separate = Operations(operations.sample, operations.loss, operations.update_rows)
        return loop_over_steps(separate, learner, examples, objective, batch_size)
    if isinstance(examples, Draws):
        objective = drawn_objective(learner, examples, objective)
        examples = _all_batches(learner, examples, batch_size)
    return _fused_steps(learner, examples, objective, batch_size)
