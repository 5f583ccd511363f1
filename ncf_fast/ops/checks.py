"""What the contract promises a kernel about each record, checked before it takes an address.

Only metadata is read, so a check costs the same for any size and never waits for a GPU.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Batch,
    Draws,
    Halves,
    Learner,
    Model,
    Objective,
    RowState,
    Rule,
    Seen,
    SortedPairs,
    Table,
    TableGradient,
    TableTags,
)
from ncf_fast_kernels.screen import Request, Screen, shapes_for
from ncf_fast_kernels.traits import RuleKind, loss_traits, terms_per_user

from .allocation import compute_dtype, state_shapes

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")
_STALE_STATE = (
    "the optimizer's state does not fit its parameter: {}. After a parameter changes its shape, "
    "dtype or device, make a new optimizer"
)


def check_memory(name: str, tensor: Tensor, span: int) -> None:
    """The tensor must own the `span` elements that its strides reach.

    Wrappers such as DTensor have no memory of their own, and FSDP frees that of a parameter.
    """
    is_wrapper = False
    if type(tensor) not in _PLAIN_TYPES:
        if tensor.is_meta or isinstance(tensor, FakeTensor):
            return
        is_wrapper = not tensor.data_ptr()
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    if span and (is_wrapper or tensor.untyped_storage().nbytes() < needed):
        raise ValueError(f"{name} has no memory of its own: it is a wrapper, or it was freed")


def _check_is_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")


def check_contiguous(
    name: str, tensor: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    if type(tensor) not in _PLAIN_TYPES or tensor.layout is not torch.strided:
        _check_is_dense(name, tensor)
        check_memory(name, tensor, tensor.numel())
    if tensor.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def _check_vector(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    check_contiguous(name, tensor, (tensor.numel(),), dtype, device)


def _check_rows(name: str, rows: Any, width: int, device: torch.device) -> None:
    """A floating-point [any, width] tensor with adjacent columns."""
    if type(rows) not in _PLAIN_TYPES or rows.layout is not torch.strided:
        _check_is_dense(name, rows)
    shape = rows.shape
    if rows.ndim != 2 or shape[1] != width:
        raise ValueError(f"{name} must be [rows, {width}], not {list(shape)}")
    if not rows.dtype.is_floating_point:
        raise TypeError(f"{name} must be a floating-point tensor, not {rows.dtype}")
    if rows.device != device:
        raise ValueError(f"{name} must be on {device}, not on {rows.device}")
    if shape[0] and width:
        row_stride, column_stride = rows.stride()
        if column_stride != 1 and width > 1:
            raise ValueError(f"{name} must have adjacent columns, not a stride of {column_stride}")
        check_memory(name, rows, (shape[0] - 1) * row_stride + width)


def _check_table(name: str, table: Table, shape: Architecture, device: torch.device) -> None:
    for part, width in ((table.mlp, shape.mlp_dim), (table.gmf, shape.factors)):
        if width or part is not None:
            _check_rows(name, part, width, device)
    if table.mlp is not None and table.gmf is not None and table.mlp.shape[0] != table.gmf.shape[0]:
        raise ValueError(f"the two parts of {name} differ in their number of rows")


def check_model(model: Model) -> None:
    shape, device = model.architecture, model.head.device
    _check_table("the user table", model.user, shape, device)
    _check_table("the item table", model.item, shape, device)
    dtype = compute_dtype(model.user.parts[0])
    check_contiguous("the head", model.head, (shape.head_size,), dtype, device)


def check_batch(shape: Architecture, batch: Batch, device: torch.device) -> None:
    _check_vector("users", batch.users, torch.int64, device)
    columns = batch.items.shape[-1]
    check_contiguous("items", batch.items, (batch.users.shape[0], columns), torch.int64, device)
    if batch.shared is not None:
        _check_vector("the shared negatives", batch.shared, torch.int64, device)
        if columns != 1 or shape.hidden:
            raise ValueError("shared negatives need one item per user, and a model with no tower")
    if shape.dropout or batch.seed is not None:
        check_contiguous("the dropout seed", batch.seed, (), torch.int64, device)


def _check_may_share(objective: Objective) -> None:
    if not loss_traits(objective.kind).takes_shared_negatives:
        raise ValueError(f"the {objective.kind} loss takes no shared negatives")


def _check_log_probability(objective: Objective, model: Model) -> None:
    if objective.log_probability is None:
        return
    if not loss_traits(objective.kind).takes_log_probability:
        raise ValueError(f"the {objective.kind} loss takes no log-probabilities")
    head, items = model.head, (model.item.rows,)
    check_contiguous("log_probability", objective.log_probability, items, head.dtype, head.device)


def _check_terms(name: str, values: Any, objective: Objective, batch: Batch, head: Tensor) -> None:
    users, columns = batch.items.shape
    terms = users, terms_per_user(objective.kind, columns)
    check_contiguous(name, values, terms, head.dtype, head.device)


def check_loss(model: Model, batch: Batch, objective: Objective) -> None:
    """Of a model that has been checked."""
    check_batch(model.architecture, batch, model.head.device)
    _check_log_probability(objective, model)
    if loss_traits(objective.kind).needs_target or objective.target is not None:
        _check_terms("the targets", objective.target, objective, batch, model.head)
    if objective.weight is not None:
        _check_terms("the weights", objective.weight, objective, batch, model.head)
    if batch.shared is not None or objective.masks_columns:
        _check_may_share(objective)
    if not objective.is_summed and (batch.shared is None or objective.l2):
        raise ValueError("only a loss with shared negatives and no l2 can give its terms")


def check_halves(name: str, halves: Halves, model: Model) -> None:
    shape, head = model.architecture, model.head
    rows = halves.rows
    for part, width in ((halves.mlp, sum(shape.hidden[:1])), (halves.gmf, shape.factors)):
        if width or part is not None:
            check_contiguous(name, part, (rows, width), head.dtype, head.device)


def check_seen(seen: Seen, users: int, device: torch.device) -> None:
    check_contiguous("the starts of seen", seen.starts, (users,), torch.int64, device)
    check_contiguous("the ends of seen", seen.ends, (users,), torch.int64, device)
    _check_vector("the indices of seen", seen.indices, torch.int32, device)


def check_screen(screen: Screen, items: int, factors: int) -> None:
    codes, scales = shapes_for(items, factors)
    check_contiguous("the screen's codes", screen.codes, codes, torch.int8, _CPU)
    check_contiguous("the screen's scales", screen.scales, scales, torch.float32, _CPU)


def check_request(model: Model, request: Request) -> None:
    check_model(model)
    for rows in (request.denied, request.candidates):
        if rows is not None and not (
            rows.dtype == np.int64 and rows.ndim == 1 and rows.flags.carray
        ):
            raise ValueError("a request's lists must be plain int64 vectors")
    if request.item_bias is not None:
        check_contiguous("the bias", request.item_bias, (model.item.rows,), torch.float32, _CPU)
    if request.screen is not None:
        if model.architecture.hidden or request.candidates is not None:
            raise ValueError("a screen is for a whole catalog, and a model without a tower")
        check_screen(request.screen, model.item.rows, model.architecture.factors)


def check_state(table: Tensor, state: RowState, kind: RuleKind) -> None:
    dtype, device = compute_dtype(table), table.device
    mean_shape, square_shape = state_shapes(kind, table)
    moments: list[tuple[str, Any, torch.Size | None]] = [
        ("the mean gradient", state.mean, mean_shape),
        ("the squared gradient", state.square, square_shape),
    ]
    try:
        for name, moment, shape in moments:
            if shape is not None:
                check_contiguous(name, moment, shape, dtype, device)
                check_memory(name, moment, shape.numel())
        if state.owners is not None:
            check_contiguous("the scratch", state.owners, table.shape[:1], torch.int32, device)
    except (TypeError, ValueError) as error:
        raise ValueError(_STALE_STATE.format(error)) from None


def check_trained(table: Tensor, state: RowState, rule: Rule) -> None:
    """A table or a vector that will be written, with its state and its rule."""
    device = table.device
    if table.ndim == 1:
        if not table.is_floating_point():
            raise TypeError(f"a parameter must be a floating-point tensor, not {table.dtype}")
        _check_vector("a parameter", table, table.dtype, device)
        check_memory("a parameter", table, table.shape[0])
    else:
        _check_rows("a parameter", table, table.shape[-1], device)
        if table.shape[0] > 1 and table.stride(0) < table.shape[1]:
            raise ValueError("a parameter's rows must not overlap, since they are updated in place")
    check_state(table, state, rule.kind)
    check_contiguous("the optimizer's step", rule.step, (), torch.int64, device)
    lr_dtype = torch.float32 if rule.lr.dtype == torch.float32 else compute_dtype(table)
    check_contiguous("the learning rate", rule.lr, (), lr_dtype, device)


def check_gradients(table: Tensor, ids: Tensor | None, gradients: Tensor) -> None:
    shape: Sequence[int] = table.shape
    if ids is not None:
        _check_vector("the rows of a gradient", ids, torch.int64, table.device)
        shape = (ids.shape[0], *shape[1:])
    check_contiguous("the gradient", gradients, shape, compute_dtype(table), table.device)


def check_sampling(pairs: SortedPairs, positions: Tensor, seed: Tensor) -> None:
    device, count = positions.device, pairs.users.numel()
    _check_vector("the positions", positions, torch.int64, device)
    check_contiguous("the seed", seed, (), torch.int64, device)
    check_contiguous("the pairs' users", pairs.users, (count,), torch.int32, device)
    check_contiguous("the pairs' items", pairs.items, (count,), torch.int32, device)
    _check_vector("the pairs' offsets", pairs.offsets, torch.int64, device)
    if pairs.item_mass is not None or pairs.seen_mass is not None:
        check_contiguous("item_mass", pairs.item_mass, (pairs.num_items + 1,), torch.int64, device)
        check_contiguous("seen_mass", pairs.seen_mass, (count + 1,), torch.int64, device)


def _check_tags(tags: TableTags, table: Tensor) -> None:
    """The values of `offsets` and `rows` are their maker's to check, as those of the pairs are."""
    ids, device = len(tags.finished), table.device
    _check_rows("the finished rows", tags.finished, table.shape[1], device)
    if ids >= len(table) or tags.finished.dtype != table.dtype:
        raise ValueError("the finished rows do not fit the table that they are made from")
    check_contiguous("the tags' offsets", tags.offsets, (ids + 1,), torch.int64, device)
    _check_vector("the tags' rows", tags.rows, torch.int32, device)


