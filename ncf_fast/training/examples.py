"""Training pairs on the device, ready for the samplers, and the order of each epoch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import SortedPairs
from ncf_fast_kernels.counter import random_bits

from ..common.messages import counted, logger
from ..data.lists import Lists
from ..ops import sharding
from .device_lists import DeviceLists, moved, on_device
from .settings import Settings

SHUFFLE_ROUNDS = 6
SHUFFLE_BLOCK = 1 << 22  # numbers permuted at a time

POPULARITY_EXPONENT = 0.75
MOST_MASS = (1 << 31) - 1  # the samplers' limit


def shuffle_bytes(count: int) -> int:
    """What `permutation` needs beside its result: up to eight int64 tensors of a block's size."""
    return 64 * min(SHUFFLE_BLOCK, (math.isqrt(count) + 1) ** 2)


def permuted_blocks(count: int, seed: int, device: torch.device, size: int) -> Iterator[Tensor]:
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
    for start in range(0, side * side, size):
        numbers = torch.arange(start, min(start + size, side * side), device=device)
        row, column = numbers // side, numbers % side
        for shift in shifts:
            row, column = (column + shift[row]) % side, row
        numbers = row * side + column
        yield numbers[numbers < count]


def permutation(count: int, seed: int, device: torch.device) -> Tensor:
    order, filled = torch.empty(count, dtype=torch.int64, device=device), 0
    for numbers in permuted_blocks(count, seed, device, SHUFFLE_BLOCK):
        order[filled : filled + len(numbers)] = numbers
        filled += len(numbers)
    return order


def shuffled(count: int, seed: int, device: torch.device) -> Tensor:
    """The numbers below `count`, in a random order, as int32 or int64."""
    if device.type != "cpu":
        return permutation(count, seed, device)
    generator = torch.Generator(device).manual_seed(seed)
    dtype = torch.int32 if count < 1 << 31 else torch.int64  # in the same order
    return torch.randperm(count, generator=generator, dtype=dtype, device=device)


@dataclass(frozen=True)
class Examples:
    """The pairs of one run, or a rank's own if they are sharded, as tensors on its device."""

    pairs: SortedPairs
    weights: Tensor | None  # one per pair
    usable: Tensor | None  # the positions to train on, where that is not all of them
    log_probability: Tensor | None  # of drawing each item, if the loss corrects for it

    @property
    def count(self) -> int:
        return len(self.pairs.users if self.usable is None else self.usable)

    def shuffled(self, seed: int) -> Tensor:
        """An epoch's positions."""
        order = shuffled(self.count, seed, self.pairs.users.device)
        return order if self.usable is None else self.usable[order]


def _usable_positions(pairs: SortedPairs, counts: Tensor) -> Tensor | None:
    """The pairs whose users have an unseen item, or None if all of the users in `counts` have."""
    has_seen_all = counts == pairs.num_items
    if not has_seen_all.any():
        return None
    who = counted(int(has_seen_all.sum()), "user")
    logger.warning("skipped %s who had seen every item, which leaves no negatives", who)
    if not counts[~has_seen_all].any():
        raise ValueError("every user has seen every item, so there is nothing to learn from")
    return (pairs.offsets.diff() < pairs.num_items)[pairs.users].nonzero()[:, 0]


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
    masses, logs = (torch.as_tensor(x, device=of_item.device)[of_item] for x in (mass, log_share))
    return masses, logs


def examples_of(
    seen: Lists | DeviceLists,
    num_items: int,
    settings: Settings,
    weights: np.ndarray | Tensor | None = None,
) -> Examples:
    whole = on_device(seen, settings.device)
    lists = whole.own
    pairs = SortedPairs(lists.users, lists.items, lists.offsets, num_items)
    log_probability = None
    if settings.negative_sampling == "popularity":
        mass, log_share = _popularity(whole.item_counts(num_items))
        seen_mass = mass.new_zeros(len(lists.items) + 1)
        torch.index_select(mass, 0, lists.items, out=seen_mass[1:])
        item_mass = F.pad(mass.cumsum(0), (1, 0))
        pairs = pairs._replace(item_mass=item_mass, seen_mass=seen_mass.cumsum_(0))
        log_probability = log_share if settings.popularity_correction else None
    own_weights = None if weights is None else moved(sharding.own(weights), settings.device)
    return Examples(pairs, own_weights, _usable_positions(pairs, whole.counts), log_probability)
