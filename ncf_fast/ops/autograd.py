"""The fused pass behind both an autograd Function and a custom op.

Eager code takes the Function, which costs less per call. torch.compile takes the op, because it
cannot trace a Function that returns sparse gradients.

The forward of a loss also computes its gradients, while the rows are still in registers, and its
backward hands them on. The backward of scores, or of terms that are not reduced, runs the fused
pass again, with the incoming gradient in the objective.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors
from torch.nn.utils.parametrize import is_parametrized

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Batch,
    BoundLoss,
    Differentiated,
    Gradients,
    Model,
    Objective,
    Precision,
    Result,
    TableGradient,
)
from ncf_fast_kernels.traits import LossKind, terms_per_user

from . import arguments, backends, checks
from .arguments import contiguous, table_of
from .backends import CheckedBackend
from .guard import Guard
from .head import KNOWN, Head, tensors_of


class KnownModel:
    """A model that is checked once. Its head keeps it, but not in copies or pickles."""

    def __init__(self, user: Tensor, item: Tensor, head: Head, weights: list[Tensor]) -> None:
        shape = head.architecture
        self.weights = weights
        containers = (each for m in head.modules() for each in (m._modules, m._parameters))
        self.guard = Guard((user, item, shape, head._modules), containers, [user, item, *weights])
        user_alias, item_alias, *weight_aliases = self.guard.aliases
        self.user = arguments.table_of(user_alias, None, shape)
        self.item = arguments.table_of(item_alias, None, shape)
        no_weights = user_alias.new_empty(0, dtype=torch.float32)
        self.pieces = [alias.view(-1) for alias in weight_aliases] or [no_weights]
        self.last: tuple[Call | None, BoundLoss | None] = None, None  # a call, and its loss

    def flat_head(self) -> Tensor:
        """A copy of the weights as they are now, which autograd does not follow."""
        return torch.cat(self.pieces)


def _is_plain(tensor: Tensor, *dtypes: torch.dtype) -> bool:
    """Only on the CPU, since an alias would keep a GPU's memory after the model has left it."""
    is_parameter = type(tensor) is torch.nn.Parameter
    return is_parameter and tensor.is_cpu and tensor.dtype in dtypes and tensor.is_contiguous()


def _examined(user: Tensor, item: Tensor, head: Head) -> KnownModel | None:
    if not all(_is_plain(table, torch.float32, torch.bfloat16) for table in (user, item)):
        return None
    if any(map(is_parametrized, head.modules())):  # to read such a weight is to compute it
        return None
    for name, table in (("the user table", user), ("the item table", item)):
        checks.check_memory(name, table, table.numel())
    weights = tensors_of(head)
    if not all(_is_plain(weight, torch.float32) for weight in weights):
        return None
    return KnownModel(user, item, head, weights)


