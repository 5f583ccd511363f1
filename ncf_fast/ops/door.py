"""The one way from tensors to a back end, whose kernels take addresses on trust."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import (
    Backend,
    Batch,
    Draws,
    Gradients,
    Halves,
    Learner,
    Model,
    Objective,
    Pairs,
    Result,
    RowState,
    Rule,
    Seen,
)
from ncf_fast_kernels.pooling import BothBags, PooledSteps, are_fusable, finished_model
from ncf_fast_kernels.preparing import Mirror, PreparedStep, PreparedUpdates, Trained
from ncf_fast_kernels.screen import Request, Search
from ncf_fast_kernels.summing import Differentiated, PreparedLoss, gradient_at

from . import checks, dispatch
from .bags import check_bags
from .table_form import GradientForm

Differentiator = Callable[[Tensor, Batch, Objective], Differentiated]  # the tensor is the flat head


class Door(NamedTuple):
    """The contract's operations. Each checks its arguments, then runs where `dispatch` says."""

    backend: str  # as the user asked for it, so perhaps "auto"

    def served_by(self, model: Model) -> str:
        """The name of the back end that takes this model, to show to the user."""
        return dispatch.choose(self.backend, model).NAME

    def score(self, model: Model, batch: Batch) -> Result:
        checks.check_model(model)
        checks.check_batch(model.architecture, batch, model.head.device)
        return dispatch.run(self._for(batch), model, lambda backend: backend.score(model, batch))

    def loss(self, model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
        checks.check_loss(model, batch, objective)

        def loss(backend: Backend) -> Result:
            return backend.loss(model, batch, objective, gradients)

        return dispatch.run(self._for(batch), model, loss)

    def differentiator(self, model: Model, dense: bool) -> Differentiator:
        """`loss` with its gradients, while the caller sees to it that the tables do not move.

        They are summed by id if the back end prefers that.
        """
        checks.check_model(model)
        form = model.head.shape, model.head.dtype, model.head.device
        chosen = dispatch.choose(self.backend, model)
        prepare = getattr(chosen, "prepare_loss", None)
        prepared: PreparedLoss | None = prepare(model, dense) if prepare else None

        def differentiate(head: Tensor, batch: Batch, objective: Objective) -> Differentiated:
            checks.check_contiguous("the head", head, *form)
            checks.check_batch(model.architecture, batch, head.device)
            checks.check_objective(objective, batch, model)
            backend = chosen if batch.items.shape[1] else dispatch.load("reference")
            if prepared and backend is chosen and (found := prepared(head, batch, objective)):
                return found

            def loss(backend: Backend) -> Result:
                return backend.loss(model._replace(head=head), batch, objective, True)

            result = dispatch.run_on(backend, self.backend, loss)
            user_rows, item_rows, of_head = cast(Gradients, result.gradients)
            user = gradient_at(batch.users, user_rows, model.user.rows)
            item = gradient_at(batch.item_ids, item_rows, model.item.rows)
            return Differentiated(result.value, result.statistics, user, item, of_head)

        return differentiate

    def _for(self, batch: Batch) -> str:
        """Kernels expect at least one item per user, which the reference does not."""
        return self.backend if batch.items.shape[1] else "reference"

    def top_k(
        self, model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
    ) -> tuple[Tensor, Tensor]:
        checks.check_model(model)
        checks.check_halves("the users' halves", users, model)
        checks.check_halves("the items' halves", items, model)
        if seen is not None:
            checks.check_seen(seen, users.rows, model.head.device)
        if not users.rows or not 1 <= k <= items.rows:
            raise ValueError(f"cannot rank the best {k} of {items.rows} for {users.rows} users")

        def top_k(backend: Backend) -> tuple[Tensor, Tensor]:
            return backend.top_k(model, users, items, seen, k)

        return dispatch.run(self.backend, model, top_k)

    def can_search(self, model: Model) -> bool:
        return hasattr(dispatch.choose(self.backend, model), "search")

    def search(self, model: Model, request: Request) -> tuple[np.ndarray, np.ndarray]:
        """Only if `can_search`."""
        checks.check_request(model, request)
        search: Search = cast(Any, dispatch.choose(self.backend, model)).search
        return search(model, request)

    def update_rows(
        self,
        table: Tensor,
        state: RowState,
        ids: Tensor | None,
        gradients: Tensor,
        rule: Rule,
        *,
        keep_gradients: bool = False,
    ) -> None:
        """Unless told to keep them, a back end may overwrite the gradients."""
        checks.check_trained(table, state, rule)
        checks.check_gradients(table, ids, gradients)

        def update_rows(backend: Backend) -> None:
            needs_copy = keep_gradients and backend.SUMS_IN_PLACE and ids is not None
            given = gradients.clone() if needs_copy else gradients
            backend.update_rows(table, state, ids, given, rule)

        dispatch.run(self.backend, table, update_rows)

    def sample(
        self, model: Model, pairs: Pairs, positions: Tensor, negatives: int, seed: Tensor
    ) -> Batch:
        """`model` is not read: the back end that takes it draws its batches too."""
        checks.check_sampling(pairs, positions, seed)
        if positions.device != model.head.device:
            raise ValueError(f"the pairs must be on {model.head.device}, not {positions.device}")

        def sample(backend: Backend) -> Batch:
            return backend.sample(pairs, positions, negatives, seed)

        return dispatch.run(self.backend, model, sample)

    def train_steps(
        self,
        learner: Learner | checks.CheckedLearner,
        examples: Draws | Batch,
        objective: Objective,
        batch_size: int,
    ) -> Tensor | None:
        if isinstance(learner, checks.CheckedLearner):
            checked = learner
            checked.check()
        else:
            checked = checks.CheckedLearner(learner)
        checks.check_examples(checked.model, examples, objective, batch_size)

        def train_steps(backend: Backend) -> Tensor | None:
            return backend.train_steps(checked.learner, examples, objective, batch_size)

        return dispatch.run(self.backend, checked.model, train_steps)

    def prepared_step(
        self, learner: checks.CheckedLearner, mirror: Mirror, batch: Batch, objective: Objective
    ) -> PreparedStep | None:
        """The caller may refill the batch, and must see to it that no tensor moves."""
        prepare = getattr(dispatch.choose(self.backend, learner.model), "prepare_step", None)
        checks.check_examples(learner.model, batch, objective, 1)
        return prepare(learner.learner, mirror, batch, objective) if prepare else None

    def prepared_updates(
        self, trained: Sequence[Trained], shapes: Sequence[torch.Size], rule: Rule
    ) -> Callable[[Sequence[Tensor], Rule], None] | None:
        """For rules of this kind, while the caller sees to it that no tensor moves.

        What it returns takes the `grad` of each table's parameter, which has one of `shapes`.
        """
        backend, *others = {dispatch.choose(self.backend, each.table) for each in trained}
        prepare = getattr(backend, "prepare_updates", None)
        if others or prepare is None:
            return None
        for table, state, steps in trained:
            checks.check_trained(table, state, rule._replace(step=steps))
        prepared: PreparedUpdates = prepare(trained)
        tables = [each.table for each in trained]
        forms = list(map(GradientForm, tables, shapes))

        def update(gradients: Sequence[Tensor], rule: Rule) -> None:
            prepared(list(map(GradientForm.rows_of, forms, gradients)), rule)

        return update

    def chunk_factor(self, model: Model) -> int:
        return dispatch.choose(self.backend, model).CHUNK_FACTOR

    def steps_per_call(self, learner: Learner, batch_size: int, columns: int) -> int:
        backend = dispatch.choose(self.backend, learner.model)
        return backend.steps_per_call(learner, batch_size, columns)

    def has_pooled_steps(self, learner: Learner, shared: bool) -> bool:
        backend = dispatch.choose(self.backend, learner.model)
        return hasattr(backend, "pooled_steps") and are_fusable(learner, shared)

    def pooled_steps(
        self, learner: Learner, bags: BothBags, draws: Draws, objective: Objective, batch_size: int
    ) -> Tensor | None:
        """Only where `has_pooled_steps`."""
        checks.check_learner(learner)
        check_bags(learner, bags)
        model = finished_model(learner, bags)
        checks.check_examples(model, draws, objective, batch_size)
        steps: PooledSteps = vars(dispatch.choose(self.backend, model))["pooled_steps"]
        return steps(learner, bags, draws, objective, batch_size)
