"""Optimizer steps from given gradients, on any number of tables in one call."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor

from ..contract import RowState, Rule
from ..preparing import Trained
from ..summing import TableGradient
from ..tasks import run_tasks
from . import simd, slots, updates
from .jit import call, kernel
from .matrix import Matrix, Rows, address_of, padded, rows_of, scalar_of
from .operations import ROW_FLOAT_FLOPS, check_indices
from .threads import threads_for
from .updates import RawRule, Target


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