def known_model(user: list[Tensor], item: list[Tensor], head: Head) -> KnownModel | None:
    """For packed tables and plain parameters in eager training. Anything else gives None."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return None
    if len(user) + len(item) > 2 or head.architecture.batch_norm or not torch.is_grad_enabled():
        return None
    known: KnownModel | None = vars(head).get(KNOWN)
    if known is None or not known.guard.is_valid(
        user[0], item[0], head.architecture, head._modules
    ):
        known = vars(head)[KNOWN] = _examined(user[0], item[0], head)
    return known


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
    log_probability: Tensor | None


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
    masks_columns: bool
    has_queries: bool  # the users are every row of their table, in order
    whole_catalog: bool  # the shared negatives are all the items, in order
    reduction: str  # "none" for SCORES
    gradients: bool
    sparse: list[bool]  # for each of the four tensors of the tables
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
        precision=cast(Precision, call.precision or backends.matmul_precision(tensors.head)),
    )


def batch_of(tensors: Tensors) -> Batch:
    users, items = tensors.users.contiguous(), tensors.items.contiguous()
    return Batch(users, items, contiguous(tensors.shared), tensors.seed)


def _objective(tensors: Tensors, call: Call) -> Objective:
    users, columns = tensors.items.shape
    terms = users * terms_per_user(call.kind, columns)
    return Objective(
        cast(LossKind, call.kind),
        target=contiguous(tensors.target),
        weight=contiguous(tensors.weight),
        l2=call.l2,
        temperature=call.temperature,
        scale=1 / terms if call.reduction == "mean" and terms else 1.0,
        log_probability=contiguous(tensors.log_probability),
        masks_columns=call.masks_columns,
        is_summed=call.reduction != "none",
    )


def run(tensors: Tensors, call: Call) -> Result:
    """The scores or the loss, and if the call asks for them a gradient row for each index."""
    backend, model, batch = CheckedBackend(call.backend), _model(tensors, call), batch_of(tensors)
    if call.kind == SCORES:
        return backend.score(model, batch)
    return backend.loss(model, batch, _objective(tensors, call), call.gradients)


def differentiate(tensors: Tensors, call: Call, known: KnownModel | None = None) -> Differentiated:
    """The loss and its gradients, whose number of rows the back end chooses."""
    last_call, loss = known.last if known else (None, None)
    if loss is None or call != last_call:
        model = _model(tensors, call, known)
        loss = CheckedBackend(call.backend).bind_loss(model, dense=not any(call.sparse))
        if known:
            known.last = call, loss
    return loss(tensors.head.contiguous(), batch_of(tensors), _objective(tensors, call))


_INPUTS = len(Tensors._fields)
_SCHEMA = (
    "(Tensor user_first, Tensor? user_second, Tensor item_first, Tensor? item_second, Tensor head,"
    " Tensor users, Tensor items, Tensor? shared, Tensor? seed, Tensor? target, Tensor? weight,"
    " Tensor? log_probability, *, int factors, int mlp_dim, int[] hidden, bool has_output,"
    " bool cosine, bool batch_norm, float dropout, str kind, float l2, float temperature,"
    " bool masks_columns, bool has_queries, bool whole_catalog, str reduction, bool gradients,"
    " bool[] sparse, str backend, str? precision) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


Derivatives = tuple[TableGradient, TableGradient, Tensor]  # of the users, the items and the head
# From the context, the call's tensors, the other saved tensors and the incoming gradient.
Derive = Callable[[Any, Tensors, tuple[Tensor, ...], Tensor], Derivatives]


def _summed(tensors: Tensors, call: Call, incoming: Tensor) -> tuple[Tensors, Call]:
    """The loss whose gradient is that of the scores or of unweighted terms, times `incoming`."""
    call = call._replace(reduction="sum", gradients=True)
    if call.kind == SCORES:
        return tensors._replace(target=incoming), call._replace(kind="given")
    return tensors._replace(weight=incoming[:, None]), call


def _scatter(table: Tensor, indices: Tensor | None, rows: Tensor, sparse: bool) -> Tensor:
    """The table's gradient, from the parts of a `TableGradient`."""
    if indices is None:
        return rows.to(table.dtype)
    if sparse:
        values = rows.to(table.dtype).contiguous()
        return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)
    return rows.new_zeros(table.shape).index_add_(0, indices[0], rows).to(table.dtype)


def _table_gradients(
    first: Tensor,
    second: Tensor | None,
    gradient: TableGradient,
    sparse: list[bool],
    needed: tuple[bool, bool],
) -> list[Tensor | None]:
    indices, rows = gradient
    if second is None:
        return [_scatter(first, indices, rows, sparse[0]) if needed[0] else None, None]
    mlp_rows, gmf_rows = rows.split([first.shape[1], second.shape[1]], 1)
    # Two gradients must not share memory.
    gmf_indices = indices.clone() if all(sparse) and indices is not None else indices
    return [
        _scatter(first, indices, mlp_rows, sparse[0]) if needed[0] else None,
        _scatter(second, gmf_indices, gmf_rows, sparse[1]) if needed[1] else None,
    ]


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it fails, and says why."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *dependencies: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> None:
        raise RuntimeError("ncf_fast does not support double backward (second derivatives)")


def _first_derivatives(
    ctx: Any, saved: tuple[Tensor, ...], incoming: Tensor, derive: Derive
) -> list[Tensor | None]:
    tensors, sparse, needed = Tensors(*saved[:_INPUTS]), ctx.call.sparse, ctx.needs_input_grad
    user, item, head = derive(ctx, tensors, saved[_INPUTS:], incoming)
    if ctx.call.has_queries:
        user = TableGradient(None, user.rows)
    if ctx.call.whole_catalog and item.indices is not None and not sparse[2]:
        # The negatives' rows are a dense gradient already, which saves a copy of the table.
        positives = tensors.items.shape[0]
        own, dense = item.rows[:positives], item.rows[positives:]
        item = TableGradient(None, dense.index_add_(0, item.indices[0, :positives], own))
    return [
        *_table_gradients(tensors.user_first, tensors.user_second, user, sparse[:2], needed[:2]),
        *_table_gradients(tensors.item_first, tensors.item_second, item, sparse[2:], needed[2:4]),
        head if needed[4] else None,
        *(_unflatten_dense_tensors(head, ctx.known.weights) if ctx.known else ()),
    ]


def _backward(ctx: Any, incoming: Tensor | None, derive: Derive) -> list[Tensor | None]:
    """A gradient or None for each of the differentiable `Tensors`, and of any known weights."""
    weights = ctx.known.weights if ctx.known else []
    if incoming is None:
        return [None] * (DIFFERENTIABLE + len(weights))
    saved = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return _first_derivatives(ctx, saved, incoming, derive)
    with torch.no_grad():
        gradients = _first_derivatives(ctx, saved, incoming, derive)
    dependencies = incoming, *saved[:DIFFERENTIABLE], *weights
    return [
        None if gradient is None else _NoSecondDerivative.apply(gradient, *dependencies)
        for gradient in gradients
    ]


