"""Data-parallel training: each rank differentiates a part of a batch, and applies all of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Gradients, Model, Objective
from ncf_fast_kernels.reference.steps import averaged, drawn_objective

from ..data import Interactions
from ..fitted.storage import Saved
from ..ops.sharding import equal_share
from ..options import Options, checked_values
from ..training.processes import OneProcess, T
from ..training.recipe import DataSizes
from ..training.schedule import FitArguments, PathLike
from ..training.settings import Settings
from ..training.trainer import HEAD, ITEM_TABLE, USER_TABLE, Trainer
from .job import Job


def _gathered(share: Tensor, count: int) -> Tensor:
    """All `count` rows, in batch order. Sizes follow from `count`, so the host reads none."""
    ranks = dist.get_world_size()
    if lacking := -(-count // ranks) - len(share):
        share = torch.cat([share, share.new_zeros(lacking, *share.shape[1:])])
    whole = share.new_empty(ranks, *share.shape)
    dist.all_gather(list(whole), share)
    return whole.flatten(0, 1)[:count]


class RankTrainer(Trainer):
    """One rank's part of each step. The contract's bound steps have no place for the exchanges."""

    is_fused = False

    def agree(self, stop: bool) -> bool:
        return Job.any(stop)

    def differentiate(
        self, model: Model, batch: Batch, objective: Objective, own: Tensor, positives: int
    ) -> tuple[Gradients, Tensor]:
        """For this rank's `own` among a step's `positives`. Every rank updates the head alike."""
        objective = drawn_objective(self.learner, self.draws(own), objective)
        objective = averaged(objective, positives, batch.items.shape[1])
        seed = None
        if model.architecture.dropout:
            # Every rank numbers its pairs from 0, so with one seed they would share their masks.
            seed = self.seed + self.learner.rule.step + (dist.get_rank() << 24)
        result = self.backend.loss(model, batch._replace(seed=seed), objective, gradients=True)
        gradients = cast(Gradients, result.gradients)
        dist.all_reduce(sums := torch.cat([gradients.head, result.value[None]]))
        if model.architecture.head_size:
            self.update(HEAD, None, sums[:-1])
        return gradients, sums[-1]

    def step(self, positions: Tensor) -> None:
        count = len(positions)
        own = positions[equal_share(count)]
        batch = self.draw(own)
        gradients, loss = self.differentiate(self.model, batch, self.objective, own, count)

        ids = _gathered(torch.cat([batch.users[:, None], batch.items], 1), count)
        whole = Batch(ids[:, 0].contiguous(), ids[:, 1:].contiguous(), batch.shared)
        pairs = batch.items.numel()
        own_rows = gradients.item_rows[:pairs].unflatten(0, batch.items.shape)
        item_rows = _gathered(own_rows, count).flatten(0, 1)
        if batch.shared is not None:  # the same items on every rank
            dist.all_reduce(shared_rows := gradients.item_rows[pairs:])
            item_rows = torch.cat([item_rows, shared_rows])
        self.update(USER_TABLE, whole.users, _gathered(gradients.user_rows, count))
        self.update(ITEM_TABLE, whole.item_ids, item_rows)
        self.count_step(loss, count)


class Replicas(OneProcess):
    """Every rank runs the whole fit, and rank 0 writes its checkpoints."""

    def __init__(self, job: Job) -> None:
        self.job, self.trainer = job, RankTrainer
        self.per_device = job.local_size if job.device.type == "cpu" else 1

    def settings(self, options: Options, arguments: FitArguments, sizes: DataSizes) -> Settings:
        """They differ between the ranks only in their device."""
        job, settings = self.job, super().settings(options, arguments, sizes)
        if settings.architecture.batch_norm:
            raise ValueError(
                "--batch-norm does not work under torchrun: each rank sees only a part of a batch"
            )
        job.check_same((sizes, self.fingerprint(arguments.data)), "the ranks read different data")
        job.check_same(arguments.features.fingerprint(), "the ranks read different features")
        job.check_same(checked_values(options), "the ranks were given different options")
        seed = job.once(lambda: settings.random_state)
        return replace(settings, random_state=seed, device=str(job.device))

    def once(self, compute: Callable[[], T]) -> T:
        return self.job.once(compute)

    def check_can_save(self, checkpoint: PathLike, resume: bool) -> None:
        self.job.once(partial(super().check_can_save, checkpoint, resume))

    def save(self, checkpoint: PathLike, saved: Saved) -> None:
        # The others wait, since a rank's exit ends the job.
        self.job.once(partial(super().save, checkpoint, saved))

    def load(self, checkpoint: PathLike, data: Interactions, device: str) -> Saved | None:
        saved = super().load(checkpoint, data, device)
        self.job.check_same(
            saved and saved.snapshot and saved.snapshot.progress,
            f"cannot resume: the ranks do not all see the same file at {checkpoint}",
        )
        return saved
