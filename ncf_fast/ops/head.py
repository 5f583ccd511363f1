"""Everything in a model but its two tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ncf_fast_kernels.architecture import BATCH_NORM_EPS, Architecture

from ..common.limits import (
    MAX_WIDTH,
    MODELS,
    check_choice,
    checked_count,
    checked_number,
    checked_widths,
)
from . import checks
from .allocation import compute_dtype

DEFAULT_FACTORS = 64
DEFAULT_MLP_DIM = 32
DEFAULT_HIDDEN = (32, 16)
KNOWN = "_known_model"  # the attribute in which a head keeps its `KnownModel`


def architecture_of(
    model: str,
    factors: int | None,
    mlp_dim: int | None,
    hidden: Sequence[int] | None,
    batch_norm: bool,
    dropout: float,
    cosine: bool,
) -> Architecture:
    """Check the options. Those of a part that the model lacks have no effect."""
    check_choice("model", model, MODELS)
    dropout = checked_number("dropout", dropout, below=1)
    has_gmf = model != "mlp"
    has_tower = model in ("mlp", "neumf")
    factors = DEFAULT_FACTORS if factors is None else factors
    mlp_dim = DEFAULT_MLP_DIM if mlp_dim is None else mlp_dim
    hidden = DEFAULT_HIDDEN if hidden is None else hidden
    return Architecture(
        factors=checked_count("factors", factors, MAX_WIDTH) if has_gmf else 0,
        mlp_dim=checked_count("mlp_dim", mlp_dim, MAX_WIDTH) if has_tower else 0,
        hidden=checked_widths("hidden", hidden) if has_tower else (),
        has_output=model != "mf",
        cosine=has_gmf and bool(cosine),
        batch_norm=has_tower and bool(batch_norm),
        dropout=dropout if has_tower else 0.0,
    )


class Head(nn.Module):
    """The tower and the output layer, for `functional` to use with tables of your own.

    Options for a part that the model lacks have no effect. The layers' weights may be changed, but
    the layers must stay plain `Linear` and `BatchNorm1d` of the same sizes.

    Args:
        model: "mf" (a dot product), "gmf" (a weighted one), "mlp" (the tower) or "neumf" (both).
        factors: Width of a row's GMF part. None is the library's choice, as for the next two.
        mlp_dim: Width of a row's MLP part.
        hidden: Widths of the tower's layers.
        batch_norm: Whether BatchNorm follows each of the tower's ReLUs.
        dropout: Share of the tower's units to drop in training mode.
        cosine: Whether GMF parts are scaled to unit length.
        device: Where the parameters are made.
        dtype: Their type.
    """

    def __init__(
        self,
        model: str = "neumf",
        *,
        factors: int | None = None,
        mlp_dim: int | None = None,
        hidden: Sequence[int] | None = None,
        batch_norm: bool = False,
        dropout: float = 0.0,
        cosine: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = architecture_of(model, factors, mlp_dim, hidden, batch_norm, dropout, cosine)
        self.model = model
        self.architecture = shape
        self.layers = nn.ModuleList(
            nn.Linear(layer.inputs, layer.outputs, device=device, dtype=dtype)
            for layer in shape.layers
        )
        normalized = shape.hidden if shape.batch_norm else ()
        self.norms = nn.ModuleList(
            nn.BatchNorm1d(width, device=device, dtype=dtype) for width in normalized
        )
        inputs = shape.output_bias - shape.tower_output
        self.output = nn.Linear(inputs, 1, device=device, dtype=dtype) if shape.has_output else None
        self.reset_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != KNOWN}

    @property
    def embedding_dim(self) -> int:
        """The width of a packed row."""
        return self.architecture.width

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw new weights.

        Args:
            generator: What to draw from. None is torch's own.
        """
        for layer in (*self.layers, self.output):
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight, generator=generator)
                nn.init.zeros_(layer.bias)
        for norm in self.norms:
            cast(nn.BatchNorm1d, norm).reset_parameters()
        if self.output is not None and self.architecture.factors:
            # GMF starts as MF. Small weights here would starve both tables of gradient.
            nn.init.ones_(self.output.weight[:, -self.architecture.factors :])

    def extra_repr(self) -> str:
        return f"{self.model!r}, {self.architecture}"


class Weights(NamedTuple):
    """Those of a Linear layer."""

    weight: Tensor
    bias: Tensor


def linears(head: Head) -> list[Weights]:
    """The tower's layers and then the output layer, each as the head's architecture describes."""
    shape = head.architecture
    layers: list[Any] = list(head.layers)
    if len(layers) != len(shape.hidden):
        raise ValueError(f"head.layers must have {len(shape.hidden)} layers, not {len(layers)}")
    checked = []
    inputs = 2 * shape.mlp_dim
    for index, outputs in enumerate(shape.hidden):
        name = f"head.layers[{index}]"
        checked.append(_checked_linear(name, layers[index], (outputs, inputs)))
        inputs = outputs
    output: Any = head.output
    if shape.has_output:
        sizes = 1, inputs + shape.factors
        checked.append(_checked_linear("head.output", output, sizes))
    elif output is not None:
        raise ValueError("head.output must be None, since MF has no output layer")
    return checked


def _checked_linear(name: str, layer: Any, shape: tuple[int, int]) -> Weights:
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        found = type(layer).__name__
        raise ValueError(f"{name} must be a plain Linear, which the kernels replace, not {found}")
    return Weights(_checked(name, layer, "weight", shape), _checked(name, layer, "bias", shape[:1]))


