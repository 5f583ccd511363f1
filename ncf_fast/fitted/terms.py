"""The terms that stand beside the module: recency, the item-to-item term and the trend.

With w the weights of a user's latest items, and r the `recency`:

    p = (p + r |p| unit(W times the sum of w * unit(q))) / (1 + r)
    score = the module's score of p and q + the sum of w * affinity to the item + its trend

`training.terms` makes them, and docs/models.md explains them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Model, Table

from ..data.lists import Lists
from ..ops.sharding import Sharded

LEAST_WEIGHT = 1e-3  # an older item counts for nothing
MOST_ITEMS = 64  # of one history without an order, evenly spaced
ITEM_BITS = 31
ITEM_MASK = (1 << ITEM_BITS) - 1
MOST_ROWS = 1 << 16  # of `SparseRows`, since a key and a value share one int64


class Terms(NamedTuple):
    """A tensor is None where its term is off."""

    recency: float = 0.0
    decay: float = 1.0  # of an item's weight, for each later item of its user
    half_life: float = 0.06  # the share of later pairs at which one counts half in the trend
    user_length: float = 0.0  # gives a visitor's scores a known user's spread; 0 if no closed form
    whitening: Tensor | None = None  # W, [factors, factors]
    neighbours: Tensor | None = None  # [items, at most 64] int32
    affinities: Tensor | None = None  # bf16: what an item adds to each neighbour's score; >= 0
    trend: Tensor | None = None  # [items]
    popularity: Tensor | None = None  # [items]: recent users, if the data's times are a clock's

    @property
    def numbers(self) -> dict[str, float]:
        return {name: x for name, x in self._asdict().items() if isinstance(x, float)}

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if isinstance(x, Tensor | Sharded)}

    def to(self, device: torch.device) -> "Terms":
        moved = {name: x.to(device) for name, x in self.tensors.items() if x.device != device}
        return self._replace(**moved) if moved else self

    def renumbered(self, places: np.ndarray, count: int) -> "Terms":
        """For `count` items, among which each old one has this row, or -1 if it is gone."""
        changes = self.tensors
        changes.pop("whitening", None)
        for name, old in changes.items():
            rows = torch.as_tensor(places, device=old.device).long()
            if name == "affinities":
                old = old * (rows[self.neighbours] >= 0)
            elif name == "neighbours":
                old = rows[old].clamp(min=0).int()
            changes[name] = old.new_zeros(count, *old.shape[1:])
            changes[name][rows[rows >= 0]] = old[rows >= 0]
        return self._replace(**changes)

    def fits(self, items: int, factors: int) -> bool:
        """Whether ranking may trust these, which come from a file."""
        sparse = () if self.neighbours is None else (items, self.neighbours.shape[-1])
        forms = {
            "whitening": ((factors, factors), torch.float32),
            "neighbours": (sparse, torch.int32),
            "affinities": (sparse, torch.bfloat16),
        }
        for name, x in self.tensors.items():
            if (x.shape, x.dtype) != forms.get(name, ((items,), torch.float32)):
                return False
        if self.neighbours is not None:
            if self.affinities is None or not self.affinities.min() >= 0:
                return False
            if not 0 <= self.neighbours.min() <= self.neighbours.max() < items:
                return False
        needs_whitening = self.recency > 0 or self.user_length > 0
        are_in_range = 0 < self.decay <= 1 and self.half_life > 0 and self.recency >= 0
        return are_in_range and (self.whitening is not None or not needs_whitening)


NO_TERMS = Terms()


class WeightedItems(NamedTuple):
    """The items of a few users, on the model's device."""

    users: int
    owners: Tensor
    items: Tensor
    weights: Tensor


