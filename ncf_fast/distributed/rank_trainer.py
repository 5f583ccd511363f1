"""One rank's part of each step. The contract's bound steps have no place for the exchanges."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Gradients, Model, Objective, Result
from ncf_fast_kernels.reference.steps import averaged, drawn_objective

from ..nn import NCF
from ..training.examples import Examples
from ..training.settings import Settings
from ..training.tag_rows import NO_TAGS, BothTagRows
from ..training.trainer import HEAD, Trainer
from .job import Job

T = TypeVar("T")


class RankTrainer(Trainer):
    """Keeps a head that is the same on every rank. A subclass's `step` deals with the tables."""

    def __init__(
        self,
        module: NCF,
        examples: Examples,
        settings: Settings,
        job: Job,
        tags: BothTagRows = NO_TAGS,
    ) -> None:
        super().__init__(module, examples, settings, tags)
        self.job = job
        self.graph = None

    @property
    def steps_per_call(self) -> int:
        return 1

    def agree(self, stop: bool) -> bool:
        return self.job.any(stop)

    def once(self, compute: Callable[[], T]) -> T:
        return self.job.once(compute)

    def own_share(self, positions: Tensor) -> Tensor:
        return positions[self.job.share(len(positions))]

    def differentiate_share(
        self, model: Model, batch: Batch, objective: Objective, positions: Tensor
    ) -> Result:
        """`batch` is this rank's share of `positions`. The ranks' results sum to the whole's."""
        draws = self.draws(self.own_share(positions))
        objective = drawn_objective(self.learner, draws, objective)
        objective = averaged(objective, len(positions), batch.items.shape[1])
        seed = None
        if model.architecture.dropout:
            # Every rank numbers its pairs from 0, so with one seed they would share their masks.
            seed = self.seed + self.learner.rule.step + (self.job.rank << 24)
        return self.backend.loss(model, batch._replace(seed=seed), objective, gradients=True)

    def finish_step(self, result: Result, positives: int) -> None:
        """Sum the head's gradient and the loss over the ranks, and update the head."""
        sums = torch.cat([cast(Gradients, result.gradients).head, result.value[None]])
        dist.all_reduce(sums)
        if self.learner.architecture.head_size:
            self.update(HEAD, None, sums[:-1])
        self.count_step(sums[-1], positives)
