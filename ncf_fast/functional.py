"""Scores and losses on tables of your own.

A table is a [rows, mlp_dim + factors] tensor with the MLP part first, or an (mlp, gmf) pair of
tensors. It may be strided, or the output of another network. Users and items are integer tensors
of row numbers. Below, s is a logit, p a user's row and q an item's row.

`sparse` applies to a table that is a leaf, such as a parameter. Any other gets a dense gradient,
since few of torch's operations can pass a sparse one on.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Batch, Model, Objective
from ncf_fast_kernels.reference.formulas import corrected, terms
from ncf_fast_kernels.traits import loss_traits

from .common.limits import MAX_K, REDUCTIONS, check_choice, checked_count
from .ops import arguments, autograd, backends, ranking
from .ops.allocation import compute_dtype
from .ops.arguments import TableLike, is_fusable
from .ops.autograd import SCORES, Call, Tensors, known_model
from .ops.head import Head, flatten, track_statistics, training_modes

__all__ = [
    "bce_with_logits_loss",
    "bpr_loss",
    "check_indices",
    "retrieval_loss",
    "score",
    "softmax_loss",
    "top_k",
]
_SCORES = Objective(SCORES)  # type: ignore[arg-type]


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
    operands = _operands(user_table, item_table, head, sparse, backend)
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
    operands = _operands(user_table, item_table, head, sparse, backend)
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
    operands = _operands(user_table, item_table, head, sparse, backend)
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
    operands = _operands(user_table, item_table, head, sparse, backend)
    objective = Objective("softmax", weight=weight, l2=l2, temperature=temperature)
    may_share = head.architecture.shares_negatives and arguments.is_fusable(objective, reduction)
    batch, objective = arguments.ranked(objective, users, positives, negatives, may_share=may_share)
    loss = operands.loss(batch, objective, reduction)
    return loss[:, 0] if reduction == "none" else loss


def retrieval_loss(
    queries: Tensor,
    items: Tensor,
    positives: Tensor,
    negatives: Tensor | str | None = None,
    *,
    temperature: float = 1.0,
    log_probability: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    sparse: bool = False,
    backend: str = "auto",
) -> Tensor:
    """One term for each query: the softmax cross-entropy of its dot products with some items.

    A negative that is the query's own positive is left out. Any other counts as often as it occurs.

    Args:
        queries: [B, D] vectors, from any encoder.
        items: The [N, D] table.
        positives: [B] item rows, one for each query.
        negatives: None for the whole catalog, "batch" for the other queries' positives, or item
            rows: [1, K] for one set for all queries, or [B, K].
        temperature: What the dot products are divided by, to give the logits.
        log_probability: [N], the log of each item's chance of being drawn as a negative. It is
            taken from every logit, the positive's too.
        weight: A factor for each query, [B].
        reduction: "mean", "sum", or "none" for the terms themselves.
        sparse: Whether `items` gets a sparse gradient. That of `queries` is always dense.
        backend: "auto", "triton", "numba" or "reference".
    """
    queries, shape = arguments.dot_products(queries, items)
    operands = _Operands([queries], [items], shape, None, sparse, backend, negatives is None)
    rows = torch.arange(queries.shape[0], device=queries.device)
    positives = arguments.indices("positives", positives, (1,))
    if positives.shape != rows.shape:
        raise ValueError(f"positives has {len(positives)} rows, but queries has {len(rows)}")
    negatives = arguments.negatives_of(negatives, positives, items.shape[0])
    arguments.check_constant("temperature", temperature, ())
    if log_probability is not None:
        arguments.check_constant("log_probability", log_probability, (items.shape[0],))
        log_probability = log_probability.to(compute_dtype(items))
    objective = Objective("softmax", weight=weight, temperature=temperature, masks_columns=True)
    objective = objective._replace(log_probability=log_probability)
    batch, objective = arguments.ranked(objective, rows, positives, negatives, may_share=True)
    loss = operands.loss(batch, objective, reduction)
    return loss[:, 0] if reduction == "none" else loss


def top_k(
    queries: Tensor,
    items: Tensor,
    k: int,
    *,
    seen: tuple[Tensor, Tensor] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Each query's largest dot products and their item rows, both [B, k], with no gradient.

    Where fewer than k items remain, the scores are padded with -inf and the rows with -1.

    Args:
        queries: [B, D] vectors, from any encoder.
        items: The [N, D] table.
        k: How many items to find for each query.
        seen: Item rows to leave out, as CSR (offsets, indices) with a row for each query.
        backend: "auto", "triton", "numba" or "reference".
    """
    k = checked_count("k", k, MAX_K)
    queries, shape = arguments.dot_products(queries, items)
    user, item = (arguments.table_of(table.detach(), None, shape) for table in (queries, items))
    precision = backends.autocast_precision(items) or backends.matmul_precision(items)
    model = Model(shape, user, item, queries.new_empty(0), precision)
    rows = torch.arange(len(queries), device=queries.device)
    lists = None if seen is None else arguments.seen_lists(seen, rows, len(rows))
    rank = torch.compiler.disable(ranking.top_k) if torch.compiler.is_compiling() else ranking.top_k
    return ranking.padded_to(k, *rank(model, rows, k, backend, lists))