class Histories(NamedTuple):
    """Each user's items, and what is known of each entry."""

    lists: Lists
    ages: np.ndarray | None = None  # the number of the user's later items; -1 if that is unknown
    weights: np.ndarray | None = None  # of which only the ratios within a user count

    def weighted(
        self, users: np.ndarray, decay: float, device: torch.device, most: int = MOST_ITEMS
    ) -> WeightedItems:
        """The items that count. Their number is bounded, however long a history is."""
        offsets, entries = self.lists.entries_of(users)
        counts = np.diff(offsets)
        owners = np.repeat(np.arange(len(users)), counts)
        # Without an order, the items share equally what an order would have given them all.
        totals = counts if decay == 1 else (1 - decay**counts) / (1 - decay)
        steps = 1 + (counts - 1).clip(0) // most
        weights = (steps * totals / counts.clip(1))[owners]
        counted = (np.arange(len(owners)) - offsets[owners]) % steps[owners] == 0
        if self.ages is not None and decay < 1:
            ages = self.ages[entries]
            weights = np.where(ages < 0, weights, decay ** ages.clip(0))
            counted = np.where(ages < 0, counted, weights >= LEAST_WEIGHT)
        if self.weights is not None:
            given = np.sqrt(self.weights[entries])  # so that weights do not swamp the order
            weights *= given * counts[owners] / np.bincount(owners, given)[owners]
        ends = upload(np.append(0, counted.cumsum())[offsets], device)
        items = upload(self.lists.items[entries[counted]], device).long()
        kept_owners = torch.repeat_interleave(ends.diff(), output_size=len(items))
        kept_weights = upload(weights[counted].astype(np.float32), device)
        return WeightedItems(len(users), kept_owners, items, kept_weights)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """CUDA stages the bytes before it returns, so the copy need not wait for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.to(device, non_blocking=device.type == "cuda")


def directions(model: Model, terms: Terms, history: WeightedItems) -> Tensor:
    """For each user, the unit GMF part that best fits their items, by ridge regression."""
    assert model.item.gmf is not None
    assert terms.whitening is not None
    shape, head = model.architecture, model.head
    rows = F.normalize(model.item.gmf[history.items].float()) * history.weights[:, None]
    # index_add_ would wake torch's threads, which then spin on the cores that a search needs.
    starts = torch.searchsorted(history.owners, torch.arange(history.users, device=rows.device))
    sums = F.embedding_bag(torch.arange(len(rows), device=rows.device), rows, starts, mode="sum")
    with torch.autocast("cuda" if sums.is_cuda else "cpu", enabled=False):
        sums = sums @ terms.whitening
    if shape.has_output:  # a factor whose output weight is negative counts the other way
        sums = sums * head[shape.gmf_output : shape.output_bias].sign()
    return F.normalize(sums).to(head.dtype)


def turned(model: Model, users: Tensor, towards: Tensor, share: float) -> Model:
    """The model with only these users, whose GMF parts give this share to unit directions."""
    mlp, gmf = (None if part is None else part[users].to(towards.dtype) for part in model.user)
    assert gmf is not None
    shares = share * towards.any(1, keepdim=True)  # a user with no items has no direction
    gmf = gmf + shares * (towards * gmf.norm(dim=1, keepdim=True) - gmf)
    packed = gmf if mlp is None else torch.cat([mlp, gmf], 1)
    return model._replace(user=Table.from_packed(packed, model.architecture))


def ascending(keys: Tensor) -> Tensor:
    """NumPy's sort is vectorised, and on a CPU several times as fast as torch's."""
    return torch.from_numpy(np.sort(keys.numpy())) if keys.is_cpu else keys.sort().values


def places_in(ascending_keys: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each key's place, and whether it is there. The ascending keys must not be empty."""
    places = torch.searchsorted(ascending_keys, keys).clamp_(max=len(ascending_keys) - 1)
    return places, ascending_keys[places] == keys


def keys_of(rows: Tensor, items: Tensor) -> Tensor:
    return (rows << ITEM_BITS) + items


class SparseRows(NamedTuple):
    """Up to `MOST_ROWS` rows of positive values, with a column for each item."""

    keys: Tensor  # `keys_of` the entries, ascending
    values: Tensor

    @classmethod
    def summing(cls, rows: Tensor, items: Tensor, values: Tensor) -> "SparseRows":
        """Entries in one place add up. Each rides through the sort in its key, as a bf16."""
        packed = keys_of(rows, items) << 16 | values.bfloat16().view(torch.int16)
        packed = ascending(packed.flatten())
        keys, places = (packed >> 16).unique_consecutive(return_inverse=True)
        addends = packed.short().view(torch.bfloat16).float()
        return cls(keys, addends.new_zeros(len(keys)).index_add_(0, places, addends))

    @property
    def rows(self) -> Tensor:
        return self.keys >> ITEM_BITS

    @property
    def items(self) -> Tensor:
        return self.keys & ITEM_MASK

    def at(self, rows: Tensor, items: Tensor) -> Tensor:
        places, is_there = places_in(self.keys, keys_of(rows, items))
        return self.values[places] * is_there

    def largest(self, rows: int, count: int) -> tuple[Tensor, Tensor]:
        """The items and bf16 values of each row's largest entries, [rows, count], padded with 0."""
        falling = 0x7FFF - self.values.bfloat16().view(torch.int16)
        packed = ascending(keys_of(self.rows << 16 | falling, self.items))
        ends = torch.searchsorted(self.rows, torch.arange(rows + 1, device=packed.device))
        places = ends[:-1, None] + torch.arange(count, device=packed.device)
        is_entry = places < ends[1:, None]
        packed = packed[places * is_entry]
        values = (0x7FFF - (packed >> ITEM_BITS).short()).view(torch.bfloat16)
        return (packed & ITEM_MASK) * is_entry, values * is_entry


def item_to_item(terms: Terms, history: WeightedItems) -> SparseRows | None:
    """What each user's items add to the scores of their neighbours."""
    if terms.neighbours is None or terms.affinities is None or not len(history.items):
        return None
    values = terms.affinities[history.items] * history.weights[:, None]
    return SparseRows.summing(history.owners[:, None], terms.neighbours[history.items], values)
