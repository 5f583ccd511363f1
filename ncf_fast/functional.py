"""Scores and losses on tables of your own.

A table is a [rows, mlp_dim + factors] tensor with the MLP part first, or an (mlp, gmf) pair of
tensors. It may be strided, or the output of another network. Users and items are integer tensors
of row numbers. Below, s is a logit, p a user's row and q an item's row.

`sparse` applies to a table that is a leaf, such as a parameter. Any other gets a dense gradient,
since few of torch's operations can pass a sparse one on.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Objective
from ncf_fast_kernels.reference.formulas import corrected, terms
from ncf_fast_kernels.traits import loss_traits

from .common.limits import REDUCTIONS, check_choice
from .ops import arguments, autograd, backends
from .ops.allocation import compute_dtype
from .ops.arguments import TableLike, is_fusable
from .ops.autograd import SCORES, Call, Tensors, known_model
from .ops.head import Head, flatten, track_statistics, training_modes

__all__ = ["bce_with_logits_loss", "bpr_loss", "check_indices", "score", "softmax_loss"]


def score(
    user_table: TableLike,
    item_table: TableLike,
    head: Head,
    users: Tensor,
    items: Tensor,
    *,
    sparse: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Logits in the shape of `items`, [B] or [B, C], differentiable under any loss.

    Args:
        user_table: A row for each user.
        item_table: A row for each item.
        head: All other weights, and the model's shape.
        users: [B] user rows.
        items: Item rows, one or C for each user.
        sparse: Whether the tables get sparse gradients.
        backend: "auto", "triton", "numba" or "reference".
    """
    operands = _Operands(user_table, item_table, head, sparse=sparse, backend=backend)
    return operands.fused(arguments.paired(users, items)).view(items.shape)


def bpr_loss(
    user_table: TableLike,
    item_table: TableLike,
    head: Head,
    users: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    weight: Tensor | None = None,
    l2: float = 0.0,
    reduction: str = "mean",
    sparse: bool = False,
    backend: str = "auto",
) -> Tensor:
    """One term for each negative: softplus(s_neg - s_pos) + l2 (|p|^2 + |q_pos|^2 + |q_neg|^2).

    Args:
        user_table: A row for each user.
        item_table: A row for each item.
        head: All other weights, and the model's shape.
        users: [B] user rows.
        positives: [B] item rows, one that each user liked.
        negatives: Item rows to rank below it: [B], [B, K], or [1, K] for one set for all users.
        weight: A factor for each user, [B], or for each term, [B, K].
        l2: Penalty on the squared norms of the rows that a term reads.
        reduction: "mean", "sum", or "none" for the terms themselves.
        sparse: Whether the tables get sparse gradients.
        backend: "auto", "triton", "numba" or "reference".
    """
    operands = _Operands(user_table, item_table, head, sparse=sparse, backend=backend)
    objective = Objective("bpr", weight=weight, l2=l2)
    batch, objective = arguments.ranked(objective, users, positives, negatives, may_share=False)
    loss = operands.loss(batch, objective, reduction)
    return loss[:, 0] if reduction == "none" and negatives.dim() == 1 else loss


def bce_with_logits_loss(
    user_table: TableLike,
    item_table: TableLike,
    head: Head,
    users: Tensor,
    items: Tensor,
    labels: Tensor,
    *,
    weight: Tensor | None = None,
    l2: float = 0.0,
    reduction: str = "mean",
    sparse: bool = False,
    backend: str = "auto",
) -> Tensor:
    """One term for each pair: bce(s, label) + l2 (|p|^2 + |q|^2).

    Args:
        user_table: A row for each user.
        item_table: A row for each item.
        head: All other weights, and the model's shape.
        users: [B] user rows.
        items: [B] or [B, C] item rows.
        labels: Numbers from 0 to 1, in the shape of `items`.
        weight: A factor for each user, [B], or for each pair, [B, C].
        l2: Penalty on the squared norms of the rows that a term reads.
        reduction: "mean", "sum", or "none" for the terms themselves.
        sparse: Whether the tables get sparse gradients.
        backend: "auto", "triton", "numba" or "reference".
    """
    operands = _Operands(user_table, item_table, head, sparse=sparse, backend=backend)
    batch, objective = arguments.labelled(
        Objective("bce", weight=weight, l2=l2), users, items, labels
    )
    loss = operands.loss(batch, objective, reduction)
    return loss.view(items.shape) if reduction == "none" else loss


