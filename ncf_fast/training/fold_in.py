"""A row for a user who was not in training, learned from their history with all else frozen."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch

from ncf_fast_kernels.contract import Gradients, LossKind, Model, Objective, Rule, Table

from ..data.lists import Lists
from ..fitted.record import Fitted
from ..nn import as_model
from ..ops import dispatch
from ..ops.allocation import new_state
from .examples import examples_of
from .settings import Settings

STEPS = 30
POSITIVES = 128  # a step
MOST_NEGATIVES = 32
RATE = 0.1  # times the typical size of a user's weights
USERS_AVERAGED = 10_000


def fold_in(fitted: Fitted, settings: Settings, history: Lists) -> Model:
    """The model with this one user in place of all its own."""
    model, table = as_model(fitted.module), fitted.module.user_embedding.weight.detach()
    known = table[:: max(1, len(table) // USERS_AVERAGED)].to(model.head.dtype)
    row, device = known.mean(0, keepdim=True), table.device
    model = model._replace(user=Table.from_packed(row, model.architecture))
    if len(history.items) == model.item.rows:
        return model  # no negatives to learn from

    pairs = examples_of(
        history, model.item.rows, replace(settings, negative_sampling="uniform")
    ).pairs
    state, rate = new_state("adam", row), RATE * known.square().mean().sqrt()
    negatives, backend = min(settings.negatives, MOST_NEGATIVES), fitted.module.backend
    labels = row.new_zeros(POSITIVES, 1 + negatives)
    labels[:, 0] = 1
    objective = Objective(
        cast(LossKind, settings.loss), labels, None, settings.l2, settings.temperature
    )
    order = np.resize(np.random.default_rng(0).permutation(len(history.items)), (STEPS, POSITIVES))
    for number, positions in enumerate(torch.from_numpy(order).to(device), 1):
        step = torch.tensor(number, device=device)
        rule = Rule("adam", step, rate * (1 - (number - 1) / STEPS))
        batch = dispatch.choose(backend, row).sample(pairs, positions, negatives, step)
        result = dispatch.run(backend, model, lambda b: b.loss(model, batch, objective, True))  # noqa: B023
        gradient = cast(Gradients, result.gradients).user_rows.mean(0, keepdim=True)
        dispatch.load("reference").update_rows(row, state, None, gradient, rule)
    return model
