"""One forward and one backward, behind both an autograd Function and a custom op.

Eager code takes the Function, which costs less per call. torch.compile takes the op, because it
cannot trace a Function that returns sparse gradients.

The forward of a loss also computes its gradients, one row per index, while the rows are still in
registers; its backward only scales and scatters them. The backward of `score` runs the fused pass
again, with the incoming gradient as the objective.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Batch, Gradients, Model, Objective, Precision
from ncf_fast_kernels.traits import LossKind, terms_per_user

from . import dispatch
from .arguments import table_of
from .door import Door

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


class Outputs(NamedTuple):
    """A `Result`, with an empty tensor for each part that it lacks."""

    value: Tensor
    statistics: Tensor
    user_rows: Tensor
    item_rows: Tensor
    head: Tensor


Forward = Callable[[Tensors, Call], Outputs]
_SCHEMA = (
    "(Tensor user_first, Tensor? user_second, Tensor item_first, Tensor? item_second, Tensor head,"
    " Tensor users, Tensor items, Tensor? shared, Tensor? seed, Tensor? target, Tensor? weight, *,"
    " int factors, int mlp_dim, int[] hidden, bool has_output, bool cosine, bool batch_norm,"
    " float dropout, str kind, float l2, float temperature, bool mean, bool gradients, bool sparse,"
    " str backend, str? precision) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_DIFFERENTIABLE = Tensors._fields.index("head") + 1


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _model(tensors: Tensors, call: Call) -> Model:
    shape = Architecture(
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
        user=table_of(tensors.user_first, tensors.user_second, shape),
        item=table_of(tensors.item_first, tensors.item_second, shape),
        head=tensors.head.contiguous(),
        precision=cast(Precision, call.precision or dispatch.matmul_precision(tensors.head.device)),
    )


def _objective(tensors: Tensors, call: Call) -> Objective:
    users, columns = tensors.items.shape
    terms = users * terms_per_user(call.kind, columns)
    return Objective(
        cast(LossKind, call.kind),
        target=_contiguous(tensors.target),
        weight=_contiguous(tensors.weight),
        l2=call.l2,
        temperature=call.temperature,
        scale=1 / max(terms, 1) if call.mean else 1.0,
    )


def _forward(tensors: Tensors, call: Call) -> Outputs:
    model = _model(tensors, call)
    batch = Batch(
        users=tensors.users.contiguous(),
        items=tensors.items.contiguous(),
        shared=_contiguous(tensors.shared),
        seed=tensors.seed,
    )
    door = Door(call.backend)
    if call.kind == SCORES:
        result = door.score(model, batch)
    else:
        result = door.loss(model, batch, _objective(tensors, call), call.gradients)

    def empty() -> Tensor:  # an op's outputs may not share memory
        return model.head.new_empty(0)

    statistics = empty() if result.statistics is None else result.statistics
    gradients = result.gradients or Gradients(empty(), empty(), empty())
    return Outputs(result.value, statistics, *gradients)


def _remember(ctx: Any, tensors: Tensors, call: Call, outputs: Outputs) -> None:
    gradients = outputs.user_rows, outputs.item_rows, outputs.head
    ctx.call = call
    ctx.save_for_backward(*tensors, *gradients)
    ctx.mark_non_differentiable(outputs.statistics, *gradients)
    ctx.set_materialize_grads(False)


def _scatter(table: Tensor, ids: Tensor, rows: Tensor, sparse: bool) -> Tensor:
    """The table's gradient, from a row for each of `ids`."""
    # A GPU reports a bad index later. Until then its row of zeros must land inside the table.
    ids = ids.clamp(0, table.shape[0] - 1)
    if sparse:
        values = rows.to(table.dtype).contiguous()
        return torch.sparse_coo_tensor(ids[None], values, table.shape, check_invariants=False)
    return rows.new_zeros(table.shape).index_add_(0, ids, rows).to(table.dtype)


def _table_gradients(
    first: Tensor,
    second: Tensor | None,
    ids: Tensor,
    rows: Tensor,
    call: Call,
    needed: tuple[bool, bool],
) -> list[Tensor | None]:
    if second is None:
        return [_scatter(first, ids, rows, call.sparse) if needed[0] else None, None]
    mlp_rows, gmf_rows = rows.split([call.mlp_dim, call.factors], 1)
    return [
        _scatter(first, ids, mlp_rows, call.sparse) if needed[0] else None,
        _scatter(second, ids, gmf_rows, call.sparse) if needed[1] else None,
    ]