def weight_of(label: str, layer: Any, name: str = "weight") -> Tensor:
    """No hook runs, so a weight that a hook works out, as torch's `prune` does, would be stale."""
    if name in layer._parameters:  # the attribute is found only after a failed search
        return layer._parameters[name]
    if layer._forward_pre_hooks and name in vars(layer):
        raise ValueError(
            f"{label}.{name} is computed by a hook, which the kernels do not run; "
            "use torch.nn.utils.parametrize"
        )
    return getattr(layer, name)


def _checked(label: str, layer: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = weight_of(label, layer, name)
    if tensor is None or tensor.shape != shape:
        found = None if tensor is None else list(tensor.shape)
        raise ValueError(f"{label}.{name} must be {list(shape)} in this model, not {found}")
    if not torch.compiler.is_compiling():  # a tracer's tensors have no memory
        checks.check_memory(label, tensor, 1)
    return tensor


def _norms(head: Head) -> list[Any]:
    """The BatchNorm after each of the tower's layers, or none."""
    shape = head.architecture
    norms: list[Any] = list(head.norms)
    count = len(shape.hidden) if shape.batch_norm else 0
    if len(norms) != count:
        raise ValueError(f"head.norms must have {count} layers, not {len(norms)}")
    for index, norm in enumerate(norms):
        if not isinstance(norm, (nn.BatchNorm1d, nn.SyncBatchNorm)):
            raise ValueError(f"the head's norms must be BatchNorm1d, not {type(norm).__name__}")
        for name in ("weight", "bias", "running_mean", "running_var"):
            _checked(f"head.norms[{index}]", norm, name, (shape.hidden[index],))
    return norms


def uses_batch_statistics(head: Head) -> bool:
    """Whether the norms are in training mode. Settings that kernels would ignore are refused."""
    if not head.architecture.batch_norm:
        return False
    norms = _norms(head)
    for norm in norms:
        if isinstance(norm, nn.SyncBatchNorm):
            raise ValueError("the head's norms must be BatchNorm1d, not SyncBatchNorm")
        if norm.training != norms[0].training:
            raise ValueError("the head's BatchNorm layers must all be in one mode")
        if norm.training and norm.eps != BATCH_NORM_EPS:
            raise ValueError(f"BatchNorm trains with eps={BATCH_NORM_EPS}, not {norm.eps}")
    return norms[0].training


def training_modes(head: Head, pairs: int) -> tuple[bool, float]:
    """For this many pairs: whether BatchNorm uses their statistics, and the share to drop."""
    shape = head.architecture
    dropout = shape.dropout if head.training else 0.0
    batch_norm = uses_batch_statistics(head) and pairs > 0
    if batch_norm and pairs == 1:
        raise ValueError("BatchNorm needs more than one pair in a batch when training")
    if dropout and shape.batch_norm and not head.norms[0].training:
        raise ValueError("BatchNorm cannot be in eval mode while dropout is in training mode")
    return batch_norm, dropout


def _in_flat_order(layers: list[Weights], norms: list[Any]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for index, layer in enumerate(layers):
        tensors += [layer.weight, layer.bias]
        if norms and index < len(norms):
            tensors += [norms[index].weight, norms[index].bias]
    return tensors


def tensors_of(head: Head) -> list[Tensor]:
    """The pieces of the vector that is flattened for training."""
    return _in_flat_order(linears(head), _norms(head))


def _folded(layers: list[Weights], norms: list[Any]) -> list[Tensor]:
    """Each BatchNorm's running statistics, folded into the Linear layer after it.

    In eval mode a norm is x * scale + shift, so the next layer's W and b become W * scale and
    b + W shift. The output layer's columns for the GMF product follow no norm.
    """
    tensors: list[Tensor] = [layers[0].weight, layers[0].bias]
    for norm, layer in zip(norms, layers[1:], strict=True):
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        shift = norm.bias - norm.running_mean * scale
        tower_columns = layer.weight[:, : len(scale)]
        gmf_columns = layer.weight[:, len(scale) :]
        tensors.append(torch.cat([tower_columns * scale, gmf_columns], 1))
        tensors.append(layer.bias + (tower_columns * shift).sum(1))
    return tensors


def flatten(head: Head, table: Tensor, training: bool) -> Tensor:
    """The vector that goes with `table`, differentiable in the head's parameters."""
    layers, norms = linears(head), _norms(head)
    if not layers:
        return table.new_empty(0, dtype=compute_dtype(table))
    tensors = _folded(layers, norms) if norms and not training else _in_flat_order(layers, norms)
    pieces = [tensor if tensor.ndim == 1 else tensor.flatten() for tensor in tensors]
    return torch.cat(pieces).to(compute_dtype(table))


def with_modes(shape: Architecture, batch_norm: bool, dropout: float) -> Architecture:
    if (shape.batch_norm, shape.dropout) == (batch_norm, dropout):
        return shape
    return replace(shape, batch_norm=batch_norm, dropout=dropout)


@torch.no_grad()
def unflatten(head: Head, flat: Tensor) -> None:
    """Copy a vector that was flattened for training back into the head's parameters."""
    tensors = tensors_of(head)
    pieces = flat.split([tensor.numel() for tensor in tensors])
    for tensor, values in zip(tensors, pieces, strict=True):
        tensor.copy_(values.view_as(tensor))


@torch.no_grad()
def track_statistics(head: Head, statistics: Tensor, pairs: int) -> None:
    """Move the running statistics as BatchNorm1d's forward does on a batch of `pairs` pairs."""
    by_layer = statistics.split(list(head.architecture.hidden), 1)
    for norm, (batch_mean, biased_variance) in zip(_norms(head), by_layer, strict=True):
        mean, variance, count = norm.running_mean, norm.running_var, norm.num_batches_tracked
        count += 1
        share = 1 / count if norm.momentum is None else norm.momentum
        mean += share * (batch_mean - mean)
        variance += share * (biased_variance * (pairs / (pairs - 1)) - variance)
