"""The order of the pairs in time, and what it can be trusted to say."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.messages import option
from ..data import Interactions
from ..data.interactions import pairs_of
from ..fitted.record import PairValues
from ..fitted.terms import keys_of
from ..ops import sharding
from .device_lists import DeviceLists, deleted, on_host

Times = tuple[np.ndarray, np.ndarray]  # each pair's time as a float, and a number that breaks ties


class Timeline(NamedTuple):
    """On the fit's device, with an entry for each pair."""

    ranks: Tensor  # its place among all pairs, the earliest first
    ages: Tensor  # the number of its user's later pairs
    is_clock: bool  # whether two users' times compare
    now: int  # the first rank that a trend must not see

    def without_latest(self, pairs: DeviceLists, entries: Tensor, now: int) -> "Timeline":
        """Less these entries of `pairs`, which are the latest of their users."""
        own = pairs.own
        lost = torch.searchsorted(sharding.own_places(pairs.items, entries), own.offsets).diff()
        ages = sharding.like(self.ages, sharding.own(self.ages) - lost.int()[own.users])
        return Timeline(deleted(self.ranks, entries), deleted(ages, entries), self.is_clock, now)

    def in_order(self, values: Tensor) -> Tensor:
        """Those of the pairs before `now`, the earliest first."""
        span = sharding.share(values, self.now)
        slots = sharding.own(values).new_full((span.stop - span.start + 1,), -1)  # with a spare one
        for (_, ranks), (_, block) in zip(*map(sharding.blocks, (self.ranks, values)), strict=True):
            slots[(ranks - span.start).clamp_(-1, len(slots) - 1)] = block
        return sharding.like(values, slots[:-1][slots[:-1] >= 0])

    def follows_ids(self, pairs: DeviceLists, num_items: int) -> bool:
        """Whether the times only number the rows of a table that was sorted by item."""
        steps = sharding.own(self.ages).diff()[pairs.own.users.diff() == 0]
        changes = sharding.own(self.in_order(pairs.items)).diff().count_nonzero()
        counts = torch.stack([(steps >= 0).count_nonzero(), (steps <= 0).count_nonzero(), changes])
        rises, falls, changes = sharding.total(pairs.items, counts)
        return bool(rises == 0 or falls == 0 or changes < num_items)


def event_times(data: Interactions) -> np.ndarray | None:
    """As floats, and a date as Unix seconds."""
    times = None if data.timestamps is None else pairs_of(data).events().timestamps
    if times is not None and times.dtype.kind == "M":
        times = (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return None if times is None else times.astype(np.float64)


def times_of(data: Interactions) -> Times | None:
    """Of each pair's latest event. A tie goes by the order of the input."""
    if (times := event_times(data)) is None:
        return None
    events = pairs_of(data).events()
    return events.per_pair(np.maximum, times), events.per_pair(np.maximum, events.input_order)


def restart_for_each_user(times: np.ndarray, users: int) -> bool:
    """Whether most users begin at the very first time, as where each one's rows are numbered."""
    own = sharding.own(times)
    at_start = np.count_nonzero(own == min(sharding.each(times, own.min())))
    return 2 * int(sum(sharding.each(times, at_start))) > users


def _earlier_elsewhere(ascending: Tensor) -> Tensor:
    """For each of a rank's sorted times, how many of the other ranks' come before it."""
    own, span = sharding.own(ascending), sharding.span(ascending)
    counts = own.new_zeros(len(own) + 1)
    for first, block in sharding.blocks(ascending):
        if not span.start <= first < span.stop:
            places = torch.searchsorted(own, block, right=first >= span.stop)
            counts.index_add_(0, places, torch.ones_like(places))
    return counts[:-1].cumsum_(0)


def _timeline_of(pairs: DeviceLists, times: np.ndarray, ties: np.ndarray, start: float) -> Timeline:
    whole, own, device = pairs.items, pairs.own, pairs.items.device
    # Floats that are not negative sort as their bits do, and every device sorts integers.
    bits = torch.as_tensor((times - start).view(np.int64), device=device)
    order, users = torch.as_tensor(ties, device=device), own.users
    if own is not pairs:  # a tie goes by the user first, so that the number of ranks has no say
        order = keys_of(users.long(), order)
    order = order.argsort(stable=True)
    order = order[bits[order].argsort(stable=True)]
    places = torch.arange(len(order), dtype=torch.int32, device=device)
    ranks, ages = torch.empty_like(places), torch.empty_like(places)
    ranks[order] = places
    ages[keys_of(users.long(), ranks).argsort()] = own.offsets[1:].int()[users] - 1 - places
    if own is not pairs:
        ranks = ranks.long() if len(whole) >> 31 else ranks
        ranks[order] += _earlier_elsewhere(sharding.sharded(bits[order]))
    is_clock = not restart_for_each_user(sharding.like(whole, times), len(pairs.offsets) - 1)
    return Timeline(sharding.like(whole, ranks), sharding.like(whole, ages), is_clock, len(whole))


def timed(
    pairs: DeviceLists, weights: np.ndarray | None, times: Times | None
) -> tuple[Timeline | None, PairValues]:
    """The pairs' timeline, and what a model keeps of them. Times that are all equal are none."""
    if times is None:
        return None, PairValues(weights)
    extremes = np.array(sharding.each(pairs.items, (times[0].min(), times[0].max())))
    if extremes.min() == extremes.max():
        return None, PairValues(weights)
    timeline = _timeline_of(pairs, *times, extremes.min())
    latest = sharding.like(pairs.items, times[0])
    return timeline, PairValues(weights, latest, on_host(timeline.ages))


def check_has_times(weights: Mapping[str, Any], timeline: Timeline | None) -> None:
    for name in ("recency", "trend"):
        if weights[name] and timeline is None:
            raise ValueError(
                f"{option(name)} needs timestamps that differ; if each user's rows are in time "
                f"order, read them with ordered=True (--ordered)"
            )
