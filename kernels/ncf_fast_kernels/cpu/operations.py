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
    RowState,
    Rule,
    Seen,
)
from . import fused, ranking, sampling, slots, updates
from .fused import Inputs, Outputs, raw_table
from .losses import SCORES, RawObjective, raw_objective
from .matrix import Arena, address_of, matrix_of, padded
from .rows import Sink
from .threads import run_tasks, share, threads_for
from .workspace import workspace_for

# What moving one float of a row, and drawing one negative, cost in matmul FLOPs.
ROW_FLOAT_FLOPS, DRAW_FLOPS = 40, 2000
TASK_FLOPS = 1e10  # about 0.2 s, the longest that Ctrl-C should wait
TASK_USERS = 1024  # whose heaps and halves fit in L2
TASK_SEEN_BITS = 1 << 27


def flops_per_pair(architecture: Architecture) -> int:
    """Of a forward and a backward pass."""
    return 4 * architecture.head_size + ROW_FLOAT_FLOPS * architecture.width


def check_batch(model: Model, batch: Batch) -> None:
    check_indices(batch.users, model.user.rows, "user")
    for items in (batch.items, batch.shared):
        check_indices(items, model.item.rows, "item")


def check_indices(indices: Tensor | None, rows: int, name: str) -> None:
    # In NumPy, because torch would wake its own threads, which then spin beside ours.
    if indices is not None and indices.numpy().view(np.uint64).max(initial=0) >= rows:
        contract.check_indices(indices, rows, name)


def inputs_of(model: Model, batch: Batch) -> Inputs:
    return Inputs(
        user_table=raw_table(model.user),
        item_table=raw_table(model.item),
        head=address_of(model.head),
        users=address_of(batch.users),
        items=address_of(batch.items),
        columns=batch.items.shape[1],
        shared=address_of(batch.shared),
        shared_count=0 if batch.shared is None else len(batch.shared),
        seed=0 if batch.seed is None else int(batch.seed),
    )


def _threads_for_pass(shape: Architecture, inputs: Inputs, users: int) -> int:
    shared_flops = 6 * inputs.shared_count * shape.factors
    return threads_for(users * (inputs.columns * flops_per_pair(shape) + shared_flops))


def _run_pass(
    shape: Architecture, inputs: Inputs, objective: RawObjective, users: int, outputs: list[Outputs]
) -> float:
    """The loss of the fused pass, divided among as many threads as there are `outputs`."""
    threads = len(outputs)
    losses = [0.0] * threads

    def task(thread: int) -> None:
        ws = workspace_for(shape, inputs.columns, inputs.shared_count)
        rows = share(users, thread, threads)
        losses[thread] = fused.run(ws, inputs, objective, outputs[thread], rows.start, rows.stop)

    run_tasks(task, threads)
    return sum(losses)


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _add_into_first(tensors: list[Tensor]) -> None:
    total = tensors[0].numpy()
    for other in tensors[1:]:
        total += other.numpy()


def score(model: Model, batch: Batch) -> Result:
    check_batch(model, batch)
    shape, users = model.architecture, len(batch.users)
    inputs = inputs_of(model, batch)
    scores = _empty(*batch.items.shape)
    outputs = [Outputs(scores=scores.data_ptr())] * _threads_for_pass(shape, inputs, users)
    _run_pass(shape, inputs, RawObjective(SCORES), users, outputs)
    return Result(scores)


def loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
    check_batch(model, batch)
    shape, users = model.architecture, len(batch.users)
    inputs = inputs_of(model, batch)
    raw = raw_objective(objective, inputs.columns)
    threads = _threads_for_pass(shape, inputs, users)
    if not gradients:
        return Result(_empty().fill_(_run_pass(shape, inputs, raw, users, [Outputs()] * threads)))

    pairs = batch.items.numel()
    user_rows = _empty(users, shape.width)
    item_rows = _empty(pairs + inputs.shared_count, shape.width)
    # All users add to the shared negatives' rows and to the head, so each thread has its own.
    shared_rows = [item_rows[pairs:]]
    shared_rows += [_empty(inputs.shared_count, shape.width) for _ in range(threads - 1)]
    heads = [_empty(shape.head_size) for _ in range(threads)]
    outputs = [
        Outputs(
            user_rows=Sink(matrix_of(user_rows)),
            item_rows=Sink(matrix_of(item_rows)),
            shared_rows=Sink(matrix_of(shared_rows[thread])),
            head=address_of(heads[thread]),
            gradients=True,
        )
        for thread in range(threads)
    ]
    value = _run_pass(shape, inputs, raw, users, outputs)
    if threads > 1:
        _add_into_first(shared_rows)
        _add_into_first(heads)
    return Result(_empty().fill_(value), gradients=Gradients(user_rows, item_rows, heads[0]))


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    check_indices(ids, len(table), "row")
    if not gradients.numel():
        return
    if table.dim() == 1 and ids is None:  # a whole vector goes as one row
        gradients = gradients[None]
    elif table.dim() == 1:
        table = table[:, None]
        gradients = gradients[:, None]
    count, width = gradients.shape
    threads = 1 if ids is None else threads_for(ROW_FLOAT_FLOPS * gradients.numel())
    raw, step = updates.raw_rule(rule), int(rule.step)

    def task(thread: int) -> None:
        scratch = None if ids is None else _empty(slots.scratch_size(count, width))
        staging = _empty(padded(width)) if table.dtype == torch.bfloat16 else None
        updates.update(
            updates.target_of(table, state, address_of(staging)),
            raw,
            step,
            address_of(ids),
            count,
            matrix_of(gradients),
            address_of(scratch),
            thread,
            threads,
        )

    run_tasks(task, threads)


def sample(pairs: Pairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
    check_indices(positions, len(pairs.users), "pair")
    raw = sampling.RawPairs(
        users=address_of(pairs.users),
        items=address_of(pairs.items),
        offsets=address_of(pairs.offsets),
        num_items=pairs.num_items,
        item_mass=address_of(pairs.item_mass),
        seen_mass=address_of(pairs.seen_mass),
    )
    users = positions.new_empty(len(positions))
    items = positions.new_empty(len(positions), 1 + negatives)
    threads = threads_for(DRAW_FLOPS * items.numel())

    def task(thread: int) -> None:
        rows = share(len(users), thread, threads)
        sampling.draw(
            raw, positions[rows].numpy(), int(seed), users[rows].numpy(), items[rows].numpy()
        )

    run_tasks(task, threads)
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
    scores = _empty(users.rows, k)
    positions = torch.empty_like(scores, dtype=torch.int64)
    tasks = _ranking_tasks(model.architecture, users.rows, items.rows)

    def task(number: int) -> None:
        rows = share(users.rows, number, tasks)
        arena = Arena(1 << 16)
        ranking.rank(
            ranking.scratch_for(model.architecture, rows.stop - rows.start, arena),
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