def _hand_over(ctx: Any, tensors: Tensors, kept: tuple[Any, ...], incoming: Tensor) -> Derivatives:
    """The forward's own memory becomes `.grad`, so a second backward computes it anew."""
    if ctx.call.reduction == "none":
        return differentiate(*_summed(tensors, ctx.call, incoming))[2:]
    if ctx.has_handed_over:
        user, item, head = differentiate(tensors, ctx.call)[2:]
    else:
        user_indices, user_rows, item_indices, item_rows, head = kept
        # Through `data`, later writes do not count as changes to what was saved.
        user = TableGradient(user_indices, user_rows.data)
        item = TableGradient(item_indices, item_rows.data)
        head = head.data
        ctx.has_handed_over = True
    if not incoming.is_cpu or incoming.item() != 1:  # to look would wait for a GPU
        for rows in (user.rows, item.rows, head):
            rows.mul_(incoming)
    return user, item, head


class FusedNCF(torch.autograd.Function):
    """Applied to the differentiable tensors and any known weights, and then to one record."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        tensors, call, known = arguments[-1]
        if call.gradients:
            value, statistics, user, item, head = differentiate(tensors, call, known)
            ctx.save_for_backward(*tensors, *user, *item, head)
        else:
            value, statistics, _ = run(tensors, call)
            ctx.save_for_backward(*tensors)
        if statistics is not None:
            ctx.mark_non_differentiable(statistics)
        ctx.call = call
        ctx.known = known
        ctx.has_handed_over = False
        ctx.set_materialize_grads(False)
        return value, statistics

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return (*_backward(ctx, incoming[0], _hand_over), None)


@torch.library.custom_op("ncf_fast::fused", mutates_args=(), schema=_SCHEMA)
def fused_op(*inputs: Any, **keywords: Any) -> tuple[Tensor, ...]:
    """A `Result` and its `Gradients`, with an empty tensor for each part that it lacks."""
    value, statistics, gradients = run(Tensors(*inputs), Call(**keywords))
    parts = value, statistics, *(gradients or [None] * len(Gradients._fields))
    return tuple(value.new_empty(0) if part is None else part for part in parts)


@fused_op.register_fake
def _op_shapes(*inputs: Any, **keywords: Any) -> tuple[Tensor, ...]:
    tensors, call = Tensors(*inputs), Call(**keywords)
    width = call.mlp_dim + call.factors
    item_rows = tensors.items.numel() + (0 if tensors.shared is None else tensors.shared.shape[0])
    gradients = [(tensors.users.shape[0], width), (item_rows, width), tensors.head.shape]
    unreduced = tensors.items.shape if call.kind == SCORES else tensors.users.shape
    shapes = [
        unreduced if call.reduction == "none" else (),
        (2, sum(call.hidden)) if call.batch_norm else (0,),
        *(gradients if call.gradients else [(0,)] * 3),
    ]
    return tuple(tensors.head.new_empty(shape) for shape in shapes)


def _op_forward(tensors: Tensors, call: Call) -> tuple[Tensor, ...]:
    return fused_op(*tensors, **dict(zip(Call._fields, call, strict=True)))


def _op_remember(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
    _, statistics, *gradients = output
    ctx.call = Call(**keyword_only_inputs)
    ctx.known = None
    ctx.save_for_backward(*inputs, *gradients)
    ctx.mark_non_differentiable(statistics, *gradients)
    ctx.set_materialize_grads(False)


def _op_derive(ctx: Any, tensors: Tensors, kept: tuple[Any, ...], incoming: Tensor) -> Derivatives:
    """A traced graph may not write to what it saved, nor look at a value."""
    if ctx.call.reduction == "none":
        _, _, *rows = _op_forward(*_summed(tensors, ctx.call, incoming))
    else:
        rows = [gradient * incoming for gradient in kept]
    user_rows, item_rows, head = rows
    user = TableGradient.at(tensors.users, user_rows, tensors.user_first.shape[0])
    item = TableGradient.at(batch_of(tensors).item_ids, item_rows, tensors.item_first.shape[0])
    return user, item, head


def _op_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    return (*_backward(ctx, incoming[0], _op_derive), *[None] * (_INPUTS - DIFFERENTIABLE))


fused_op.register_autograd(_op_backward, setup_context=_op_remember)


def apply(tensors: Tensors, call: Call, known: KnownModel | None) -> tuple[Tensor, ...]:
    """The value, which alone is differentiable, and any BatchNorm statistics."""
    if torch.compiler.is_compiling():
        return _op_forward(tensors, call)[:2]
    weights = known.weights if known else ()
    return FusedNCF.apply(*tensors[:DIFFERENTIABLE], *weights, (tensors, call, known))