def softmax_loss(
    user_table: TableLike,
    item_table: TableLike,
    head: Head,
    users: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    temperature: float = 1.0,
    weight: Tensor | None = None,
    l2: float = 0.0,
    reduction: str = "mean",
    sparse: bool = False,
    backend: str = "auto",
) -> Tensor:
    """One term for each positive: -log softmax(s / temperature)[positive] + l2 |its rows|^2.

    Args:
        user_table: A row for each user.
        item_table: A row for each item.
        head: All other weights, and the model's shape.
        users: [B] user rows.
        positives: [B] item rows, one that each user liked.
        negatives: Item rows to rank below it: [B], [B, K], or [1, K] for one set for all users.
            A user's own positive is left out of such a set.
        temperature: What the logits are divided by.
        weight: A factor for each user, [B].
        l2: Penalty on the squared norms of the rows that a term reads.
        reduction: "mean", "sum", or "none" for the terms themselves.
        sparse: Whether the tables get sparse gradients.
        backend: "auto", "triton", "numba" or "reference".
    """
    operands = _Operands(user_table, item_table, head, sparse=sparse, backend=backend)
    objective = Objective("softmax", weight=weight, l2=l2, temperature=temperature)
    may_share = head.architecture.shares_negatives and arguments.is_fusable(objective, reduction)
    batch, objective = arguments.ranked(objective, users, positives, negatives, may_share=may_share)
    loss = operands.loss(batch, objective, reduction)
    return loss[:, 0] if reduction == "none" else loss


def check_indices(device: torch.device | str | None = None) -> None:
    """Wait for a GPU, and raise IndexError if an earlier call there was given a bad index.

    Without this the error comes from some later call. On the CPU each call raises at once.

    Args:
        device: The GPU to wait for. None is the current one.
    """
    backends.raise_pending_index_error(device)


class _Operands:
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

    def loss(self, batch: Batch, objective: Objective, reduction: str) -> Tensor:
        """A scalar, or the terms. Shared negatives are only for a loss that `is_fusable`."""
        if is_fusable(objective, reduction):
            return self.fused(batch, objective, mean=reduction == "mean")
        check_choice("reduction", reduction, REDUCTIONS)
        each = self._terms(batch, objective)
        if reduction == "none":
            return each
        return each.mean() if reduction == "mean" and each.numel() else each.sum()

    def _terms(self, batch: Batch, objective: Objective) -> Tensor:
        """The reference's formula, on fused scores."""
        arguments.check_one_device([batch.items, objective.target, objective.weight])
        scores = self.fused(batch, with_bias=not loss_traits(objective.kind).is_ranking)
        # A GPU reports a bad index later. Until then torch must not follow it, which would end the
        # CUDA context, and its NaN must reach no gradient of its user's other pairs.
        users = batch.users.clamp(0, len(self.user_parts[0]) - 1)[:, None]
        items = batch.items.clamp(0, len(self.item_parts[0]) - 1)
        is_valid = ((users == batch.users[:, None]) & (items == batch.items)).all(1, keepdim=True)
        scores = corrected(objective, scores, Batch(batch.users, items)).where(is_valid, torch.nan)
        if not objective.l2:
            return terms(objective, scores, scores, scores)  # the norms are not read
        user_norms = self._squared_norms(self.user_parts, users).where(is_valid, 0)
        item_norms = self._squared_norms(self.item_parts, items).where(is_valid, 0)
        return terms(objective, scores, user_norms, item_norms)

    def _squared_norms(self, parts: list[Tensor], ids: Tensor) -> Tensor:
        rows = [F.embedding(ids, part, sparse=self.sparse and part.is_leaf) for part in parts]
        return torch.cat(rows, -1).to(compute_dtype(parts[0])).square().sum(-1)

    def fused(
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
        batch_norm, dropout = training_modes(self.head, pairs)
        known = known_model(user, item, self.head) if with_bias else None
        flat = known.flat_head() if known else flatten(self.head, user[0], batch_norm)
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
            masks_columns=objective is not None and objective.masks_columns,
            mean=mean,
            gradients=objective is not None and learns and torch.is_grad_enabled(),
            sparse=[self.sparse and part is not None and part.is_leaf for part in tensors[:4]],
            backend=self.backend,
            precision=backends.autocast_precision(flat),
        )
        value, statistics = autograd.apply(tensors, call, known)
        if batch_norm:
            track_statistics(self.head, statistics, pairs)
        return value
