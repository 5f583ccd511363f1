"""An id's finished row from its own and its tags' rows, and the transpose of that."""

from typing import NamedTuple

import numpy as np

from ..contract import FIRST_TAG_UNIT, Learner, TableTags
from ..counter import drop_threshold
from . import simd, slots, updates
from .elementary import random_bits, row_key
from .jit import helper, inlined
from .matrix import Matrix, RawRows, at, load_part, prefetch_row, rows_of, store_part
from .simd import LANES, int64, single
from .slots import Summed
from .updates import RawRule, Target

GROUP_FLOATS = 1 << 15  # of summed gradients, which are used while they are still in the cache
AHEAD = 4  # ids whose own rows are on their way


class RawTags(NamedTuple):
    """`TableTags`, by address. A table without any has no offsets."""

    finished: RawRows = RawRows(0, 0, 0, 4)
    offsets: int = 0
    rows: int = 0
    unit: int = 0
    threshold: int = 0


class Share(NamedTuple):
    """One thread's part of one step."""

    step: int
    seed: int
    thread: int
    threads: int


class StepTags(NamedTuple):
    sides: tuple[RawTags, RawTags]  # the users' and the items'
    sums: np.ndarray  # [workers, rows, width]: scratch for summed gradients


def _raw_tags(side: int, tags: TableTags | None) -> RawTags:
    if tags is None:
        return RawTags()
    addresses = tags.offsets.data_ptr(), tags.rows.data_ptr()
    unit, threshold = FIRST_TAG_UNIT + side, drop_threshold(tags.dropout)
    return RawTags(rows_of(tags.finished), *addresses, unit, threshold)


def step_tags(learner: Learner, workers: int) -> StepTags | None:
    if not any(learner.tags):
        return None
    width, (user, item) = learner.architecture.width, learner.tags
    sums = np.empty((workers, max(1, GROUP_FLOATS // width), width), np.float32)
    return StepTags((_raw_tags(0, user), _raw_tags(1, item)), sums)


@inlined
def _tags_of(tags: RawTags, index: int, seed: int) -> tuple[int, int, bool]:
    """Where the id's tags start and stop, and whether its own row counts in this step."""
    start, stop = simd.int64s(tags.offsets)[index], simd.int64s(tags.offsets)[index + 1]
    is_kept = random_bits(row_key(seed, index), tags.unit) >> 8 >= tags.threshold
    return start, stop, is_kept or start == stop


@inlined
def _entry(tags: RawTags, index: int, entry: int, start: int, stop: int) -> tuple[int, float]:
    """A row and its weight. The entry before `start` stands for the id's own row."""
    if entry < start:
        return index, single(1)
    return int64(simd.int32s(tags.rows)[entry]), single(1 / (stop - start))


@inlined
def _add_row(out: int, table: RawRows, row: int, weight: float, adds: bool) -> None:
    """Write a multiple of a table's row to fp32 memory, or add it."""
    source = table.address + row * table.stride
    for column in range(0, table.width, LANES):
        target, rest = out + 4 * column, table.width - column
        if table.element_size == 4:
            value = weight * load_part(source + 4 * column, rest)
        else:
            value = weight * simd.load_first_bf16(source + 2 * column, rest)
        store_part(target, rest, value + load_part(target, rest) if adds else value)


@helper
def _numbered(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, written over `rows`, and the slot that `slots.assign` gives each."""
    count = len(rows)
    scratch = np.empty(count + slots.table_size(count), np.int32)  # the slots come first
    address, places = int64(rows.ctypes.data), int64(scratch.ctypes.data)
    distinct = slots.assign(address, count, places + 4 * count, places, address)
    return rows[:distinct], scratch[:count]


@helper
def finish_rows(tags: RawTags, target: Target, ids: int, count: int, share: Share) -> None:
    """Write this share of the finished rows of these ids."""
    listed = np.empty(count, np.int64)
    used = int64(0)
    for place in range(count):
        listed[used] = index = simd.int64s(ids)[place]
        used += 1 if slots.owner_of(index, share.threads) == share.thread else 0
    mine = _numbered(listed[:used])[0]
    table, finished = target.table, tags.finished
    is_bf16 = finished.element_size == 2
    for place, index in enumerate(mine):
        if place + AHEAD < len(mine):
            prefetch_row(table, mine[place + AHEAD])
        start, stop, is_kept = _tags_of(tags, index, share.seed)
        out = target.staging if is_bf16 else finished.address + index * finished.stride
        first = start - 1 if is_kept else start
        for entry in range(first, stop):
            row, weight = _entry(tags, index, entry, start, stop)
            _add_row(out, table, row, weight, entry > first)
        if is_bf16:
            updates.round_to_bf16(Target(finished, 0, 0, False, 0), index, out, share.step)


@helper
def _entries(
    tags: RawTags, ids: int, count: int, share: Share
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For this share of the rows behind each id: the row, the id's place, and the weight."""
    most = 0
    for place in range(count):
        index = simd.int64s(ids)[place]
        if index >= 0:  # a negative id marks an unused place
            most += 1 + simd.int64s(tags.offsets)[index + 1] - simd.int64s(tags.offsets)[index]
    rows, places = np.empty(most, np.int64), np.empty(most, np.int64)
    weights = np.empty(most, np.float32)
    used = int64(0)
    for place in range(count):
        index = simd.int64s(ids)[place]
        if index < 0:
            continue
        start, stop, is_kept = _tags_of(tags, index, share.seed)
        for entry in range(start - 1 if is_kept else start, stop):
            row, weight = _entry(tags, index, entry, start, stop)
            rows[used], places[used], weights[used] = row, place, weight
            used += 1 if slots.owner_of(row, share.threads) == share.thread else 0
    return rows[:used], places, weights


@helper
def spread_and_update(
    tags: RawTags,
    target: Target,
    rule: RawRule,
    summed: Summed,
    count: int,
    sums: np.ndarray,
    share: Share,
) -> None:
    """Update this share of the rows behind `summed`, as many at a time as `sums` holds."""
    flags = simd.flush_denormals(simd.FLUSH)
    rows, places, weights = _entries(tags, summed.ids, count, share)
    rows, row_slots = _numbered(rows)
    last = np.full(len(rows), -1, np.int32)  # with `earlier`, a chain of each row's entries
    earlier = np.empty(len(row_slots), np.int32)
    for entry, slot in enumerate(row_slots):
        earlier[entry] = last[slot >> 1]
        last[slot >> 1] = entry

    gradients = RawRows(summed.rows.address, summed.rows.stride, target.table.width, int64(4))
    group = Matrix(int64(sums.ctypes.data), sums.strides[0])
    for first in range(0, len(rows), len(sums)):
        size = min(len(sums), len(rows) - first)
        for member in range(size):
            out = at(group, member, 0)
            entry = newest = last[first + member]
            while entry >= 0:
                _add_row(out, gradients, places[entry], weights[entry], entry != newest)
                entry = earlier[entry]
        ids = int64(rows.ctypes.data) + 8 * first
        updates.update_owned(target, rule, share.step, ids, int64(0), size, group)
    simd.flush_denormals(flags)
