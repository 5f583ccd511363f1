"""Finds the ids that occur more than once among a batch's indices, and sums their gradients.

One place in the batch leads each distinct id. The others add their gradient rows to their leader's,
which then updates the table's row once. Claiming, resolving and merging are launches of their own,
since only the end of a launch orders all programs.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..contract import RowState
from . import tiling
from .blocks import Rows, load_each, load_rows, locate, look_up, rows_from, store_each
from .launch import inline, launch, sweep
from .plan import Span

ALONE = tl.constexpr(-1)  # the id occurs only here
IDLE = tl.constexpr(-2)  # this place has no row to update


class Occurrences(NamedTuple):
    """One table's indices in a batch. But for `owners`, each has an entry for each place."""

    ids: Tensor
    gradients: Tensor  # [places, width]
    owners: Tensor  # for each row of the table, the place that last claimed it
    leaders: Tensor  # the place that leads a repeated id, or else ALONE or IDLE
    queue: Tensor  # in which a program lists the places that it has work for

    @classmethod
    def of(cls, ids: Tensor, gradients: Tensor, table: Tensor, state: RowState) -> "Occurrences":
        if state.owners is None:
            state.owners = table.new_empty(len(table), dtype=torch.int32)
        leaders, queue = (ids.new_empty(len(ids), dtype=torch.int32) for _ in range(2))
        return cls(ids, gradients, state.owners, leaders, queue)


@inline
def claim(occurrences: tl.tuple, places: Rows, rows: Rows) -> None:
    store_each(occurrences.owners, rows, places.numbers)  # among equal ids, any one may win
    store_each(occurrences.leaders, places, tl.where(rows.valid, ALONE, IDLE))


@inline
def resolve(occurrences: tl.tuple, places: Rows, limit: tl.tensor, own: tl.tensor) -> tl.tensor:
    """Give each place's leader, and store it for the ids that repeat.

    Places from `own` on always count as repeats: they are shared negatives, which many read.
    """
    rows = look_up(occurrences.ids, places, limit)
    leaders = tl.load(occurrences.owners + rows.numbers, rows.valid, other=IDLE)
    is_repeat = rows.valid & ((leaders != places.numbers) | (places.numbers >= own))
    store_each(occurrences.leaders, Rows(places.numbers, is_repeat), leaders)
    store_each(occurrences.leaders, Rows(leaders, is_repeat), leaders)
    return leaders


@inline
def enqueue(
    occurrences: tl.tuple, start: tl.tensor, places: Rows, is_chosen: tl.tensor
) -> tl.tensor:
    """List the chosen places from `start` on, and give where the list ends.

    An idle row of a tile costs as many instructions as a busy one, and most would be idle.
    """
    counts = is_chosen.to(tl.int32)
    slots = Rows(start + tl.cumsum(counts, 0) - 1, is_chosen)
    store_each(occurrences.queue, slots, places.numbers)
    tl.debug_barrier()
    return start + tl.sum(counts)


@inline
def dequeue(occurrences: tl.tuple, start: tl.tensor, end: tl.tensor, GROUP: tl.constexpr) -> Rows:
    slots = rows_from(start, end, GROUP)
    return Rows(load_each(occurrences.queue, slots), slots.valid)


@inline
def merge(
    occurrences: tl.tuple,
    start: tl.tensor,
    places: Rows,
    leaders: tl.tensor,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    is_follower = places.valid & (leaders >= 0) & (leaders != places.numbers)
    end = enqueue(occurrences, start, places, is_follower)
    for group in sweep(start, end, GROUP):
        followers = dequeue(occurrences, group, end, GROUP)
        targets = Rows(load_each(occurrences.leaders, followers), followers.valid)
        for first in range(0, SPAN.width, SPAN.block):
            gradient = load_rows(occurrences.gradients, SPAN, followers, first)
            pointers, mask = locate(occurrences.gradients, SPAN, targets, first)
            tl.atomic_add(pointers, gradient, mask, sem="relaxed")


@triton.jit(do_not_specialize=["count", "limit"])
def claim_kernel(
    occurrences: tl.tuple, fault: tl.tensor, count: tl.int32, limit: tl.int32, TILE: tl.constexpr
) -> None:
    places = rows_from(tl.program_id(0) * TILE, count, TILE)
    claim(occurrences, places, look_up(occurrences.ids, places, limit, fault))


@triton.jit(do_not_specialize=["count", "limit"])
def merge_kernel(
    occurrences: tl.tuple,
    count: tl.int32,
    limit: tl.int32,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    start = tl.program_id(0) * TILE
    places = rows_from(start, count, TILE)
    merge(occurrences, start, places, resolve(occurrences, places, limit, count), SPAN, GROUP)


def launch_claim(occurrences: Occurrences, fault: Tensor) -> None:
    count, limit = len(occurrences.ids), len(occurrences.owners)
    tiles = tiling.streaming(count, 1)
    launch(claim_kernel, tiles.count(count), occurrences, fault, count, limit, tiles=tiles)


def merge_in_order(occurrences: Occurrences) -> None:
    """Each id's first place leads, and sums its gradients in the batch's order, without atomics."""
    count = len(occurrences.ids)
    ids, order = occurrences.ids.sort(stable=True)
    # A run of equal ids is the bag of its first entry, and the bags of its others are empty.
    bounds = F.pad(torch.searchsorted(ids, ids, right=True), (1, 0))
    rows = occurrences.gradients.view(count, -1)
    sums = F.embedding_bag(order, rows, bounds, mode="sum", include_last_offset=True)
    firsts = torch.searchsorted(ids, occurrences.ids)
    torch.index_select(sums, 0, firsts, out=rows)
    is_follower = order[firsts] != torch.arange(count, device=ids.device)
    occurrences.leaders.masked_fill_(is_follower, IDLE.value)


def sum_into_leaders(occurrences: Occurrences, span: Span, fault: Tensor) -> None:
    count, limit = len(occurrences.ids), len(occurrences.owners)
    launch_claim(occurrences, fault)
    if not torch.are_deterministic_algorithms_enabled():
        tiles = tiling.scanning(count)
        options = {"SPAN": span, "GROUP": tiles.group(2 * span.block), "tiles": tiles}
        launch(merge_kernel, tiles.count(count), occurrences, count, limit, **options)
    elif count:
        merge_in_order(occurrences)