def _first_derivatives(
    ctx: Any, tensors: Tensors, saved: Gradients, incoming: Tensor, forward: Forward
) -> list[Tensor | None]:
    call, needed = ctx.call, ctx.needs_input_grad
    if call.kind == SCORES:
        again = forward(
            tensors._replace(target=incoming), call._replace(kind="given", gradients=True)
        )
        rows = Gradients(again.user_rows, again.item_rows, again.head)
    else:
        rows = Gradients(*(gradient * incoming for gradient in saved))
    item_ids = Batch(tensors.users, tensors.items, tensors.shared).item_ids
    user = _table_gradients(
        tensors.user_first, tensors.user_second, tensors.users, rows.user_rows, call, needed[:2]
    )
    item = _table_gradients(
        tensors.item_first, tensors.item_second, item_ids, rows.item_rows, call, needed[2:4]
    )
    return [*user, *item, rows.head if needed[4] else None]


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it fails, and says why."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *dependencies: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> None:
        raise RuntimeError("ncf_fast does not support double backward (second derivatives)")


def _backward(ctx: Any, incoming: Tensor | None, forward: Forward) -> tuple[Tensor | None, ...]:
    """A gradient or None for each of the `Tensors`."""
    if incoming is None:
        return (None,) * len(Tensors._fields)
    *inputs, user_rows, item_rows, head = ctx.saved_tensors
    saved = Gradients(user_rows, item_rows, head)
    with torch.no_grad():
        gradients = _first_derivatives(ctx, Tensors(*inputs), saved, incoming, forward)
    if torch.is_grad_enabled():
        dependencies = incoming, *inputs[:_DIFFERENTIABLE]
        gradients = [
            None if gradient is None else _NoSecondDerivative.apply(gradient, *dependencies)
            for gradient in gradients
        ]
    return (*gradients, *[None] * (len(inputs) - _DIFFERENTIABLE))


class FusedNCF(torch.autograd.Function):
    """Applied to the `Tensors`, one by one so that autograd sees them, and then the `Call`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *inputs, call = arguments
        tensors = Tensors(*inputs)
        outputs = _forward(tensors, call)
        _remember(ctx, tensors, call, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return (*_backward(ctx, incoming[0], _forward), None)


@torch.library.custom_op("ncf_fast::fused", mutates_args=(), schema=_SCHEMA)
def fused_op(*inputs: Any, **keywords: Any) -> tuple[Tensor, ...]:
    return tuple(_forward(Tensors(*inputs), Call(**keywords)))


@fused_op.register_fake
def _op_shapes(*inputs: Any, **keywords: Any) -> tuple[Tensor, ...]:
    tensors, call = Tensors(*inputs), Call(**keywords)
    width = call.mlp_dim + call.factors
    item_rows = tensors.items.numel() + (0 if tensors.shared is None else tensors.shared.shape[0])
    gradients = [(tensors.users.shape[0], width), (item_rows, width), tensors.head.shape]
    shapes = [
        tensors.items.shape if call.kind == SCORES else (),
        (2, sum(call.hidden)) if call.batch_norm else (0,),
        *(gradients if call.gradients else [(0,)] * 3),
    ]
    return tuple(tensors.head.new_empty(shape) for shape in shapes)


def _op_forward(tensors: Tensors, call: Call) -> Outputs:
    keywords = dict(zip(Call._fields, call, strict=True))
    return Outputs(*fused_op(*tensors, **keywords))


def _op_remember(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
    _remember(ctx, Tensors(*inputs), Call(**keyword_only_inputs), Outputs(*output))


def _op_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    return _backward(ctx, incoming[0], _op_forward)


fused_op.register_autograd(_op_backward, setup_context=_op_remember)


def apply(tensors: Tensors, call: Call) -> Outputs:
    """Only the value is differentiable."""
    if torch.compiler.is_compiling():
        return _op_forward(tensors, call)
    return Outputs(*FusedNCF.apply(*tensors, call))
