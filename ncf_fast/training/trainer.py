"""Epochs of the contract's `train_steps`. On a GPU, a step never waits for the host."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor

from ncf_fast_kernels.contract import (
    Batch,
    Draws,
    Gradients,
    Learner,
    Objective,
    Rule,
    finished_model,
)
from ncf_fast_kernels.reference.steps import averaged, drawn_batch, drawn_objective, update_of
from ncf_fast_kernels.reference.tags import Entries, entries_of, pool, spread
from ncf_fast_kernels.traits import LossKind, optimizer_traits

from ..nn import NCF, as_model
from ..ops.allocation import as_contiguous, new_state
from ..ops.backends import Door
from ..ops.graph import GRAPHED_DEVICES, Graphed
from ..ops.head import track_statistics, unflatten
from .examples import Examples
from .pooling import NO_TAGS, BothTagRows, put_together, taken_apart
from .settings import Settings, seed_for

T = TypeVar("T")
PARAMETERS = ("user", "item", "head")  # their names in a checkpoint
USER_TABLE, ITEM_TABLE, HEAD = range(3)  # and their places in `Learner.parameters`


def _new_learner(module: NCF, user: Tensor, item: Tensor, settings: Settings) -> Learner:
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
    sum_dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no fp64
    return Learner(
        model.architecture,
        parameters=(user, item, model.head),
        states=(
            new_state(rule.kind, user),
            new_state(rule.kind, item),
            new_state(rule.kind, model.head),
        ),
        rule=rule,
        head_rule=rule._replace(lr=torch.full_like(rule.lr, settings.head_learning_rate)),
        loss_sum=torch.zeros((), dtype=sum_dtype, device=device),
        precision=settings.precision,
        is_dense=traits.is_dense,
    )


class Trainer:
    """Trains a module's tables in place, and a flat copy of its head, which `publish` writes back.

    A table with `tags` is trained as its parts, so it too is up to date only after `publish`.
    All randomness is a function of (random_state, epoch, step), so there is no generator to save.
    """

    def __init__(
        self, module: NCF, examples: Examples, settings: Settings, tags: BothTagRows = NO_TAGS
    ) -> None:
        self.module = module
        self.examples = examples
        self.settings = settings
        self.tags = tags
        user, user_bags = taken_apart(module.user_embedding.weight.detach(), tags[USER_TABLE])
        item, item_bags = taken_apart(module.item_embedding.weight.detach(), tags[ITEM_TABLE])
        self.bags = user_bags, item_bags
        self.learner = _new_learner(module, user, item, settings)
        self.model = finished_model(self.learner, self.bags)
        self.device = self.model.head.device
        self.door = Door(settings.backend)
        self.served_by = self.door.served_by(self.model)
        self.objective = Objective(
            cast(LossKind, settings.loss),
            l2=settings.l2,
            temperature=settings.temperature,
            log_probability=examples.log_probability,
        )
        self.seed = torch.zeros((), dtype=torch.int64, device=self.device)  # of this epoch
        self.graph = Graphed() if self.device.type in GRAPHED_DEVICES else None

    @property
    def steps_per_call(self) -> int:
        columns = 1 + self.settings.negatives
        return self.door.steps_per_call(self.learner, self.settings.batch_size, columns)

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
        """The batch that the next step would draw for the pairs at `positions`."""
        sample = partial(self.door.sample, self.model)
        return drawn_batch(sample, self.learner, self.draws(positions))

    def entries(self, parameter: int, ids: Tensor) -> Entries | None:
        """The trained rows behind these ids in the next step, unless they are the ids' own."""
        bags = self.bags[parameter]
        if bags is None or not len(ids):  # a rank's share may be empty
            return None
        table, seed = self.learner.parameters[parameter], self.seed + self.learner.rule.step
        return entries_of(bags, table, parameter, ids, seed)

    def pool(self, batch: Batch) -> list[Entries | None]:
        """Write the batch's finished rows where the model reads them. Return both `entries`."""
        both = [self.entries(*each) for each in enumerate((batch.users, batch.item_ids))]
        for bags, table, entries in zip(self.bags, self.learner.parameters, both, strict=False):
            if bags is not None and entries is not None:
                pool(bags, table, entries, self.learner.rule.step)
        return both

    def update(
        self, parameter: int, ids: Tensor | None, gradients: Tensor, entries: Entries | None = None
    ) -> None:
        """From a gradient for each of `ids`, whose rows may have been pooled from `entries`."""
        if entries is not None:
            ids, gradients = spread(entries, gradients)
        self.door.update_rows(*update_of(self.learner, parameter, ids, gradients))

    def objective_of(self, batch: Batch, positions: Tensor) -> Objective:
        """The mean loss of the batch that was drawn for the pairs at `positions`."""
        objective = drawn_objective(self.learner, self.draws(positions), self.objective)
        return averaged(objective, len(positions), batch.items.shape[1])

    def count_step(self, loss: Tensor, positives: int) -> None:
        self.learner.loss_sum.add_(loss, alpha=positives)
        self.learner.rule.step.add_(1)

    def step_by_operations(self, positions: Tensor) -> Tensor | None:
        """One step, which any back end can take with tags. Return BatchNorm's statistics."""
        batch = self.draw(positions)
        of_users, of_items = self.pool(batch)
        seed = self.seed + self.learner.rule.step if self.model.architecture.dropout else None
        objective = self.objective_of(batch, positions)
        result = self.door.loss(self.model, batch._replace(seed=seed), objective, gradients=True)
        gradients = cast(Gradients, result.gradients)
        self.update(USER_TABLE, batch.users, gradients.user_rows, of_users)
        self.update(ITEM_TABLE, batch.item_ids, gradients.item_rows, of_items)
        if self.learner.architecture.head_size:
            self.update(HEAD, None, gradients.head)
        self.count_step(result.value, len(positions))
        return result.statistics

    def step(self, positions: Tensor) -> None:
        """Take a step on each `batch_size` of the pairs at `positions`."""
        learner, draws, size = self.learner, self.draws(positions), self.settings.batch_size
        statistics: Iterable[Tensor] | None = None
        if not any(self.bags):
            statistics = self.door.train_steps(learner, draws, self.objective, size)
        elif self.door.has_pooled_steps(learner, draws.shared):
            self.door.pooled_steps(learner, self.bags, draws, self.objective, size)
        else:
            results = [self.step_by_operations(part) for part in positions.split(size)]
            statistics = [result for result in results if result is not None]
        if statistics is not None:
            for number, of_step in enumerate(statistics):
                positives = min(size, len(positions) - number * size)
                pairs = positives * (1 + self.settings.negatives)
                track_statistics(self.module.head, of_step, pairs)

    def scale_learning_rates(self, share: float) -> None:
        self.learner.rule.lr.fill_(self.settings.learning_rate * share)
        self.learner.head_rule.lr.fill_(self.settings.head_learning_rate * share)

    def epoch(self, number: int, done: int = 0) -> Iterator[int]:
        """Train on all but the first `done` positives, yielding the running count as it goes."""
        settings = self.settings
        order = self.examples.shuffled(seed_for(settings.random_state, number, 0))
        self.seed.fill_(seed_for(settings.random_state, number, 1))
        self.scale_learning_rates((1 - settings.learning_rate_decay) ** number)
        if not done:
            self.learner.loss_sum.zero_()
        per_call = settings.batch_size * self.steps_per_call
        for start in range(done, len(order), per_call):
            positions = as_contiguous(order[start : start + per_call], torch.int64)
            if self.graph is None:
                self.step(positions)
            else:
                self.graph(self.step, positions)
            yield start + len(positions)

    def agree(self, stop: bool) -> bool:
        """Whether to stop after this step. Every process of a job must give the same answer."""
        return stop

    def once(self, compute: Callable[[], T]) -> T:
        """Compute a result that every process of a job must see alike."""
        return compute()

    def publish(self) -> None:
        """Bring the module up to date."""
        user, item, head = self.learner.parameters
        unflatten(self.module.head, head)
        for table, bags, tags in zip((user, item), self.bags, self.tags, strict=True):
            if bags is not None and tags is not None:
                put_together(table, bags, tags)
        torch.autograd.graph.increment_version([user, item])

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors that resuming needs, beyond the module's."""
        tensors = {"step": self.learner.rule.step, "loss_sum": self.learner.loss_sum}
        for name, state in zip(PARAMETERS, self.learner.states, strict=True):
            if state.mean is not None:
                tensors[f"{name}.mean"] = state.mean
            if state.square is not None:
                tensors[f"{name}.square"] = state.square
        for name, table, bags in zip(PARAMETERS, self.learner.parameters, self.bags, strict=False):
            if bags is not None:  # taking the finished rows apart again would round them
                tensors[f"{name}.parts"] = table
        return tensors

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            if name not in saved or saved[name].shape != tensor.shape:
                raise ValueError(f"cannot resume: the checkpoint's {name} does not fit its model")
            tensor.copy_(saved[name])