def check_learner(learner: Learner) -> None:
    shape, rule, head_rule = learner.architecture, learner.rule, learner.head_rule
    user, item, head = learner.parameters
    _check_rows("the user table", user, shape.width, head.device)
    _check_rows("the item table", item, shape.width, head.device)
    check_contiguous("the head", head, (shape.head_size,), compute_dtype(user), head.device)
    if head_rule.kind != rule.kind or head_rule.step is not rule.step:
        raise ValueError("the head and the tables must share one kind of rule and one step count")
    rules = rule, rule, head_rule
    for trained in zip(learner.parameters, learner.states, rules, strict=True):
        check_trained(*trained)
    sum_dtype = compute_dtype(learner.loss_sum)
    check_contiguous("the loss sum", learner.loss_sum, (), sum_dtype, head.device)
    for tags, table in zip(learner.tags, learner.parameters, strict=False):
        if tags is not None:
            _check_tags(tags, table)


def check_examples(
    model: Model, examples: Draws | Batch, objective: Objective, batch_size: int
) -> None:
    head = model.head
    if isinstance(examples, Batch):
        check_loss(model, examples, objective)
        positives, columns = examples.items.shape
    else:
        _check_vector("the positions", examples.positions, torch.int64, head.device)
        check_sampling(examples.pairs, examples.positions, examples.seed)
        if examples.weights is not None:
            pairs = examples.pairs.users.shape
            check_contiguous("the weights", examples.weights, pairs, torch.float32, head.device)
        _check_log_probability(objective, model)
        if examples.shared:
            _check_may_share(objective)
        if examples.negatives < 1 or objective.target is not None or objective.weight is not None:
            raise ValueError("draws need negatives, and bring their own targets and weights")
        positives, columns = examples.positions.shape[0], 1 + examples.negatives
    if min(positives, columns, terms_per_user(objective.kind, columns), batch_size) < 1:
        raise ValueError("a step needs at least one positive, and one term for each")


