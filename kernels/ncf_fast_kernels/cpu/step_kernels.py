"""The compiled halves of a training step: its gradients, and then its updates.

Unlike `loss`, a step sums the gradients of equal ids as it makes them, so what it writes follows
the distinct rows and stays in the cache however many negatives there are.
"""

from typing import Any, NamedTuple

import numpy as np

from . import simd, slots, threads, updates
from .fused import RawInputs, RawOutputs
from .jit import call_code, helper, inlined, kernel
from .losses import RawObjective
from .matrix import Matrix, RawRows, at, corner, start_of
from .rows import Sink
from .simd import int64
from .slots import Summed, copy_ids
from .tags import Share, StepTags, finish_rows, spread_and_update
from .updates import RawRule, Target
from .workspace import Workspace

FINISH_ROWS, DIFFERENTIATE, UPDATE = range(3)  # a step's phases; the first is only for tags


class Buffers(NamedTuple):
    """What one step writes, and the next writes over."""

    users: Summed
    items: Summed  # a share's range ends with its own copy of the shared negatives
    head_gradients: Matrix  # a row for each share
    scratch: Matrix  # a row for each thread


class Targets(NamedTuple):
    """What a step updates, with one worker's own `staging`."""

    user: Target
    item: Target
    head: Target


class Steps(NamedTuple):
    inputs: RawInputs
    shared_stride: int  # bytes from one step's shared negatives to the next's
    statistics: Matrix  # a row for each step
    objective: RawObjective
    positives: int
    batch_size: int
    first_step: int  # the address of its number
    threads: int
    shares: int  # of each phase: a multiple of the threads
    by_user: bool  # a share has all of a user's positives, and updates that user at once
    rule: RawRule
    head_rule: RawRule
    buffers: Buffers
    fused_pass: int  # the `code_of` `fused.run`, which is so compiled once for all its callers


@inlined
def step_at(steps: Steps, number: int) -> int:
    """The optimizer's count for this one of the call's steps."""
    return simd.int64s(steps.first_step)[0] + number


@helper
def _sum_by_id(summed: Summed, start: int, stop: int, scratch: int) -> tuple[Matrix, int]:
    """Give a slot to each id listed from `start` up to `stop`. Return their rows, and how many."""
    ids = summed.ids + 8 * start
    distinct = slots.assign(ids, stop - start, scratch, summed.slots + 4 * start, ids)
    for unused in range(distinct, stop - start):
        simd.int64s(ids)[unused] = -1
    return corner(summed.rows, start, 0), distinct


@helper
def _mean_objective(whole: RawObjective, first: int, positives: int) -> RawObjective:
    """The objective of the step whose positives start at row `first`."""
    offset = 4 * first * whole.terms_per_user
    return RawObjective(
        kind=whole.kind,
        terms_per_user=whole.terms_per_user,
        is_ranking=whole.is_ranking,
        target=whole.target + offset if whole.target else 0,
        weight=whole.weight + offset if whole.weight else 0,
        l2=whole.l2,
        temperature=whole.temperature,
        scale=whole.scale / (positives * whole.terms_per_user),
        log_probability=whole.log_probability,
        masks_columns=whole.masks_columns,
    )


@helper
def _start_of_part(steps: Steps, users: int, positives: int, part: int) -> int:
    """Where one of the batch's equal parts starts, or under `by_user` the next user after that."""
    start, ids = positives * part // steps.shares, simd.int64s(users)
    while steps.by_user and 0 < start < positives and ids[start] == ids[start - 1]:
        start += 1
    return start


