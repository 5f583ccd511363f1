"""Pooling and its transpose, in shapes that the batch's size fixes, as a CUDA graph needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import FIRST_UNIT, Bags
from ..counter import keeps, round_to_bf16


class Entries(NamedTuple):
    """A sparse matrix from the rows of the learner's table to a batch's distinct ids.

    Spare entries, and those of dropped ids, give the spare row a weight of zero.
    """

    ids: Tensor  # [n] the batch's
    leaders: Tensor  # [n] for each of them, one place that stands for all its equals
    places: Tensor  # [entries] such places
    rows: Tensor  # [entries]
    weights: Tensor  # [entries, 1]


def entries_of(bags: Bags, table: Tensor, side: int, ids: Tensor, seed: Tensor) -> Entries:
    """`seed` is the step's dropout seed, and `side` is 0 for users and 1 for items."""
    count = len(ids)
    ordered, order = ids.sort(stable=True)
    leaders = order[torch.searchsorted(ordered, ids)]
    starts = bags.offsets[ids]
    lengths = bags.offsets[ids + 1] - starts
    unit = ids.new_full((1,), FIRST_UNIT + side)
    is_kept = keeps(seed, ids, unit, bags.dropout)[:, 0] | (lengths == 0)

    # Each distinct id has an entry for its own row, of rank -1, and then one for each tag.
    sizes = (1 + lengths) * (leaders == torch.arange(count, device=ids.device))
    ends = sizes.cumsum(0)
    distinct = min(count, len(bags.finished))
    numbers = torch.arange(distinct + bags.most_tags[distinct], device=ids.device)
    is_real = numbers < ends[-1]
    # Spare entries go round the places, or a GPU's atomics would all wait for one of them.
    places = torch.where(is_real, torch.searchsorted(ends, numbers, right=True), numbers % count)
    ranks = numbers - (ends - lengths)[places]
    is_tag = ranks >= 0
    tags = bags.tags[(starts[places] + ranks).clamp(0, len(bags.tags) - 1)]
    is_used = is_real & (is_tag | is_kept[places])
    rows = torch.where(is_used, torch.where(is_tag, tags, ids[places]), len(table) - 1)
    dtype = torch.promote_types(table.dtype, torch.float32)
    weights = is_used.to(dtype) / torch.where(is_tag, lengths[places], 1).clamp(min=1)
    return Entries(ids, leaders, places, rows, weights[:, None])


def pool(bags: Bags, table: Tensor, entries: Entries, step: Tensor) -> None:
    """Write the finished rows of the batch's ids. Equal ids write equal values."""
    terms = table[entries.rows] * entries.weights
    sums = terms.new_zeros(len(entries.ids), table.shape[1]).index_add_(0, entries.places, terms)
    rows = sums[entries.leaders]
    if table.dtype == torch.bfloat16:
        rows = round_to_bf16(rows, step, entries.ids)
    bags.finished[entries.ids] = rows


def spread(entries: Entries, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """From a gradient for each of the batch's ids: rows of the learner's table, and theirs."""
    sums = torch.zeros_like(gradients).index_add_(0, entries.leaders, gradients)
    return entries.rows, sums[entries.places].mul_(entries.weights)
