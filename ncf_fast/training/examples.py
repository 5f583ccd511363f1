"""Training pairs on the device, ready for the samplers, and the order of each epoch."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import SortedPairs
from ncf_fast_kernels.counter import random_bits

from ..common.messages import counted, logger
from ..data.lists import Lists
from .device_lists import DeviceLists, on_device
from .settings import Settings

SHUFFLE_ROUNDS = 6
SHUFFLE_BLOCK = 1 << 22  # numbers permuted at a time

POPULARITY_EXPONENT = 0.75
MOST_MASS = (1 << 31) - 1  # the samplers' limit


def shuffle_bytes(count: int) -> int:
    """What `permutation` needs beside its result: up to eight int64 tensors of a block's size."""
    return 64 * min(SHUFFLE_BLOCK, (math.isqrt(count) + 1) ** 2)


def permutation(count: int, seed: int, device: torch.device) -> Tensor:
    """The numbers below `count`, in an order that depends on `seed` alone.

    CUDA's `randperm` depends on the GPU's number of multiprocessors, so the ranks of a job could
    disagree about a batch, and its sort takes 32 to 48 bytes per pair. This Feistel network needs
    only the 8 of its result.

    The numbers are laid out in the smallest square that holds them. A round moves every row along
    by a random amount and transposes the square. The spare numbers are then dropped.
    """
    side = math.isqrt(count) + 1
    rounds = torch.arange(SHUFFLE_ROUNDS, device=device)
    shifts = random_bits(rounds.new_full((), seed), rounds, torch.arange(side, device=device))
    order = torch.empty(count, dtype=torch.int64, device=device)
    filled = 0
    for start in range(0, side * side, SHUFFLE_BLOCK):
        numbers = torch.arange(start, min(start + SHUFFLE_BLOCK, side * side), device=device)
        row, column = numbers // side, numbers % side
        for shift in shifts:
            row, column = (column + shift[row]) % side, row
        numbers = row * side + column
        numbers = numbers[numbers < count]
        order[filled : filled + len(numbers)] = numbers
        filled += len(numbers)
    return order


@dataclass(frozen=True)
class Examples:
    """The pairs of one run, as tensors on its device."""

    pairs: SortedPairs
    weights: Tensor | None  # one per pair
    usable: Tensor | None  # the positions to train on, where that is not all of them
    log_probability: Tensor | None  # of drawing each item, if the loss corrects for it

    @property
    def count(self) -> int:
        return len(self.pairs.users if self.usable is None else self.usable)

    def repeating(self, positions: Tensor, times: int) -> "Examples":
        """The same pairs, with those at these positions taken this many more times an epoch."""
        device = self.pairs.users.device
        usable = torch.arange(self.count, device=device) if self.usable is None else self.usable
        return replace(self, usable=torch.cat([usable, positions.repeat(times)]))

    def shuffled(self, seed: int) -> Tensor:
        """An epoch's positions, in a random order, as int32 or int64."""
        device = self.pairs.users.device
        if device.type == "cpu":
            generator = torch.Generator(device).manual_seed(seed)
            dtype = torch.int32 if self.count < 1 << 31 else torch.int64  # in the same order
            order = torch.randperm(self.count, generator=generator, dtype=dtype, device=device)
        else:
            order = permutation(self.count, seed, device)
        return order if self.usable is None else self.usable[order]


def _usable_positions(pairs: SortedPairs) -> Tensor | None:
    """The pairs whose users have an unseen item, or None if that is all of them."""
    has_seen_all = pairs.offsets.diff() == pairs.num_items
    if not has_seen_all.any():
        return None
    who = counted(int(has_seen_all.sum()), "user")
    logger.warning("skipped %s who had seen every item, which leaves no negatives", who)
    usable = (~has_seen_all)[pairs.users].nonzero()[:, 0]
    if not len(usable):
        raise ValueError("every user has seen every item, so there is nothing to learn from")
    return usable


def _popularity(item_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each item's mass, a whole number that grows with its users, and the log of its share.

    The powers are taken on the host, of the few distinct counts, so that all devices round alike.
    """
    distinct, of_item, repeats = item_counts.unique(return_inverse=True, return_counts=True)
    counts, items = distinct.cpu().numpy(), repeats.cpu().numpy()
    shares = counts**POPULARITY_EXPONENT
    mass = 1 + (shares * ((MOST_MASS - len(of_item) - 1) / (shares * items).sum())).astype(np.int64)
    # An item without pairs is hardly ever drawn, and would swamp its batch if it were.
    floored = np.maximum(mass, mass[counts > 0].min())
    log_share = np.log(floored / (floored * items).sum()).astype(np.float32)
    device = item_counts.device
    return (
        torch.as_tensor(mass, device=device)[of_item],
        torch.as_tensor(log_share, device=device)[of_item],
    )


def examples_of(
    seen: Lists | DeviceLists,
    num_items: int,
    settings: Settings,
    weights: np.ndarray | Tensor | None = None,
) -> Examples:
    lists = on_device(seen, settings.device)
    pairs = SortedPairs(lists.users, lists.items, lists.offsets, num_items)
    log_probability = None
    if settings.negative_sampling == "popularity":
        mass, log_share = _popularity(lists.item_counts(num_items))
        seen_mass = mass.new_zeros(len(lists.items) + 1)
        torch.index_select(mass, 0, lists.items, out=seen_mass[1:])
        item_mass = F.pad(mass.cumsum(0), (1, 0))
        pairs = pairs._replace(item_mass=item_mass, seen_mass=seen_mass.cumsum_(0))
        log_probability = log_share if settings.popularity_correction else None
    return Examples(
        pairs,
        weights=None if weights is None else torch.as_tensor(weights, device=settings.device),
        usable=_usable_positions(pairs),
        log_probability=log_probability,
    )
