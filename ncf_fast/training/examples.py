"""Training pairs on the device, ready for the samplers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import Pairs
from ncf_fast_kernels.counter import random_bits

from ..common.messages import counted, logger
from ..data.lists import Lists
from .settings import Settings

POPULARITY_EXPONENT = 0.75
MOST_MASS = (1 << 31) - 1  # the samplers' limit


@dataclass(frozen=True)
class Examples:
    pairs: Pairs
    weights: Tensor | None  # one a pair
    usable: Tensor | None  # the positions to train on, where that is not all of them

    @property
    def count(self) -> int:
        return len(self.pairs.users if self.usable is None else self.usable)

    def shuffled(self, seed: int) -> Tensor:
        device = self.pairs.users.device
        generator = torch.Generator(device).manual_seed(seed)
        order = torch.randperm(self.count, generator=generator, device=device)
        return order if self.usable is None else self.usable[order]

    def shared_negatives(self, count: int, seed: Tensor) -> Tensor:
        """Drawn for a whole batch, so some may be items that a user has seen."""
        pairs, mass = self.pairs, self.pairs.item_mass
        bits = random_bits(seed, seed[None], torch.arange(count, device=seed.device))[0]
        if mass is None:
            return (bits * pairs.num_items) >> 32
        return torch.searchsorted(mass, (bits * mass[-1:]) >> 32, right=True) - 1


def examples_of(
    seen: Lists,
    num_items: int,
    settings: Settings,
    weights: np.ndarray | None = None,
) -> Examples:
    users, full = seen.users, seen.counts == num_items
    usable = np.flatnonzero(~full[users]) if full.any() else None
    if usable is not None:
        who = counted(int(full.sum()), "user")
        logger.warning("skipped %s who had seen every item, which leaves no negatives", who)
        if not len(usable):
            raise ValueError("every user has seen every item, so there is nothing to learn from")
    item_mass = seen_mass = None
    if settings.negative_sampling == "popularity":
        shares = np.bincount(seen.items, minlength=num_items) ** POPULARITY_EXPONENT
        mass = 1 + (shares * ((MOST_MASS - num_items - 1) / shares.sum())).astype(np.int64)
        item_mass, seen_mass = (np.append(0, x.cumsum()) for x in (mass, mass[seen.items]))

    def moved(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(settings.device)

    masses = (None if x is None else moved(x) for x in (item_mass, seen_mass))
    return Examples(
        Pairs(moved(users), moved(seen.items), moved(seen.offsets), num_items, *masses),
        None if weights is None else moved(weights),
        None if usable is None else moved(usable),
    )
