"""Optimizer steps on touched rows. Equal ids are summed in batch order, so the bits never vary."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..contract import RowState
from . import simd
from .elementary import random_bits, row_key, sqrt
from .jit import helper, inlined
from .matrix import (
    Matrix,
    RawRows,
    address_of,
    at,
    load_part,
    prefetch_bytes,
    prefetch_row,
    read_row,
    rows_of,
    store_part,
)
from .simd import LANES, Vector, single
from .slots import sum_duplicates

SGD, ADAM, ADAGRAD = range(3)
KINDS = {"sgd": SGD, "adam": ADAM, "adagrad": ADAGRAD}
PREFETCH_BYTES = 6144  # of rows and their state that are on their way, which L1 can hold


class RawRule(NamedTuple):
    """A `Rule`, less its step."""

    kind: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Target(NamedTuple):
    """A table with its optimizer state. A 1-D table is one row, with an accumulator per element."""

    table: RawRows
    mean: int
    square: int
    elementwise: bool
    staging: int  # a padded fp32 row of scratch, through which a bf16 row is written


def target_of(table: Tensor, state: RowState, staging: int) -> Target:
    elementwise = table.ndim == 1
    if elementwise:
        rows = RawRows(table.data_ptr(), 0, table.shape[0], table.itemsize)
    else:
        rows = rows_of(table)
    mean, square = address_of(state.mean), address_of(state.square)
    return Target(rows, mean, square, elementwise, staging)


@helper
def round_to_bf16(target: Target, row: int, values: int, step: int) -> None:
    table = target.table
    out, key = simd.uint16s(table.address + row * table.stride), row_key(step, row)
    for column in range(table.width):
        bits = (
            random_bits(row_key(step, column), 0)
            if target.elementwise
            else random_bits(key, column)
        )
        out[column] = (simd.int32s(values)[column] + (bits >> 16)) >> 16


class RowAndGradient(NamedTuple):
    values: int
    gradient: int
    width: int


class Step(NamedTuple):
    """`RawRule` in fp32, with Adam's bias correction folded in."""

    lr: float
    eps: float
    weight_decay: float
    mean_share: float
    square_share: float


@inlined
def step_of(rule: RawRule, step: int, sparse: bool) -> Step:
    lr, eps = rule.lr, rule.eps
    if rule.kind == ADAM:
        correction = math.sqrt(1 - rule.beta2 ** float(step))
        lr = lr * correction / (1 - rule.beta1 ** float(step))
        eps = eps if sparse else eps * correction
    return Step(
        single(lr),
        single(eps),
        single(rule.weight_decay),
        single(1 - rule.beta1),
        single(1 - rule.beta2),
    )


@inlined
def value_and_gradient(row: RowAndGradient, column: int, rule: Step) -> tuple[Vector, Vector]:
    value = load_part(row.values + 4 * column, row.width - column)
    gradient = load_part(row.gradient + 4 * column, row.width - column)
    return value, gradient + rule.weight_decay * value


@inlined
def moving_average(address: int, count: int, value: Vector, share: float) -> Vector:
    average = load_part(address, count)
    average += share * (value - average)
    store_part(address, count, average)
    return average


@inlined
def adam(row: RowAndGradient, mean: int, square: int, rule: Step) -> None:
    for column in range(0, row.width, LANES):
        rest, offset = row.width - column, 4 * column
        value, gradient = value_and_gradient(row, column, rule)
        first = moving_average(mean + offset, rest, gradient, rule.mean_share)
        second = moving_average(square + offset, rest, gradient * gradient, rule.square_share)
        store_part(row.values + offset, rest, value - rule.lr * first / (sqrt(second) + rule.eps))


@inlined
def elementwise_adagrad(row: RowAndGradient, square: int, rule: Step) -> None:
    for column in range(0, row.width, LANES):
        rest, offset = row.width - column, 4 * column
        value, gradient = value_and_gradient(row, column, rule)
        total = load_part(square + offset, rest) + gradient * gradient
        store_part(square + offset, rest, total)
        store_part(row.values + offset, rest, value - rule.lr * gradient / (sqrt(total) + rule.eps))


@inlined
def add_mean_square(row: RowAndGradient, square: int, rule: Step) -> None:
    squares = simd.splat(0)
    for column in range(0, row.width, LANES):
        gradient = value_and_gradient(row, column, rule)[1]
        squares += gradient * gradient
    simd.floats(square)[0] += simd.total(squares) * single(1 / row.width)


@inlined
def descend(row: RowAndGradient, rate: float, rule: Step) -> None:
    for column in range(0, row.width, LANES):
        value, gradient = value_and_gradient(row, column, rule)
        store_part(row.values + 4 * column, row.width - column, value - rate * gradient)


@inlined
def prefetch(target: Target, kind: int, index: int) -> None:
    size = 4 * target.table.width
    prefetch_row(target.table, index, to_write=True)
    if kind == ADAM:
        prefetch_bytes(target.mean + index * size, size, to_write=True)
        prefetch_bytes(target.square + index * size, size, to_write=True)
    elif kind == ADAGRAD:
        simd.prefetch(target.square + 4 * index)


@helper
def update_owned(
    target: Target, raw: RawRule, step: int, ids: int, sums: int, count: int, gradients: Matrix
) -> None:
    """Update `count` distinct rows: `ids`, or 0, 1, 2, ... Any `sums` point to their gradients."""
    table = target.table
    kind = raw.kind
    rule = step_of(raw, step, ids != 0)
    row_bytes = max(table.width, 1) * (12 if kind == ADAM else 4)
    distance = min(max(PREFETCH_BYTES // row_bytes, 2), 16)
    for turn in range(-distance, count):
        ahead = turn + distance
        if ids and ahead < count:
            prefetch(target, kind, simd.int64s(ids)[ahead])
            if sums:
                prefetch_bytes(simd.int64s(sums)[ahead], 4 * table.width)
        if turn < 0:
            continue
        index = simd.int64s(ids)[turn] if ids else turn
        values = table.address + index * table.stride
        if table.element_size == 2:
            values = target.staging
            read_row(values, table, index)
        gradient = simd.int64s(sums)[turn] if sums else at(gradients, turn, 0)
        row = RowAndGradient(values, gradient, table.width)
        offset = 4 * index * table.width
        if kind == ADAM:
            adam(row, target.mean + offset, target.square + offset, rule)
        elif kind == SGD:
            descend(row, rule.lr, rule)
        elif kind == ADAGRAD and target.elementwise:
            elementwise_adagrad(row, target.square, rule)
        elif kind == ADAGRAD:
            add_mean_square(row, target.square + 4 * index, rule)
            root = np.sqrt(simd.floats(target.square)[index])
            descend(row, rule.lr / (root + rule.eps), rule)
        else:
            raise ValueError("the CPU kernels have no formula for this update rule")
        if table.element_size == 2:
            round_to_bf16(target, index, row.values, step)


@helper
def update(
    target: Target,
    rule: RawRule,
    step: int,
    ids: int,
    count: int,
    gradients: Matrix,
    scratch: int,
    thread: int,
    threads: int,
) -> None:
    """One thread's share of a step. Without `scratch`, the ids are known to be distinct."""
    flags = simd.flush_denormals(simd.FLUSH)
    sums = 0
    if scratch:
        width = target.table.width
        ids, sums, count = sum_duplicates(ids, count, gradients, width, scratch, thread, threads)
    update_owned(target, rule, step, ids, sums, count, gradients)
    simd.flush_denormals(flags)
