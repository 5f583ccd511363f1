"""Epochs of the contract's bound steps. On a GPU, a step never waits for the host."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Draws, Learner, Objective, Rule
from ncf_fast_kernels.reference.steps import drawn_batch, update_of
from ncf_fast_kernels.reference.tags import entries_of, finish_rows
from ncf_fast_kernels.traits import LossKind, optimizer_traits

from ..nn import NCF, as_model
from ..ops.allocation import as_contiguous, new_state
from ..ops.backends import CheckedBackend
from ..ops.graph import GRAPHED_DEVICES, Graphed
from ..ops.head import track_statistics, unflatten
from .examples import Examples
from .settings import Settings, seed_for
from .tag_rows import NO_TAGS, BothTagRows, put_together, taken_apart

PARAMETERS = ("user", "item", "head")  # their names in a checkpoint
USER_TABLE, ITEM_TABLE, HEAD = range(3)  # and their places in `Learner.parameters`


def _new_learner(module: NCF, settings: Settings, tags: BothTagRows) -> Learner:
    user, user_tags = taken_apart(module.user_embedding.weight.detach(), tags[USER_TABLE])
    item, item_tags = taken_apart(module.item_embedding.weight.detach(), tags[ITEM_TABLE])
    model = as_model(module, training=True)
    device = model.head.device
    traits = optimizer_traits(settings.optimizer)
    rule = Rule(
        traits.rule,
        step=torch.ones((), dtype=torch.int64, device=device),
        lr=torch.full((), settings.learning_rate, dtype=torch.float32, device=device),
        eps=traits.eps,
        weight_decay=settings.weight_decay,
    )
    state_of = partial(new_state, rule.kind)
    sum_dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no fp64
    return Learner(
        model.architecture,
        parameters=(user, item, model.head),
        states=(state_of(user), state_of(item), state_of(model.head)),
        rule=rule,
        head_rule=rule._replace(lr=torch.full_like(rule.lr, settings.head_learning_rate)),
        loss_sum=torch.zeros((), dtype=sum_dtype, device=device),
        precision=settings.precision,
        is_dense=traits.is_dense,
        tags=(user_tags, item_tags),
    )


class Trainer:
    """Trains a module's tables in place, and a flat copy of its head, which `publish` writes back.

    A table with `tags` is trained as its parts, so it too is up to date only after `publish`.
    All randomness is a function of (random_state, epoch, step), so there is no generator to save.
    """

    is_fused = True  # or else `step` is a subclass's, which takes one batch and is never captured

    def __init__(
        self, module: NCF, examples: Examples, settings: Settings, tags: BothTagRows = NO_TAGS
    ) -> None:
        self.module = module
        self.examples = examples
        self.settings = settings
        self.tags = tags
        self.learner = _new_learner(module, settings, tags)
        self.model = self.learner.model
        self.device = self.model.head.device
        self.backend = CheckedBackend(settings.backend)
        self.served_by = self.backend.name_for(self.model)
        self.steps = self.backend.bind_steps(self.learner)
        self.objective = Objective(
            cast(LossKind, settings.loss),
            l2=settings.l2,
            temperature=settings.temperature,
            log_probability=examples.log_probability,
        )
        self.seed = torch.zeros((), dtype=torch.int64, device=self.device)  # of this epoch
        self.graph = Graphed() if self.is_fused and self.device.type in GRAPHED_DEVICES else None

    @property
    def steps_per_call(self) -> int:
        size, columns = self.settings.batch_size, 1 + self.settings.negatives
        return self.backend.steps_per_call(self.learner, size, columns) if self.is_fused else 1

    @property
    def count(self) -> int:
        """Of an epoch's positives."""
        return self.examples.count

    def repeat(self, positions: Tensor, times: int) -> None:
        """Take the pairs at these positions this many more times an epoch."""
        usable = self.examples.usable
        usable = torch.arange(self.count, device=self.device) if usable is None else usable
        self.examples = replace(self.examples, usable=torch.cat([usable, positions.repeat(times)]))

    def draws(self, positions: Tensor) -> Draws:
        return Draws(
            self.examples.pairs,
            positions,
            self.settings.negatives,
            self.seed,
            shared=self.settings.shared_negatives,
            weights=self.examples.weights,
        )

    def draw(self, positions: Tensor) -> Batch:
        """The next step's batch for the pairs at `positions`, with its rows finished from tags."""
        batch = drawn_batch(
            partial(self.backend.sample, self.model), self.learner, self.draws(positions)
        )
        finish_rows(self.learner, batch)
        return batch

    def update(self, parameter: int, ids: Tensor | None, gradients: Tensor) -> None:
        """From a gradient for the finished row of each of `ids`, or for the whole head."""
        entries = None if ids is None else entries_of(self.learner, parameter, ids, self.seed)
        self.backend.update_rows(*update_of(self.learner, parameter, ids, gradients, entries))

    def count_step(self, loss: Tensor, positives: int) -> None:
        self.learner.loss_sum.add_(loss, alpha=positives)
        self.learner.rule.step.add_(1)

    def step(self, positions: Tensor) -> None:
        """Take a step on each `batch_size` of the pairs at `positions`."""
        size = self.settings.batch_size
        statistics = self.steps(self.draws(positions), self.objective, size).statistics
        for number, of_step in enumerate(() if statistics is None else statistics):
            pairs = min(size, len(positions) - number * size) * (1 + self.settings.negatives)
            track_statistics(self.module.head, of_step, pairs)

    def scale_learning_rates(self, share: float) -> None:
        self.learner.rule.lr.fill_(self.settings.learning_rate * share)
        self.learner.head_rule.lr.fill_(self.settings.head_learning_rate * share)

    def calls(self, seed: int, done: int) -> Iterator[Tensor]:
        """The positions of each call of `step`, after the first `done` of an epoch."""
        order, size = self.examples.shuffled(seed), self.settings.batch_size * self.steps_per_call
        for start in range(done, len(order), size):
            yield as_contiguous(order[start : start + size], torch.int64)

    def epoch(self, number: int, done: int = 0) -> Iterator[int]:
        """Train on all but the first `done` positives, yielding the running count as it goes."""
        settings = self.settings
        self.seed.fill_(seed_for(settings.random_state, number, 1))
        self.scale_learning_rates((1 - settings.learning_rate_decay) ** number)
        if not done:
            self.learner.loss_sum.zero_()
        for positions in self.calls(seed_for(settings.random_state, number, 0), done):
            if self.graph is None:
                self.step(positions)
            else:
                self.graph(self.step, positions)
            done += len(positions)
            yield done

    def agree(self, stop: bool) -> bool:
        """Whether to stop after this step. Every process of a job must give the same answer."""
        return stop

    def publish(self) -> None:
        """Bring the module up to date."""
        user, item, head = self.learner.parameters
        unflatten(self.module.head, head)
        for table, trained, tags in zip((user, item), self.learner.tags, self.tags, strict=True):
            if trained is not None and tags is not None:
                put_together(table, trained, tags)
        torch.autograd.graph.increment_version([user, item])

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors that resuming needs, beyond the module's."""
        tensors = {"step": self.learner.rule.step, "loss_sum": self.learner.loss_sum}
        for name, state in zip(PARAMETERS, self.learner.states, strict=True):
            if state.mean is not None:
                tensors[f"{name}.mean"] = state.mean
            if state.square is not None:
                tensors[f"{name}.square"] = state.square
        for name, table, tags in zip(
            PARAMETERS, self.learner.parameters, self.learner.tags, strict=False
        ):
            if tags is not None:  # taking the finished rows apart again would round them
                tensors[f"{name}.parts"] = table
        return tensors

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            if name not in saved or saved[name].shape != tensor.shape:
                raise ValueError(f"cannot resume: the checkpoint's {name} does not fit its model")
            tensor.copy_(saved[name])
