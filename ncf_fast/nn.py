"""Modules for people who write their own training loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ncf_fast_kernels.contract import Model, Objective, Precision
from ncf_fast_kernels.traits import LossKind

from . import functional
from .common.limits import BACKENDS, MAX_K, REDUCTIONS, check_choice, checked_count
from .ops import allocation, arguments, backends, ranking
from .ops.head import Head, flatten, weight_of, with_modes

__all__ = ["NCF", "BCEWithLogitsLoss", "BPRLoss", "Head", "SoftmaxLoss"]

INITIAL_STD = 0.01


class NCF(nn.Module):
    """MF, GMF, MLP or NeuMF, with one packed row per user and per item, MLP part first.

    It takes row numbers, not ids. Options for a part that the model lacks have no effect.

    Args:
        num_users: Rows of `user_embedding`.
        num_items: Rows of `item_embedding`.
        model: "mf" (a dot product), "gmf" (a weighted one), "mlp" (the tower) or "neumf" (both).
        factors: Width of a row's GMF part. None is the library's choice, as for the next two.
        mlp_dim: Width of a row's MLP part.
        hidden: Widths of the tower's layers.
        batch_norm: Whether BatchNorm follows each of the tower's ReLUs.
        dropout: Share of the tower's units to drop in training mode.
        cosine: Whether GMF parts are scaled to unit length.
        sparse: Whether the tables get sparse gradients, which `optim`'s optimizers take.
        backend: "triton", "numba" or "reference", which run or raise; or "auto", which takes the
            device's kernels and warns once if it must fall back to plain PyTorch.
        device: Where the parameters are made.
        dtype: The tables' type. The head is at least float32.
    """

    def __init__(
        self,
        num_users: int,
        num_items: int,
        model: str = "neumf",
        *,
        factors: int | None = None,
        mlp_dim: int | None = None,
        hidden: Sequence[int] | None = None,
        batch_norm: bool = False,
        dropout: float = 0.0,
        cosine: bool = False,
        sparse: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("backend", backend, BACKENDS)
        self.backend = backend
        device = torch.get_default_device() if device is None else torch.device(device)
        dtype = dtype or torch.get_default_dtype()
        if not dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating-point type, not {dtype}")
        head = Head(
            model,
            factors=factors,
            mlp_dim=mlp_dim,
            hidden=hidden,
            batch_norm=batch_norm,
            dropout=dropout,
            cosine=cosine,
            device=device,
            dtype=torch.promote_types(dtype, torch.float32),  # only the tables are worth halving
        )

        def embedding(name: str, rows: int) -> nn.Embedding:
            shape = (checked_count(name, rows, (1 << 31) - 1), head.embedding_dim)
            table = allocation.zeros(shape, dtype, device)
            if not table.is_meta:  # where drawing imports torch's compiler, which takes a second
                table.normal_(std=INITIAL_STD)
            return nn.Embedding.from_pretrained(table, freeze=False, sparse=sparse)

        self.user_embedding = embedding("num_users", num_users)
        self.item_embedding = embedding("num_items", num_items)
        self.head = head

    @property
    def num_users(self) -> int:
        """The number of rows in the user table."""
        return self.user_embedding.weight.shape[0]

    @property
    def num_items(self) -> int:
        """The number of rows in the item table."""
        return self.item_embedding.weight.shape[0]

    def reset_parameters(self) -> None:
        """Draw new tables and a new head from torch's generator."""
        nn.init.normal_(self.user_embedding.weight, std=INITIAL_STD)
        nn.init.normal_(self.item_embedding.weight, std=INITIAL_STD)
        self.head.reset_parameters()

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """Logits in the shape of `items`, differentiable under any loss.

        Args:
            users: [B] user rows.
            items: [B] or [B, C] item rows.
        """
        return _apply(functional.score, self, users, items)

    def top_k(
        self,
        users: Tensor,
        k: int,
        *,
        items: Tensor | Sequence[int] | None = None,
        exclude: Tensor | Sequence[int] | None = None,
        seen: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each user's best scores and item rows, both [users, k], as in eval mode.

        Where fewer than k items remain, the scores are padded with -inf and the rows with -1.

        Args:
            users: User rows.
            k: How many items to find for each.
            items: Rank only these item rows.
            exclude: Never return these item rows.
            seen: Item rows to leave out for each user, as CSR (offsets, indices). It has a row for
                every user of the model, or else for each of `users`.
        """
        k = checked_count("k", k, MAX_K)
        model = ranking.without_unused_tower(as_model(self))
        device = model.head.device
        users = arguments.rows_below("users", users, self.num_users, device)
        lists = None if seen is None else arguments.seen_lists(seen, users, self.num_users)
        if items is not None:
            items = arguments.rows_below("items", items, self.num_items, device)
        if exclude is not None:
            exclude = arguments.rows_below("exclude", exclude, self.num_items, device)
        candidates = ranking.candidates_of(model, allowed=items, denied=exclude)
        found = ranking.top_k(model, users, k, self.backend, lists, candidates)
        return ranking.padded_to(k, *found)

    @classmethod
    def from_pretrained(cls, gmf: "NCF", mlp: "NCF", *, alpha: float = 0.5) -> "NCF":
        """A NeuMF whose logit is `alpha * gmf + (1 - alpha) * mlp`. Both are copied.

        Args:
            gmf: A "gmf" or an "mf".
            mlp: An "mlp" of the same users and items.
            alpha: The GMF's share, from 0 to 1.
        """
        if gmf.head.model not in ("gmf", "mf") or mlp.head.model != "mlp":
            kinds = f"{gmf.head.model!r} and {mlp.head.model!r}"
            raise ValueError(f"pre-training joins a 'gmf' and an 'mlp', in that order, not {kinds}")
        if (gmf.num_users, gmf.num_items) != (mlp.num_users, mlp.num_items):
            raise ValueError("the GMF and the MLP differ in their numbers of users or items")
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
        product, tower = gmf.head.architecture, mlp.head.architecture
        gmf_state = gmf.state_dict()
        state = mlp.state_dict()
        for name in ("user_embedding.weight", "item_embedding.weight"):
            state[name] = torch.cat([state[name], gmf_state[name]], 1)
        mlp_weight, mlp_bias = state["head.output.weight"], state["head.output.bias"]
        # MF is a GMF with weights of 1 and no bias.
        gmf_weight = gmf_state.get("head.output.weight", mlp_weight.new_ones(1, product.factors))
        gmf_bias = gmf_state.get("head.output.bias", 0)
        state["head.output.weight"] = torch.cat([(1 - alpha) * mlp_weight, alpha * gmf_weight], 1)
        state["head.output.bias"] = (1 - alpha) * mlp_bias + alpha * gmf_bias
        return module_holding(
            state,
            "neumf",
            cls=cls,
            factors=product.factors,
            cosine=product.cosine,
            mlp_dim=tower.mlp_dim,
            hidden=tower.hidden,
            batch_norm=tower.batch_norm,
            dropout=tower.dropout,
            sparse=gmf.user_embedding.sparse,
            backend=gmf.backend,
        )


def _tables_of(module: NCF) -> tuple[Tensor, Tensor]:
    user = weight_of("user_embedding", module.user_embedding)
    return user, weight_of("item_embedding", module.item_embedding)


def _apply(function: Any, module: NCF, *batch: Tensor, **options: Any) -> Tensor:
    """Call one of `functional`'s functions on the module's weights."""
    return function(
        *_tables_of(module),
        module.head,
        *batch,
        sparse=module.user_embedding.sparse,
        backend=module.backend,
        **options,
    )


@torch.no_grad()
def as_model(module: NCF, *, training: bool = False, precision: Precision | None = None) -> Model:
    """The module as a back end reads it. The head is a copy, and the tables usually are not."""
    shape = module.head.architecture
    shape = shape if training else with_modes(shape, batch_norm=False, dropout=0.0)
    user, item = _tables_of(module)
    (user,) = arguments.table_parts("user_table", user.detach(), shape)
    (item,) = arguments.table_parts("item_table", item.detach(), shape)
    head = flatten(module.head, user, training)
    arguments.check_one_device([user, item, head])
    precision = precision or backends.autocast_precision(user)
    return Model(
        shape,
        user=arguments.table_of(user, None, shape),
        item=arguments.table_of(item, None, shape),
        head=head,
        precision=precision or backends.matmul_precision(user),
    )


def module_holding(
    state: Mapping[str, Tensor],
    model: str,
    device: torch.device | None = None,
    cls: type[NCF] = NCF,
    copy_tables: bool = True,
    **options: Any,
) -> NCF:
    """A module with a copy of this state, made without drawing random weights.

    Without `copy_tables`, it takes over the two tables, which must be on its device.
    """
    user, item = state["user_embedding.weight"], state["item_embedding.weight"]
    module = cls(len(user), len(item), model, device="meta", dtype=user.dtype, **options)
    copies = {
        name: allocation.zeros(value.shape, value.dtype, device or user.device).copy_(value)
        for name, value in state.items()
        if copy_tables or name.startswith("head.")
    }
    module.load_state_dict({**state, **copies}, assign=True)
    return module


class _Loss(nn.Module):
    """Wraps the model, because DistributedDataParallel synchronises only through `forward`."""

    _kind: LossKind

    def __init__(self, model: NCF, *, l2: float = 0.0, reduction: str = "mean") -> None:
        super().__init__()
        if not isinstance(model, NCF):
            found = type(model).__name__
            raise TypeError(f"model must be an NCF, not {found}; wrap or compile the loss instead")
        check_choice("reduction", reduction, REDUCTIONS)
        self.model = model
        self.l2 = l2
        self.reduction = reduction

    def _compute(self, function: Any, *batch: Tensor, **options: Any) -> Tensor:
        return _apply(function, self.model, *batch, l2=self.l2, reduction=self.reduction, **options)


class BPRLoss(_Loss):
    """`functional.bpr_loss` of a model, with one term for each negative.

    Args:
        model: The model to score with, which becomes a submodule.
        l2: Penalty on the squared norms of the rows that a term reads.
        reduction: "mean", "sum", or "none" for the terms themselves.
    """

    _kind = "bpr"

    def forward(
        self, users: Tensor, positives: Tensor, negatives: Tensor, *, weight: Tensor | None = None
    ) -> Tensor:
        """The loss of a batch.

        Args:
            users: [B] user rows.
            positives: [B] item rows, one that each user liked.
            negatives: Item rows to rank below it: [B], [B, K], or [1, K] for all users.
            weight: A factor for each user, [B], or for each term, [B, K].
        """
        return self._compute(functional.bpr_loss, users, positives, negatives, weight=weight)


class BCEWithLogitsLoss(_Loss):
    """`functional.bce_with_logits_loss` of a model, with one term for each pair.

    Args:
        model: The model to score with, which becomes a submodule.
        l2: Penalty on the squared norms of the rows that a term reads.
        reduction: "mean", "sum", or "none" for the terms themselves.
    """

    _kind = "bce"

    def forward(
        self, users: Tensor, items: Tensor, labels: Tensor, *, weight: Tensor | None = None
    ) -> Tensor:
        """The loss of a batch.

        Args:
            users: [B] user rows.
            items: [B] or [B, C] item rows.
            labels: Numbers from 0 to 1, in the shape of `items`.
            weight: A factor for each user, [B], or for each pair, [B, C].
        """
        return self._compute(functional.bce_with_logits_loss, users, items, labels, weight=weight)


class SoftmaxLoss(_Loss):
    """`functional.softmax_loss` of a model, with one term for each positive.

    Args:
        model: The model to score with, which becomes a submodule.
        temperature: What the logits are divided by.
        l2: Penalty on the squared norms of the rows that a term reads.
        reduction: "mean", "sum", or "none" for the terms themselves.
    """

    _kind = "softmax"

    def __init__(
        self, model: NCF, *, temperature: float = 1.0, l2: float = 0.0, reduction: str = "mean"
    ) -> None:
        super().__init__(model, l2=l2, reduction=reduction)
        self.temperature = temperature

    def forward(
        self, users: Tensor, positives: Tensor, negatives: Tensor, *, weight: Tensor | None = None
    ) -> Tensor:
        """The loss of a batch.

        Args:
            users: [B] user rows.
            positives: [B] item rows, one that each user liked.
            negatives: Item rows to rank below it: [B], [B, K], or [1, K] for all users.
                A user's own positive is left out of such a set.
            weight: A factor for each user, [B].
        """
        batch = (users, positives, negatives)
        return self._compute(
            functional.softmax_loss, *batch, weight=weight, temperature=self.temperature
        )


def check_is_plain_loss(criterion: nn.Module) -> None:
    """A kernel can stand in only for the `forward` of one of the losses above."""
    forward = getattr(type(criterion), "forward", None)
    if not any(forward is loss.forward for loss in _Loss.__subclasses__()):
        found = type(criterion).__name__
        raise TypeError(f"the criterion must be a loss of ncf_fast.nn, as it is, not {found}")


def objective_of(criterion: _Loss, weight: Tensor | None) -> Objective:
    temperature = criterion.temperature if isinstance(criterion, SoftmaxLoss) else 1.0
    return Objective(criterion._kind, None, weight, criterion.l2, temperature)
