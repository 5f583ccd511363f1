"""Holds a kernel's results against the reference's, slice by slice and row by row."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...architecture import Architecture
from ...contract import Precision

# Of a slice's norm. The kernels round some sums where the reference rounds their terms.
TOLERANCE = {"fp32": 1e-3, "tf32": 1e-2, "bf16": 2.5e-2}
ROW_TOLERANCE = 0.5  # of a row's norm: one wrong row is too little to show in its slice
LEAST_ROW = 0.05  # a row counts as at least this share of its slice's typical row
LEAST_SLICE = 0.25  # a slice of the head counts as at least this share of a typical one
REPEAT_TOLERANCE = 0.01  # as a share of the tolerance: only the order of atomic sums may vary
aten = torch.ops.aten
PRODUCTS = {aten.mm.default, aten.mv.default, aten.bmm.default}


class Slice(NamedTuple):
    """Results that are judged together. In a matrix, each row is also judged by itself."""

    values: Tensor
    least_norm: float = 1e-6  # errors are measured against this where the values cancel


class Trial(NamedTuple):
    run: Callable[[], Mapping[str, Slice]]  # launches the kernels, on the same inputs every time
    expected: Mapping[str, Slice]
    tolerance: float


class TensorCoreRounding(TorchDispatchMode):
    """Rounds the inputs of every matrix product, forward and backward, as a tensor core does.

    The sums are in fp64, since a user's `set_float32_matmul_precision` lets the host round fp32's.
    """

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.precision = precision

    def rounded(self, values: Tensor) -> Tensor:
        if self.precision == "tf32":  # the low 13 bits are ignored
            return (values.view(torch.int32) & -0x2000).view(torch.float32)
        return values.bfloat16().float() if self.precision == "bf16" else values

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in PRODUCTS:
            return function(*args, **(kwargs or {}))
        factors = map(self.rounded, args) if function is aten.mm.default else args
        return function(*map(Tensor.double, factors)).to(args[0].dtype)


def row_slices(name: str, rows: Tensor, shape: Architecture) -> dict[str, Slice]:
    mlp, gmf = rows.split([shape.mlp_dim, shape.factors], 1)
    return {f"the MLP part of {name}": Slice(mlp), f"the GMF part of {name}": Slice(gmf)}


def head_slices(name: str, head: Tensor, shape: Architecture) -> dict[str, Slice]:
    parts = {}
    for number, layer in enumerate(shape.layers, 1):
        parts[f"layer {number}'s weights"] = layer.weight_of(head).flatten()
        parts[f"layer {number}'s bias"] = layer.bias_of(head)
        if shape.batch_norm:
            parts[f"layer {number}'s BatchNorm"] = layer.norm_of(head).flatten()
    parts["the tower's output weights"] = head[shape.tower_output : shape.gmf_output]
    parts["the GMF's output weights"] = head[shape.gmf_output : shape.output_bias]
    parts["the output bias"] = head[shape.output_bias :]
    typical = float(head.square().mean().sqrt()) if len(head) else 0.0
    return {
        f"{name} {part}": Slice(values, LEAST_SLICE * typical * len(values) ** 0.5 + 1e-6)
        for part, values in parts.items()
    }


def difference(actual: Slice, expected: Slice, tolerance: float) -> str | None:
    """Say how far apart they are, if that is too far. NaN is always too far."""
    wanted = expected.values.cpu().double()
    errors = actual.values.cpu().double() - wanted
    norm = wanted.norm().clamp(min=expected.least_norm)
    if not errors.norm() <= tolerance * norm:
        return f"by {errors.norm() / norm:.2g} of its norm"
    if wanted.dim() == 2 and wanted.shape[1] > 1:
        row_norms = wanted.norm(dim=1).clamp(min=LEAST_ROW * norm / len(wanted) ** 0.5)
        shares = errors.norm(dim=1) / row_norms
        if (shares > ROW_TOLERANCE).any():
            return f"by {shares.max():.2g} of the norm of row {int(shares.argmax())}"
    return None


def fault_of(trial: Trial) -> str | None:
    first, second = trial.run(), trial.run()
    for name, expected in trial.expected.items():
        if amount := difference(first[name], expected, trial.tolerance):
            return f"differs from the reference in {name}, {amount}"
        if amount := difference(second[name], first[name], REPEAT_TOLERANCE * trial.tolerance):
            return f"differs between two runs in {name}, {amount}"
    return None
