"""Data-parallel training: each rank differentiates a part of a batch, and applies all of it."""

from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Gradients

from ..common.files import check_writable
from ..fitted.storage import Saved
from ..nn import NCF
from ..options import checked_values
from ..training import memory
from ..training.examples import Examples
from ..training.fit import Fit, fingerprint
from ..training.settings import Settings
from ..training.trainer import Trainer
from .job import Job
from .rank_trainer import ITEM_TABLE, USER_TABLE, RankTrainer

T = TypeVar("T")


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
        result = self.differentiate_share(self.model, batch, positions)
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

        self.update(USER_TABLE, whole.users, self._gathered(gradients.user_rows, count))
        self.update(ITEM_TABLE, whole.item_ids, item_rows)
        self.finish_step(result, count)


@dataclass
class ReplicatedFit(Fit):
    """Every rank runs the whole fit, and rank 0 writes its checkpoints."""

    job: Job = field(kw_only=True)

    def _settings(self) -> Settings:
        settings, job = super()._settings(), self.job
        if settings.architecture.batch_norm:
            raise ValueError(
                "--batch-norm does not work under torchrun: each rank sees only a part of a batch"
            )
        sizes = (self.data.num_users, self.data.num_items, fingerprint(self.data))
        job.check_same(sizes, "the ranks read different data")
        job.check_same(checked_values(self.options), "the ranks were given different options")
        seed = job.once(lambda: settings.random_state)
        return replace(settings, random_state=seed, device=str(job.device))

    def _check_room(self) -> None:
        if self.checkpoint is not None and self.job.is_leader:
            check_writable(self.checkpoint)
        self.check_memory(shards=1)

    def check_memory(self, shards: int) -> None:
        sizes = self.data.num_users, self.data.num_items, len(self.data)
        processes = self.job.local_size if self.job.device.type == "cpu" else 1
        memory.check_fits(self.settings, *sizes, shards=shards, processes=processes)

    def _saved_run(self) -> Saved | None:
        saved = super()._saved_run()
        self.job.check_same(
            saved and saved.snapshot and saved.snapshot.progress,
            f"cannot resume: the ranks do not all see the same file at {self.checkpoint}",
        )
        return saved

    def _trainer(self, module: NCF, examples: Examples) -> Trainer:
        return ReplicatedTrainer(module, examples, self.settings, self.job)

    def _save(self, saved: Saved) -> None:
        save = super()._save
        self.job.once(lambda: save(saved))  # the others wait, since a rank's exit ends the job
