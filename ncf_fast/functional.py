"""Scores and losses on tables of your own.

A table is a [rows, mlp_dim + factors] tensor with the MLP part first, or an (mlp, gmf) pair of
tensors. It may be strided, or the output of another network. Users and items are integer tensors
of row numbers. Below, s is a logit, p a user's row and q an item's row.
"""

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Objective

from .ops import batches, dispatch
from .ops.arguments import TableLike
from .ops.head import Head
from .ops.operands import Operands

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
    operands = Operands(user_table, item_table, head, sparse=sparse, backend=backend)
    return operands.scores(batches.paired(users, items)).view(items.shape)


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
    operands = Operands(user_table, item_table, head, sparse=sparse, backend=backend)
    objective = Objective("bpr", weight=weight, l2=l2)
    batch, objective = batches.ranked(objective, users, positives, negatives, may_share=False)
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
    operands = Operands(user_table, item_table, head, sparse=sparse, backend=backend)
    batch, objective = batches.labelled(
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
        temperature: What the logits are divided by.
        weight: A factor for each user, [B].
        l2: Penalty on the squared norms of the rows that a term reads.
        reduction: "mean", "sum", or "none" for the terms themselves.
        sparse: Whether the tables get sparse gradients.
        backend: "auto", "triton", "numba" or "reference".
    """
    operands = Operands(user_table, item_table, head, sparse=sparse, backend=backend)
    objective = Objective("softmax", weight=weight, l2=l2, temperature=temperature)
    may_share = head.architecture.shares_negatives and batches.is_fusable(objective, reduction)
    batch, objective = batches.ranked(objective, users, positives, negatives, may_share=may_share)
    loss = operands.loss(batch, objective, reduction)
    return loss[:, 0] if reduction == "none" else loss


def check_indices(device: torch.device | str | None = None) -> None:
    """Wait for a GPU, and raise IndexError if an earlier call there was given a bad index.

    Without this the error comes from some later call. On the CPU each call raises at once.

    Args:
        device: The GPU to wait for. None is the current one.
    """
    dispatch.raise_pending_index_error(device)
