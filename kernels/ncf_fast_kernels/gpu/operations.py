"""The contract's operations: each picks a design, and watches for bad indices."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..contract import (
    Batch,
    Gradients,
    Model,
    Objective,
    Result,
    RowState,
    Rule,
    SortedPairs,
    check_batch,
    check_indices,
)
from . import chained, fused, layered, sampling, shared, tiling, updates
from .launch import watching_indices
from .records import Outlet, Outputs, Pass

DESIGNS = {"fused": fused, "chained": chained, "layered": layered, "shared": shared}
MAX_PAIRS = 1 << 30  # kernels count a batch's places in 32 bits


def run_pass(model: Model, batch: Batch, *rest: Any) -> Pass:
    """The arguments are those of a `Pass`."""
    if batch.items.numel() > MAX_PAIRS:
        raise ValueError(f"a batch may have {MAX_PAIRS:,} pairs, not {batch.items.numel():,}")
    job = Pass(model, batch, *rest)
    DESIGNS[tiling.design_of(model.architecture, batch.shared is not None)].run(job)
    return job


def no_statistics(model: Model) -> Tensor | None:
    """Those of an empty batch."""
    shape = model.architecture
    return model.head.new_full((2, sum(shape.hidden)), torch.nan) if shape.batch_norm else None


def score(model: Model, batch: Batch) -> Result:
    if not batch.items.numel():
        return Result(model.head.new_empty(batch.items.shape), no_statistics(model))
    with watching_indices(model.head, lambda: check_batch(model, batch)) as fault:
        done = run_pass(model, batch, fault)
        return Result(done.scores, done.statistics)


def loss_and_gradients(model: Model, batch: Batch, objective: Objective, fault: Tensor) -> Result:
    shape, pairs = model.architecture, batch.items.numel()
    negatives = 0 if batch.shared is None else len(batch.shared)
    copies = tiling.copies_of_negatives(model, batch) if negatives else 0
    user_rows = model.head.new_empty(len(batch.users), shape.width)
    item_rows = model.head.new_empty(pairs + copies * negatives, shape.width)
    outputs = Outputs(Outlet(user_rows), Outlet(item_rows))
    done = run_pass(model, batch, fault, objective, outputs)
    if copies > 1:
        shares = item_rows[pairs:].unflatten(0, (copies, negatives))
        item_rows = torch.cat([item_rows[:pairs], shares.sum(0)])
    gradients = Gradients(user_rows, item_rows, done.partials.head_gradient(shape))
    return Result(done.partials.losses.sum(), done.statistics, gradients)


def loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
    head, width = model.head, model.architecture.width
    if not batch.items.numel():
        rows = (head.new_zeros(len(ids), width) for ids in (batch.users, batch.item_ids))
        nothing = Gradients(next(rows), next(rows), torch.zeros_like(head))
        value = head.new_zeros(() if objective.is_summed else (0,))
        return Result(value, no_statistics(model), nothing if gradients else None)
    with watching_indices(head, lambda: check_batch(model, batch)) as fault:
        if gradients:
            return loss_and_gradients(model, batch, objective, fault)
        done = run_pass(model, batch, fault, objective)
        value = done.partials.losses.sum() if done.terms is None else done.terms
        return Result(value, done.statistics)


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    explain = partial(check_indices, cast(Tensor, ids), len(table), "row")
    with watching_indices(table, explain) as fault:
        updates.update_rows(table, state, ids, gradients, rule, fault)
        torch.autograd.graph.increment_version(table)  # as any in-place operation of torch's does


def sample(pairs: SortedPairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
    explain = partial(check_indices, positions, len(pairs.users), "pair")
    with watching_indices(positions, explain) as fault:
        return sampling.sample(pairs, positions, negatives, seed, fault)
