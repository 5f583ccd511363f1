"""`summing.SummedLoss`: the fused pass, with each gradient row added to the row of its id."""

import torch
from torch import Tensor

from ..contract import Batch, Model, Objective
from ..summing import Differentiated, TableGradient
from . import slots
from .fused import Outputs
from .jit import kernel
from .losses import raw_objective
from .matrix import address_of, matrix_of
from .operations import (
    check_batch,
    empty,
    holding,
    inputs_of,
    new_statistics,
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


def _gradient(ids: Tensor, rows: int, width: int, dense: bool) -> tuple[TableGradient, Tensor]:
    """Memory for a table's gradient, and the slot in it of each of `ids`."""
    if dense:
        return TableGradient(None, empty(rows, width).zero_()), ids.int().mul_(2).add_(1)
    count = ids.shape[0]
    distinct_ids = torch.empty_like(ids)
    places = torch.empty_like(ids, dtype=torch.int32)
    table = empty(slots.table_size(count))
    distinct = _assign(
        ids.data_ptr(), count, table.data_ptr(), places.data_ptr(), distinct_ids.data_ptr()
    )
    return TableGradient(distinct_ids[:distinct], empty(distinct, width)), places


def summed_loss(
    model: Model, batch: Batch, objective: Objective, dense: bool
) -> Differentiated | None:
    shape, users, pairs = model.architecture, batch.users.shape[0], batch.items.numel()
    user_rows, item_rows = model.user.rows, model.item.rows
    most_rows = MOST_ROWS_PER_INDEX["dense" if dense else "sparse"] * (users + pairs)
    if user_rows + item_rows > min(most_rows, slots.MOST_PLACES):
        return None
    inputs = inputs_of(model, batch)
    if threads_for_pass(shape, inputs, users) > 1:  # they would add to the same rows
        return None

    check_batch(batch, user_rows, item_rows)
    user, user_slots = _gradient(batch.users, user_rows, shape.width, dense)
    item, item_slots = _gradient(batch.item_ids, item_rows, shape.width, dense)
    head, statistics = empty(shape.head_size), new_statistics(shape)
    outputs = Outputs(
        user_rows=Sink(matrix_of(user.rows), user_slots.data_ptr()),
        item_rows=Sink(matrix_of(item.rows), item_slots.data_ptr()),
        shared_rows=Sink(matrix_of(item.rows), item_slots.data_ptr() + 4 * pairs),
        head=address_of(head),
        statistics=address_of(statistics),
        gradients=True,
    )
    value = run_pass(shape, inputs, raw_objective(objective, inputs.columns), users, [outputs])
    return Differentiated(holding(value), statistics, user, item, head)
