"""Cold ids: those that have features and no pairs.

They never take part in training, so nothing pushes them down as negatives, and they move neither
the smoothing nor validation. They join the tables afterwards, with the mean of their tags' rows.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.counter import random_bits

from ..data import Ids
from ..data.lists import Lists
from ..fitted.record import Fitted, Population
from ..nn import module_holding
from ..ops import allocation
from ..options import shape_options_of
from .neighbours import blocks_of
from .pooling import TagRows

ROWS_SAMPLED = 10_000
LENGTH_SHARE = 0.8  # of the median row with pairs, whose place is surer
JITTER = 3e-5  # of each weight, at most: enough to show in an fp32 score


def have_pairs(fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
    """A boolean for each user, and one for each item."""
    counts = np.bincount(fitted.seen.items, minlength=len(fitted.item_ids))
    return fitted.seen.counts > 0, counts > 0


def _jitter(rows: np.ndarray, like: Tensor) -> Tensor:
    """Without it, of the items that have the same tags, every user would be shown the first."""
    numbers = torch.from_numpy(rows).to(like.device)
    columns = torch.arange(like.shape[1], device=like.device)
    return 1 + JITTER * (random_bits(numbers.new_zeros(()), numbers, columns) / (1 << 31) - 1)


def _fill_cold(fitted: Fitted, side: Population, is_warm: np.ndarray) -> None:
    ids, table, tags = side
    if tags is None or is_warm.all():
        return
    warm = np.flatnonzero(is_warm)
    typical = table[warm[:: max(1, len(warm) // ROWS_SAMPLED)]].float()
    gmf = slice(fitted.settings["mlp_dim"], None)
    # Smoothing and the boost lengthen the other rows, which would then outscore every cold one.
    is_served_form = fitted.settings["smoothing"] or fitted.settings["popularity_boost"]
    length = LENGTH_SHARE * typical[:, gmf].norm(dim=1).median()
    cold = np.flatnonzero(~is_warm)
    lists = tags.lists_of(ids.subset(~is_warm))
    lists = lists.without(np.flatnonzero(~tags.is_learned[lists.items]))
    has_none = lists.counts == 0
    for rows, means in TagRows(lists, tags.weights).means(table[: len(cold)]):
        if is_served_form:
            means[:, gmf] = length * F.normalize(means[:, gmf])
        means[has_none[rows]] = typical.mean(0)
        means *= _jitter(cold[rows], means)
        table[cold[rows]] = means.to(table.dtype)


def _rows_at(table: Tensor, places: np.ndarray) -> Tensor:
    """A copy of these rows. A place of -1 gives some row, for the caller to write over."""
    rows = allocation.zeros((len(places), table.shape[1]), table.dtype, table.device)
    for block in blocks_of(rows):
        rows[block] = table[places[block]]
    return rows


def _renumbered(fitted: Fitted, user_ids: Ids, item_ids: Ids) -> Fitted:
    """A copy with a row for each of these ids, among which are all that have pairs."""
    state = fitted.module.state_dict()
    names = "user_embedding.weight", "item_embedding.weight"
    for name, side, ids in zip(names, fitted.sides, (user_ids, item_ids), strict=True):
        state[name] = _rows_at(side.table, side.ids.find(ids))
    shape = shape_options_of(fitted.settings)
    module = module_holding(state, **shape, copy_tables=False, backend=fitted.module.backend)
    users = user_ids.find(fitted.user_ids)[fitted.seen.users]
    items = item_ids.find(fitted.item_ids)[fitted.seen.items]
    return replace(
        fitted,
        module=module.eval(),
        user_ids=user_ids,
        item_ids=item_ids,
        seen=Lists.of(users, items, len(user_ids)),
        whitening=None,
    )


def without_cold_ids(fitted: Fitted) -> Fitted:
    if not fitted.tags:
        return fitted
    users, items = have_pairs(fitted)
    if users.all() and items.all():
        return fitted
    return _renumbered(fitted, fitted.user_ids.subset(users), fitted.item_ids.subset(items))


def with_cold_ids(fitted: Fitted, earlier: Fitted | None = None) -> Fitted:
    """The model with a fresh row for each cold id. The ids of an `earlier` form keep their rows."""
    if not fitted.tags:
        return fitted
    user_ids, item_ids = (
        first.ids.extended(side.ids).extended(side.ids if side.tags is None else side.tags.ids)
        for first, side in zip((earlier or fitted).sides, fitted.sides, strict=True)
    )
    result = _renumbered(fitted, user_ids, item_ids)
    with torch.autocast(result.sides[0].table.device.type, enabled=False):
        for side, is_warm in zip(result.sides, have_pairs(result), strict=True):
            _fill_cold(result, side, is_warm)
    return result
