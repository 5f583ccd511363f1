"""The contract's operations: allocate results, take addresses, and spread the work over threads."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .. import contract
from ..architecture import Architecture
from ..contract import (
    Batch,
    BoundLoss,
    Differentiated,
    Gradients,
    Halves,
    Model,
    Objective,
    Result,
    RowState,
    Rule,
    Seen,
    SortedPairs,
    Table,
    TableGradient,
    Trained,
)
from ..counter import random_bits
from ..tasks import per_thread, run_tasks, share, tasks_for, threads_for
from ..traits import look_up, loss_traits, terms_per_user
from . import fused, losses, ranking, sampling, simd, slots, updates
from .fused import RawInputs, RawOutputs
from .jit import call, kernel
from .losses import SCORES, RawObjective
from .matrix import Matrix, RawRows, address_of, matrix_of, padded, round_up, rows_of, scalar_of
from .rows import RawTable, Sink
from .slots import copy_ids
from .updates import RawRule, Target
from .workspace import new_workspace

# What moving one float of a row, and drawing one negative, cost in matmul FLOPs.
ROW_FLOAT_FLOPS, DRAW_FLOPS = 40, 1000
TASK_FLOPS = 1e10  # about 0.2 s, the longest that Ctrl-C should wait
TASK_USERS = 1024  # whose heaps and halves fit in L2
TASK_SEEN_BITS = 1 << 27
# Of table rows to the batch's indices. A dense gradient has to be zeroed whoever fills it, but a
# large one should not be held from the forward pass until the backward.
MOST_ROWS_PER_INDEX = {"dense": 16, "sparse": 2}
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


def by_address(record: tuple[Any, ...]) -> list[int]:
    """Its fields, with each tensor's address in its place."""
    return [address_of(x) if x is None or isinstance(x, Tensor) else int(x) for x in record]


def raw_table(table: Table) -> RawTable:
    return RawTable(rows_of(table.mlp), rows_of(table.gmf))


def raw_objective(objective: Objective, columns: int) -> RawObjective:
    return RawObjective(
        kind=look_up("loss", losses.KINDS, objective.kind),
        terms_per_user=terms_per_user(objective.kind, columns),
        is_ranking=loss_traits(objective.kind).is_ranking,
        target=address_of(objective.target),
        weight=address_of(objective.weight),
        l2=float(objective.l2),
        temperature=float(objective.temperature),
        scale=float(objective.scale),
        log_probability=address_of(objective.log_probability),
        masks_columns=objective.masks_columns,
    )


def raw_rule(rule: Rule) -> RawRule:
    return RawRule(
        kind=look_up("update rule", updates.KINDS, rule.kind),
        lr=scalar_of(rule.lr).value,
        beta1=float(rule.betas[0]),
        beta2=float(rule.betas[1]),
        eps=float(rule.eps),
        weight_decay=float(rule.weight_decay),
    )


def raw_inputs(user_table: RawTable, item_table: RawTable, head: Tensor, batch: Batch) -> RawInputs:
    return RawInputs(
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


def inputs_of(model: Model, batch: Batch) -> RawInputs:
    return raw_inputs(raw_table(model.user), raw_table(model.item), model.head, batch)


def threads_for_pass(shape: Architecture, inputs: RawInputs, users: int) -> int:
    if shape.batch_norm:  # threads would have to meet at every layer
        return 1
    return threads_for(users * flops_per_positive(shape, inputs.columns, inputs.shared_count))


_workspace_for = per_thread(new_workspace)


def fewest_users(architecture: Architecture, users: int) -> int:
    """In a tile. Under BatchNorm, all of a batch's users must be in one."""
    return max(1, round_up(users, 64)) if architecture.batch_norm else 1


def run_pass(
    shape: Architecture,
    inputs: RawInputs,
    objective: RawObjective,
    users: int,
    outputs: list[RawOutputs],
) -> float:
    """The loss of the fused pass, divided among as many threads as there are `outputs`."""
    threads = len(outputs)
    sums = [0.0] * threads

    def task(thread: int) -> None:
        ws = _workspace_for(shape, inputs.columns, inputs.shared_count, fewest_users(shape, users))
        rows = share(users, thread, threads)
        arguments = ws, inputs, objective, outputs[thread], rows.start, rows.stop
        sums[thread] = call(fused.run, shape.batch_norm, *arguments)

    run_tasks(task, threads)
    return sum(sums)


def empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=CPU)


def holding(value: float) -> Tensor:
    return torch.from_numpy(np.array(value, np.float32))  # cheaper than torch's own factories