def as_table(values: Tensor) -> Tensor:
    """Any parameter as [rows, width] or as [rows], which is how its state is shaped too."""
    if values.ndim in (1, 2):
        return values
    return values.flatten(1) if values.dim() else values.reshape(1)


class GradientForm:
    """What a back end takes as the gradient of a table, whose parameter has this shape."""

    def __init__(self, table: Tensor, parameter_shape: torch.Size) -> None:
        self.parameter_shape = parameter_shape
        self.row_shape = table.shape[1:]
        self.shape, self.dtype, self.device = table.shape, compute_dtype(table), table.device

    def _is_ready(self, rows: Tensor, shape: Sequence[int]) -> bool:
        return (
            type(rows) is Tensor
            and rows.dtype is self.dtype
            and rows.shape == shape
            and rows.device == self.device
            and rows.is_contiguous()
        )

    def rows_of(self, gradient: Tensor) -> TableGradient:
        """The rows that a gradient touches, or None for all of them, and its checked values."""
        if gradient.shape != self.parameter_shape:
            shapes = f"{list(gradient.shape)} for a parameter of {list(self.parameter_shape)}"
            raise ValueError(f"a gradient does not fit its parameter: it is {shapes}")
        indices, rows = None, gradient
        shape: Sequence[int] = self.shape
        if gradient.layout is not torch.strided:
            if gradient.is_sparse and gradient.sparse_dim() == 1:
                # Not coalesced, which would wait for the host.
                indices, rows = gradient._indices().contiguous(), gradient._values()
                shape = (indices.shape[1], *self.row_shape)
            else:
                rows = gradient.to_dense()
        if not self._is_ready(rows, shape):
            rows = rows.to(self.dtype).reshape(shape).contiguous()
            check_contiguous("the gradient", rows, shape, self.dtype, self.device)
        return TableGradient(indices, rows)
