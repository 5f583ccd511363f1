"""Training pairs on the device, ready for the samplers."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import Pairs

from ..common.messages import counted, logger
from ..data.lists import Lists
from . import shuffle
from .settings import Settings

POPULARITY_EXPONENT = 0.75
MOST_MASS = (1 << 31) - 1  # the samplers' limit


@dataclass(frozen=True)
class Examples:
    """The pairs of one run, as tensors on its device."""

    pairs: Pairs
    weights: Tensor | None  # one per pair
    usable: Tensor | None  # the positions to train on, where that is not all of them
    log_probability: Tensor | None  # of drawing each item, if the loss corrects for it

    @property
    def count(self) -> int:
        return len(self.pairs.users if self.usable is None else self.usable)

    def repeating(self, positions: np.ndarray, times: int) -> "Examples":
        """The same pairs, with those at these positions taken this many more times an epoch."""
        device = self.pairs.users.device
        usable = torch.arange(self.count, device=device) if self.usable is None else self.usable
        again = torch.from_numpy(positions).to(device).repeat(times)
        return replace(self, usable=torch.cat([usable, again]))

    def shuffled(self, seed: int, by_randperm: bool = False) -> Tensor:
        """An epoch's positions, in a random order, as int32 or int64.

        The first release used torch's `randperm` on a GPU too, and its runs resume with it.
        """
        device = self.pairs.users.device
        if device.type == "cpu" or by_randperm:
            generator = torch.Generator(device).manual_seed(seed)
            # On the CPU both types give the same order.
            is_narrow = device.type == "cpu" and self.count < 1 << 31
            dtype = torch.int32 if is_narrow else torch.int64
            order = torch.randperm(self.count, generator=generator, dtype=dtype, device=device)
        else:
            order = shuffle.permutation(self.count, seed, device)
        return order if self.usable is None else self.usable[order]


def _usable_positions(seen: Lists, users: np.ndarray, num_items: int) -> np.ndarray | None:
    """The pairs whose users have an unseen item, or None if that is all of them."""
    has_seen_all = seen.counts == num_items
    if not has_seen_all.any():
        return None
    who = counted(int(has_seen_all.sum()), "user")
    logger.warning("skipped %s who had seen every item, which leaves no negatives", who)
    usable = np.flatnonzero(~has_seen_all[users])
    if not len(usable):
        raise ValueError("every user has seen every item, so there is nothing to learn from")
    return usable


def _popularity_mass(seen: Lists, num_items: int) -> np.ndarray:
    """A whole number for each item, at least 1, that grows with the item's number of users."""
    shares = np.bincount(seen.items, minlength=num_items) ** POPULARITY_EXPONENT
    return 1 + (shares * ((MOST_MASS - num_items - 1) / shares.sum())).astype(np.int64)


def examples_of(
    seen: Lists,
    num_items: int,
    settings: Settings,
    weights: np.ndarray | None = None,
) -> Examples:
    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(settings.device)

    users = seen.users
    usable = _usable_positions(seen, users, num_items)
    pairs = Pairs(on_device(users), on_device(seen.items), on_device(seen.offsets), num_items)
    log_probability = None
    if settings.negative_sampling == "popularity":
        mass = _popularity_mass(seen, num_items)
        pairs = pairs._replace(
            item_mass=on_device(np.append(0, mass.cumsum())),
            seen_mass=on_device(np.append(0, mass[seen.items].cumsum())),
        )
        if settings.popularity_correction:
            # An item without pairs is hardly ever drawn, and would swamp its batch if it were.
            mass = np.maximum(mass, mass[seen.items].min())
            log_probability = on_device(np.log(mass / mass.sum()).astype(np.float32))
    return Examples(
        pairs,
        weights=None if weights is None else on_device(weights),
        usable=None if usable is None else on_device(usable),
        log_probability=log_probability,
    )
