"""The stages of a tower whose activations lie in memory, and the tensors between them."""

from typing import cast

import torch
from torch import Tensor

from . import tiling
from .linear import RowSource, Stage, StageShape, StageTensors, input_span, store_weight_gradient
from .plan import plan_of
from .records import Pass


class WideTower:
    """`inputs` and `deltas` have an entry for each of `Plan.maps`, `activations` for each layer.

    A map's deltas are the gradient at its output. Without gradients there are none.
    """

    def __init__(self, job: Pass) -> None:
        model, batch = job.model, job.batch
        shape, head = model.architecture, model.head
        self.job, self.head = job, head
        self.plan = plan_of(model, job.tiles.block, tiling.gmf_block(shape))
        self.seed = batch.seed if shape.dropout else None
        # Products would round their inputs to bf16 anyway. Batch statistics would not.
        is_narrow = model.precision == "bf16" and shape.hidden and not shape.batch_norm
        self.weights = head.to(torch.bfloat16) if is_narrow else head
        pairs = batch.items.numel()
        self.activations = [self.weights.new_empty(pairs, width) for width in shape.hidden]
        self.inputs = [
            RowSource(model.user.parts[0], batch.users),
            RowSource(model.item.parts[0], batch.items),
            *map(RowSource, self.activations[:-1]),
        ]
        self.deltas: list[Tensor] = []
        if job.outputs is not None and shape.hidden:
            self.deltas.append(self.weights.new_empty(len(batch.users), shape.hidden[0]))
            self.deltas += [self.weights.new_empty(pairs, width) for width in shape.hidden]

    def forward(self, layer: int) -> Stage:
        """The stage that fills in this layer's activations."""
        plan, dense = self.plan, self.plan.maps[layer + 1]
        tensors = StageTensors(
            self.activations[layer],
            self.inputs[layer + 1],
            self.weights,
            self.head,
            users=None if layer else self.inputs[0],
            seed=None if plan.batch_norm else self.seed,  # BatchNorm comes before the dropout
        )
        out, source = dense.outputs.scratch, input_span(plan, layer + 1)
        users = None if layer else StageShape(True, plan.maps[0], out, plan.user.mlp)
        return Stage(tensors, StageShape(True, dense, out, source, dense.first_unit, users=users))

    def backward(self, index: int) -> Stage:
        """The stage that takes a map's deltas to those of the layer before, or to a table's."""
        if index < 2:
            return self.backward_to_table(index)
        dense, below = self.plan.maps[index], self.plan.maps[index - 1]
        tensors = StageTensors(
            self.deltas[index - 1], RowSource(self.deltas[index]), self.weights, self.head
        )
        if self.plan.batch_norm:
            tensors = tensors._replace(seed=self.seed)
        else:
            tensors = tensors._replace(gate=self.inputs[index].matrix)
        spans = below.outputs.scratch, dense.outputs.scratch
        return Stage(tensors, StageShape(False, dense, *spans, below.first_unit))

    def backward_to_table(self, index: int) -> Stage:
        outputs, scratch = self.job.outputs, self.job.scratch
        assert outputs is not None
        plan, dense = self.plan, self.plan.maps[index]
        outlet = (outputs.user, outputs.item)[index]
        decay = (scratch.user, scratch.item)[index].mlp_decay
        tensors = StageTensors(
            outlet.rows,
            RowSource(self.deltas[index]),
            self.weights,
            self.head,
            decay=decay,
            table=None if decay is None else self.inputs[index],
        )
        spans = (plan.user, plan.item)[index].mlp_gradient, dense.outputs.scratch
        return Stage(tensors, StageShape(False, dense, *spans, is_per_pair=index == 1))

    def store_weight_gradients(self) -> None:
        for index, deltas in enumerate(self.deltas):
            shares = cast(Tensor, self.job.partials.layers)
            store_weight_gradient(shares, deltas, self.inputs[index], index, self.plan)
