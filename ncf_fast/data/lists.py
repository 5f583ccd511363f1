"""A sorted list of item rows for each user row."""

from typing import NamedTuple

import numpy as np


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

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def users(self) -> np.ndarray:
        """Of each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), self.counts)

    def of_users(self, users: np.ndarray) -> "Lists":
        """The lists of these users, numbered as they come."""
        starts = self.offsets[users]
        counts = self.offsets[users + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(counts)])
        entries = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
        return Lists(offsets, self.items[entries])

    def find(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Each pair's entry, or -1."""
        keys, wanted = np.append(pair_keys(self.users, self.items), -2), pair_keys(users, items)
        entries = np.searchsorted(keys[:-1], wanted)
        return np.where((keys[entries] == wanted) & (items >= 0), entries, -1)

    def union(self, other: "Lists") -> "Lists":
        users, items = np.append(self.users, other.users), np.append(self.items, other.items)
        return Lists.of(users, items, max(len(self.offsets), len(other.offsets)) - 1)


def pair_keys(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return users.astype(np.int64) << 32 | items
