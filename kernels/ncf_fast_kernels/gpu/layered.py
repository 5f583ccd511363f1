"""The layered design, for BatchNorm, whose statistics need every pair before any can go on.

Each stage of the tower is a launch, with torch's BatchNorm between them. The chained kernel does
the rest, from the last layer's activations to its deltas.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..architecture import BATCH_NORM_EPS
from . import tiling
from .blocks import load_rows, rows_from, store_rows
from .chained import Links, launch_chain
from .formulas import drop
from .launch import launch
from .linear import RowSource, Stage, launch_stage
from .plan import Plan
from .records import Pass
from .wide_tower import WideTower


class Normalised(NamedTuple):
    """What BatchNorm's backward needs of a layer."""

    inputs: Tensor
    mean: Tensor
    inverse_deviation: Tensor


@triton.jit(do_not_specialize=["count"])
def dropout_kernel(
    out: tl.tensor,
    x: tl.tensor,
    seed: tl.tensor,
    count: tl.int32,
    STAGE: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pairs = rows_from(tl.program_id(0) * TILE, count, TILE)
    for first in range(0, STAGE.out.width, STAGE.out.block):
        values = load_rows(x, STAGE.out, pairs, first)
        kept = drop(values, seed, pairs, STAGE.first_unit + first, PLAN)
        store_rows(out, STAGE.out, pairs, kept, first)


def dropout(x: Tensor, seed: Tensor, stage: Stage, plan: Plan) -> Tensor:
    out, tiles = x.new_empty(x.shape), tiling.streaming(len(x), stage.shape.out.block)
    arguments = out, x, seed, len(x)
    launch(
        dropout_kernel, tiles.count(len(x)), *arguments, STAGE=stage.shape, PLAN=plan, tiles=tiles
    )
    return out


def forward(job: Pass, tower: WideTower) -> tuple[Tensor, list[Normalised]]:
    """Give the last layer's activations. Each stage is made to read the normalised ones before."""
    model, normalised = job.model, []
    for index, layer in enumerate(model.architecture.layers):
        stage = tower.forward(index)
        launch_stage(stage, job.sizes, tower.plan, job.tiles)
        scale, shift = layer.norm_of(model.head)
        x, mean, inverse_deviation = torch.native_batch_norm(
            stage.tensors.out, scale, shift, None, None, True, 0.0, BATCH_NORM_EPS
        )
        normalised.append(Normalised(stage.tensors.out, mean, inverse_deviation))
        if tower.seed is not None:
            x = dropout(x, tower.seed, stage, tower.plan)
        tower.inputs[index + 2 : index + 3] = [RowSource(x)]
    return x, normalised


def backward(job: Pass, tower: WideTower, normalised: list[Normalised]) -> None:
    model, shares = job.model, job.partials.layers
    assert shares is not None
    shares.zero_()  # BatchNorm's own gradient goes whole into the first share
    for index, layer in reversed(list(enumerate(model.architecture.layers, 1))):
        inputs, mean, inverse_deviation = normalised[index - 1]
        deltas, scale = tower.deltas[index], layer.norm_of(model.head)[0]
        d_inputs, d_scale, d_shift = torch.ops.aten.native_batch_norm_backward(
            deltas,
            inputs,
            scale,
            None,
            None,
            mean,
            inverse_deviation,
            True,
            BATCH_NORM_EPS,
            [True] * 3,
        )
        torch.stack([d_scale, d_shift], out=layer.norm_of(shares[0]))
        torch.ops.aten.threshold_backward.grad_input(d_inputs, inputs, 0, grad_input=deltas)
        launch_stage(tower.backward(index), job.sizes, tower.plan, job.tiles)
    torch.sum(tower.deltas[1].unflatten(0, (job.sizes.size, -1)), 1, out=tower.deltas[0])
    launch_stage(tower.backward(0), job.sizes, tower.plan, job.tiles)
    tower.store_weight_gradients()


def run(job: Pass) -> None:
    tower = WideTower(job)
    last, normalised = forward(job, tower)
    launch_chain(job, tower, Links((), last, tower.deltas[-1] if tower.deltas else None))
    if tower.deltas:
        backward(job, tower, normalised)
    _, means, inverse_deviations = zip(*normalised, strict=True)
    variances = (torch.cat(inverse_deviations) ** -2 - BATCH_NORM_EPS).clamp(min=0)
    job.statistics = torch.stack([torch.cat(means), variances])
