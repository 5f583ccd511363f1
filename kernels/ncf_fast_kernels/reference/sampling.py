"""Negatives drawn straight from the unseen items, so there is nothing to reject or retry.

Lay the items end to end, each as long as its mass, and cut out the user's seen ones. Draw a point
on what is left, bisect the seen list for how much was cut before that point, and add it back.
"""

import torch
from torch import Tensor

from ..contract import Batch, SortedPairs
from ..counter import random_bits


def sample(pairs: SortedPairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
    def mass_before_item(item: Tensor) -> Tensor:
        return item if pairs.item_mass is None else pairs.item_mass[item]

    def mass_cut_before(entry: Tensor) -> Tensor:
        return (
            entry - start
            if pairs.seen_mass is None
            else pairs.seen_mass[entry] - pairs.seen_mass[start]
        )

    users = pairs.users[positions].long()
    start, end = pairs.offsets[users, None], pairs.offsets[users + 1, None]
    unseen_mass = mass_before_item(torch.full_like(end, pairs.num_items)) - mass_cut_before(end)
    bits = random_bits(seed, positions, torch.arange(negatives, device=positions.device))
    point = (bits * unseen_mass) >> 32

    low, high = start.expand_as(point), end.expand_as(point)
    for _ in range(pairs.num_items.bit_length()):
        middle = (low + high) >> 1
        item = pairs.items[middle.clamp(max=len(pairs.items) - 1)].long()
        passed = (middle < high) & (mass_before_item(item) - mass_cut_before(middle) <= point)
        low, high = torch.where(passed, middle + 1, low), torch.where(passed, high, middle)

    drawn = point + mass_cut_before(low)
    if pairs.item_mass is not None:
        drawn = torch.searchsorted(pairs.item_mass, drawn, right=True) - 1
    return Batch(users, torch.cat([pairs.items[positions, None].long(), drawn], 1))


def sample_shared(pairs: SortedPairs, negatives: int, seed: Tensor) -> Tensor:
    """One set of negatives for a whole batch, so some may be items that a user has seen."""
    bits = random_bits(seed, seed[None], torch.arange(negatives, device=seed.device))[0]
    if pairs.item_mass is None:
        return (bits * pairs.num_items) >> 32
    points = (bits * pairs.item_mass[-1:]) >> 32
    return torch.searchsorted(pairs.item_mass, points, right=True) - 1
