"""The contract's operations: allocate results, take addresses, and spread the work over threads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .. import contract
from ..architecture import Architecture
from ..contract import (
    Batch,
    Differentiated,
    Gradients,
    Halves,
    Model,
    Objective,
    Pairs,
    Result,
    RowState,
    Rule,
    Seen,
    TableGradient,
    Trained,
)
from ..tasks import run_tasks, share, tasks_for, threads_for
from . import fused, ranking, sampling, simd, slots, updates
from .fused import Inputs, Outputs, raw_table
from .jit import call, kernel
from .losses import SCORES, RawObjective, raw_objective
from .matrix import Matrix, Rows, address_of, matrix_of, padded, rows_of, scalar_of
from .rows import RawTable, Sink
from .slots import copy_ids
from .updates import RawRule, Target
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


# Of table rows to the batch's indices. A dense gradient has to be zeroed whoever fills it, but a
# large one should not be held from the forward pass until the backward.
MOST_ROWS_PER_INDEX = {"dense": 16, "sparse": 2}


@kernel
def _assign(ids: int, count: int, table: int, places: int, distinct_ids: int) -> int:
    return slots.assign(ids, count, table, places, distinct_ids)


def _new_indices(count: int) -> Tensor:
    return torch.empty((1, count), dtype=torch.int64, device=CPU)


class Summing(NamedTuple):
    """Memory for a table's gradient, and how each thread writes to it."""

    gradient: TableGradient
    sinks: list[Sink]
    slots: Tensor  # of each id; kept alive for the sinks


def _densely(ids: Tensor, rows: int, width: int) -> Summing:
    gradient, places = empty(rows, width).zero_(), ids.int().mul_(2).add_(1)
    sink = Sink(matrix_of(gradient), places.data_ptr())
    return Summing(TableGradient(None, gradient), [sink], places)


def _sparsely(ids: Tensor, shares: list[slice], width: int) -> Summing:
    """Each share of the ids is summed into rows of its own."""
    count = ids.shape[0]
    indices = _new_indices(count)
    places = torch.empty_like(ids, dtype=torch.int32)
    table = empty(slots.table_size(count))
    first_rows, distinct = [], 0
    for part in shares:
        first_rows.append(distinct)
        distinct += _assign(
            ids.data_ptr() + 8 * part.start,
            part.stop - part.start,
            table.data_ptr(),
            places.data_ptr() + 4 * part.start,
            indices.data_ptr() + 8 * distinct,
        )
    rows = empty(distinct, width)
    starts = [rows.data_ptr() + 4 * width * first for first in first_rows]
    sinks = [Sink(Matrix(start, 4 * width), places.data_ptr()) for start in starts]
    return Summing(TableGradient(indices.resize_(1, distinct), rows), sinks, places)


def _listed(width: int, ids: int, count: int, shared: int = 0, extra: int = 0) -> TableGradient:
    """Memory for a row for each of `count` ids, and then of `extra` shared ones."""
    indices = _new_indices(count + extra)
    copy_ids(indices.data_ptr(), ids, count)
    if extra:
        copy_ids(indices.data_ptr() + 8 * count, shared, extra)
    return TableGradient(indices, empty(count + extra, width))


class TablesLoss:
    """The addresses of a model's tables, and the size of batch from which summing pays."""

    def __init__(self, model: Model, dense: bool) -> None:
        self.shape = model.architecture
        self.tables = raw_table(model.user), raw_table(model.item)
        self.rows = model.user.rows, model.item.rows
        self.dense = dense
        self.fewest_to_sum = sum(self.rows) / MOST_ROWS_PER_INDEX["dense" if dense else "sparse"]
        if sum(self.rows) > slots.MOST_PLACES:
            self.fewest_to_sum = math.inf

    def __call__(self, head: Tensor, batch: Batch, objective: Objective) -> Differentiated | None:
        shape, width, (users, columns) = self.shape, self.shape.width, batch.items.shape
        inputs, pairs = raw_inputs(*self.tables, head, batch), users * columns
        threads = threads_for_pass(shape, inputs, users)
        is_summed = users + pairs >= self.fewest_to_sum
        if threads > 1 and (self.dense or inputs.shared_count or not is_summed):
            return None
        check_batch(batch, *self.rows)
        if is_summed:
            of_users, of_items = self._summing(batch, threads)
            user, item = of_users.gradient, of_items.gradient
            sinks = [
                (user_rows, item_rows, Sink(item_rows.rows, item_rows.slots + 4 * pairs))
                for user_rows, item_rows in zip(of_users.sinks, of_items.sinks, strict=True)
            ]
        else:
            user = _listed(width, inputs.users, users)
            item = _listed(width, inputs.items, pairs, inputs.shared, inputs.shared_count)
            item_rows = Sink(matrix_of(item.rows))
            shared_rows = Sink(Matrix(item_rows.rows.address + 4 * width * pairs, 4 * width))
            sinks = [(Sink(matrix_of(user.rows)), item_rows, shared_rows)]
        statistics = new_statistics(shape)
        heads, outputs = [], []
        for of_thread in sinks:
            heads.append(empty(shape.head_size))
            addresses = heads[-1].data_ptr(), address_of(statistics)
            outputs.append(Outputs(0, *of_thread, *addresses, gradients=True))
        value = run_pass(shape, inputs, raw_objective(objective, columns), users, outputs)
        if threads > 1:
            add_into_first(heads)
        return Differentiated(holding(value), statistics, user, item, heads[0])

    def _summing(self, batch: Batch, threads: int) -> tuple[Summing, Summing]:
        """For the users and for the items."""
        width, (users, columns), item_ids = self.shape.width, batch.items.shape, batch.item_ids
        if self.dense:
            return _densely(batch.users, self.rows[0], width), _densely(
                item_ids, self.rows[1], width
            )
        of_users = [share(users, thread, threads) for thread in range(threads)]
        of_items = [slice(part.start * columns, part.stop * columns) for part in of_users]
        of_items[-1] = slice(of_items[-1].start, len(item_ids))  # with any shared negatives
        return _sparsely(batch.users, of_users, width), _sparsely(item_ids, of_items, width)


