"""A sorted list of item rows for each user row."""

from typing import NamedTuple

import numpy as np

from .interactions import Interactions


class Lists(NamedTuple):
    """Item rows by user row, as CSR. Each user's are sorted and distinct."""

    offsets: np.ndarray  # [users + 1] int64
    items: np.ndarray  # int32

    @classmethod
    def of_sorted(cls, users: np.ndarray, items: np.ndarray, num_users: int) -> "Lists":
        return cls(np.searchsorted(users, np.arange(num_users + 1, dtype=users.dtype)), items)

    @classmethod
    def of(cls, users: np.ndarray, items: np.ndarray, num_users: int) -> "Lists":
        keys = np.sort(pair_keys(users, items))
        keys = keys[np.diff(keys, prepend=-1) != 0]
        return cls.of_sorted(keys >> 32, keys.astype(np.int32), num_users)

    @classmethod
    def empty(cls, num_users: int) -> "Lists":
        return cls(np.zeros(num_users + 1, np.int64), np.empty(0, np.int32))

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def users(self) -> np.ndarray:
        """The user row of each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), self.counts)

    def item_counts(self, num_items: int) -> np.ndarray:
        return np.bincount(self.items, minlength=num_items)

    def entries_of(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The offsets of these users' lists if laid end to end, and the places of their entries."""
        starts = self.offsets[users]
        counts = self.offsets[users + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(counts)])
        return offsets, np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)

    def of_users(self, users: np.ndarray) -> "Lists":
        """The lists of these users, numbered as they come."""
        offsets, entries = self.entries_of(users)
        return Lists(offsets, self.items[entries])

    def find(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Each pair's entry, or -1."""
        keys = np.append(pair_keys(self.users, self.items), -2)  # the last matches nothing
        wanted = pair_keys(users, items)
        entries = np.searchsorted(keys[:-1], wanted)
        return np.where((keys[entries] == wanted) & (items >= 0), entries, -1)

    def without(self, entries: np.ndarray) -> "Lists":
        """The same lists, less the entries at these ascending places."""
        offsets = self.offsets - np.searchsorted(entries, self.offsets)
        return Lists(offsets, np.delete(self.items, entries))

    def fits(self, num_users: int, num_items: int) -> bool:
        """Whether these are valid lists for tables of this size, which a sampler may trust."""
        offsets, items = self
        if offsets.dtype != np.int64 or offsets.shape != (num_users + 1,):
            return False
        if items.dtype != np.int32 or items.ndim != 1:
            return False
        if offsets[0] != 0 or offsets[-1] != len(items) or (self.counts < 0).any():
            return False
        descents = np.flatnonzero(items[1:] <= items[:-1]) + 1  # allowed only where a user starts
        if (offsets[np.searchsorted(offsets, descents)] != descents).any():
            return False
        return bool(items.min(initial=0) >= 0 and items.max(initial=0) < num_items)

    def union(self, other: "Lists") -> "Lists":
        users, items = np.append(self.users, other.users), np.append(self.items, other.items)
        return Lists.of(users, items, max(len(self.offsets), len(other.offsets)) - 1)


def pair_keys(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return users.astype(np.int64) << 32 | items


def seen_in(data: Interactions) -> Lists:
    """Each user's items, in memory of their own, because the caller can write to `data`'s."""
    users = data.user_rows
    seen = Lists.of_sorted(users, data.item_rows.copy(), data.num_users)
    if (users[1:] < users[:-1]).any() or not seen.fits(data.num_users, data.num_items):
        raise ValueError(
            "the user_rows or item_rows of these Interactions were overwritten, "
            "and are no longer sorted rows of their ids; make new Interactions"
        )
    return seen
