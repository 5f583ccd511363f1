"""Optimizer steps on touched rows. Equal ids are summed in batch order, so the bits never vary."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..contract import RowState, Rule
from ..counter import GOLDEN
from . import simd
from .elementary import random_bits, row_key
from .matrix import (
    Matrix,
    Rows,
    address_of,
    at,
    clear,
    load_part,
    load_row,
    prefetch_bytes,
    prefetch_row,
    rows_of,
    store_part,
)
from .simd import LANES, Vector, helper, inlined, kernel

SGD, ADAM, ADAGRAD = range(3)
KINDS = {"sgd": SGD, "adam": ADAM, "adagrad": ADAGRAD}
PREFETCH_DISTANCE = 6


class Settings(NamedTuple):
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
    staging: int  # one fp32 row of scratch, through which a bf16 row is written


def settings_of(rule: Rule) -> Settings:
    numbers = map(float, (rule.lr, *rule.betas, rule.eps, rule.weight_decay))
    return Settings(KINDS[rule.kind], *numbers)


def target_of(table: Tensor, state: RowState, staging: Tensor | None) -> Target:
    elementwise = table.dim() == 1
    rows = rows_of(table[None] if elementwise else table)
    mean, square = address_of(state.mean), address_of(state.square)
    return Target(rows, mean, square, elementwise, address_of(staging))


def scratch_size(count: int) -> int:
    """Int32s that `update` needs for this many ids: a hash table, and a list."""
    return (2 << count.bit_length()) + count + 2 * LANES


@helper
def sum_duplicates(
    ids_address: int, count: int, gradients: Matrix, width: int, scratch: int, part: int, parts: int
) -> int:
    """Add each gradient to the first with its id. List those first positions, and count them."""
    bits = 1
    while 1 << bits < 2 * count:
        bits += 1
    ids, owners, slots = simd.int64s(ids_address), simd.int32s(scratch), scratch + 4 * count
    clear(slots, 1 << bits)
    distinct, mask, table = 0, (1 << bits) - 1, simd.int32s(slots)
    for position in range(count):
        index = ids[position]
        if parts > 1 and ((index >> 4) * GOLDEN & 0xFFFFFFFF) * parts >> 32 != part:
            continue  # neighbours stay with one thread, since their state shares cache lines
        slot = (index + (index >> bits) * GOLDEN) & mask
        while table[slot] and ids[table[slot] - 1] != index:
            slot = (slot + 1) & mask
        if table[slot]:
            for column in range(0, width, LANES):
                first, rest = at(gradients, table[slot] - 1, column), width - column
                value = load_part(first, rest) + load_part(at(gradients, position, column), rest)
                store_part(first, rest, value)
        else:
            table[slot], owners[distinct] = position + 1, position
            distinct += 1
    return distinct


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


@inlined
def moving_average(address: int, count: int, value: Vector, share: float) -> Vector:
    average = load_part(address, count)
    average += share * (value - average)
    store_part(address, count, average)
    return average


@helper
def update_owned(
    target: Target, rule: Settings, step: int, ids: int, owners: int, count: int, gradients: Matrix
) -> None:
    """Update the `count` rows listed at `owners`; without `ids`, the first `count` in order."""
    table, width = target.table, target.table.width
    lr, eps, decay = np.float32(rule.lr), np.float32(rule.eps), np.float32(rule.weight_decay)
    share1, share2 = np.float32(1 - rule.beta1), np.float32(1 - rule.beta2)
    if rule.kind == ADAM:
        correction = math.sqrt(1 - rule.beta2 ** float(step))
        lr = np.float32(rule.lr * correction / (1 - rule.beta1 ** float(step)))
        eps = eps if ids else np.float32(rule.eps * correction)
    row_wise = rule.kind == ADAGRAD and not target.elementwise
    for turn in range(count):
        position = simd.int32s(owners)[turn] if ids else turn
        row = simd.int64s(ids)[position] if ids else turn
        if ids and turn + PREFETCH_DISTANCE < count:
            coming = simd.int64s(ids)[simd.int32s(owners)[turn + PREFETCH_DISTANCE]]
            prefetch_row(table, coming)
            if rule.kind == ADAM:
                prefetch_bytes(target.mean + 4 * coming * width, 4 * width)
                prefetch_bytes(target.square + 4 * coming * width, 4 * width)
            elif row_wise:
                simd.prefetch(target.square + 4 * coming)

        rate = lr
        if row_wise:
            squares = simd.splat(0)
            for column in range(0, width, LANES):
                gradient = load_part(at(gradients, position, column), width - column)
                gradient += decay * load_row(table, row, column)
                squares += gradient * gradient
            simd.floats(target.square)[row] += simd.total(squares) / np.float32(width)
            rate = lr / (np.sqrt(simd.floats(target.square)[row]) + eps)
        out = target.staging if table.element_size == 2 else table.address + row * table.stride
        for column in range(0, width, LANES):
            rest, offset = width - column, 4 * (row * width + column)
            value = load_row(table, row, column)
            change = load_part(at(gradients, position, column), rest) + decay * value
            if rule.kind == ADAM:
                square = moving_average(target.square + offset, rest, change * change, share2)
                change = moving_average(target.mean + offset, rest, change, share1)
                change /= simd.sqrt(square) + eps
            elif rule.kind == ADAGRAD and target.elementwise:
                square = load_part(target.square + offset, rest) + change * change
                store_part(target.square + offset, rest, square)
                change /= simd.sqrt(square) + eps
            store_part(out + 4 * column, rest, value - rate * change)
        if table.element_size == 2:
            round_to_bf16(target, row, out, step)


@kernel
def update(
    target: Target,
    rule: Settings,
    step: int,
    ids: int,
    count: int,
    gradients: Matrix,
    scratch: int,
    part: int,
    parts: int,
) -> None:
    """One thread's share of a step."""
    flags = simd.flush_denormals(simd.FLUSH)
    if ids:
        count = sum_duplicates(ids, count, gradients, target.table.width, scratch, part, parts)
    update_owned(target, rule, step, ids, scratch, count, gradients)
    simd.flush_denormals(flags)