prepare_loss = TablesLoss


def _with_rows(table: Tensor) -> Tensor:
    """A vector counts as rows of one element."""
    return table if table.ndim == 2 else table[:, None]


def _described(trained: Trained) -> tuple[int, ...]:
    table, state, steps = trained
    moments = address_of(state.mean), address_of(state.square)
    return len(table), *rows_of(_with_rows(table)), *moments, table.ndim, steps.data_ptr()


@kernel
def _update_all(
    tables: np.ndarray,
    gradients: np.ndarray,
    rule: RawRule,
    steps_ahead: int,
    memory: np.ndarray,
    thread: int,
    threads: int,
) -> int:
    """Return -1, or with nothing changed the first table that was given an id out of range.

    For each table, `gradients` has the address of any ids, a count of rows, and their address.
    """
    for index in range(len(tables)):
        ids, count = gradients[3 * index], gradients[3 * index + 1]
        if ids and not slots.are_below(ids, count, tables[index, 0]):
            return index
    staging: Any = np.int64(memory.ctypes.data)
    for index in range(len(tables)):
        _, address, stride, width, element_size, mean, square, dimensions, steps = tables[index]
        ids, count, values = gradients[3 * index : 3 * index + 3]
        if thread and not ids:
            continue
        is_whole_vector = dimensions == 1 and not ids
        if is_whole_vector:
            width, count = count, 1
        rows = Rows(address, stride, width, element_size)
        target = Target(rows, mean, square, is_whole_vector, staging)
        scratch = staging + 4 * padded(width) if ids else 0
        step = simd.int64s(steps)[0] + steps_ahead
        gradient = Matrix(values, 4 * width)
        updates.update(target, rule, step, ids, count, gradient, scratch, thread, threads)
    return -1


class RowUpdates:
    """`preparing.PreparedUpdates`."""

    def __init__(self, trained: Sequence[Trained]) -> None:
        self.shapes = [_with_rows(each.table).shape for each in trained]
        self.tables = np.array([_described(each) for each in trained], np.int64)
        self.counts = [scalar_of(each.steps) for each in trained]
        # A bf16 row is written through fp32, and a whole vector is one row.
        rounded = [table.shape[-1] for table, _, _ in trained if table.itemsize == 2]
        self.least_memory = padded(max(rounded, default=0))

    def run(self, gradients: Sequence[TableGradient], rule: Rule, steps_ahead: int) -> None:
        """Each table takes the step that lies this far beyond its `steps`."""
        fields: list[int] = []
        memory_size, chosen_floats = self.least_memory, 0
        for (rows, width), (ids, values) in zip(self.shapes, gradients, strict=True):
            if ids is None:
                fields += 0, rows, values.data_ptr()
                continue
            count = ids.numel()
            fields += ids.data_ptr(), count, values.data_ptr()
            memory_size = max(memory_size, padded(width) + slots.scratch_size(count, width))
            chosen_floats += count * width
        arguments = self.tables, np.array(fields, np.int64), updates.raw_rule(rule)
        threads = threads_for(ROW_FLOAT_FLOPS * chosen_floats)

        def task(thread: int) -> None:
            memory = np.empty(memory_size, np.float32)
            refused = call(_update_all, None, *arguments, steps_ahead, memory, thread, threads)
            if refused >= 0:
                ids = cast(Tensor, gradients[refused].indices)
                check_indices(ids, self.shapes[refused][0], "row")  # which names the index

        run_tasks(task, threads)

    def __call__(self, gradients: Sequence[TableGradient], rule: Rule) -> None:
        self.run(gradients, rule, steps_ahead=1)
        for count in self.counts:  # only now, since a step that was refused does not count
            count.value += 1


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    of_table = RowUpdates([Trained(table, state, rule.step)])
    indices = None if ids is None else ids[None]
    of_table.run([TableGradient(indices, gradients)], rule, steps_ahead=0)


prepare_updates = RowUpdates
