"""The layered design, for wide towers and BatchNorm: a launch a layer, activations in scratch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..architecture import BATCH_NORM_EPS
from ..contract import Batch, Gradients, Model, Objective, Result
from . import tiling
from .formulas import Terms
from .launch import launch
from .linear import Finish, Rows, dropout, linear, weight_gradient
from .output import decay_kernel, gmf_backward_kernel, logits_kernel, objective_kernel
from .plan import Span, plan_of


class Normalised(NamedTuple):
    """What BatchNorm's backward needs."""

    inputs: Tensor
    mean: Tensor
    inverse_deviation: Tensor


class Pass:
    """One batch's way through the model. Making it runs the forward pass."""

    def __init__(self, model: Model, batch: Batch, fault: Tensor) -> None:
        self.model, self.batch, self.fault = model, batch, fault
        self.shape, self.head = model.architecture, model.head
        self.plan = plan_of(model, tiling.layered_block())
        self.sizes = (*batch.items.shape, model.user.rows, model.item.rows)
        self.tables = model.user, model.item, model.head, batch, fault
        self.size, self.pairs = len(batch.users), batch.items.numel()
        self.seed = batch.seed if self.shape.dropout else None
        # Matmuls would round activations to bf16 anyway. Batch statistics would not.
        narrow = model.precision == "bf16" and not self.shape.batch_norm
        self.dtype = torch.bfloat16 if narrow else torch.float32
        self.activations: list[Rows] = []
        self.normalised: list[Normalised] = []
        if self.shape.hidden:
            assert model.user.mlp is not None
            assert model.item.mlp is not None
            self.user_rows = Rows(model.user.mlp, self.plan.user.mlp, batch.users, fault)
            self.item_rows = Rows(model.item.mlp, self.plan.item.mlp, batch.items, fault)
            self.forward_tower()
        self.scores = self.head.new_empty(batch.items.shape)
        self.cosines = self.head.new_empty(self.pairs, 3) if self.shape.cosine else None
        self.forward_output()

    def scratch(self, rows: int, span: Span, dtype: torch.dtype) -> Rows:
        return Rows(self.head.new_empty(rows, span.width, dtype=dtype), span.scratch)

    def forward_tower(self) -> None:
        plan, head = self.plan, self.head
        half = self.scratch(self.size, plan.user.half.outputs, torch.float32)
        linear(half, self.user_rows, head, plan.user.half, plan, "affine")
        x = self.item_rows
        for index, layer in enumerate((plan.item.half, *plan.layers)):
            finish = Finish(
                addend=None if index else half.matrix,
                seed=None if self.shape.batch_norm else self.seed,
            )
            out = self.scratch(self.pairs, layer.outputs, self.dtype)
            x = linear(out, x, head, layer, plan, "relu", finish, layer.first_unit)
            if self.shape.batch_norm:
                scale, shift = self.shape.layers[index].norm_of(head)
                y, *moments = torch.native_batch_norm(
                    x.matrix, scale, shift, None, None, True, 0.0, BATCH_NORM_EPS
                )
                self.normalised.append(Normalised(x.matrix, *moments))
                x = x._replace(matrix=y)
                if self.seed is not None:
                    x = dropout(x, self.seed, layer.first_unit, plan)
            self.activations.append(x)

    def forward_output(self) -> None:
        plan = self.plan
        tiles = tiling.streaming(self.pairs, max(plan.gmf_output.block, plan.output.inputs.block))
        last = self.activations[-1].matrix if self.activations else None
        launch(
            logits_kernel,
            (tiles.programs(self.pairs),),
            *(self.scores, self.cosines, last, *self.tables, *self.sizes),
            LAST=plan.output.inputs.scratch,
            PLAN=plan,
            TILE=tiles.rows,
            num_warps=tiles.warps,
        )

    @property
    def statistics(self) -> Tensor | None:
        if not self.normalised:
            return None
        _, means, inverses = zip(*self.normalised, strict=True)
        variances = (torch.cat(inverses) ** -2 - BATCH_NORM_EPS).clamp(min=0)
        return torch.stack([torch.cat(means), variances])

    def backward_tower(self, slopes: Tensor, user_rows: Tensor, item_rows: Tensor) -> Tensor:
        """Fill the MLP part of the rows, and return the head's gradient as far as the tower's."""
        plan, head, batch_norm = self.plan, self.head, self.shape.batch_norm
        partials = head.new_zeros(tiling.splits(self.pairs, len(head)), plan.replica_stride)
        # The output is one more layer, of one unit.
        delta = Rows(slopes.view(-1, 1), plan.output.outputs.scratch)
        for index, above in reversed(list(enumerate((*plan.layers, plan.output)))):
            x, layer = self.activations[index], self.shape.layers[index]
            weight_gradient(partials, delta, x, above, plan, bias=above is not plan.output)
            finish = Finish(seed=self.seed) if batch_norm else Finish(gate=x.matrix)
            out = self.scratch(self.pairs, x.span, self.dtype)
            delta = linear(out, delta, head, above, plan, "backward", finish, layer.first_unit)
            if batch_norm:
                inputs, *moments = self.normalised[index]
                gradient, *of_norm = torch.ops.aten.native_batch_norm_backward(
                    *(delta.matrix, inputs, layer.norm_of(head)[0], None, None, *moments),
                    *(True, BATCH_NORM_EPS, [True] * 3),
                )
                torch.stack(of_norm, out=layer.norm_of(partials[0]))
                delta = delta._replace(matrix=torch.where(inputs > 0, gradient, 0))

        summed = delta.matrix.view(self.size, -1, delta.span.width).sum(1, dtype=torch.float32)
        for side, deltas, source, rows in (
            (plan.user, delta._replace(matrix=summed), self.user_rows, user_rows),
            (plan.item, delta, self.item_rows, item_rows),
        ):
            weight_gradient(partials, deltas, source, side.half, plan, bias=side is plan.user)
            linear(Rows(rows, side.mlp_gradient), deltas, head, side.half, plan, "backward")
        return partials[:, : len(head)].sum(0)

    def backward(self, slopes: Tensor, objective: Objective) -> Gradients:
        shape, plan, head = self.shape, self.plan, self.head
        rows = head.new_empty(self.size, shape.width), head.new_empty(self.pairs, shape.width)
        of_head = self.backward_tower(slopes, *rows) if shape.hidden else torch.zeros_like(head)
        if shape.factors:
            tiles = tiling.streaming(self.size, plan.gmf_output.block)
            partials = head.new_empty(tiles.programs(self.size), shape.factors)
            launch(
                gmf_backward_kernel,
                (len(partials), plan.gmf_output.chunks),
                *(slopes, self.cosines, Gradients(*rows, partials), *self.tables, *self.sizes),
                PLAN=plan,
                TILE=tiles.rows,
                num_warps=tiles.warps,
            )
            if shape.has_output:
                torch.sum(partials, 0, out=of_head[shape.gmf_output : shape.output_bias])
        if shape.has_output and objective.kind in ("bce", "given"):
            of_head[-1] = slopes.sum()
        return Gradients(*rows, of_head)


