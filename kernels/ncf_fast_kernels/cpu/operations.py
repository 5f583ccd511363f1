"""The contract's operations: allocate results, take addresses, and spread the work over threads."""

import math

import numpy as np
import torch
from torch import Tensor

from .. import contract
from ..architecture import Architecture
from ..contract import (
    Batch,
    Gradients,
    Halves,
    Model,
    Objective,
    Pairs,
    Result,
    Seen,
)
from ..tasks import run_tasks
from . import fused, ranking, sampling, slots
from .fused import Inputs, Outputs, raw_table
from .jit import call
from .losses import SCORES, RawObjective, raw_objective
from .matrix import address_of, matrix_of
from .rows import RawTable, Sink
from .threads import share, tasks_for, threads_for
from .workspace import workspace_for

# What moving one float of a row, and drawing one negative, cost in matmul FLOPs.
ROW_FLOAT_FLOPS, DRAW_FLOPS = 40, 1000
TASK_FLOPS = 1e10  # about 0.2 s, the longest that Ctrl-C should wait
TASK_USERS = 1024  # whose heaps and halves fit in L2
TASK_SEEN_BITS = 1 << 27
CPU = torch.device("cpu")  # whatever torch's default device is


def flops_per_positive(shape: Architecture, columns: int, shared: int) -> int:
    """Of a forward and a backward pass."""
    per_pair = 4 * shape.head_size + ROW_FLOAT_FLOPS * shape.width
    return columns * per_pair + 6 * shared * shape.factors


def check_batch(batch: Batch, user_rows: int, item_rows: int) -> None:
    check_indices(batch.users, user_rows, "user")
    check_indices(batch.items, item_rows, "item")
    if batch.shared is not None:
        check_indices(batch.shared, item_rows, "item")


def check_indices(indices: Tensor, rows: int, name: str) -> None:
    # Not in torch, which would wake its own threads, and they then spin beside ours.
    if not slots.are_below(indices.data_ptr(), indices.numel(), rows):
        contract.check_indices(indices, rows, name)


def raw_inputs(user_table: RawTable, item_table: RawTable, head: Tensor, batch: Batch) -> Inputs:
    return Inputs(
        user_table=user_table,
        item_table=item_table,
        head=head.data_ptr(),
        users=batch.users.data_ptr(),
        items=batch.items.data_ptr(),
        columns=batch.items.shape[1],
        shared=address_of(batch.shared),
        shared_count=0 if batch.shared is None else batch.shared.shape[-1],
        seed=0 if batch.seed is None else int(batch.seed),
    )


def inputs_of(model: Model, batch: Batch) -> Inputs:
    return raw_inputs(raw_table(model.user), raw_table(model.item), model.head, batch)


def threads_for_pass(shape: Architecture, inputs: Inputs, users: int) -> int:
    if shape.batch_norm:  # threads would have to meet at every layer
        return 1
    return threads_for(users * flops_per_positive(shape, inputs.columns, inputs.shared_count))


def run_pass(
    shape: Architecture, inputs: Inputs, objective: RawObjective, users: int, outputs: list[Outputs]
) -> float:
    """The loss of the fused pass, divided among as many threads as there are `outputs`."""
    threads = len(outputs)
    losses = [0.0] * threads

    def task(thread: int) -> None:
        ws = workspace_for(shape, inputs.columns, inputs.shared_count, users)
        rows = share(users, thread, threads)
        arguments = ws, inputs, objective, outputs[thread], rows.start, rows.stop
        losses[thread] = call(fused.run, shape.batch_norm, *arguments)

    run_tasks(task, threads)
    return sum(losses)


def empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=CPU)


def holding(value: float) -> Tensor:
    return torch.from_numpy(np.array(value, np.float32))  # cheaper than torch's own factories


def new_statistics(shape: Architecture, *steps: int) -> Tensor | None:
    """Room for `Result.statistics`, or for those of some steps."""
    return empty(*steps, 2, sum(shape.hidden)).zero_() if shape.batch_norm else None


def add_into_first(tensors: list[Tensor]) -> None:
    total = tensors[0].numpy()
    for other in tensors[1:]:
        total += other.numpy()


def score(model: Model, batch: Batch) -> Result:
    check_batch(batch, model.user.rows, model.item.rows)
    shape, users = model.architecture, batch.users.shape[0]
    inputs = inputs_of(model, batch)
    scores, statistics = empty(*batch.items.shape), new_statistics(shape)
    outputs = Outputs(scores=scores.data_ptr(), statistics=address_of(statistics))
    threads = threads_for_pass(shape, inputs, users)
    run_pass(shape, inputs, RawObjective(SCORES), users, [outputs] * threads)
    return Result(scores, statistics)


def loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
    check_batch(batch, model.user.rows, model.item.rows)
    shape, users = model.architecture, batch.users.shape[0]
    inputs = inputs_of(model, batch)
    raw = raw_objective(objective, inputs.columns)
    threads = threads_for_pass(shape, inputs, users)
    statistics = new_statistics(shape)
    if not gradients:
        outputs = [Outputs(statistics=address_of(statistics))] * threads
        return Result(holding(run_pass(shape, inputs, raw, users, outputs)), statistics)

    pairs = batch.items.numel()
    user_rows = empty(users, shape.width)
    item_rows = empty(pairs + inputs.shared_count, shape.width)
    # All users add to the shared negatives' rows and to the head, so each thread has its own.
    shared_rows = [item_rows[pairs:] if inputs.shared_count else item_rows]
    heads = [empty(shape.head_size)]
    for _ in range(threads - 1):
        shared_rows.append(empty(inputs.shared_count, shape.width))
        heads.append(empty(shape.head_size))
    outputs = [
        Outputs(
            user_rows=Sink(matrix_of(user_rows)),
            item_rows=Sink(matrix_of(item_rows)),
            shared_rows=Sink(matrix_of(shared_rows[thread])),
            head=heads[thread].data_ptr(),
            statistics=address_of(statistics),
            gradients=True,
        )
        for thread in range(threads)
    ]
    value = run_pass(shape, inputs, raw, users, outputs)
    if threads > 1:
        add_into_first(heads)
        if inputs.shared_count:
            add_into_first(shared_rows)
    return Result(holding(value), statistics, Gradients(user_rows, item_rows, heads[0]))


def _raw_pairs(pairs: Pairs) -> sampling.RawPairs:
    return sampling.RawPairs(
        users=address_of(pairs.users),
        items=address_of(pairs.items),
        offsets=address_of(pairs.offsets),
        num_items=pairs.num_items,
        item_mass=address_of(pairs.item_mass),
        seen_mass=address_of(pairs.seen_mass),
    )


def sample_shared(pairs: Pairs, negatives: int, first_seed: int, count: int) -> Tensor:
    """[count, negatives]: what `reference.sampling.sample_shared` gives for successive seeds."""
    items = pairs.offsets.new_empty(count, negatives)
    sampling.draw_shared(_raw_pairs(pairs), first_seed, items.numpy())
    return items


def sample(pairs: Pairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
    check_indices(positions, len(pairs.users), "pair")
    raw = _raw_pairs(pairs)
    users = positions.new_empty(len(positions))
    items = positions.new_empty(len(positions), 1 + negatives)
    tasks = tasks_for(DRAW_FLOPS * items.numel())
    # Arrays are quicker to slice, and a task holds the GIL until its kernel starts.
    given, out_users, out_items = positions.numpy(), users.numpy(), items.numpy()

    def task(number: int) -> None:
        rows = share(len(given), number, tasks)
        sampling.draw(raw, given[rows], int(seed), out_users[rows], out_items[rows])

    run_tasks(task, tasks)
    return Batch(users, items)


def _ranking_tasks(shape: Architecture, users: int, items: int) -> int:
    """Into how many blocks of users a ranking is cut: the same number for each thread."""
    tower = sum(layer.inputs * layer.outputs for layer in shape.layers[1:])
    flops = 2 * users * items * (tower + shape.factors + sum(shape.hidden))
    fewest = max(flops / TASK_FLOPS, users / TASK_USERS, users * items / TASK_SEEN_BITS)
    threads = threads_for(flops)
    return min(users, threads * math.ceil(fewest / threads))


def _raw_halves(halves: Halves) -> ranking.RawHalves:
    return ranking.RawHalves(matrix_of(halves.mlp), matrix_of(halves.gmf))


def _raw_seen(seen: Seen) -> ranking.RawSeen:
    starts, ends = address_of(seen.starts), address_of(seen.ends)
    return ranking.RawSeen(starts, ends, address_of(seen.indices), seen.first)


def top_k(
    model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
) -> tuple[Tensor, Tensor]:
    scores = empty(users.rows, k)
    positions = torch.empty_like(scores, dtype=torch.int64)
    tasks = _ranking_tasks(model.architecture, users.rows, items.rows)

    def task(number: int) -> None:
        rows = share(users.rows, number, tasks)
        call(
            ranking.rank,
            None,
            ranking.scratch_for(model.architecture, rows.stop - rows.start),
            address_of(model.head),
            _raw_halves(users.sliced(rows)),
            _raw_halves(items),
            items.rows,
            ranking.RawSeen() if seen is None else _raw_seen(seen.sliced(rows)),
            scores[rows].numpy(),
            positions[rows].numpy(),
        )

    run_tasks(task, tasks)
    return scores, positions
