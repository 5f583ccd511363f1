"""One forward and one backward, behind both an autograd Function and a custom op.

Eager code takes the Function, which costs less a call. torch.compile takes the op, because it
cannot trace a Function that returns sparse gradients.

The forward of a loss also computes its gradients, one row per index, while the rows are still in
registers; its backward only scales and scatters them. The backward of `score` runs the fused pass
again, with the incoming gradient as the objective.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Batch,
    Model,
    Objective,
    Precision,
    Table,
)
from ncf_fast_kernels.traits import LossKind, terms_per_user

from . import dispatch
from .door import Door


class Tensors(NamedTuple):
    """A packed table comes as its first tensor; separate ones as (mlp, gmf)."""

    user_first: Tensor
    user_second: Tensor | None
    item_first: Tensor
    item_second: Tensor | None
    head: Tensor
    users: Tensor
    items: Tensor
    shared: Tensor | None
    seed: Tensor | None
    target: Tensor | None
    weight: Tensor | None


class Call(NamedTuple):
    """The other arguments, in types that an op's schema allows."""

    factors: int
    mlp_dim: int
    hidden: list[int]
    has_output: bool
    cosine: bool
    batch_norm: bool
    dropout: float
    kind: str  # a loss, or "scores"
    l2: float
    temperature: float
    mean: bool
    gradients: bool
    sparse: bool
    backend: str
    precision: str | None  # None follows torch's matmul setting


Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # value, statistics, and `Gradients`
_SCHEMA = (
    "(Tensor user_first, Tensor? user_second, Tensor item_first, Tensor? item_second, Tensor head,"
    " Tensor users, Tensor items, Tensor? shared, Tensor? seed, Tensor? target, Tensor? weight,"
    " int factors, int mlp_dim, int[] hidden, bool has_output, bool cosine, bool batch_norm,"
    " float dropout, str kind, float l2, float temperature, bool mean, bool gradients, bool sparse,"
    " str backend, str? precision) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_TENSORS, _DIFFERENTIABLE = len(Tensors._fields), 5


def _unpack(arguments: tuple[Any, ...]) -> tuple[Tensors, Call]:
    return Tensors(*arguments[:_TENSORS]), Call(*arguments[_TENSORS:])


def _table(first: Tensor, second: Tensor | None, architecture: Architecture) -> Table:
    parts = Table.from_packed(first, architecture) if second is None else Table(first, second)
    return Table(*(p if p is None or p.stride(1) == 1 else p.contiguous() for p in parts))


def _forward(*arguments: Any) -> Outputs:
    t, call = _unpack(arguments)
    shape = Architecture(call.factors, call.mlp_dim, tuple(call.hidden), *call[3:7])
    model = Model(
        shape,
        _table(t.user_first, t.user_second, shape),
        _table(t.item_first, t.item_second, shape),
        t.head.contiguous(),
        cast(Precision, call.precision or dispatch.matmul_precision(t.head.device)),
    )
    users, items, shared, target, weight = (
        x if x is None else x.contiguous() for x in (t.users, t.items, t.shared, t.target, t.weight)
    )
    batch = Batch(cast(Tensor, users), cast(Tensor, items), shared, t.seed)
    if call.kind == "scores":
        result = Door(call.backend).score(model, batch)
    else:
        kind = cast(LossKind, call.kind)
        terms = len(t.users) * terms_per_user(kind, t.items.shape[1])
        scale = 1 / max(terms, 1) if call.mean else 1.0
        objective = Objective(kind, target, weight, call.l2, call.temperature, scale)
        result = Door(call.backend).loss(model, batch, objective, call.gradients)
    optional = (result.statistics, *(result.gradients or (None,) * 3))
    return cast(
        Outputs, (result.value, *(t.head.new_empty(0) if x is None else x for x in optional))
    )


def _shapes(*arguments: Any) -> Outputs:
    t, call = _unpack(arguments)
    width = call.mlp_dim + call.factors
    item_rows = t.items.numel() + (0 if t.shared is None else t.shared.shape[0])
    gradients = [(t.users.shape[0], width), (item_rows, width), t.head.shape]
    shapes = [
        t.items.shape if call.kind == "scores" else (),
        (2, sum(call.hidden)) if call.batch_norm else (0,),
        *(gradients if call.gradients else [(0,)] * 3),
    ]
    return cast(Outputs, tuple(t.head.new_empty(shape) for shape in shapes))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    tensors, ctx.call = _unpack(inputs)
    ctx.save_for_backward(*tensors, *output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scatter(table: Tensor, ids: Tensor, rows: Tensor, sparse: bool) -> Tensor:
    # A GPU reports a bad index later. Until then its row of zeros must land inside the table.
    ids = ids.clamp(0, table.shape[0] - 1)
    if sparse:
        values = rows.to(table.dtype).contiguous()
        return torch.sparse_coo_tensor(ids[None], values, table.shape, check_invariants=False)
    return rows.new_zeros(table.shape).index_add_(0, ids, rows).to(table.dtype)


def _first_derivatives(ctx: Any, incoming: Tensor, fused: Any) -> list[Tensor | None]:
    *saved, user_rows, item_rows, head = ctx.saved_tensors
    t, call = Tensors(*saved), ctx.call
    if call.kind == "scores":
        given = call._replace(kind="given", gradients=True)
        user_rows, item_rows, head = fused(*t._replace(target=incoming), *given)[2:]
    else:
        user_rows, item_rows, head = user_rows * incoming, item_rows * incoming, head * incoming
    item_ids = Batch(t.users, t.items, t.shared).item_ids
    gradients: list[Tensor | None] = []
    for tables, ids, rows in ((t[:2], t.users, user_rows), (t[2:4], item_ids, item_rows)):
        parts = (rows, None) if tables[1] is None else rows.split([call.mlp_dim, call.factors], 1)
        for table, part in zip(tables, parts, strict=True):
            if table is None or part is None or not ctx.needs_input_grad[len(gradients)]:
                gradients.append(None)
            else:
                gradients.append(_scatter(table, ids, part, call.sparse))
    return [*gradients, head if ctx.needs_input_grad[len(gradients)] else None]


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it fails, and says why."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *dependencies: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> None:
        raise RuntimeError("ncf_fast does not support double backward (second derivatives)")


def _backward(ctx: Any, incoming: Tensor | None, fused: Any) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = []
    if incoming is not None:
        with torch.no_grad():
            gradients = _first_derivatives(ctx, incoming, fused)
    if torch.is_grad_enabled():
        inputs = (incoming, *ctx.saved_tensors[:_DIFFERENTIABLE])
        gradients = [g if g is None else _NoSecondDerivative.apply(g, *inputs) for g in gradients]
    return (*gradients, *[None] * (_TENSORS + len(Call._fields) - len(gradients)))


class FusedNCF(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Outputs:
        output = _forward(*arguments)
        _remember(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return _backward(ctx, incoming[0], _forward)


fused_op = torch.library.custom_op("ncf_fast::fused", _forward, mutates_args=(), schema=_SCHEMA)
fused_op.register_fake(_shapes)
fused_op.register_autograd(
    lambda ctx, *incoming: _backward(ctx, incoming[0], fused_op), setup_context=_remember
)


def apply(tensors: Tensors, call: Call) -> tuple[Tensor, Tensor]:
    """The scores or the loss, and the batch statistics."""
    fused = fused_op if torch.compiler.is_compiling() else FusedNCF.apply
    return fused(*tensors, *call)[:2]
