"""What every function of `functional` does once it knows its items and its objective."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Objective
from ncf_fast_kernels.reference.formulas import terms
from ncf_fast_kernels.traits import loss_traits, terms_per_user

from ..common.limits import REDUCTIONS, check_choice
from . import arguments, autograd, dispatch, flat_head
from .allocation import compute_dtype
from .arguments import TableLike
from .head import Head


def is_fusable(objective: Objective, reduction: str) -> bool:
    """The kernels give a total, and gradients for the model alone."""
    others = objective.target, objective.weight
    learns_others = any(tensor is not None and tensor.requires_grad for tensor in others)
    return reduction != "none" and not learns_others


class Operands:
    """The checked tables, head and users of one call."""

    def __init__(
        self,
        user_table: TableLike,
        item_table: TableLike,
        head: Head,
        users: Tensor,
        *,
        sparse: bool,
        backend: str,
    ) -> None:
        if not isinstance(head, Head):
            raise TypeError(f"head must be an ncf_fast.nn.Head, not {type(head).__name__}")
        self.user_parts = arguments.table_parts("user_table", user_table, head.architecture)
        self.item_parts = arguments.table_parts("item_table", item_table, head.architecture)
        self.users = arguments.indices("users", users, (1,)).long()
        self.head = head
        self.sparse = sparse
        self.backend = backend

    def are_shared(self, negatives: Tensor) -> bool:
        """Whether these are one set of negatives for all of the users."""
        shape = arguments.indices("negatives", negatives, (1, 2)).shape
        if len(shape) == 2 and shape[1] == 0:
            raise ValueError("negatives must hold at least one item for each user")
        return len(shape) == 2 and shape[0] == 1 and self.users.shape[0] != 1

    def positive_first(self, positives: Tensor, negatives: Tensor) -> Tensor:
        """The items of a ranking loss, [B, 1 + K]."""
        if self.are_shared(negatives):
            negatives = negatives.expand(self.users.shape[0], -1)
        first = arguments.columns("positives", positives, self.users, (1,))
        return torch.cat([first, arguments.columns("negatives", negatives, self.users)], 1)

    def scores(self, items: Tensor) -> Tensor:
        return self._fused(items)

    def loss(
        self, items: Tensor, objective: Objective, reduction: str, shared: Tensor | None = None
    ) -> Tensor:
        """A scalar, or the terms. `shared` negatives are only for a loss that `is_fusable`."""
        check_choice("reduction", reduction, REDUCTIONS)
        if not objective.l2 >= 0:
            raise ValueError(f"l2 must be at least 0, not {objective.l2}")
        if objective.weight is not None:
            count = terms_per_user(objective.kind, items.shape[1])
            weight = arguments.per_term("weight", objective.weight, items.shape[0], count)
            objective = objective._replace(weight=weight)
        if is_fusable(objective, reduction):
            return self._fused(items, objective, mean=reduction == "mean", shared=shared)
        each = self._terms(items, objective)
        if reduction == "none":
            return each
        return each.mean() if reduction == "mean" and each.numel() else each.sum()

    def _terms(self, items: Tensor, objective: Objective) -> Tensor:
        """The reference's formula, on fused scores."""
        arguments.check_one_device([items, objective.target, objective.weight])
        scores = self._fused(items, with_bias=not loss_traits(objective.kind).is_ranking)
        if not objective.l2:
            return terms(objective, scores, scores, scores)  # the norms are not read
        user_norms = self._squared_norms(self.user_parts, self.users[:, None])
        item_norms = self._squared_norms(self.item_parts, items)
        return terms(objective, scores, user_norms, item_norms)

    def _squared_norms(self, parts: list[Tensor], ids: Tensor) -> Tensor:
        rows = [F.embedding(ids, part, sparse=self.sparse) for part in parts]
        return torch.cat(rows, -1).to(compute_dtype(parts[0])).square().sum(-1)

    def _training_modes(self, pairs: int) -> tuple[bool, float]:
        """Whether BatchNorm uses the batch's statistics, and the share of units to drop."""
        head, shape = self.head, self.head.architecture
        dropout = shape.dropout if head.training else 0.0
        batch_norm = flat_head.uses_batch_statistics(head) and pairs > 0
        if batch_norm and pairs == 1:
            raise ValueError("BatchNorm needs more than one pair in a batch when training")
        if dropout and shape.batch_norm and not head.norms[0].training:
            raise ValueError("BatchNorm cannot be in eval mode while dropout is in training mode")
        return batch_norm, dropout

    def _fused(
        self,
        items: Tensor,
        objective: Objective | None = None,
        *,
        mean: bool = False,
        shared: Tensor | None = None,
        with_bias: bool = True,
    ) -> Tensor:
        """The loss, or without an objective the scores."""
        shape = self.head.architecture
        user, item = self.user_parts, self.item_parts
        device = user[0].device
        batch_norm, dropout = self._training_modes(items.numel())
        flat = flat_head.flatten(self.head, user[0], batch_norm)
        if shape.has_output and not with_bias:
            # Left to cancel, the bias would get rounding noise, which Adam turns into full steps.
            flat = torch.cat([flat[:-1], 0 * flat[-1:]])
        target = None if objective is None else objective.target
        weight = None if objective is None else objective.weight
        tensors = autograd.Tensors(
            user_first=user[0],
            user_second=user[1] if len(user) == 2 else None,
            item_first=item[0],
            item_second=item[1] if len(item) == 2 else None,
            head=flat,
            users=self.users,
            items=items,
            shared=shared,
            seed=torch.randint(1 << 31, (), device=device) if dropout else None,
            target=None if target is None else target.to(flat.dtype),
            weight=None if weight is None else weight.to(flat.dtype),
        )
        arguments.check_one_device(tensors)
        learns = any(tensor.requires_grad for tensor in (*user, *item, flat))
        call = autograd.Call(
            factors=shape.factors,
            mlp_dim=shape.mlp_dim,
            hidden=list(shape.hidden),
            has_output=shape.has_output,
            cosine=shape.cosine,
            batch_norm=batch_norm,
            dropout=dropout,
            kind=autograd.SCORES if objective is None else objective.kind,
            l2=0.0 if objective is None else float(objective.l2),
            temperature=1.0 if objective is None else float(objective.temperature),
            mean=mean,
            gradients=objective is not None and learns and torch.is_grad_enabled(),
            sparse=self.sparse,
            backend=self.backend,
            precision=dispatch.autocast_precision(device),
        )
        outputs = autograd.apply(tensors, call)
        if batch_norm:
            flat_head.track_statistics(self.head, outputs.statistics, items.numel())
        return outputs.value
