"""Modules for people who write their own training loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ncf_fast_kernels.contract import Model, Precision, Seen, Table, check_indices

from . import functional
from .common.limits import BACKENDS, MAX_K, check_choice, checked_count
from .ops import allocation, arguments, dispatch, flat_head, ranking
from .ops.head import Head

__all__ = ["NCF", "BCEWithLogitsLoss", "BPRLoss", "Head", "SoftmaxLoss"]

INITIAL_STD = 0.01


class NCF(nn.Module):
    """MF, GMF, MLP or NeuMF, with one packed row per user and per item, MLP part first."""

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
            table = allocation.zeros(shape, dtype, device).normal_(std=INITIAL_STD)
            return nn.Embedding.from_pretrained(table, freeze=False, sparse=sparse)

        self.user_embedding = embedding("num_users", num_users)
        self.item_embedding = embedding("num_items", num_items)
        self.head = head

    @property
    def num_users(self) -> int:
        return self.user_embedding.weight.shape[0]

    @property
    def num_items(self) -> int:
        return self.item_embedding.weight.shape[0]

    def reset_parameters(self) -> None:
        nn.init.normal_(self.user_embedding.weight, std=INITIAL_STD)
        nn.init.normal_(self.item_embedding.weight, std=INITIAL_STD)
        self.head.reset_parameters()

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """Logits in the shape of `items`, [B] or [B, C]."""
        return self._through(functional.score, users, items)

    def _through(self, function: Any, *batch: Tensor, **options: Any) -> Tensor:
        tables = self.user_embedding.weight, self.item_embedding.weight
        sparse = self.user_embedding.sparse
        return function(*tables, self.head, *batch, sparse=sparse, backend=self.backend, **options)

    def top_k(
        self,
        users: Tensor,
        k: int,
        *,
        items: Tensor | Sequence[int] | None = None,
        exclude: Tensor | Sequence[int] | None = None,
        seen: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each user's best (scores, indices), [users, k], as in eval mode; -inf and -1 pad.

        `items` and `exclude` are an allow list and a deny list for all users. `seen` is CSR
        (offsets, indices), with a row for every user of the model or else for each of `users`.
        """
        k, model = checked_count("k", k, MAX_K), as_model(self)

        def rows(name: str, values: Any, limit: int | None) -> Tensor:
            tensor = torch.as_tensor(values, device=model.head.device)
            tensor = arguments.indices(name, tensor if tensor.numel() else tensor.long(), (1,))
            if limit is None:
                return tensor
            check_indices(tensor.cpu(), limit, name)
            return tensor.long()

        users, lists = rows("users", users, self.num_users), None
        if seen is not None:
            listed = rows("seen's indices", seen[1], None).int()
            offsets = rows("seen's offsets", seen[0], None)
            if len(offsets) - 1 not in (self.num_users, len(users)):
                raise ValueError(f"seen's offsets must be {self.num_users + 1} ascending numbers")
            at = users if len(offsets) - 1 == self.num_users else torch.arange(len(users)).to(users)
            lists = Seen(offsets[at].long(), offsets[at + 1].long(), listed.contiguous())
            # Only these users' offsets, so that a call costs nothing for each of the others.
            check_indices(torch.cat(lists[:2]).cpu(), len(listed) + 1, "seen's offsets")
            if (lists.starts > lists.ends).any():
                raise ValueError("seen's offsets must be ascending numbers")
        allowed = None if items is None else rows("items", items, self.num_items)
        denied = None if exclude is None else rows("exclude", exclude, self.num_items)
        candidates = ranking.candidates_of(model, allowed, denied)
        scores, best = ranking.top_k(model, users, k, self.backend, lists, candidates)
        padding = (0, k - scores.shape[1])
        return F.pad(scores, padding, value=-torch.inf), F.pad(best, padding, value=-1)

    @classmethod
    def from_pretrained(cls, gmf: "NCF", mlp: "NCF", *, alpha: float = 0.5) -> "NCF":
        """A NeuMF whose logit is `alpha * gmf + (1 - alpha) * mlp`. Both are copied."""
        if (gmf.head.model, mlp.head.model) not in (("gmf", "mlp"), ("mf", "mlp")):
            kinds = f"{gmf.head.model!r} and {mlp.head.model!r}"
            raise ValueError(f"pre-training joins a 'gmf' and an 'mlp', in that order, not {kinds}")
        if (gmf.num_users, gmf.num_items) != (mlp.num_users, mlp.num_items):
            raise ValueError("the GMF and the MLP differ in their numbers of users or items")
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
        product, tower = gmf.head.architecture, mlp.head.architecture
        first, state = gmf.state_dict(), mlp.state_dict()
        for name in ("user_embedding.weight", "item_embedding.weight"):
            state[name] = torch.cat([state[name], first[name]], 1)
        weight, bias = state["head.output.weight"], state["head.output.bias"]
        h = first.get("head.output.weight", weight.new_ones(1, product.factors))
        state["head.output.weight"] = torch.cat([(1 - alpha) * weight, alpha * h], 1)
        state["head.output.bias"] = (1 - alpha) * bias + alpha * first.get("head.output.bias", 0)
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


