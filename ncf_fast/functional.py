"""Scores and losses on tables of your own.

A table is any [rows, mlp_dim + factors] tensor with the MLP part first, or an (mlp, gmf) pair of
tensors. `negatives` is [B], [B, K], or [1, K] for one set shared by the batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Objective
from ncf_fast_kernels.reference.formulas import terms
from ncf_fast_kernels.traits import LossKind, loss_traits, terms_per_user

from .common.limits import check_choice
from .ops import arguments, autograd, dispatch, flat_head
from .ops.allocation import compute_dtype
from .ops.arguments import TableLike
from .ops.head import Head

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
    """Logits in the shape of `items`, [B] or [B, C], differentiable under any loss."""
    call = _Call(user_table, item_table, head, users, sparse, backend)
    return call.fused(arguments.columns("items", items, call.users)).view(items.shape)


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
    """One term for each negative: softplus(s_neg - s_pos) + l2 (|p|^2 + |q_pos|^2 + |q_neg|^2)."""
    call = _Call(user_table, item_table, head, users, sparse, backend)
    loss = call.loss(
        call.ranked(positives, negatives), Objective("bpr", None, weight, l2), reduction
    )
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
    """One term for each pair: bce(s, label) + l2 (|p|^2 + |q|^2)."""
    call = _Call(user_table, item_table, head, users, sparse, backend)
    pairs = arguments.columns("items", items, call.users)
    arguments.check_tensor("labels", labels)
    if labels.shape != items.shape:
        raise ValueError(f"labels is {list(labels.shape)}, but items is {list(items.shape)}")
    loss = call.loss(pairs, Objective("bce", labels.reshape(pairs.shape), weight, l2), reduction)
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
    """One term for each positive: -log softmax(s / temperature)[positive] + l2 |its rows|^2."""
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    call = _Call(user_table, item_table, head, users, sparse, backend)
    objective = Objective("softmax", None, weight, l2, temperature)
    shared = _are_shared(negatives, call.users) and head.architecture.shares_negatives
    if shared and _fuses(objective, reduction):
        items = arguments.columns("positives", positives, call.users, (1,))
        return call.loss(items, objective, reduction, negatives[0].long())
    loss = call.loss(call.ranked(positives, negatives), objective, reduction)
    return loss[:, 0] if reduction == "none" else loss


def check_indices(device: torch.device | str | None = None) -> None:
    """Wait for a GPU, and raise IndexError if an earlier call there was given a bad index.

    Without this the error comes from some later call. On the CPU each call raises at once.
    """
    dispatch.raise_pending_index_error(device)


def _are_shared(negatives: Tensor, users: Tensor) -> bool:
    shape = arguments.indices("negatives", negatives, (1, 2)).shape
    if len(shape) == 2 and shape[1] == 0:
        raise ValueError("negatives must hold at least one item for each user")
    return len(shape) == 2 and shape[0] == 1 and users.shape[0] != 1


def _fuses(objective: Objective, reduction: str) -> bool:
    """The kernels give a total, and gradients for the model alone."""
    learned = [x is not None and x.requires_grad for x in (objective.target, objective.weight)]
    return reduction != "none" and not any(learned)


class _Call:
    """The checked arguments that every function here starts with."""

    def __init__(
        self,
        user_table: TableLike,
        item_table: TableLike,
        head: Head,
        users: Tensor,
        sparse: bool,
        backend: str,
    ) -> None:
        if not isinstance(head, Head):
            raise TypeError(f"head must be an ncf_fast.nn.Head, not {type(head).__name__}")
        self.user = arguments.table_parts("user_table", user_table, head.architecture)
        self.item = arguments.table_parts("item_table", item_table, head.architecture)
        self.users = arguments.indices("users", users, (1,)).long()
        self.head, self.sparse, self.backend = head, sparse, backend

    def ranked(self, positives: Tensor, negatives: Tensor) -> Tensor:
        """[B, 1 + K], the positive first."""
        if _are_shared(negatives, self.users):
            negatives = negatives.expand(self.users.shape[0], -1)
        first = arguments.columns("positives", positives, self.users, (1,))
        return torch.cat([first, arguments.columns("negatives", negatives, self.users)], 1)

    def loss(
        self, items: Tensor, objective: Objective, reduction: str, shared: Tensor | None = None
    ) -> Tensor:
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        if not objective.l2 >= 0:
            raise ValueError(f"l2 must be at least 0, not {objective.l2}")
        kind: LossKind = objective.kind
        if objective.weight is not None:
            count = terms_per_user(kind, items.shape[1])
            weight = arguments.per_term("weight", objective.weight, items.shape[0], count)
            objective = objective._replace(weight=weight)
        if _fuses(objective, reduction):
            return self.fused(items, objective, reduction == "mean", shared)
        arguments.check_one_device([items, objective.target, objective.weight])
        scores = self.fused(items, biased=not loss_traits(kind).is_ranking)
        squares = (scores, scores)  # read only with l2
        if objective.l2:
            squares = (self.squares(self.user, self.users[:, None]), self.squares(self.item, items))
        each = terms(objective, scores, *squares)
        if reduction == "none":
            return each
        return each.mean() if reduction == "mean" and each.numel() else each.sum()

    def squares(self, table: list[Tensor], ids: Tensor) -> Tensor:
        rows = [F.embedding(ids, part, sparse=self.sparse) for part in table]
        return torch.cat(rows, -1).to(compute_dtype(table[0])).square().sum(-1)

    def fused(
        self,
        items: Tensor,
        objective: Objective | None = None,
        mean: bool = False,
        shared: Tensor | None = None,
        *,
        biased: bool = True,
    ) -> Tensor:
        """The loss, or without an objective the scores."""
        head, shape, device = self.head, self.head.architecture, self.user[0].device
        dropout = shape.dropout if head.training else 0.0
        batch_norm = flat_head.uses_batch_statistics(head) and items.numel() > 0
        if batch_norm and items.numel() == 1:
            raise ValueError("BatchNorm needs more than one pair in a batch when training")
        if dropout and shape.batch_norm and not head.norms[0].training:
            raise ValueError("BatchNorm cannot be in eval mode while dropout is in training mode")
        flat = flat_head.flatten(head, self.user[0], batch_norm)
        if shape.has_output and not biased:
            # Left to cancel, the bias would get rounding noise, which Adam turns into full steps.
            flat = torch.cat([flat[:-1], 0 * flat[-1:]])
        target, weight = (None, None) if objective is None else objective[1:3]
        tensors = autograd.Tensors(
            self.user[0],
            self.user[1] if len(self.user) == 2 else None,
            self.item[0],
            self.item[1] if len(self.item) == 2 else None,
            flat,
            self.users,
            items,
            shared,
            torch.randint(1 << 31, (), device=device) if dropout else None,
            None if target is None else target.to(flat.dtype),
            None if weight is None else weight.to(flat.dtype),
        )
        arguments.check_one_device(tensors)
        learns = any(tensor.requires_grad for tensor in (*self.user, *self.item, flat))
        call = autograd.Call(
            shape.factors,
            shape.mlp_dim,
            list(shape.hidden),
            shape.has_output,
            shape.cosine,
            batch_norm,
            dropout,
            kind="scores" if objective is None else objective.kind,
            l2=0.0 if objective is None else float(objective.l2),
            temperature=1.0 if objective is None else float(objective.temperature),
            mean=mean,
            gradients=objective is not None and learns and torch.is_grad_enabled(),
            sparse=self.sparse,
            backend=self.backend,
            precision=dispatch.autocast_precision(device),
        )
        value, statistics = autograd.apply(tensors, call)
        if batch_norm:
            flat_head.track_statistics(head, statistics, items.numel())
        return value