def new_statistics(shape: Architecture, *steps: int) -> Tensor | None:
    """Room for `Result.statistics`, or for those of some steps."""
    return empty(*steps, 2, sum(shape.hidden)).zero_() if shape.batch_norm else None


def add_into_first(tensors: list[Tensor]) -> None:
    for other in tensors[1:]:
        tensors[0].numpy()[:] += other.numpy()


def score(model: Model, batch: Batch) -> Result:
    check_batch(batch, model.user.rows, model.item.rows)
    shape, users = model.architecture, batch.users.shape[0]
    inputs = inputs_of(model, batch)
    scores, statistics = empty(*batch.items.shape), new_statistics(shape)
    outputs = RawOutputs(scores=scores.data_ptr(), statistics=address_of(statistics))
    threads = threads_for_pass(shape, inputs, users)
    run_pass(shape, inputs, RawObjective(SCORES), users, [outputs] * threads)
    return Result(scores, statistics)


class Sinks(NamedTuple):
    """Where one thread writes the rows' gradients."""

    users: Sink
    items: Sink
    shared: Sink


def _gradient_pass(
    shape: Architecture, inputs: RawInputs, objective: Objective, users: int, sinks: list[Sinks]
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The loss, its statistics and the head's gradient, on a thread for each of `sinks`."""
    statistics = new_statistics(shape)
    heads = [empty(shape.head_size) for _ in sinks]
    outputs = [
        RawOutputs(0, *of_thread, head.data_ptr(), address_of(statistics), gradients=True)
        for of_thread, head in zip(sinks, heads, strict=True)
    ]
    value = run_pass(shape, inputs, raw_objective(objective, inputs.columns), users, outputs)
    add_into_first(heads)
    return holding(value), statistics, heads[0]


def _by_position(
    shape: Architecture, inputs: RawInputs, objective: Objective, users: int, threads: int
) -> Result:
    """With a gradient row for each index in the batch."""
    pairs, shared = users * inputs.columns, inputs.shared_count
    user_rows, item_rows = empty(users, shape.width), empty(pairs + shared, shape.width)
    # All users add to the shared negatives' rows, so each thread has its own.
    copies = [item_rows[pairs:] if shared else item_rows]
    copies += [empty(shared, shape.width) for _ in range(threads - 1)]
    of_users, of_items = Sink(matrix_of(user_rows)), Sink(matrix_of(item_rows))
    sinks = [Sinks(of_users, of_items, Sink(matrix_of(rows))) for rows in copies]
    value, statistics, head = _gradient_pass(shape, inputs, objective, users, sinks)
    if shared:
        add_into_first(copies)
    return Result(value, statistics, Gradients(user_rows, item_rows, head))


def loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
    check_batch(batch, model.user.rows, model.item.rows)
    shape, users = model.architecture, batch.users.shape[0]
    inputs = inputs_of(model, batch)
    threads = threads_for_pass(shape, inputs, users)
    if gradients:
        return _by_position(shape, inputs, objective, users, threads)
    raw, statistics = raw_objective(objective, inputs.columns), new_statistics(shape)
    terms = None if objective.is_summed else empty(users)
    outputs = [RawOutputs(scores=address_of(terms), statistics=address_of(statistics))] * threads
    total = run_pass(shape, inputs, raw, users, outputs)
    return Result(holding(total) if terms is None else terms, statistics)


@kernel
def _assign(ids: int, count: int, table: int, places: int, distinct_ids: int) -> int:
    return slots.assign(ids, count, table, places, distinct_ids)


class Summing(NamedTuple):
    """Memory for a table's gradient, and how each thread writes to it."""

    gradient: TableGradient
    sinks: list[Sink]
    slots: Tensor  # of each id; kept alive for the sinks


def _densely(ids: Tensor, rows: int, width: int) -> Summing:
    gradient, places = empty(rows, width).zero_(), ids.int().mul_(2).add_(1)
    sink = Sink(matrix_of(gradient), places.data_ptr())
    return Summing(TableGradient(None, gradient), [sink], places)


def _sparsely(ids: Tensor, starts: list[int], width: int) -> Summing:
    """From each of `starts`, a share of the [1, n] ids gets its own rows. It reuses `ids`."""
    count, address = ids.shape[1], ids.data_ptr()
    places, table = torch.empty_like(ids, dtype=torch.int32), empty(slots.table_size(count))
    first_rows, distinct = [], 0
    for start, stop in pairwise([*starts, count]):
        first_rows.append(distinct)
        outputs = places.data_ptr() + 4 * start, address + 8 * distinct
        distinct += _assign(address + 8 * start, stop - start, table.data_ptr(), *outputs)
    rows = empty(distinct, width)
    firsts = [rows.data_ptr() + 4 * width * first for first in first_rows]
    sinks = [Sink(Matrix(first, 4 * width), places.data_ptr()) for first in firsts]
    return Summing(TableGradient(ids.resize_(1, distinct), rows), sinks, places)


def _copied(ids: int, count: int, shared: int = 0, extra: int = 0) -> Tensor:
    """The indices of `count` ids, and then of `extra` shared ones."""
    indices = torch.empty((1, count + extra), dtype=torch.int64, device=CPU)
    copy_ids(indices.data_ptr(), ids, count)
    if extra:
        copy_ids(indices.data_ptr() + 8 * count, shared, extra)
    return indices


def bind_loss(model: Model, dense: bool) -> BoundLoss:
    """On small tables, gradients are summed by id as they are made."""
    shape, tables = model.architecture, (raw_table(model.user), raw_table(model.item))
    rows = model.user.rows, model.item.rows
    fewest_to_sum = sum(rows) / MOST_ROWS_PER_INDEX["dense" if dense else "sparse"]
    if sum(rows) > slots.MOST_PLACES:
        fewest_to_sum = math.inf

    def differentiate(head: Tensor, batch: Batch, objective: Objective) -> Differentiated:
        check_batch(batch, *rows)
        inputs, users = raw_inputs(*tables, head, batch), batch.users.shape[0]
        threads, pairs = threads_for_pass(shape, inputs, users), users * inputs.columns
        user_ids = _copied(inputs.users, users)
        item_ids = _copied(inputs.items, pairs, inputs.shared, inputs.shared_count)
        if users + pairs < fewest_to_sum or (threads > 1 and (dense or inputs.shared_count)):
            value, statistics, gradients = _by_position(shape, inputs, objective, users, threads)
            user_rows, item_rows, of_head = cast(Gradients, gradients)
            user, item = TableGradient(user_ids, user_rows), TableGradient(item_ids, item_rows)
            return Differentiated(value, statistics, user, item, of_head)
        if dense:
            of_users = _densely(user_ids, rows[0], shape.width)
            of_items = _densely(item_ids, rows[1], shape.width)
        else:
            starts = [share(users, thread, threads).start for thread in range(threads)]
            of_users = _sparsely(user_ids, starts, shape.width)
            of_items = _sparsely(item_ids, [inputs.columns * each for each in starts], shape.width)
        sinks = [
            Sinks(user_sink, item_sink, Sink(item_sink.rows, item_sink.slots + 4 * pairs))
            for user_sink, item_sink in zip(of_users.sinks, of_items.sinks, strict=True)
        ]
        value, statistics, of_head = _gradient_pass(shape, inputs, objective, users, sinks)
        return Differentiated(value, statistics, of_users.gradient, of_items.gradient, of_head)

    return differentiate


def sample_shared(pairs: SortedPairs, negatives: int, first_seed: int, count: int) -> Tensor:
    """[count, negatives]: what `reference.sampling.sample_shared` gives for successive seeds."""
    seeds = first_seed + np.arange(count)  # in NumPy, since torch would wake its own threads
    bits = random_bits(seeds, seeds, np.arange(negatives))  # type: ignore[arg-type]
    if pairs.item_mass is None:
        return torch.from_numpy(bits * pairs.num_items >> 32)
    masses = pairs.item_mass.numpy()
    return torch.from_numpy(masses.searchsorted(bits * masses[-1] >> 32, "right") - 1)


def sample(pairs: SortedPairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
    check_indices(positions, len(pairs.users), "pair")
    raw = sampling.RawPairs(*by_address(pairs))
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
            ranking.RawSeen() if seen is None else ranking.RawSeen(*by_address(seen.sliced(rows))),
            scores[rows].numpy(),
            positions[rows].numpy(),
        )

    run_tasks(task, tasks)
    return scores, positions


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
        rows = RawRows(address, stride, width, element_size)
        target = Target(rows, mean, square, is_whole_vector, staging)
        scratch = staging + 4 * padded(width) if ids else 0
        step = simd.int64s(steps)[0] + steps_ahead
        gradient = Matrix(values, 4 * width)
        updates.update(target, rule, step, ids, count, gradient, scratch, thread, threads)
    return -1


class RowUpdates:
    """Optimizer steps from given gradients, on any number of tables in one call."""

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
        arguments = self.tables, np.array(fields, np.int64), raw_rule(rule)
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


bind_updates = RowUpdates