@torch.no_grad()
def as_model(module: NCF, *, training: bool = False, precision: Precision | None = None) -> Model:
    """For a back end. The tables are shared with the module; the head is a copy."""
    user, item = module.user_embedding.weight.detach(), module.item_embedding.weight.detach()
    shape, head = (
        flat_head.architecture_in_mode(module.head, training),
        flat_head.flatten(module.head, user, training),
    )
    arguments.check_one_device([user, item, head])
    precision = precision or dispatch.autocast_precision(user.device)
    precision = precision or dispatch.matmul_precision(user.device)
    return Model(
        shape, Table.from_packed(user, shape), Table.from_packed(item, shape), head, precision
    )


def module_holding(
    state: Mapping[str, Tensor],
    model: str,
    device: torch.device | None = None,
    cls: type[NCF] = NCF,
    **options: Any,
) -> NCF:
    """A module with a copy of this state, made without drawing random weights."""
    user, item = state["user_embedding.weight"], state["item_embedding.weight"]
    module = cls(len(user), len(item), model, device="meta", dtype=user.dtype, **options)
    copies = {
        name: allocation.zeros(value.shape, value.dtype, device or user.device).copy_(value)
        for name, value in state.items()
    }
    module.load_state_dict(copies, assign=True)
    return module


class _Loss(nn.Module):
    """Wraps the model, because DistributedDataParallel synchronises only through `forward`."""

    def __init__(self, model: NCF, *, l2: float = 0.0, reduction: str = "mean") -> None:
        super().__init__()
        if not isinstance(model, NCF):
            found = type(model).__name__
            raise TypeError(f"model must be an NCF, not {found}; wrap or compile the loss instead")
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.model, self.l2, self.reduction = model, l2, reduction

    def _compute(self, function: Any, *batch: Tensor, **options: Any) -> Tensor:
        return self.model._through(
            function, *batch, l2=self.l2, reduction=self.reduction, **options
        )


class BPRLoss(_Loss):
    """`functional.bpr_loss` of a model."""

    def forward(
        self, users: Tensor, positives: Tensor, negatives: Tensor, *, weight: Tensor | None = None
    ) -> Tensor:
        return self._compute(functional.bpr_loss, users, positives, negatives, weight=weight)


class BCEWithLogitsLoss(_Loss):
    """`functional.bce_with_logits_loss` of a model."""

    def forward(
        self, users: Tensor, items: Tensor, labels: Tensor, *, weight: Tensor | None = None
    ) -> Tensor:
        return self._compute(functional.bce_with_logits_loss, users, items, labels, weight=weight)


class SoftmaxLoss(_Loss):
    """`functional.softmax_loss` of a model."""

    def __init__(
        self, model: NCF, *, temperature: float = 1.0, l2: float = 0.0, reduction: str = "mean"
    ) -> None:
        super().__init__(model, l2=l2, reduction=reduction)
        self.temperature = temperature

    def forward(
        self, users: Tensor, positives: Tensor, negatives: Tensor, *, weight: Tensor | None = None
    ) -> Tensor:
        batch = (users, positives, negatives)
        return self._compute(
            functional.softmax_loss, *batch, weight=weight, temperature=self.temperature
        )
