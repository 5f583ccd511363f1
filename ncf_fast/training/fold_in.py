"""A row for a user who was not in training, learned from their history with all else frozen."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import Gradients, Model, Objective, Rule, Table
from ncf_fast_kernels.traits import LossKind, loss_traits

from ..data.lists import Lists
from ..fitted.record import Fitted
from ..nn import as_model
from ..ops.allocation import new_state
from ..ops.backends import CheckedBackend
from ..ops.ranking import gmf_part, without_unused_tower
from .examples import examples_of
from .settings import Settings, settings_of
from .smoothing import smooth_newcomer
from .tower import was_trained_gmf_first

STEPS = 30
POSITIVES = 128  # per step
MOST_NEGATIVES = 32
RATE = 0.1  # times the typical size of a user's weights
USERS_AVERAGED = 10_000


def _objective(settings: Settings, row: Tensor, negatives: int) -> Objective:
    labels = None
    if loss_traits(settings.loss).needs_target:
        labels = row.new_zeros(POSITIVES, 1 + negatives)
        labels[:, 0] = 1
    kind = cast(LossKind, settings.loss)
    return Objective(kind, target=labels, l2=settings.l2, temperature=settings.temperature)


def _positions(count: int, weights: np.ndarray) -> np.ndarray:
    """The history's entry for each positive of each step. An entry comes up as its weight says."""
    rng = np.random.default_rng(0)
    if (weights == weights[0]).all():
        return np.resize(rng.permutation(count), (STEPS, POSITIVES))
    marks = (np.arange(STEPS * POSITIVES) + 0.5) / (STEPS * POSITIVES)
    ends = (weights / weights.max()).cumsum()
    return rng.permutation(np.searchsorted(ends, marks * ends[-1])).reshape(STEPS, POSITIVES)


def _learn(
    model: Model, row: Tensor, size: Tensor, settings: Settings, history: Lists, order: np.ndarray
) -> None:
    """Train `row`, the model's only user, whose weights should come to be of about this size."""
    uniform = replace(settings, negative_sampling="uniform")
    pairs = examples_of(history, model.item.rows, uniform).pairs
    negatives = min(settings.negatives, MOST_NEGATIVES)
    objective = _objective(settings, row, negatives)
    state = new_state("adam", row)
    first_rate = RATE * size
    batches = torch.from_numpy(order).to(row.device)
    backend = CheckedBackend(settings.backend)
    for finished, positions in enumerate(batches):
        step = torch.tensor(finished + 1, device=row.device)
        batch = backend.sample(model, pairs, positions, negatives, seed=step)
        result = backend.loss(model, batch, objective, gradients=True)
        gradient = cast(Gradients, result.gradients).user_rows.mean(0, keepdim=True)
        rule = Rule("adam", step, lr=first_rate * (1 - finished / STEPS))
        # One row is not worth compiling a kernel for.
        CheckedBackend("reference").update_rows(row, state, None, gradient, rule)


def fold_in(fitted: Fitted, history: Lists, weights: np.ndarray) -> Table:
    """The user's row, as a table of the parts that the model ranks by.

    The user goes the way that the others went: they are trained as those were, and then smoothed.
    """
    settings = settings_of(fitted)
    served = as_model(fitted.module)
    table = fitted.module.user_embedding.weight.detach()
    known_rows = table[:: max(1, len(table) // USERS_AVERAGED)].to(served.head.dtype)
    row = known_rows.mean(0, keepdim=True).contiguous()
    served = served._replace(user=Table.from_packed(row, served.architecture))
    if len(history.items) in (0, served.item.rows):
        return without_unused_tower(served).user  # no positives or no negatives to learn from

    trained, learned = served, row
    if was_trained_gmf_first(fitted):
        trained, learned = gmf_part(served), cast(Tensor, served.user.gmf)
    is_smoothed = settings.smoothing or settings.popularity_boost
    if is_smoothed and settings.cosine:
        trained = trained._replace(architecture=replace(trained.architecture, cosine=True))
    order = _positions(len(history.items), weights)
    _learn(trained, learned, known_rows.square().mean().sqrt(), settings, history, order)
    if is_smoothed:
        smooth_newcomer(fitted, cast(Tensor, served.user.gmf), history)
    return without_unused_tower(served).user
