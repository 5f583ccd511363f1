"""Where an update puts the rows that it touches, which a few steps of training could not do.

A row goes towards the ridge regression on its new neighbours' rows, which discounts what all of
those have in common.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..fitted.record import Fitted
from .device_lists import DeviceLists
from .neighbours import blocks_of
from .smoothing import whitening

USERS, ITEMS = 0, 1
RIDGES = 3.0, 0.5  # for a user's row and for an item's, as shares of the mean eigenvalue
INERTIA = 0.75  # the sum of n rows that are alike is about n to this power long
STRAY = 1e-3  # of its random start, which stands for a row whose neighbours are all new too
ITEM_RIDGES = (0.1, 0.2, 0.35, 0.6, 1.0, 2.0, 4.0, 10.0, 100.0)
PEERS = 16  # known items
JUDGES = 1024  # users, whose scores say how far an item reaches
JUDGED = 1024  # new items at a time
WHITENED = 4096  # rows


class NewPairs(NamedTuple):
    """On the device. A pair's mass is the root of its weight, scaled to a mean of 1."""

    rows: tuple[Tensor, Tensor]  # their users, and their items
    masses: Tensor
    old_masses: tuple[Tensor, Tensor]  # of each user's earlier pairs, and each item's

    @classmethod
    def among(cls, pairs: DeviceLists, old: np.ndarray, new: np.ndarray, items: int) -> "NewPairs":
        """From the weight that each of `pairs` had, and the weight that it has gained."""
        roots = np.sqrt([old, old + new], dtype=np.float32)
        before, after = torch.as_tensor(roots / roots[1].mean(), device=pairs.items.device)
        gains = after - before
        users, is_new = pairs.users, gains > 0
        of_users = before.new_zeros(len(pairs.counts)).index_add_(0, users, before)
        of_items = before.new_zeros(items).index_add_(0, pairs.items, before)
        rows = users[is_new].long(), pairs.items[is_new].long()
        return cls(rows, gains[is_new], (of_users, of_items))

    def gains(self, side: int) -> Tensor:
        return torch.zeros_like(self.old_masses[side]).index_add_(0, self.rows[side], self.masses)

    def sums(self, side: int, other: Tensor) -> tuple[Tensor, Tensor]:
        """This side's rows that have new pairs, and the sum of those neighbours' rows."""
        rows, owners = self.rows[side].unique(return_inverse=True)
        sums = self.masses.new_zeros(len(rows), other.shape[1])
        for block in blocks_of(other[:1].expand(len(owners), -1)):
            neighbours = other[self.rows[1 - side][block]] * self.masses[block, None]
            sums.index_add_(0, owners[block], neighbours)
        return rows, sums


def _gmf_tables(fitted: Fitted) -> list[Tensor]:
    return [side.table[:, fitted.settings["mlp_dim"] :] for side in fitted.sides]


def _sample(table: Tensor, most: int) -> Tensor:
    return table[:: -(-len(table) // most)].float()


def _place_new_items(fitted: Fitted, new: NewPairs) -> None:
    """Each gets the length of known items of its mass, and the ridge that gives it their reach.

    A smaller ridge takes out more of what all users share, so the item enters fewer lists.
    """
    (users, items), old = _gmf_tables(fitted), new.old_masses[ITEMS]
    rows, sums = new.sums(ITEMS, users)
    is_new = (old[rows] == 0) & sums.any(1)
    if not is_new.any():
        return
    masses, known = old.sort(stable=True)
    places = torch.searchsorted(masses, new.gains(ITEMS)[rows[is_new]])[:, None] - PEERS // 2
    places = places + torch.arange(PEERS, device=places.device)
    peers = known[places.clamp(int((old == 0).sum()), len(old) - 1)]
    judges = _sample(users, JUDGES).T / fitted.settings["temperature"]
    inverses = torch.stack([whitening(_sample(users, WHITENED), ridge) for ridge in ITEM_RIDGES])
    blocks = (each.split(JUDGED) for each in (rows[is_new], sums[is_new], peers))
    for their_rows, their_sums, their_peers in zip(*blocks, strict=True):
        distinct, owners = their_peers.unique(return_inverse=True)
        alike = items[distinct].float()
        lengths, reach = (
            x[owners].mean(1) for x in (alike.norm(dim=1), (alike @ judges).logsumexp(1))
        )
        candidates = F.normalize(their_sums @ inverses, dim=2) * lengths[:, None]
        best = ((candidates @ judges).logsumexp(2) - reach).abs().argmin(0)
        items[their_rows] = candidates.take_along_dim(best[None, :, None], 0)[0].to(items.dtype)


def place(fitted: Fitted, new: NewPairs) -> None:
    """Give new items their GMF parts. Under cosine, also turn the update's other rows."""
    if not fitted.settings["cosine"]:
        _place_new_items(fitted, new)
        return
    tables, starts = _gmf_tables(fitted), []
    for table, rows, old in zip(tables, map(torch.unique, new.rows), new.old_masses, strict=True):
        for block in blocks_of(table):  # which changes no cosine
            table[block] = F.normalize(table[block].float())
        starts.append(table[rows] * (old[rows, None] ** INERTIA + STRAY))
        table[rows] *= (old[rows, None] > 0) + STRAY
    for side in (USERS, ITEMS, USERS):  # again, since some users have only new items
        other = tables[1 - side]
        rows, sums = new.sums(side, other)
        pulls = F.normalize(sums @ whitening(_sample(other, WHITENED), RIDGES[side]))
        pulls *= new.gains(side)[rows, None] ** INERTIA
        tables[side][rows] = F.normalize(starts[side] + pulls).to(other.dtype)
        if side == ITEMS:
            _place_new_items(fitted, new)


def hold_back(fitted: Fitted, earlier: Fitted, new: NewPairs) -> None:
    """A row keeps its move by the root of its new pairs' share, lest it overfit the old again."""
    for side, (now, before) in enumerate(zip(fitted.sides, earlier.sides, strict=True)):
        gains, table = new.gains(side), now.table[: len(before.table)]
        shares = (gains / (gains + new.old_masses[side])).nan_to_num(0).sqrt()[: len(table), None]
        for rows in blocks_of(table):
            table[rows] = before.table[rows].to(table).lerp(table[rows], shares[rows].to(table))
