"""Scorers for those whose rows the tables lack: visitors, and users with events since training."""

from collections.abc import Callable

import numpy as np
import torch

from ncf_fast_kernels.contract import Table

from ..data.lists import Lists
from .record import Fitted
from .scorer import Scorer
from .terms import Histories, directions, turned

FoldIn = Callable[[Fitted, Lists, np.ndarray], Table]  # `training.fold_in`, a layer above
MOST_FITTED = 1024  # items of one history, evenly spaced
USERS_FITTED = 256  # at a time
SESSION_SHARE = 0.3  # of a user's row, at least, where recency gives the new events none


def for_visitors(fitted: Fitted, scorer: Scorer, histories: Histories, fold_in: FoldIn) -> Scorer:
    """Its users are those of the histories. A row is in closed form if the model has one."""
    model, terms, lists = scorer.model, scorer.terms, histories.lists
    users = np.arange(len(lists.offsets) - 1)
    if terms.user_length and not scorer.has_tower:
        blocks = (users[start : start + USERS_FITTED] for start in users[::USERS_FITTED])
        weighted = (histories.weighted(b, 1.0, model.head.device, MOST_FITTED) for b in blocks)
        units = torch.cat([directions(model, terms, history) for history in weighted])
        table = Table(None, terms.user_length * units)
    else:
        assert histories.weights is not None
        weights = np.split(histories.weights, lists.offsets[1:-1])
        rows = [fold_in(fitted, lists.of_users(users[[user]]), weights[user]) for user in users]
        parts = zip(*rows, strict=True)
        table = Table(*(None if each[0] is None else torch.cat(each) for each in parts))
    return scorer._replace(model=model._replace(user=table), histories=histories)


def with_recent(
    fitted: Fitted, scorer: Scorer, row: int, recent: Histories, fold_in: FoldIn
) -> Scorer:
    """Its one user is the one in this row, whose history goes on with the `recent` items."""
    assert recent.ages is not None
    entries, new = fitted.seen.entries_of(np.array([row]))[1], recent.lists.items
    weights, _, ages = fitted.values.at(entries)
    weights = np.ones(len(entries)) if weights is None else weights / weights.sum() * len(entries)
    ages = np.zeros(len(entries), np.int32) if ages is None else ages
    items, firsts = np.unique(np.append(new, fitted.seen.items[entries]), return_index=True)
    ages = np.append(recent.ages.clip(0), ages + len(new))[firsts]
    ages = np.unique(ages, return_inverse=True)[1]  # less the gaps that repeats have left
    weights = np.append(np.ones(len(new)), weights)[firsts]
    whole = Histories(Lists(np.array([0, len(items)]), items), ages, weights)
    model, terms = scorer.model, scorer.terms
    if not terms.user_length:
        return for_visitors(fitted, scorer, whole, fold_in)
    share = max(len(new) / len(items), 0.0 if terms.recency else SESSION_SHARE)
    history = recent.weighted(np.array([0]), 1.0, model.head.device, MOST_FITTED)
    users = torch.tensor([row], device=model.head.device)
    model = turned(model, users, directions(model, terms, history), share)
    return scorer._replace(model=model, histories=whole)
