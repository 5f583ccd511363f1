"""Time to a target accuracy: ours and stock PyTorch, from the same weights on the same batches."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
import torch

from ncf_fast import Interactions, split
from ncf_fast.fitted.record import Fitted
from ncf_fast.training import validation
from ncf_fast.training.device_lists import on_device
from ncf_fast_kernels.contract import Batch

from . import measure
from .steppers import STEPPERS
from .workload import Case, Workload

BATCH_SIZE, NEGATIVES = 1024, 1
TARGET_SHARE = 0.95  # of the lower of the two baselines' best


def _epochs(
    name: str, train: Interactions, held_out: Interactions, device: torch.device
) -> Iterator[tuple[float, float]]:
    """After each epoch: seconds of training so far, drawing batches aside, and the metric."""
    work = Workload(
        Case("paper", train.num_users, train.num_items, device, data=train), BATCH_SIZE, NEGATIVES
    )
    stepper, trainer, spent = STEPPERS[name](work, True), work.trainer, 0.0
    fitted = Fitted(work.module, train.user_ids, train.item_ids, work.seen, asdict(work.settings))
    held = validation.given(held_out, train, on_device(work.seen, device), np.random.default_rng(0))
    stepper.run(1)  # compiles
    work.batches = max(1, len(train) // BATCH_SIZE)
    for epoch in range(1000):
        trainer.seed.fill_(epoch)
        order = trainer.examples.shuffled(epoch).long()
        work.pool = Batch(*trainer.draw(order)[:2])
        work.cursor = 0
        spent += measure.seconds(lambda: stepper.run(work.batches), device)
        if name == "ncf_fast":
            trainer.publish()
        yield spent, held.judge(fitted.scorer()).means[validation.SCORE]


def run(corpus: str, data: Interactions, device: torch.device, epochs: int) -> list[dict[str, Any]]:
    train, held_out = split(data, method="random", test_size=0.1, random_state=0)
    names = ("torch_dense", "torch_sparse", "ncf_fast")
    # An epoch of each in turn, so that a drifting machine treats all alike.
    rounds = list(
        islice(
            zip(*(_epochs(name, train, held_out, device) for name in names), strict=True), epochs
        )
    )
    curves = dict(zip(names, zip(*rounds, strict=True), strict=True))
    target = TARGET_SHARE * min(max(score for _, score in curves[name]) for name in names[:2])
    return [
        {
            "name": f"race/{corpus}/{name}",
            "metric": f"seconds to validation {validation.METRIC} {target:.3f}",
            "value": next((spent for spent, score in curve if score >= target), None),
            "best": max(score for _, score in curve),
            "better": "lower",
        }
        for name, curve in curves.items()
    ]
