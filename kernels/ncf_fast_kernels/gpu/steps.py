"""A whole training step in five launches, with the same result as the reference's loop.

    sample, and claim rows -> resolve -> the pass -> merge -> update

Since duplicates are known before the pass, it stores no gradient that it can do without. With no
tower it updates the rows that occur once, in place. With one, the update rebuilds the items' GMF
part from two numbers a pair. A wide tower adds its GEMMs, and shared negatives their two kernels.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Batch, Draws, Learner, Objective, check_batch, check_indices
from ..reference.steps import averaged
from ..traits import loss_traits, rule_traits, terms_per_user
from . import sampling, tiling
from .duplicates import Occurrences, launch_claim
from .launch import launch, watching_indices
from .operations import run_pass
from .plan import Span, aligned, padded
from .records import Outlet, Outputs, Pass, rebuilds
from .rules import RuleArgument, Trainable
from .step_kernels import step_merge_kernel, step_resolve_kernel, step_update_kernel
from .updates import UpdatePlan, span_of


class Claimed(NamedTuple):
    """A step's batch, whose indices have claimed their rows."""

    batch: Batch
    objective: Objective
    users: Occurrences
    items: Occurrences  # each pair's, and then some copies of the shared negatives


def is_fusable(learner: Learner) -> bool:
    """Tags and a dense optimizer need whole gradients, and deterministic mode bars atomics."""
    needs_gradients = learner.is_dense or any(learner.tags)
    return not (needs_gradients or torch.are_deterministic_algorithms_enabled())


def occurrences_of(learner: Learner, table: int, ids: Tensor) -> Occurrences:
    gradients = learner.parameters[2].new_empty(len(ids), learner.architecture.width)
    return Occurrences.of(ids, gradients, learner.parameters[table], learner.states[table])


def copies_of(learner: Learner, batch: Batch) -> int:
    return 0 if batch.shared is None else tiling.copies_of_negatives(learner.model, batch)


def claim_batch(learner: Learner, batch: Batch, objective: Objective, fault: Tensor) -> Claimed:
    item_ids = batch.items.flatten()
    if batch.shared is not None:
        item_ids = torch.cat([item_ids, batch.shared.repeat(copies_of(learner, batch))])
    users, items = occurrences_of(learner, 0, batch.users), occurrences_of(learner, 1, item_ids)
    launch_claim(users, fault)
    launch_claim(items, fault)
    return Claimed(batch, objective, users, items)


def claim_draws(learner: Learner, draws: Draws, objective: Objective, fault: Tensor) -> Claimed:
    positions, head = draws.positions, learner.parameters[2]
    size = len(positions)
    is_shared = draws.shared and learner.architecture.shares_negatives
    columns = 1 if is_shared else 1 + draws.negatives
    narrow = partial(positions.new_empty, dtype=torch.int32)  # four kernels read these ids
    batch = Batch(
        users=narrow(size),
        items=narrow(size, columns),
        shared=narrow(draws.negatives) if is_shared else None,
        seed=draws.seed,
    )
    item_ids = narrow(size * columns + copies_of(learner, batch) * draws.negatives)
    batch = batch._replace(items=item_ids[: size * columns].view(size, columns))
    terms = size, terms_per_user(objective.kind, columns)
    objective = objective._replace(
        target=head.new_empty(terms) if loss_traits(objective.kind).needs_target else None,
        weight=None if draws.weights is None else head.new_empty(terms),
        masks_columns=draws.shared,
    )
    users, items = occurrences_of(learner, 0, batch.users), occurrences_of(learner, 1, item_ids)
    sampling.draw(draws, learner.rule.step, batch, objective, (users, items), fault)
    return Claimed(batch, objective, users, items)


def resolve(learner: Learner, claimed: Claimed) -> tuple[Tensor, Tensor | None]:
    """Give this step's number, and its seed for dropout."""
    batch, _, users, items = claimed
    size, item_count = len(users.ids), len(items.ids)
    step = learner.rule.step.new_empty(())
    seed = step.new_empty(()) if learner.architecture.dropout else None
    tiles = tiling.streaming(item_count, 1)
    launch(
        step_resolve_kernel,
        tiles.count(size) + tiles.count(item_count),
        *(users, items, learner.rule.step, step, None if seed is None else batch.seed, seed),
        *(size, item_count, batch.items.numel(), len(users.owners), len(items.owners)),
        tiles=tiles,
    )
    return step, seed


