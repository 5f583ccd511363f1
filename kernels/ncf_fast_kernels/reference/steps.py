"""The default bindings, which define them. A step is sampling, the loss and three updates.

They call whichever operations they are given, so a back end that has no better way runs them over
its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..contract import (
    Batch,
    BoundLoss,
    BoundSteps,
    BoundUpdates,
    Differentiated,
    Draws,
    Gradients,
    KernelError,
    Learner,
    Mirror,
    Model,
    Objective,
    Result,
    RowState,
    Rule,
    SortedPairs,
    TableGradient,
    Trained,
)
from ..traits import loss_traits, terms_per_user
from . import formulas, sampling, updates
from .tags import Entries, finish_rows, spread

Sample = Callable[[SortedPairs, Tensor, int, Tensor], Batch]
UpdateRows = Callable[[Tensor, RowState, Tensor | None, Tensor, Rule], None]


class Operations(NamedTuple):
    """The operations of one back end that a step is made of."""

    sample: Sample
    loss: Callable[[Model, Batch, Objective, bool], Result]
    update_rows: UpdateRows
    # Raises the KernelError that `update_rows` would. It sees all of a step's updates before the
    # first is made, so that another back end can still take the whole step.
    check_update: UpdateRows | None = None


PLAIN = Operations(sampling.sample, formulas.loss, updates.update_rows)


class Update(NamedTuple):
    """The arguments of `update_rows`."""

    table: Tensor
    state: RowState
    ids: Tensor | None
    gradients: Tensor
    rule: Rule


def bind_loss(model: Model, dense: bool, operations: Operations = PLAIN) -> BoundLoss:
    def loss(head: Tensor, batch: Batch, objective: Objective) -> Differentiated:
        result = operations.loss(model._replace(head=head), batch, objective, True)
        user_rows, item_rows, of_head = cast(Gradients, result.gradients)
        user = TableGradient.at(batch.users, user_rows, model.user.rows)
        item = TableGradient.at(batch.item_ids, item_rows, model.item.rows)
        return Differentiated(result.value, result.statistics, user, item, of_head)

    return loss


def bind_updates(tables: Sequence[Trained], operations: Operations = PLAIN) -> BoundUpdates:
    @torch.no_grad()
    def update(gradients: Sequence[TableGradient], rule: Rule) -> None:
        each = [
            Update(table, state, None if ids is None else ids[0], rows, rule._replace(step=steps))
            for (table, state, steps), (ids, rows) in zip(tables, gradients, strict=True)
        ]
        if operations.check_update is not None:
            for arguments in each:
                operations.check_update(*arguments)
        for arguments in each:
            arguments.rule.step.add_(1)
            try:
                operations.update_rows(*arguments)
            except Exception:
                arguments.rule.step.sub_(1)  # a step that was refused does not count
                raise

    return update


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
    return objective._replace(target=target, weight=weight, masks_columns=draws.shared)


def averaged(objective: Objective, positives: int, columns: int) -> Objective:
    """The mean over the terms of a step that has this many positives."""
    terms = positives * terms_per_user(objective.kind, columns)
    return objective._replace(scale=objective.scale / terms)


def update_of(
    learner: Learner, index: int, ids: Tensor | None, gradients: Tensor, entries: Entries | None
) -> Update:
    """The update of `learner.parameters[index]`, from a gradient row for each of `ids`."""
    if entries is not None:
        ids, gradients = spread(entries, gradients)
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
    entries = *finish_rows(learner, batch), None
    result = operations.loss(learner.model, batch._replace(seed=seed), mean, True)

    gradients = cast(Gradients, result.gradients)
    ids = batch.users, batch.item_ids, None
    # MF's head is empty. A dense gradient is as large as its table, so each is made when needed.
    trained = range(3 if learner.architecture.head_size else 2)
    for apply in filter(None, (operations.check_update, operations.update_rows)):
        for index in trained:
            apply(*update_of(learner, index, ids[index], gradients[index], entries[index]))
    learner.loss_sum.add_(result.value, alpha=positives)
    learner.rule.step.add_(1)
    return result.statistics


def each_step(
    examples: Draws | Batch, objective: Objective, batch_size: int
) -> list[tuple[Draws | Batch, Objective]]:
    if isinstance(examples, Draws):
        parts = examples.positions.split(batch_size)
        return [(examples._replace(positions=positions), objective) for positions in parts]
    steps: list[tuple[Draws | Batch, Objective]] = []
    for start in range(0, len(examples.users), batch_size):
        users, items, target, weight = (
            None if each is None else each[start : start + batch_size]
            for each in (examples.users, examples.items, objective.target, objective.weight)
        )
        batch = examples._replace(users=users, items=items)  # type: ignore[arg-type]
        steps.append((batch, objective._replace(target=target, weight=weight)))
    return steps


def loop_over_steps(
    operations: Operations,
    learner: Learner,
    examples: Draws | Batch,
    objective: Objective,
    batch_size: int,
) -> list[Tensor | None]:
    """Take the steps with these operations, and return the statistics of each."""
    statistics: list[Tensor | None] = []
    for batch, of_step in each_step(examples, objective, batch_size):
        try:
            if isinstance(batch, Draws):
                of_step = drawn_objective(learner, batch, of_step)
                batch = drawn_batch(operations.sample, learner, batch)
            statistics.append(_step(operations, learner, batch, of_step))
        except KernelError as error:
            if statistics:  # a KernelError would promise that nothing has changed
                raise RuntimeError(f"a kernel failed its check between steps: {error}") from error
            raise
    return statistics


_plain_loop = partial(loop_over_steps, PLAIN)


def bind_steps(
    learner: Learner,
    mirror: Mirror | None = None,
    loop: Callable[..., list[Tensor | None]] = _plain_loop,
) -> BoundSteps:
    """`loop` takes the steps, with the arguments of `loop_over_steps` after the operations."""
    head, pieces = learner.parameters[2], [] if mirror is None else list(mirror.pieces)
    flat_pieces = head.split([len(piece) for piece in pieces]) if pieces else ()

    def steps(examples: Draws | Batch, objective: Objective, batch_size: int) -> Result:
        if mirror is not None:
            learner.loss_sum.zero_()
        if pieces:
            torch.cat(pieces, out=head)
        each = [
            found for found in loop(learner, examples, objective, batch_size) if found is not None
        ]
        statistics = torch.stack(each) if each else None
        if mirror is None:
            return Result(learner.loss_sum, statistics)
        mirror.counts.add_(1)
        if pieces:
            torch._foreach_copy_(pieces, flat_pieces)
        return Result(learner.loss_sum / len(cast(Batch, examples).users), statistics)

    return steps


def steps_per_call(learner: Learner, batch_size: int, columns: int) -> int:
    return 1
