"""`ncf-fast warm-up`: reach every CPU kernel once, so that each is compiled and kept on disk.

Widths, losses and optimizers are run-time values of the kernels. BatchNorm and tags compile apart.
"""

import sys
from argparse import Namespace
from typing import Any

import torch

from .. import nn, optim
from ..data import Features, Interactions, planted_interactions
from ..recommender import Recommender

SETTLING_STEPS = 3  # after which a loop runs on what it has bound


def _fit_and_serve(data: Interactions, tags: Features | None = None, **options: Any) -> None:
    model = Recommender(**options, epochs=1, device="cpu", backend="numba", random_state=0)
    model.fit(data, item_features=tags, show_progress=False)
    user, item = model.user_ids_[0], model.item_ids_[0]
    model.recommend(user)
    model.recommend_many()
    model.recommend_from_history([item])
    model.predict(user, item)


def _step_in_a_loop(size: int, batch_norm: bool) -> None:
    module = nn.NCF(size, size, batch_norm=batch_norm, sparse=True, device="cpu", backend="numba")
    criterion, optimizer = nn.BPRLoss(module), optim.LazyAdam(module.parameters())
    rows = torch.arange(4, device="cpu")
    batch = rows, rows, rows.flip(0)
    for _ in range(SETTLING_STEPS):
        optimizer.zero_grad()
        criterion(*batch).backward()
        optimizer.step()
    fused_step = optim.FusedStep(criterion, optimizer)
    for _ in range(SETTLING_STEPS):
        fused_step(*batch)


def run(arguments: Namespace) -> None:
    print("compiling the CPU's kernels, which takes a minute or two", file=sys.stderr)
    data = planted_interactions(300, 160, 16)
    _fit_and_serve(data, model="mf", shared_negatives=True)
    tags = Features(data.item_ids.values, [f"tag {row % 4}" for row in range(data.num_items)])
    _fit_and_serve(data, tags)
    for batch_norm in (False, True):
        _fit_and_serve(data, batch_norm=batch_norm, hidden=(32, 16))
        for size in (4, 64):  # gradients are summed by id only on small tables
            _step_in_a_loop(size, batch_norm)
