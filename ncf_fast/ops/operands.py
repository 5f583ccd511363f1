"""What every function of `functional` does once it knows its items and its objective."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Objective
from ncf_fast_kernels.reference.formulas import terms
from ncf_fast_kernels.traits import loss_traits

from ..common.limits import REDUCTIONS, check_choice
from . import arguments, autograd, dispatch, flat_head
from .allocation import compute_dtype
from .arguments import TableLike
from .batches import is_fusable
from .call import SCORES, Call, Tensors
from .head import Head
from .known_model import known_model


class Operands:
    """The checked tables and head of one call."""

    def __init__(
        self,
        user_table: TableLike,
        item_table: TableLike,
        head: Head,
        *,
        sparse: bool,
        backend: str,
    ) -> None:
        if not isinstance(head, Head):
            raise TypeError(f"head must be an ncf_fast.nn.Head, not {type(head).__name__}")
        self.user_parts = arguments.table_parts("user_table", user_table, head.architecture)
        self.item_parts = arguments.table_parts("item_table", item_table, head.architecture)
        self.head = head
        self.sparse = sparse
        self.backend = backend

    def scores(self, batch: Batch) -> Tensor:
        return self._fused(batch)

    def loss(self, batch: Batch, objective: Objective, reduction: str) -> Tensor:
        """A scalar, or the terms. Shared negatives are only for a loss that `is_fusable`."""
        check_choice("reduction", reduction, REDUCTIONS)
        if is_fusable(objective, reduction):
            return self._fused(batch, objective, mean=reduction == "mean")
        each = self._terms(batch, objective)
        if reduction == "none":
            return each
        return each.mean() if reduction == "mean" and each.numel() else each.sum()

    def _terms(self, batch: Batch, objective: Objective) -> Tensor:
        """The reference's formula, on fused scores."""
        arguments.check_one_device([batch.items, objective.target, objective.weight])
        scores = self._fused(batch, with_bias=not loss_traits(objective.kind).is_ranking)
        # A GPU reports a bad index later. Until then torch must not follow it, which would end the
        # CUDA context, and its NaN must reach no gradient of its user's other pairs.
        users = batch.users.clamp(0, len(self.user_parts[0]) - 1)[:, None]
        items = batch.items.clamp(0, len(self.item_parts[0]) - 1)
        is_valid = ((users == batch.users[:, None]) & (items == batch.items)).all(1, keepdim=True)
        scores = scores.where(is_valid, torch.nan)
        if not objective.l2:
            return terms(objective, scores, scores, scores)  # the norms are not read
        user_norms = self._squared_norms(self.user_parts, users).where(is_valid, 0)
        item_norms = self._squared_norms(self.item_parts, items).where(is_valid, 0)
        return terms(objective, scores, user_norms, item_norms)

    def _squared_norms(self, parts: list[Tensor], ids: Tensor) -> Tensor:
        rows = [F.embedding(ids, part, sparse=self.sparse) for part in parts]
        return torch.cat(rows, -1).to(compute_dtype(parts[0])).square().sum(-1)

    def _fused(
        self,
        batch: Batch,
        objective: Objective | None = None,
        *,
        mean: bool = False,
        with_bias: bool = True,
    ) -> Tensor:
        """The loss, or without an objective the scores."""
        shape = self.head.architecture
        user, item = self.user_parts, self.item_parts
        pairs = batch.items.numel()
        batch_norm, dropout = flat_head.training_modes(self.head, pairs)
        known = known_model(user, item, self.head) if with_bias else None
        flat = known.flat_head() if known else flat_head.flatten(self.head, user[0], batch_norm)
        if shape.has_output and not with_bias:
            # Left to cancel, the bias would get rounding noise, which Adam turns into full steps.
            flat = torch.cat([flat[:-1], 0 * flat[-1:]])
        target = None if objective is None else objective.target
        weight = None if objective is None else objective.weight
        tensors = Tensors(
            user_first=user[0],
            user_second=user[1] if len(user) == 2 else None,
            item_first=item[0],
            item_second=item[1] if len(item) == 2 else None,
            head=flat,
            users=batch.users,
            items=batch.items,
            shared=batch.shared,
            seed=torch.randint(1 << 31, (), device=flat.device) if dropout else None,
            target=None if target is None else target.to(flat.dtype),
            weight=None if weight is None else weight.to(flat.dtype),
        )
        arguments.check_one_device(tensors)
        weights = known.weights if known else [flat]
        learns = any(tensor.requires_grad for tensor in (*user, *item, *weights))
        call = Call(
            factors=shape.factors,
            mlp_dim=shape.mlp_dim,
            hidden=list(shape.hidden),
            has_output=shape.has_output,
            cosine=shape.cosine,
            batch_norm=batch_norm,
            dropout=dropout,
            kind=SCORES if objective is None else objective.kind,
            l2=0.0 if objective is None else float(objective.l2),
            temperature=1.0 if objective is None else float(objective.temperature),
            mean=mean,
            gradients=objective is not None and learns and torch.is_grad_enabled(),
            sparse=self.sparse,
            backend=self.backend,
            precision=dispatch.autocast_precision(flat),
        )
        value, statistics = autograd.apply(tensors, call, known)
        if batch_norm:
            flat_head.track_statistics(self.head, statistics, pairs)
        return value