def decay(source: Rows, reads: Tensor, l2: float, gradients: Tensor | None, span: Span) -> Tensor:
    """The l2 penalty on one part of the rows. Its gradient is added to `gradients`."""
    tiles = tiling.streaming(source.size, span.block)
    penalties = reads.new_empty(span.chunks, tiles.programs(source.size))
    launch(
        decay_kernel,
        (penalties.shape[1], span.chunks),
        *(penalties, gradients, source.pointers, reads, float(l2), source.size, len(source.matrix)),
        SOURCE=source.span,
        OUT=span,
        TILE=tiles.rows,
        num_warps=tiles.warps,
    )
    return penalties.sum()


def score(model: Model, batch: Batch, fault: Tensor) -> Result:
    forward = Pass(model, batch, fault)
    return Result(forward.scores, forward.statistics)


def loss(
    model: Model, batch: Batch, objective: Objective, gradients: bool, fault: Tensor
) -> Result:
    forward = Pass(model, batch, fault)
    losses, user_reads = (model.head.new_empty(forward.size) for _ in range(2))
    slopes, item_reads = (model.head.new_empty(forward.pairs) for _ in range(2))
    tiles = tiling.tiled(128, 4, forward.size, 1)
    launch(
        objective_kernel,
        (tiles.programs(forward.size),),
        *(losses, slopes, user_reads, item_reads, forward.scores),
        *(batch, Terms.of(objective), fault, *forward.sizes),
        KIND=objective.kind,
        TILE=tiles.rows,
        num_warps=tiles.warps,
    )
    value = losses.sum()
    out = forward.backward(slopes, objective) if gradients else None
    if objective.l2:
        for table, side, ids, reads, rows in (
            (model.user, forward.plan.user, batch.users, user_reads, out and out.user_rows),
            (model.item, forward.plan.item, batch.items, item_reads, out and out.item_rows),
        ):
            spans = (side.mlp, side.mlp_gradient), (side.gmf, side.gmf_gradient)
            for part, (span, gradient_span) in zip(table, spans, strict=True):
                if part is not None:
                    source = Rows(part, span, ids, fault)
                    value += decay(source, reads, objective.l2, rows, gradient_span)
    return Result(value, forward.statistics, out)
