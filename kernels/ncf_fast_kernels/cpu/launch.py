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
from .fused import Job, Outputs, parts_of
from .losses import SCORES, Goal, goal_of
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


def job_of(model: Model, batch: Batch) -> Job:
    return Job(
        parts_of(model.user),
        parts_of(model.item),
        address_of(model.head),
        address_of(batch.users),
        address_of(batch.items),
        batch.items.shape[1],
        address_of(batch.shared),
        0 if batch.shared is None else len(batch.shared),
        0 if batch.seed is None else int(batch.seed),
    )


def _parts(model: Model, job: Job, users: int) -> int:
    shared = 6 * job.shared_count * model.architecture.factors
    return threads_for(users * (job.columns * flops_per_pair(model.architecture) + shared))


def _run(model: Model, job: Job, goal: Goal, users: int, outputs: list[Outputs]) -> float:
    losses = [0.0] * len(outputs)

    def task(part: int) -> None:
        ws = workspace_for(model.architecture, job.columns, job.shared_count)
        mine = share(users, part, len(outputs))
        losses[part] = fused.run(ws, job, goal, outputs[part], mine.start, mine.stop)

    run_tasks(task, len(outputs))
    return sum(losses)


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def score(model: Model, batch: Batch) -> Result:
    check_batch(model, batch)
    job, scores = job_of(model, batch), _empty(*batch.items.shape)
    outputs = [Outputs(scores.data_ptr())] * _parts(model, job, len(scores))
    _run(model, job, Goal(SCORES), len(scores), outputs)
    return Result(scores)


def loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
    check_batch(model, batch)
    job, goal, users = job_of(model, batch), goal_of(objective), len(batch.users)
    parts, width, pairs = _parts(model, job, users), model.architecture.width, batch.items.numel()
    if not gradients:
        return Result(_empty().fill_(_run(model, job, goal, users, [Outputs()] * parts)))

    user_rows, item_rows = _empty(users, width), _empty(pairs + job.shared_count, width)
    shared = [item_rows[pairs:], *(_empty(job.shared_count, width) for _ in range(parts - 1))]
    heads = [_empty(len(model.head)) for _ in range(parts)]
    sinks = Sink(matrix_of(user_rows)), Sink(matrix_of(item_rows))
    outputs = [
        Outputs(0, *sinks, Sink(matrix_of(rows)), address_of(head), gradients=True)
        for rows, head in zip(shared, heads, strict=True)
    ]
    value = _run(model, job, goal, users, outputs)
    for first, *others in (shared, heads):
        for other in others:
            np.add(first.numpy(), other.numpy(), out=first.numpy())
    return Result(_empty().fill_(value), None, Gradients(user_rows, item_rows, heads[0]))


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    check_indices(ids, len(table), "row")
    if not gradients.numel():
        return
    if table.dim() == 1:
        table, gradients = (
            (table, gradients[None]) if ids is None else (table[:, None], gradients[:, None])
        )
    parts = 1 if ids is None else threads_for(ROW_FLOAT_FLOPS * gradients.numel())
    numbers, step, count = updates.numbers_of(rule), int(rule.step), len(gradients)

    def task(part: int) -> None:
        scratch = None if ids is None else _empty(slots.scratch_size(*gradients.shape))
        staging = _empty(padded(gradients.shape[1])) if table.dtype == torch.bfloat16 else None
        target, rows = updates.target_of(table, state, address_of(staging)), matrix_of(gradients)
        updates.update(
            target, numbers, step, address_of(ids), count, rows, address_of(scratch), part, parts
        )

    run_tasks(task, parts)


def sample(pairs: Pairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
    check_indices(positions, len(pairs.users), "pair")
    catalog = sampling.Catalog(
        *(field if isinstance(field, int) else address_of(field) for field in pairs)
    )
    users = positions.new_empty(len(positions))
    items = positions.new_empty(len(positions), 1 + negatives)
    parts = threads_for(DRAW_FLOPS * items.numel())

    def task(part: int) -> None:
        mine = share(len(users), part, parts)
        sampling.draw(
            catalog, positions[mine].numpy(), int(seed), users[mine].numpy(), items[mine].numpy()
        )

    run_tasks(task, parts)
    return Batch(users, items)


def top_k(
    model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
) -> tuple[Tensor, Tensor]:
    architecture, count = model.architecture, items.rows
    scores = _empty(users.rows, k)
    positions = torch.empty_like(scores, dtype=torch.int64)
    tower = sum(layer.inputs * layer.outputs for layer in architecture.layers[1:])
    flops = 2 * users.rows * count * (tower + architecture.factors + sum(architecture.hidden))
    least = max(flops / TASK_FLOPS, users.rows / TASK_USERS, users.rows * count / TASK_SEEN_BITS)
    threads = threads_for(flops)
    parts = min(users.rows, threads * math.ceil(least / threads))

    def task(part: int) -> None:
        mine, arena = share(users.rows, part, parts), Arena(1 << 16)
        lists = ranking.SeenLists()
        if seen is not None:
            starts, ends, indices = map(address_of, seen.sliced(mine)[:3])
            lists = ranking.SeenLists(starts, ends, indices, seen.first)
        ranking.rank(
            ranking.scratch_for(architecture, mine.stop - mine.start, arena),
            address_of(model.head),
            tuple(map(matrix_of, users.sliced(mine))),
            tuple(map(matrix_of, items)),
            count,
            lists,
            scores[mine].numpy(),
            positions[mine].numpy(),
        )

    run_tasks(task, parts)
    return scores, positions