@helper
def differentiate(
    ws: Workspace, steps: Steps, targets: Targets, number: int, share: int, worker: int
) -> tuple[float, int, int]:
    """One share of a step: its loss x positives, and the distinct users and items yet to update."""
    whole, buffers = steps.inputs, steps.buffers
    first = number * steps.batch_size
    positives = min(steps.batch_size, steps.positives - first)
    columns, shared = whole.columns, whole.shared_count
    inputs = RawInputs(
        user_table=whole.user_table,
        item_table=whole.item_table,
        head=whole.head,
        users=whole.users + 8 * first,
        items=whole.items + 8 * first * columns,
        columns=columns,
        shared=whole.shared + number * steps.shared_stride,
        shared_count=shared,
        seed=whole.seed + step_at(steps, number),
    )

    # A thread's own shares lie side by side, so that it meets the same users in every step.
    part = share % steps.threads * (steps.shares // steps.threads) + share // steps.threads
    start = _start_of_part(steps, inputs.users, positives, part)
    stop = _start_of_part(steps, inputs.users, positives, part + 1)
    skipped = part * shared  # the copies of the parts before this one
    first_item, first_shared = start * columns + skipped, stop * columns + skipped
    scratch = at(buffers.scratch, worker, 0)
    copy_ids(buffers.users.ids + 8 * start, inputs.users + 8 * start, stop - start)
    user_rows, users = _sum_by_id(buffers.users, start, stop, scratch)
    own_items = inputs.items + 8 * start * columns
    copy_ids(buffers.items.ids + 8 * first_item, own_items, first_shared - first_item)
    copy_ids(buffers.items.ids + 8 * first_shared, inputs.shared, shared)
    item_rows, items = _sum_by_id(buffers.items, first_item, first_shared + shared, scratch)

    if steps.by_user:  # the same memory for every share, which so stays in the cache
        user_rows = Matrix(scratch, user_rows.stride)
    outputs = RawOutputs(
        scores=0,
        user_rows=Sink(user_rows, buffers.users.slots),
        item_rows=Sink(item_rows, buffers.items.slots + 4 * skipped),
        shared_rows=Sink(item_rows, buffers.items.slots + 4 * first_shared),
        head=at(buffers.head_gradients, share, 0),
        statistics=at(steps.statistics, number, 0),
        gradients=True,
    )
    objective = _mean_objective(steps.objective, first, positives)
    arguments = ws, inputs, objective, outputs, start, stop
    loss = positives * call_code(steps.fused_pass, arguments)  # type: ignore[call-arg]
    if steps.by_user:
        ids, null, step = buffers.users.ids + 8 * start, int64(0), step_at(steps, number)
        updates.update(targets.user, steps.rule, step, ids, users, user_rows, null, null, int64(1))
        users = 0
    return loss, users, items


@helper
def _part_of(head: Target, start: int, stop: int) -> Target:
    weights = RawRows(head.table.address + 4 * start, head.table.stride, stop - start, 4)
    return Target(weights, head.mean + 4 * start, head.square + 4 * start, head.elementwise, 0)


@helper
def listed_rows(steps: Steps, number: int) -> tuple[int, int]:
    """Of users and of items, in a step of several shares. Unused rows lie between the shares'."""
    users = min(steps.batch_size, steps.positives - number * steps.batch_size)
    items = users * steps.inputs.columns + steps.shares * steps.inputs.shared_count
    return (0 if steps.by_user else users), items


@helper
def update(
    steps: Steps, targets: Targets, number: int, part: int, worker: int, users: int, items: int
) -> None:
    """Update from this many rows of summed gradients, in one of as many parts as there are threads.

    There are no more, because each part looks at every id.
    """
    buffers, threads = steps.buffers, steps.threads
    step = step_at(steps, number)
    start = targets.head.table.width * part // threads
    stop = targets.head.table.width * (part + 1) // threads
    gradients = Matrix(at(buffers.head_gradients, 0, start), 0)
    for other in range(1, steps.shares):
        theirs = simd.floats(at(buffers.head_gradients, other, start))
        for index in range(stop - start):
            simd.floats(gradients.address)[index] += theirs[index]

    # One share has summed all equal ids already. Several have each summed only their own.
    scratch = at(buffers.scratch, worker, 0) if steps.shares > 1 else int64(0)
    null, one_row = int64(0), int64(1)  # as literals, they would give the tuple two types
    parts: Any = (
        (targets.user, steps.rule, buffers.users.ids, users, buffers.users.rows, scratch),
        (targets.item, steps.rule, buffers.items.ids, items, buffers.items.rows, scratch),
        (_part_of(targets.head, start, stop), steps.head_rule, null, one_row, gradients, null),
    )
    for target, rule, ids, count, rows, space in parts:
        updates.update(target, rule, step, ids, count, rows, space, part, threads)


@helper
def _share_of(steps: Steps, number: int, share: int) -> Share:
    step = step_at(steps, number)
    return Share(step, steps.inputs.seed + step, share, steps.threads)


@helper
def _finish_rows(steps: Steps, tags: StepTags, targets: Targets, number: int, part: int) -> None:
    inputs, first = steps.inputs, number * steps.batch_size
    positives = min(steps.batch_size, steps.positives - first)
    lists = (
        (0, inputs.users + 8 * first, positives),
        (1, inputs.items + 8 * first * inputs.columns, positives * inputs.columns),
        (1, inputs.shared + number * steps.shared_stride, inputs.shared_count),
    )
    share = _share_of(steps, number, part)
    for side, ids, count in lists:
        if tags.sides[side].offsets:
            finish_rows(tags.sides[side], targets[side], ids, count, share)


@helper
def _update_tagged(
    steps: Steps, tags: StepTags, targets: Targets, number: int, part: int, counts: tuple[int, int]
) -> tuple[int, int]:
    """Update the tables that have tags. Return the counts of the rows that are left to update."""
    share, sums = _share_of(steps, number, part), tags.sums[part]
    for side, summed in enumerate((steps.buffers.users, steps.buffers.items)):
        if tags.sides[side].offsets:
            of_side, count = tags.sides[side], counts[side]
            spread_and_update(of_side, targets[side], steps.rule, summed, count, sums, share)
    return (0 if tags.sides[0].offsets else counts[0]), (0 if tags.sides[1].offsets else counts[1])


@kernel
def take_steps(
    ws: Workspace,
    steps: Steps,
    tags: StepTags | None,  # Numba drops the branches that None rules out
    targets: Targets,
    counter_lines: np.ndarray,
    losses: np.ndarray,
    worker: int,
) -> None:
    """A worker's loop, with work stealing. Each share adds its loss x positives to `losses`."""
    counters = start_of(counter_lines)
    first_phase = DIFFERENTIATE if tags is None else FINISH_ROWS
    users = items = done = 0
    for number in range(-(-steps.positives // steps.batch_size)):
        for phase in range(first_phase, UPDATE + 1):
            if steps.shares > 1:
                users, items = listed_rows(steps, number)
            for _ in range(steps.shares):
                share = threads.claim(counters, worker, steps.threads, done, steps.shares)
                if share < 0:
                    break
                if phase == DIFFERENTIATE:
                    loss, users, items = differentiate(ws, steps, targets, number, share, worker)
                    losses[share] += loss
                elif phase == UPDATE:
                    left = users, items
                    if tags is not None:
                        left = _update_tagged(steps, tags, targets, number, share, left)
                    if share < steps.threads:
                        update(steps, targets, number, share, worker, left[0], left[1])
                elif tags is not None:
                    _finish_rows(steps, tags, targets, number, share)
                threads.report_done(counters)
            done += 1
            threads.wait_for(counters, done * steps.shares)
