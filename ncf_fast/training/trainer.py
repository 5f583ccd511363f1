"""The training step: sample, loss with gradients, update rows. It never waits for the host."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import (
    Backend,
    Batch,
    Gradients,
    LossKind,
    Objective,
    Result,
    RowState,
    Rule,
    RuleKind,
    terms_per_user,
)

from ..nn import NCF, as_model
from ..ops import dispatch, flat_head
from ..ops.allocation import new_state
from .examples import Examples
from .graph import Graphed
from .settings import Settings

T = TypeVar("T")
RULES: dict[str, RuleKind] = {
    "lazy_adam": "adam",
    "adam": "adam",
    "rowwise_adagrad": "adagrad",
    "sgd": "sgd",
}
PARAMETERS = ("user", "item", "head")


def seed_for(random_state: int, *purpose: int) -> int:
    return int(np.random.SeedSequence([random_state, *purpose]).generate_state(1)[0])


class Trainer:
    """Trains a module's tables in place, and a flat copy of its head, which `publish` writes back.

    All randomness is a function of (random_state, epoch, step), so there is no generator to save.
    """

    dropout_stream = 0  # processes that share a batch must not share their masks

    def __init__(self, module: NCF, examples: Examples, settings: Settings) -> None:
        self.module, self.examples, self.settings = module, examples, settings
        self.model = as_model(module, training=True, precision=settings.precision)
        self.backend = dispatch.choose(settings.backend, self.model)
        self.device = device = self.model.head.device
        tables = (module.user_embedding.weight.detach(), module.item_embedding.weight.detach())
        self.parameters = [*tables, self.model.head]
        kind = RULES[settings.optimizer]
        self.states: list[RowState] = [new_state(kind, table) for table in self.parameters]
        self.rule = Rule(
            kind,
            step=torch.ones((), dtype=torch.int64, device=device),
            lr=torch.full((), settings.learning_rate, dtype=torch.float32, device=device),
            eps=1e-10 if kind == "adagrad" else 1e-8,
            weight_decay=settings.weight_decay,
        )
        self.head_rule = self.rule._replace(
            lr=torch.full_like(self.rule.lr, settings.head_learning_rate)
        )
        self.seed = torch.zeros((), dtype=torch.int64, device=device)
        self.loss_sum = torch.zeros(
            (), dtype=torch.float32 if device.type == "mps" else torch.float64, device=device
        )
        self.graph = Graphed() if device.type == "cuda" else None
        self.labels = None
        if settings.loss == "bce":
            rows = min(settings.batch_size, examples.count)
            self.labels = self.model.head.new_zeros(rows, 1 + settings.negatives)
            self.labels[:, 0] = 1

    def _run(self, operation: Callable[[Backend], T]) -> T:
        return dispatch.run(self.settings.backend, self.model, operation)

    def draw(self, positions: Tensor) -> Batch:
        settings, pairs = self.settings, self.examples.pairs
        own = 0 if settings.shared_negatives else settings.negatives
        batch = self._run(lambda backend: backend.sample(pairs, positions, own, self.seed))
        if own:
            return batch
        shared = self.examples.shared_negatives(settings.negatives, self.seed + self.rule.step)
        if self.model.architecture.shares_negatives:
            return batch._replace(shared=shared)
        return batch._replace(items=torch.cat([batch.items, shared.expand(len(positions), -1)], 1))

    def weights_at(self, positions: Tensor) -> Tensor | None:
        return None if self.examples.weights is None else self.examples.weights[positions]

    def objective(self, batch: Batch, weights: Tensor | None, positives: int) -> Objective:
        """The mean loss of a step with this many positives, of which `batch` may be a part."""
        settings, kind = self.settings, cast(LossKind, self.settings.loss)
        terms = terms_per_user(kind, batch.items.shape[1])
        return Objective(
            kind,
            target=None if self.labels is None else self.labels[: len(batch.users)],
            weight=None if weights is None else weights[:, None].repeat(1, terms),
            l2=settings.l2,
            temperature=settings.temperature,
            scale=1 / (positives * terms),
        )

    def differentiate(self, batch: Batch, objective: Objective) -> Result:
        if self.model.architecture.dropout:
            batch = batch._replace(seed=self.seed + self.rule.step + self.dropout_stream)
        result = self._run(lambda backend: backend.loss(self.model, batch, objective, True))
        if result.statistics is not None:
            flat_head.track_statistics(self.module.head, result.statistics, batch.items.numel())
        return result

    def update(self, index: int, ids: Tensor | None, gradients: Tensor) -> None:
        """One of `PARAMETERS`."""
        table, state = self.parameters[index], self.states[index]
        rule = self.rule if table.dim() == 2 else self.head_rule
        if ids is not None and self.settings.optimizer == "adam":
            gradients, ids = gradients.new_zeros(table.shape).index_add_(0, ids, gradients), None
        if table.numel():
            self._run(lambda backend: backend.update_rows(table, state, ids, gradients, rule))

    def learn(self, batch: Batch, weights: Tensor | None = None) -> None:
        """A step on a batch that is already drawn."""
        result = self.differentiate(batch, self.objective(batch, weights, len(batch.users)))
        for index, ids in enumerate((batch.users, batch.item_ids, None)):
            self.update(index, ids, cast(Gradients, result.gradients)[index])
        self.loss_sum.add_(result.value, alpha=len(batch.users))
        self.rule.step.add_(1)

    def step(self, positions: Tensor) -> None:
        self.learn(self.draw(positions), self.weights_at(positions))

    @property
    def steps_a_call(self) -> int:
        """How many steps `learn_many` should get at a time; 0 where it cannot run them."""
        settings = self.settings
        if (
            self.backend.NAME != "numba"
            or settings.shared_negatives
            or settings.optimizer == "adam"
        ):
            return 0
        from ncf_fast_kernels.cpu import steps

        return steps.steps_a_call(self.model, settings.batch_size, 1 + settings.negatives)

    def learn_many(self, batch: Batch, weights: Tensor | None = None) -> None:
        """The steps that `learn` would take on each `batch_size` rows, in one call to Numba."""
        from ncf_fast_kernels.cpu import steps

        size, objective = self.settings.batch_size, self.objective(batch, weights, 1)
        model, batch = (self.model, self.parameters, self.states), batch._replace(seed=self.seed)
        self.loss_sum += steps.train_steps(
            *model, batch, objective, self.rule, self.head_rule, size
        )
        self.rule.step.add_(-(-len(batch.users) // size))

    def scale_learning_rates(self, remaining: float) -> None:
        self.rule.lr.fill_(self.settings.learning_rate * remaining)
        self.head_rule.lr.fill_(self.settings.head_learning_rate * remaining)

    def epoch(self, number: int, done: int = 0) -> Iterator[int]:
        """Train on all but the first `done` positives, yielding the running count as it goes."""
        settings, size = self.settings, self.settings.batch_size
        order = self.examples.shuffled(seed_for(settings.random_state, number, 0))
        self.seed.fill_(seed_for(settings.random_state, number, 1))
        self.scale_learning_rates((1 - settings.learning_rate_decay) ** number)
        if not done:
            self.loss_sum.zero_()
        many = self.steps_a_call
        for start in range(done, len(order), size * max(many, 1)):
            positions = order[start : start + size * max(many, 1)]
            if many:
                self.learn_many(self.draw(positions), self.weights_at(positions))
            elif self.graph is not None:
                self.graph(self.step, positions)
            else:
                self.step(positions)
            yield start + len(positions)

    def agree(self, stop: bool) -> bool:
        """Whether to stop after this step. Every process of a job must give the same answer."""
        return stop

    def once(self, compute: Callable[[], T]) -> T:
        """A result that every process of a job must see alike."""
        return compute()

    def publish(self) -> None:
        """Bring the module up to date."""
        flat_head.unflatten(self.module.head, self.model.head)
        torch.autograd.graph.increment_version(self.parameters[:2])

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors that resuming needs, beyond the module's."""
        tensors = {"step": self.rule.step, "loss_sum": self.loss_sum}
        for name, state in zip(PARAMETERS, self.states, strict=True):
            moments = {f"{name}.mean": state.mean, f"{name}.square": state.square}
            tensors |= {key: tensor for key, tensor in moments.items() if tensor is not None}
        return tensors

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved[name])
