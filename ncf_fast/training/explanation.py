"""A user's own items, and which of them raise a score."""

from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F

from ..common.limits import MAX_K, checked_count
from ..fitted.cache import cache_of
from ..fitted.record import Fitted
from ..fitted.requests import requested_rows
from ..fitted.terms import WeightedItems
from ..fitted.visitors import MOST_FITTED
from .smoothing import whitening
from .terms import RIDGE


def history_of(fitted: Fitted, user: Any, unknown: str) -> np.ndarray:
    rows = requested_rows(fitted.user_ids, [user], "user", unknown)
    _, entries = fitted.seen.entries_of(rows[rows >= 0])
    if fitted.values.ages is not None:
        entries = entries[np.argsort(-fitted.values.ages[entries])]
    return fitted.item_ids.take(fitted.seen.items[entries])


def explanation(
    fitted: Fitted, user: Any, item: Any, k: int, unknown: str
) -> tuple[np.ndarray, np.ndarray]:
    """With the user's row in a visitor's closed form, a score is a sum over their items."""
    checked_count("k", k, MAX_K)
    scorer = fitted.scorer(cache_of(fitted.module).model)
    model, terms, device = scorer.model, scorer.terms, scorer.model.head.device
    if scorer.has_tower:
        raise ValueError("this model has no explanation: a trained tower is no sum over items")
    users = requested_rows(fitted.user_ids, [user], "user", unknown)
    (row,) = requested_rows(fitted.item_ids, [item], "item", unknown)
    if min(users[0], row) < 0:
        return fitted.item_ids.take(users[:0]), np.empty(0, np.float32)
    assert scorer.histories is not None
    table = cast(torch.Tensor, model.item.gmf)
    inverse = terms.whitening
    inverse = whitening(table, RIDGE, of_unit_rows=True) if inverse is None else inverse
    target, length = table[row].float(), float(model.user.parts[0][users[0]].norm())
    if model.architecture.cosine:
        target, length = F.normalize(target, dim=0), 1.0
    if model.architecture.has_output:
        target = target * model.head[:-1].abs().float()

    def through_the_row(history: WeightedItems) -> torch.Tensor:
        pulls = F.normalize(table[history.items].float()) * history.weights[:, None] @ inverse
        return length * pulls @ target / pulls.sum(0).norm() / (1 + terms.recency)

    whole = scorer.histories.weighted(users, 1.0, device, MOST_FITTED)
    latest = scorer.histories.weighted(users, terms.decay, device)
    of_latest = terms.recency * through_the_row(latest)
    if terms.neighbours is not None and terms.affinities is not None:
        affinities = terms.affinities[latest.items] * (terms.neighbours[latest.items] == row)
        of_latest += latest.weights * affinities.float().sum(1)
    items, owners = torch.cat([whole.items, latest.items]).unique(return_inverse=True)
    parts = torch.cat([through_the_row(whole), of_latest]).float()
    lifts = parts.new_zeros(len(items)).index_add_(0, owners, parts).cpu().numpy().clip(0)
    best = np.argsort(-lifts, kind="stable")[: min(k, np.count_nonzero(lifts))]
    return fitted.item_ids.take(items.cpu().numpy()[best]), lifts[best] / (lifts.sum() or 1)
