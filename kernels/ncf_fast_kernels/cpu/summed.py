"""`summing.PreparedLoss`: the fused pass, which on small tables sums gradients by id."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Batch, Model, Objective
from ..summing import Differentiated, TableGradient
from . import slots
from .copies import copy_ids
from .fused import Outputs, raw_table
from .jit import kernel
from .losses import raw_objective
from .matrix import Matrix, address_of, matrix_of
from .operations import (
    CPU,
    add_into_first,
    check_batch,
    empty,
    holding,
    new_statistics,
    raw_inputs,
    run_pass,
    threads_for_pass,
)
from .rows import Sink
from .threads import share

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
