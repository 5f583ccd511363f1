"""Data-parallel training: each rank differentiates a part of a batch, and applies all of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Gradients, Result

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

T = TypeVar("T")


class RankTrainer(Trainer):
    """One rank's part of each step, with a head that is the same on every rank."""

    def __init__(self, module: NCF, examples: Examples, settings: Settings, job: Job) -> None:
        super().__init__(module, examples, settings)
        self.job, self.graph, self.dropout_stream = job, None, job.rank << 24

    @property
    def steps_a_call(self) -> int:
        return 0

    def agree(self, stop: bool) -> bool:
        return self.job.any(stop)

    def once(self, compute: Callable[[], T]) -> T:
        return self.job.once(compute)

    def differentiate_share(self, batch: Batch, positions: Tensor) -> Result:
        """`batch` is this rank's share of `positions`. The ranks' results sum to the whole's."""
        weights = self.weights_at(positions[self.job.share(len(positions))])
        return self.differentiate(batch, self.objective(batch, weights, len(positions)))

    def finish_step(self, result: Result, positives: int) -> None:
        sums = torch.cat([cast(Gradients, result.gradients).head, result.value[None]])
        dist.all_reduce(sums)
        self.update(2, None, sums[:-1])
        self.loss_sum.add_(sums[-1], alpha=positives)
        self.rule.step.add_(1)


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
        batch = self.draw(positions[self.job.share(count)])
        result = self.differentiate_share(batch, positions)
        user_rows, item_rows, _ = cast(Gradients, result.gradients)

        ids = self._gathered(torch.cat([batch.users[:, None], batch.items], 1), count)
        whole = Batch(ids[:, 0].contiguous(), ids[:, 1:].contiguous(), batch.shared)
        own, shared = item_rows[: batch.items.numel()], item_rows[batch.items.numel() :]
        item_rows = self._gathered(own.unflatten(0, batch.items.shape), count).flatten(0, 1)
        if batch.shared is not None:  # the same items on every rank
            dist.all_reduce(shared)
            item_rows = torch.cat([item_rows, shared])

        self.update(0, whole.users, self._gathered(user_rows, count))
        self.update(1, whole.item_ids, item_rows)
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
