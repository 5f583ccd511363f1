"""One call of the fused pass, in the form that both an autograd Function and an op can carry."""

from functools import lru_cache
from typing import NamedTuple, cast

from torch import Tensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Batch, Model, Objective, Precision, Result
from ncf_fast_kernels.summing import Differentiated
from ncf_fast_kernels.traits import LossKind, terms_per_user

from . import dispatch
from .arguments import contiguous, table_of
from .door import Door
from .known_model import KnownModel

SCORES = "scores"  # as a `Call.kind`: no loss, only the logits


class Tensors(NamedTuple):
    """A packed table comes as its first tensor, and separate ones as (mlp, gmf)."""

    user_first: Tensor
    user_second: Tensor | None
    item_first: Tensor
    item_second: Tensor | None
    head: Tensor  # the last of the tensors that can have a gradient
    users: Tensor
    items: Tensor
    shared: Tensor | None
    seed: Tensor | None
    target: Tensor | None
    weight: Tensor | None


DIFFERENTIABLE = Tensors._fields.index("head") + 1


class Call(NamedTuple):
    """The other arguments, in types that an op's schema allows. The op takes them as keywords."""

    factors: int
    mlp_dim: int
    hidden: list[int]
    has_output: bool
    cosine: bool
    batch_norm: bool
    dropout: float
    kind: str  # a loss, or SCORES
    l2: float
    temperature: float
    mean: bool
    gradients: bool
    sparse: bool
    backend: str
    precision: str | None  # None follows torch's matmul setting


_architecture = lru_cache(maxsize=64)(Architecture)  # each one works out its offsets only once


def _model(tensors: Tensors, call: Call, known: KnownModel | None = None) -> Model:
    shape = _architecture(
        factors=call.factors,
        mlp_dim=call.mlp_dim,
        hidden=tuple(call.hidden),
        has_output=call.has_output,
        cosine=call.cosine,
        batch_norm=call.batch_norm,
        dropout=call.dropout,
    )
    return Model(
        shape,
        user=known.user if known else table_of(tensors.user_first, tensors.user_second, shape),
        item=known.item if known else table_of(tensors.item_first, tensors.item_second, shape),
        head=tensors.head.contiguous(),
        precision=cast(Precision, call.precision or dispatch.matmul_precision(tensors.head)),
    )


def batch_of(tensors: Tensors) -> Batch:
    return Batch(
        users=tensors.users.contiguous(),
        items=tensors.items.contiguous(),
        shared=contiguous(tensors.shared),
        seed=tensors.seed,
    )


def _objective(tensors: Tensors, call: Call) -> Objective:
    users, columns = tensors.items.shape
    terms = users * terms_per_user(call.kind, columns)
    return Objective(
        cast(LossKind, call.kind),
        target=contiguous(tensors.target),
        weight=contiguous(tensors.weight),
        l2=call.l2,
        temperature=call.temperature,
        scale=1 / terms if call.mean and terms else 1.0,
    )


def run(tensors: Tensors, call: Call) -> Result:
    """The scores or the loss, and if the call asks for them a gradient row for each index."""
    door, model, batch = Door(call.backend), _model(tensors, call), batch_of(tensors)
    if call.kind == SCORES:
        return door.score(model, batch)
    return door.loss(model, batch, _objective(tensors, call), call.gradients)


def differentiate(tensors: Tensors, call: Call, known: KnownModel | None = None) -> Differentiated:
    """The loss and its gradients, whose number of rows the back end chooses."""
    last_call, differentiator = known.last if known else (None, None)
    if differentiator is None or call != last_call:
        model = _model(tensors, call, known)
        differentiator = Door(call.backend).differentiator(model, dense=not call.sparse)
        if known:
            known.last = call, differentiator
    return differentiator(tensors.head.contiguous(), batch_of(tensors), _objective(tensors, call))
