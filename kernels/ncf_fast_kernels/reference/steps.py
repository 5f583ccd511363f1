"""The definition of `train_steps`: a loop of sampling, the loss and three updates.

The loop calls whichever operations it is given, so a back end that has no better way to take some
kind of step runs this loop over its own.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ..contract import (
    Batch,
    Draws,
    Gradients,
    KernelError,
    Learner,
    Model,
    Objective,
    Pairs,
    Result,
    RowState,
    Rule,
)
from ..traits import loss_traits, terms_per_user
from . import formulas, sampling, updates

Sample = Callable[[Pairs, Tensor, int, Tensor], Batch]


class UpdateRows(Protocol):
    def __call__(
        self, table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
    ) -> None: ...


class Operations(NamedTuple):
    """The operations of one back end that a step is made of."""

    sample: Sample
    loss: Callable[[Model, Batch, Objective, bool], Result]
    update_rows: UpdateRows
    # Raises the KernelError that `update_rows` would. It sees all of a step's updates before the
    # first is made, so that another back end can still take the whole step.
    check_update: UpdateRows | None = None


class Update(NamedTuple):
    """The arguments of `update_rows`."""

    table: Tensor
    state: RowState
    ids: Tensor | None
    gradients: Tensor
    rule: Rule


def drawn_batch(sample: Sample, learner: Learner, draws: Draws) -> Batch:
    """The pairs at the positions of `draws`, with the negatives of the learner's next step."""
    own_negatives = 0 if draws.shared else draws.negatives
    batch = sample(draws.pairs, draws.positions, own_negatives, draws.seed)
    batch = batch._replace(seed=draws.seed)
    if not draws.shared:
        return batch
    shared = sampling.sample_shared(draws.pairs, draws.negatives, draws.seed + learner.rule.step)
    if learner.architecture.shares_negatives:
        return batch._replace(shared=shared)
    return batch._replace(items=torch.cat([batch.items, shared.expand(len(batch.users), -1)], 1))


def drawn_objective(learner: Learner, draws: Draws, objective: Objective) -> Objective:
    """`objective` with the targets and the weights of the pairs at the positions of `draws`."""
    head = learner.parameters[2]
    shape = len(draws.positions), terms_per_user(objective.kind, 1 + draws.negatives)
    target = weight = None
    if loss_traits(objective.kind).needs_target:
        target = head.new_zeros(shape)
        target[:, 0].fill_(1)
    if draws.weights is not None:
        weight = draws.weights[draws.positions, None].to(head.dtype).repeat(1, shape[1])
    return objective._replace(target=target, weight=weight)


def averaged(objective: Objective, positives: int, columns: int) -> Objective:
    """The mean over the terms of a step that has this many positives."""
    terms = positives * terms_per_user(objective.kind, columns)
    return objective._replace(scale=objective.scale / terms)


def update_of(learner: Learner, index: int, ids: Tensor | None, gradients: Tensor) -> Update:
    """The update of `learner.parameters[index]`, from a gradient row for each of `ids`."""
    table = learner.parameters[index]
    rule = learner.head_rule if index == 2 else learner.rule
    if learner.is_dense and ids is not None:
        gradients = gradients.new_zeros(table.shape).index_add_(0, ids, gradients)
        ids = None
    return Update(table, learner.states[index], ids, gradients, rule)


def _step(
    operations: Operations, learner: Learner, batch: Batch, objective: Objective
) -> Tensor | None:
    positives, columns = batch.items.shape
    seed = cast(Tensor, batch.seed) + learner.rule.step if learner.architecture.dropout else None
    mean = averaged(objective, positives, columns)
    result = operations.loss(learner.model, batch._replace(seed=seed), mean, True)

    gradients = cast(Gradients, result.gradients)
    ids = batch.users, batch.item_ids, None
    # MF's head is empty. A dense gradient is as large as its table, so each is made when needed.
    trained = range(3 if learner.architecture.head_size else 2)
    if operations.check_update is not None:
        for index in trained:
            operations.check_update(*update_of(learner, index, ids[index], gradients[index]))
    for index in trained:
        operations.update_rows(*update_of(learner, index, ids[index], gradients[index]))
    learner.loss_sum.add_(result.value, alpha=positives)
    learner.rule.step.add_(1)
    return result.statistics


def _rows_of(values: Tensor | None, rows: slice) -> Tensor | None:
    return None if values is None else values[rows]


def loop_over_steps(
    operations: Operations,
    learner: Learner,
    examples: Draws | Batch,
    objective: Objective,
    batch_size: int,
) -> Tensor | None:
    """`train_steps`, made of these operations."""
    positives = len(examples.positions if isinstance(examples, Draws) else examples.users)
    statistics = []
    for start in range(0, positives, batch_size):
        rows = slice(start, start + batch_size)
        try:
            if isinstance(examples, Draws):
                draws = examples._replace(positions=examples.positions[rows])
                batch = drawn_batch(operations.sample, learner, draws)
                of_step = drawn_objective(learner, draws, objective)
            else:
                batch = examples._replace(users=examples.users[rows], items=examples.items[rows])
                of_step = objective._replace(
                    target=_rows_of(objective.target, rows), weight=_rows_of(objective.weight, rows)
                )
            of_batch = _step(operations, learner, batch, of_step)
        except KernelError as error:
            if start:  # a KernelError would promise that nothing has changed
                raise RuntimeError(f"a kernel failed its check between steps: {error}") from error
            raise
        if of_batch is not None:
            statistics.append(of_batch)
    return torch.stack(statistics) if statistics else None


def steps_per_call(learner: Learner, batch_size: int, columns: int) -> int:
    return 1


def train_steps(
    learner: Learner, examples: Draws | Batch, objective: Objective, batch_size: int
) -> Tensor | None:
    operations = Operations(sampling.sample, formulas.loss, updates.update_rows)
    return loop_over_steps(operations, learner, examples, objective, batch_size)