def check_indices(device: torch.device | str | None = None) -> None:
    """Wait for a GPU, and raise IndexError if an earlier call there was given a bad index.

    Without this the error comes from some later call. On the CPU each call raises at once.

    Args:
        device: The GPU to wait for. None is the current one.
    """
    backends.raise_pending_index_error(device)


def _operands(
    user: TableLike, item: TableLike, head: Head, sparse: bool, backend: str
) -> "_Operands":
    if not isinstance(head, Head):
        raise TypeError(f"head must be an ncf_fast.nn.Head, not {type(head).__name__}")
    user_parts = arguments.table_parts("user_table", user, head.architecture)
    item_parts = arguments.table_parts("item_table", item, head.architecture)
    return _Operands(user_parts, item_parts, head.architecture, head, sparse, backend)


@dataclass
class _Operands:
    """The checked tables and head of one call."""

    user_parts: list[Tensor]
    item_parts: list[Tensor]
    shape: Architecture
    head: Head | None  # None if the users' table is the batch's queries
    sparse: bool
    backend: str
    whole_catalog: bool = False  # the shared negatives are all the items, in order

    def loss(self, batch: Batch, objective: Objective, reduction: str) -> Tensor:
        """A scalar, or the terms. With shared negatives and l2, the loss must be fusable."""
        if is_fusable(objective, reduction):
            return self.fused(batch, objective, reduction)
        check_choice("reduction", reduction, REDUCTIONS)
        each = self._terms(batch, objective)
        if reduction == "none":
            return each
        return each.mean() if reduction == "mean" and each.numel() else each.sum()

    def _terms(self, batch: Batch, objective: Objective) -> Tensor:
        """The reference's formula, on fused scores. With shared negatives those are never held."""
        arguments.check_one_device([batch.items, objective.target, objective.weight])
        if batch.shared is not None:
            each = self.fused(batch, objective._replace(weight=None))[:, None]
            return each if objective.weight is None else each * objective.weight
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
        objective: Objective = _SCORES,
        reduction: str = "none",
        with_bias: bool = True,
    ) -> Tensor:
        """The loss, or by default the scores."""
        user, item, shape, head = self.user_parts, self.item_parts, self.shape, self.head
        pairs = batch.items.numel()
        batch_norm, dropout = training_modes(head, pairs) if head else (False, 0.0)
        known = known_model(user, item, head) if head and with_bias else None
        if head is None:
            flat = user[0].new_empty(0)
        else:
            flat = known.flat_head() if known else flatten(head, user[0], batch_norm)
        if shape.has_output and not with_bias:
            # Left to cancel, the bias would get rounding noise, which Adam turns into full steps.
            flat = torch.cat([flat[:-1], 0 * flat[-1:]])
        target, weight = objective.target, objective.weight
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
            log_probability=objective.log_probability,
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
            kind=objective.kind,
            l2=float(objective.l2),
            temperature=float(objective.temperature),
            masks_columns=objective.masks_columns,
            has_queries=head is None,
            whole_catalog=self.whole_catalog,
            reduction=reduction,
            gradients=reduction != "none" and learns and torch.is_grad_enabled(),
            sparse=[self.sparse and part is not None and part.is_leaf for part in tensors[:4]],
            backend=self.backend,
            precision=backends.autocast_precision(flat),
        )
        value, statistics = autograd.apply(tensors, call, known)
        if head and batch_norm:
            track_statistics(head, statistics, pairs)
        return value
