"""`summing.PreparedLoss`: the fused pass on one thread. On small tables it sums gradients by id."""

import math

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
    check_batch,
    empty,
    holding,
    new_statistics,
    raw_inputs,
    run_pass,
    threads_for_pass,
)
from .rows import Sink

# Of table rows to the batch's indices. A dense gradient has to be zeroed whoever fills it, but a
# large one should not be held from the forward pass until the backward.
MOST_ROWS_PER_INDEX = {"dense": 16, "sparse": 2}


@kernel
def _assign(ids: int, count: int, table: int, places: int, distinct_ids: int) -> int:
    return slots.assign(ids, count, table, places, distinct_ids)


def _new_indices(count: int) -> Tensor:
    return torch.empty((1, count), dtype=torch.int64, device=CPU)


def _summed(ids: Tensor, rows: int, width: int, dense: bool) -> tuple[TableGradient, Tensor]:
    """Memory for a table's gradient, and the slot in it of each of `ids`."""
    if dense:
        return TableGradient(None, empty(rows, width).zero_()), ids.int().mul_(2).add_(1)
    count = ids.shape[0]
    indices = _new_indices(count)
    places = torch.empty_like(ids, dtype=torch.int32)
    table = empty(slots.table_size(count))
    distinct = _assign(
        ids.data_ptr(), count, table.data_ptr(), places.data_ptr(), indices.data_ptr()
    )
    return TableGradient(indices.resize_(1, distinct), empty(distinct, width)), places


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
        if threads_for_pass(shape, inputs, users) > 1:  # they would add to the same rows
            return None
        check_batch(batch, *self.rows)
        if users + pairs >= self.fewest_to_sum:
            user, user_slots = _summed(batch.users, self.rows[0], width, self.dense)
            item, item_slots = _summed(batch.item_ids, self.rows[1], width, self.dense)
            user_rows = Sink(matrix_of(user.rows), user_slots.data_ptr())
            item_rows = Sink(matrix_of(item.rows), item_slots.data_ptr())
            shared_rows = Sink(item_rows.rows, item_rows.slots + 4 * pairs)
        else:
            user = _listed(width, inputs.users, users)
            item = _listed(width, inputs.items, pairs, inputs.shared, inputs.shared_count)
            user_rows, item_rows = Sink(matrix_of(user.rows)), Sink(matrix_of(item.rows))
            shared_rows = Sink(Matrix(item_rows.rows.address + 4 * width * pairs, 4 * width))
        of_head, statistics = empty(shape.head_size), new_statistics(shape)
        sinks = user_rows, item_rows, shared_rows
        outputs = Outputs(0, *sinks, of_head.data_ptr(), address_of(statistics), gradients=True)
        value = run_pass(shape, inputs, raw_objective(objective, columns), users, [outputs])
        return Differentiated(holding(value), statistics, user, item, of_head)


prepare_loss = TablesLoss