def outputs_of(learner: Learner, claimed: Claimed, step: Tensor) -> Outputs:
    """Let the pass update what it can: whole rows without a tower, and else the users' GMF part.

    A part by itself needs a rule with no sums over the row, and a table that lies like its state.
    It pays only in the fused design.
    """
    shape, rule = learner.architecture, learner.rule

    def in_place(index: int, occurrences: Occurrences) -> Outlet:
        part = learner.parameters[index][:, shape.mlp_dim :]
        table = Trainable.of(part, learner.states[index])
        return Outlet(occurrences.gradients, occurrences.leaders, table)

    argument = RuleArgument.of(rule._replace(step=step))
    if not shape.hidden and shape.factors <= tiling.WHOLE_ROW:
        return Outputs(in_place(0, claimed.users), in_place(1, claimed.items), argument)
    rebuilt = Outlet(claimed.items.gradients, claimed.items.leaders)
    is_elementwise = rule_traits(rule.kind).square_per != "row"
    is_fused = tiling.design_of(shape) == "fused"
    if is_elementwise and is_fused and shape.factors and learner.parameters[0].is_contiguous():
        return Outputs(in_place(0, claimed.users), rebuilt, argument)
    return Outputs(Outlet(claimed.users.gradients), rebuilt)


def merge_and_update(
    learner: Learner, claimed: Claimed, step: Tensor, outputs: Outputs, done: Pass
) -> None:
    shape, (batch, _, users, items) = learner.architecture, claimed
    size, item_count = len(users.ids), len(items.ids)
    user_span, item_span = map(span_of, learner.parameters[:2])
    tiles = tiling.scanning(item_count)
    table_programs = tiles.count(size) + tiles.count(item_count)
    options = {"SPAN": user_span.scratch, "GROUP": tiles.group(2 * user_span.block), "tiles": tiles}
    launch(step_merge_kernel, table_programs, users, items, size, item_count, **options)

    def head_part(start: int, end: int) -> Span:
        return Span(start, end - start, aligned(end - start), tiling.head_block())

    layers = head_part(0, shape.tower_output)
    output = head_part(shape.tower_output, shape.head_size)
    partials = done.partials
    gmf_span = Span(shape.mlp_dim, shape.factors, shape.width, item_span.block)
    mlp_span = Span(0, shape.mlp_dim, shape.width, padded(shape.mlp_dim))
    kind = learner.rule.kind

    def update_plan(span: Span, outlet: Outlet, rebuilt: Span | None = None) -> UpdatePlan:
        rest = None if outlet.table.weights is None else UpdatePlan(kind, mlp_span, mlp_span)
        return UpdatePlan(kind, span, span.scratch, rebuilt, rest)

    launch(
        step_update_kernel,
        1 + output.chunks + layers.chunks + table_programs,
        *map(Trainable.of, learner.parameters, learner.states),
        *(users, items, partials, done.scratch),
        learner.loss_sum,
        RuleArgument.of(learner.rule._replace(step=step)),
        RuleArgument.of(learner.head_rule._replace(step=step)),
        *(size, item_count, batch.items.shape[1], len(partials.losses)),
        0 if partials.layers is None else len(partials.layers),
        LAYERS=layers,
        OUTPUT=output,
        USER=update_plan(user_span, outputs.user),
        ITEM=update_plan(item_span, outputs.item, gmf_span if rebuilds(outputs, shape) else None),
        RULE=kind,
        GROUP=tiles.group(user_span.block),
        tiles=tiles,
    )


def step(learner: Learner, examples: Draws | Batch, objective: Objective) -> Tensor | None:
    """Take one step on all the examples, and give BatchNorm's statistics."""

    def explain() -> None:
        if isinstance(examples, Draws):
            check_indices(examples.positions, len(examples.pairs.users), "pair")
        check_batch(learner.model, claimed.batch)

    with watching_indices(learner.parameters[2], explain) as fault:
        if isinstance(examples, Draws):
            claimed = claim_draws(learner, examples, objective, fault)
        else:
            claimed = claim_batch(learner, examples, objective, fault)
        number, seed = resolve(learner, claimed)
        batch, outputs = claimed.batch._replace(seed=seed), outputs_of(learner, claimed, number)
        mean = averaged(claimed.objective, *batch.items.shape)
        rule = None if outputs.rule is None else learner.rule.kind
        done = run_pass(learner.model, batch, fault, mean, outputs, rule)
        merge_and_update(learner, claimed, number, outputs, done)
        torch.autograd.graph.increment_version(learner.parameters)
    return done.statistics
