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
from .device_lists import DeviceLists, deleted

Times = tuple[np.ndarray, np.ndarray]  # each pair's time as a float, and a number that breaks ties


class Timeline(NamedTuple):
    """On the fit's device, with an entry for each pair."""

    ranks: Tensor  # its place among all pairs, the earliest first
    ages: Tensor  # the number of its user's later pairs
    is_clock: bool  # whether two users' times compare
    now: int  # the first rank that a trend must not see

    def without_latest(self, pairs: DeviceLists, entries: Tensor, now: int) -> "Timeline":
        """Less these entries of `pairs`, which are the latest of their users."""
        lost = torch.searchsorted(entries, pairs.offsets).diff().int()
        ages = deleted(self.ages - lost[pairs.users], entries)
        return Timeline(deleted(self.ranks, entries), ages, self.is_clock, now)

    def in_order(self, values: Tensor) -> Tensor:
        """Those of the pairs before `now`, the earliest first."""
        slots = values.new_full((int(self.ranks.max()) + 1,), -1)
        slots[self.ranks] = values
        return slots[: self.now][slots[: self.now] >= 0]

    def follows_ids(self, pairs: DeviceLists, num_items: int) -> bool:
        """Whether the times only number the rows of a table that was sorted by item."""
        steps = self.ages.diff()[pairs.users.diff() == 0]
        runs = self.in_order(pairs.items).diff().count_nonzero() + 1
        return bool((steps < 0).all() or (steps > 0).all() or runs <= num_items)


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
    return 2 * int(np.count_nonzero(times == times.min())) > users


def _timeline_of(pairs: DeviceLists, times: np.ndarray, ties: np.ndarray) -> Timeline:
    device = pairs.items.device
    # Floats that are not negative sort as their bits do, and every device sorts integers.
    bits = (times - times.min()).view(np.int64)
    order = torch.as_tensor(ties, device=device).argsort(stable=True)
    order = order[torch.as_tensor(bits, device=device)[order].argsort(stable=True)]
    places, users = torch.arange(len(order), dtype=torch.int32, device=device), pairs.users
    ranks, ages = torch.empty_like(places), torch.empty_like(places)
    ranks[order] = places
    ages[keys_of(users.long(), ranks).argsort()] = pairs.offsets[1:].int()[users] - 1 - places
    is_clock = not restart_for_each_user(times, len(pairs.offsets) - 1)
    return Timeline(ranks, ages, is_clock, len(ranks))


def timed(
    pairs: DeviceLists, weights: np.ndarray | None, times: Times | None
) -> tuple[Timeline | None, PairValues]:
    """The pairs' timeline, and what a model keeps of them. Times that are all equal are none."""
    if times is None or (times[0] == times[0][0]).all():
        return None, PairValues(weights)
    timeline = _timeline_of(pairs, *times)
    return timeline, PairValues(weights, times[0], timeline.ages.cpu().numpy())


def check_has_times(weights: Mapping[str, Any], timeline: Timeline | None) -> None:
    for name in ("recency", "trend"):
        if weights[name] and timeline is None:
            raise ValueError(
                f"{option(name)} needs timestamps that differ; if each user's rows are in time "
                f"order, read them with ordered=True (--ordered)"
            )
