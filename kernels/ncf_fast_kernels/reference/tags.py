"""Finished rows from tags, and the transpose, in shapes that are fixed, as a CUDA graph needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import FIRST_TAG_UNIT, Batch, Learner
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


def entries_of(learner: Learner, side: int, ids: Tensor, seed: Tensor | None) -> Entries | None:
    """For the next step on examples with this seed, or None if the ids have only their own rows.

    `side` is 0 for users and 1 for items.
    """
    table, tags, count = learner.parameters[side], learner.tags[side], len(ids)
    if tags is None or not count:  # a rank's share may be empty
        return None
    assert seed is not None
    ordered, order = ids.sort(stable=True)
    leaders = order[torch.searchsorted(ordered, ids)]
    starts = tags.offsets[ids]
    lengths = tags.offsets[ids + 1] - starts
    unit = ids.new_full((1,), FIRST_TAG_UNIT + side)
    is_kept = keeps(seed + learner.rule.step, ids, unit, tags.dropout)[:, 0] | (lengths == 0)

    # Each distinct id has an entry for its own row, of rank -1, and then one for each tag.
    sizes = (1 + lengths) * (leaders == torch.arange(count, device=ids.device))
    ends = sizes.cumsum(0)
    distinct = min(count, len(tags.finished))
    numbers = torch.arange(distinct + tags.most_tags[distinct], device=ids.device)
    is_real = numbers < ends[-1]
    # Spare entries go round the places, or a GPU's atomics would all wait for one of them.
    places = torch.where(is_real, torch.searchsorted(ends, numbers, right=True), numbers % count)
    ranks = numbers - (ends - lengths)[places]
    is_tag = ranks >= 0
    tag_rows = tags.rows[(starts[places] + ranks).clamp(0, len(tags.rows) - 1)]
    is_used = is_real & (is_tag | is_kept[places])
    rows = torch.where(is_used, torch.where(is_tag, tag_rows, ids[places]), len(table) - 1)
    dtype = torch.promote_types(table.dtype, torch.float32)
    weights = is_used.to(dtype) / torch.where(is_tag, lengths[places], 1).clamp(min=1)
    return Entries(ids, leaders, places, rows, weights[:, None])


def finish_rows(learner: Learner, batch: Batch) -> list[Entries | None]:
    """Write the batch's finished rows where the model reads them. Return both sides' entries."""
    if not any(learner.tags):
        return [None, None]
    sides = enumerate((batch.users, batch.item_ids))
    both = [entries_of(learner, side, ids, batch.seed) for side, ids in sides]
    for table, tags, entries in zip(learner.parameters, learner.tags, both, strict=False):
        if tags is not None and entries is not None:
            terms = table[entries.rows] * entries.weights
            sums = terms.new_zeros(len(entries.ids), table.shape[1])
            rows = sums.index_add_(0, entries.places, terms)[entries.leaders]
            if table.dtype == torch.bfloat16:
                rows = round_to_bf16(rows, learner.rule.step, entries.ids)
            tags.finished[entries.ids] = rows  # equal ids write equal values
    return both


def spread(entries: Entries, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """From a gradient for each of the batch's ids: rows of the learner's table, and theirs."""
    sums = torch.zeros_like(gradients).index_add_(0, entries.leaders, gradients)
    return entries.rows, sums[entries.places].mul_(entries.weights)
