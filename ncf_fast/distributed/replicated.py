"""Data-parallel training: each rank differentiates a part of a batch, and applies all of it."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Gradients

from ..data import Interactions
from ..fitted.storage import Saved
from ..nn import NCF
from ..options import Options
from ..training.examples import Examples
from ..training.memory import TagSizes
from ..training.processes import OneProcess, T
from ..training.schedule import PathLike
from ..training.settings import Settings
from ..training.tag_rows import BothTagRows
from ..training.trainer import ITEM_TABLE, USER_TABLE, Trainer
from .job import Job, agreed_settings, check_memory
from .rank_trainer import RankTrainer


class ReplicatedTrainer(RankTrainer):
    def _gathered(self, share: Tensor, count: int) -> Tensor:
        """All `count` rows, in batch order. Sizes follow from `count`, so the host reads none."""
        size = self.job.share_size(count)
        if len(share) < size:
            share = torch.cat([share, share.new_zeros(size - len(share), *share.shape[1:])])
        whole = share.new_empty(self.job.size, *share.shape)
        dist.all_gather(list(whole), share)
        return whole.flatten(0, 1)[:count]

    def step(self, positions: Tensor) -> None:
        count = len(positions)
        batch = self.draw(self.own_share(positions))
        result = self.differentiate_share(self.model, batch, self.objective, positions)
        gradients = cast(Gradients, result.gradients)

        ids = self._gathered(torch.cat([batch.users[:, None], batch.items], 1), count)
        whole = Batch(ids[:, 0].contiguous(), ids[:, 1:].contiguous(), batch.shared)
        pairs = batch.items.numel()
        own_rows = gradients.item_rows[:pairs].unflatten(0, batch.items.shape)
        item_rows = self._gathered(own_rows, count).flatten(0, 1)
        if batch.shared is not None:  # the same items on every rank
            shared_rows = gradients.item_rows[pairs:]
            dist.all_reduce(shared_rows)
            item_rows = torch.cat([item_rows, shared_rows])

        user_rows = self._gathered(gradients.user_rows, count)
        self.update(USER_TABLE, whole.users, user_rows)
        self.update(ITEM_TABLE, whole.item_ids, item_rows)
        self.finish_step(result, count)


class Replicas(OneProcess):
    """Every rank runs the whole fit, and rank 0 writes its checkpoints."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def settings(self, options: Options, data: Interactions) -> Settings:
        return agreed_settings(self.job, options, data)

    def check_memory(self, settings: Settings, data: Interactions, tags: list[TagSizes]) -> None:
        check_memory(self.job, settings, data, shards=1, tags=tags)

    def trainer(
        self, module: NCF, examples: Examples, settings: Settings, tags: BothTagRows
    ) -> Trainer:
        return ReplicatedTrainer(module, examples, settings, self.job, tags)

    def once(self, compute: Callable[[], T]) -> T:
        return self.job.once(compute)

    def check_same(self, value: object, complaint: str) -> None:
        self.job.check_same(value, complaint)

    def check_can_save(self, checkpoint: PathLike) -> None:
        if self.job.is_leader:
            super().check_can_save(checkpoint)

    def save(self, checkpoint: PathLike, saved: Saved) -> None:
        # The others wait, since a rank's exit ends the job.
        self.job.once(partial(super().save, checkpoint, saved))

    def load(self, checkpoint: PathLike, data: Interactions, device: str) -> Saved | None:
        saved = super().load(checkpoint, data, device)
        self.check_same(
            saved and saved.snapshot and saved.snapshot.progress,
            f"cannot resume: the ranks do not all see the same file at {checkpoint}",
        )
        return saved
