"""The contract's operations: each picks a design, and watches for bad indices."""

import torch
from torch import Tensor

from ..contract import (
    Batch,
    Gradients,
    Model,
    Objective,
    Pairs,
    Result,
    RowState,
    Rule,
    check_batch,
    check_indices,
)
from . import fused, layered, sampling, shared, tiling, updates
from .launch import watching_indices


def no_statistics(model: Model) -> Tensor | None:
    """Those of an empty batch."""
    shape = model.architecture
    return model.head.new_full((2, sum(shape.hidden)), torch.nan) if shape.batch_norm else None


def score(model: Model, batch: Batch) -> Result:
    if not batch.items.numel():
        return Result(model.head.new_empty(batch.items.shape), no_statistics(model))
    design = fused.score if tiling.is_fused(model.architecture) else layered.score
    with watching_indices(model.head, lambda: check_batch(model, batch)) as fault:
        return design(model, batch, fault)


def loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
    head, width = model.head, model.architecture.width
    if not batch.items.numel():
        rows = (head.new_zeros(len(ids), width) for ids in (batch.users, batch.item_ids))
        nothing = Gradients(next(rows), next(rows), torch.zeros_like(head))
        return Result(head.new_zeros(()), no_statistics(model), nothing if gradients else None)
    design = fused.loss if tiling.is_fused(model.architecture) else layered.loss
    if batch.shared is not None:
        design = shared.loss
    with watching_indices(head, lambda: check_batch(model, batch)) as fault:
        return design(model, batch, objective, gradients, fault)


def update_rows(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    def explain() -> None:
        assert ids is not None
        check_indices(ids, len(table), "row")

    with watching_indices(table, explain) as fault:
        updates.update_rows(table, state, ids, gradients, rule, fault)
        torch.autograd.graph.increment_version(table)  # as any in-place operation of torch's does


def sample(pairs: Pairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
    def explain() -> None:
        check_indices(positions, len(pairs.users), "pair")

    with watching_indices(positions, explain) as fault:
        return sampling.sample(pairs, positions, negatives, seed, fault)
