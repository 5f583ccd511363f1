"""The training pairs on the fit's device, where everything that derives from them is made."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.lists import Lists
from ..ops import sharding
from ..ops.sharding import Array

# Entries that are sorted at a time, each with about 60 bytes of scratch.
CPU_SORTED_ENTRIES = 1 << 17
GPU_SORTED_ENTRIES = 1 << 22


class DeviceLists(NamedTuple):
    """`Lists` as tensors. Where `items` is sharded, only `own` has `users` or is transposed."""

    offsets: Tensor  # [lists + 1] int64
    items: Tensor  # int32

    @property
    def counts(self) -> Tensor:
        return self.offsets.diff()

    @property
    def own(self) -> "DeviceLists":
        """The lists of this rank's users, numbered from 0. No sharded list is empty."""
        if (items := sharding.own(self.items)) is self.items:
            return self
        span = sharding.span(self.items)
        first, last = (int(torch.searchsorted(self.offsets, at)) for at in (span.start, span.stop))
        return DeviceLists(self.offsets[first : last + 1] - span.start, items)

    @property
    def users(self) -> Tensor:
        """The list of each entry, as int32."""
        return torch.repeat_interleave(self.counts.int(), output_size=len(self.items))

    def item_counts(self, num_items: int) -> Tensor:
        counts = torch.bincount(sharding.own(self.items), minlength=num_items)
        return sharding.total(self.items, counts)

    def without(self, entries: Tensor) -> "DeviceLists":
        """The same lists, less the entries at these ascending places."""
        offsets = self.offsets - torch.searchsorted(entries, self.offsets)
        return DeviceLists(offsets, deleted(self.items, entries))

    def transposed(self, num_items: int, values: Tensor | None = None) -> "DeviceLists":
        """Each item's users, or these values of its entries.

        A counting sort by pieces needs little memory beside its result.
        """
        offsets = F.pad(self.item_counts(num_items).cumsum(0), (1, 0))
        next_places = offsets[:-1].clone()
        users, by_item = self.users if values is None else values, torch.empty_like(self.items)
        size = CPU_SORTED_ENTRIES if users.is_cpu else GPU_SORTED_ENTRIES
        for their_users, piece in zip(users.split(size), self.items.split(size), strict=True):
            items, order = piece.sort(stable=True)
            distinct, counts = items.unique_consecutive(return_counts=True)
            shifts = next_places[distinct] - (counts.cumsum(0) - counts)
            places = shifts.repeat_interleave(counts, output_size=len(piece))
            places += torch.arange(len(piece), device=places.device)
            by_item[places] = their_users[order]
            next_places[distinct] += counts
        return DeviceLists(offsets, by_item)


def moved(values: np.ndarray | Tensor, device: torch.device | str) -> Tensor:
    return sharding.like(values, torch.as_tensor(sharding.own(values), device=device))


def on_device(lists: Lists | DeviceLists, device: torch.device | str) -> DeviceLists:
    """Lists that are there already are not copied."""
    return DeviceLists(*(moved(part, device) for part in lists))


def on_host(values: Tensor) -> np.ndarray:
    return sharding.like(values, sharding.own(values).cpu().numpy())


def deleted(values: Array, entries: Tensor) -> Array:
    """A copy without the values at these places."""
    own, places = sharding.own(values), sharding.own_places(values, entries)
    if isinstance(own, np.ndarray):
        return sharding.like(values, np.delete(own, places.cpu().numpy()))
    is_kept = torch.ones_like(own, dtype=torch.bool).index_fill_(0, places, False)
    return sharding.like(values, own[is_kept])
