"""Optimizer steps on touched rows. Equal ids are summed in batch order, so the bits never vary."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..contract import RowState, Rule
from . import simd
from .elementary import random_bits, row_key, sqrt
from .jit import helper, inlined, kernel
from .matrix import (
    Matrix,
    Rows,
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
PREFETCH_DISTANCE = 6


class RuleNumbers(NamedTuple):
    """A `Rule`, less its step."""

    kind: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Target(NamedTuple):
    """A table with its optimizer state. A 1-D table is one row, with an accumulator per element."""

    table: Rows
    mean: int
    square: int
    elementwise: bool
    staging: int  # a padded fp32 row of scratch, through which a bf16 row is written


def numbers_of(rule: Rule) -> RuleNumbers:
    numbers = map(float, (rule.lr.item(), *rule.betas, rule.eps, rule.weight_decay))
    return RuleNumbers(KINDS[rule.kind], *numbers)


def target_of(table: Tensor, state: RowState, staging: int) -> Target:
    elementwise = table.dim() == 1
    rows = rows_of(table[None] if elementwise else table)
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


class Row(NamedTuple):
    values: int
    gradient: int
    width: int


class Step(NamedTuple):
    """`RuleNumbers` in fp32, with Adam's bias correction folded in."""

    lr: float
    eps: float
    weight_decay: float
    share1: float
    share2: float


@inlined
def step_of(s: RuleNumbers, step: int, sparse: bool) -> Step:
    lr, eps = s.lr, s.eps
    if s.kind == ADAM:
        correction = math.sqrt(1 - s.beta2 ** float(step))
        lr = lr * correction / (1 - s.beta1 ** float(step))
        eps = eps if sparse else eps * correction
    return Step(
        single(lr), single(eps), single(s.weight_decay), single(1 - s.beta1), single(1 - s.beta2)
    )


@inlined
def value_and_gradient(row: Row, column: int, rule: Step) -> tuple[Vector, Vector]:
    value = load_part(row.values + 4 * column, row.width - column)
    return value, load_part(
        row.gradient + 4 * column, row.width - column
    ) + rule.weight_decay * value


@inlined
def moving_average(address: int, count: int, value: Vector, share: float) -> Vector:
    average = load_part(address, count)
    average += share * (value - average)
    store_part(address, count, average)
    return average


@inlined
def adam(row: Row, mean: int, square: int, rule: Step) -> None:
    for column in range(0, row.width, LANES):
        rest, offset = row.width - column, 4 * column
        value, gradient = value_and_gradient(row, column, rule)
        first = moving_average(mean + offset, rest, gradient, rule.share1)
        second = moving_average(square + offset, rest, gradient * gradient, rule.share2)
        store_part(row.values + offset, rest, value - rule.lr * first / (sqrt(second) + rule.eps))


@inlined
def elementwise_adagrad(row: Row, square: int, rule: Step) -> None:
    for column in range(0, row.width, LANES):
        rest, offset = row.width - column, 4 * column
        value, gradient = value_and_gradient(row, column, rule)
        total = load_part(square + offset, rest) + gradient * gradient
        store_part(square + offset, rest, total)
        store_part(row.values + offset, rest, value - rule.lr * gradient / (sqrt(total) + rule.eps))


@inlined
def row_wise_rate(row: Row, square: int, rule: Step) -> float:
    squares = simd.splat(0)
    for column in range(0, row.width, LANES):
        gradient = value_and_gradient(row, column, rule)[1]
        squares += gradient * gradient
    simd.floats(square)[0] += simd.total(squares) / np.float32(row.width)
    return rule.lr / (np.sqrt(simd.floats(square)[0]) + rule.eps)


@inlined
def descend(row: Row, rate: float, rule: Step) -> None:
    for column in range(0, row.width, LANES):
        value, gradient = value_and_gradient(row, column, rule)
        store_part(row.values + 4 * column, row.width - column, value - rate * gradient)


@inlined
def prefetch(target: Target, kind: int, index: int) -> None:
    size = 4 * target.table.width
    prefetch_row(target.table, index)
    if kind == ADAM:
        prefetch_bytes(target.mean + index * size, size)
        prefetch_bytes(target.square + index * size, size)
    elif kind == ADAGRAD:
        simd.prefetch(target.square + 4 * index)


@helper
def update_owned(
    target: Target,
    numbers: RuleNumbers,
    step: int,
    ids: int,
    sums: int,
    count: int,
    gradients: Matrix,
) -> None:
    """Update `count` distinct rows: `ids`, or 0, 1, 2, ... Any `sums` point to their gradients."""
    table, kind, rule = target.table, numbers.kind, step_of(numbers, step, ids != 0)
    is_bf16 = table.element_size == 2
    for turn in range(-PREFETCH_DISTANCE, count):
        ahead = turn + PREFETCH_DISTANCE
        if ids and ahead < count:
            prefetch(target, kind, simd.int64s(ids)[ahead])
        if turn < 0:
            continue
        index = simd.int64s(ids)[turn] if ids else turn
        gradient = simd.int64s(sums)[turn] if sums else at(gradients, turn, 0)
        if is_bf16:
            read_row(target.staging, table, index)
        values = target.staging if is_bf16 else table.address + index * table.stride
        row, offset = Row(values, gradient, table.width), 4 * index * table.width
        if kind == ADAM:
            adam(row, target.mean + offset, target.square + offset, rule)
        elif kind == SGD:
            descend(row, rule.lr, rule)
        elif target.elementwise:
            elementwise_adagrad(row, target.square, rule)
        else:
            descend(row, row_wise_rate(row, target.square + 4 * index, rule), rule)
        if is_bf16:
            round_to_bf16(target, index, values, step)


@kernel
def update(
    target: Target,
    rule: RuleNumbers,
    step: int,
    ids: int,
    count: int,
    gradients: Matrix,
    scratch: int,
    part: int,
    parts: int,
) -> None:
    """One thread's share of a step. Without `scratch`, the ids are known to be distinct."""
    flags = simd.flush_denormals(simd.FLUSH)
    sums = 0
    if scratch:
        width = target.table.width
        ids, sums, count = sum_duplicates(ids, count, gradients, width, scratch, part, parts)
    update_owned(target, rule, step, ids, sums, count, gradients)
    simd.flush_denormals(flags)
