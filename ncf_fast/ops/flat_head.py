"""A `Head` as the one flat vector that kernels take, and back.

Kernels stand in for the layers' `forward` and find each weight by its offset. So a layer that has
been wrapped, removed or resized is refused here, even if the vector's length would not show it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ncf_fast_kernels.architecture import BATCH_NORM_EPS, Architecture

from . import checks
from .allocation import compute_dtype
from .head import Head


def linears(head: Head) -> list[nn.Linear]:
    """The tower's layers and then the output layer, each as the head's architecture describes."""
    shape = head.architecture
    layers: list[Any] = list(head.layers)
    if len(layers) != len(shape.hidden):
        raise ValueError(f"head.layers must have {len(shape.hidden)} layers, not {len(layers)}")
    inputs = 2 * shape.mlp_dim
    for index, outputs in enumerate(shape.hidden):
        _check_linear(f"head.layers[{index}]", layers[index], inputs, outputs)
        inputs = outputs
    output: Any = head.output
    if shape.has_output:
        _check_linear("head.output", output, inputs + shape.factors, 1)
        layers.append(output)
    elif output is not None:
        raise ValueError("head.output must be None, since MF has no output layer")
    return layers


def _check_linear(name: str, layer: Any, inputs: int, outputs: int) -> None:
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        found = type(layer).__name__
        raise ValueError(f"{name} must be a plain Linear, which the kernels replace, not {found}")
    _check_shape(name, "weight", layer.weight, (outputs, inputs))
    _check_shape(name, "bias", layer.bias, (outputs,))


def _check_shape(layer: str, name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is None or tensor.shape != shape:
        found = None if tensor is None else list(tensor.shape)
        raise ValueError(f"{layer}.{name} must be {list(shape)} in this model, not {found}")
    if not torch.compiler.is_compiling():  # a tracer's tensors never have memory
        checks.check_memory(layer, tensor, span=1)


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
            _check_shape(f"head.norms[{index}]", name, getattr(norm, name), (shape.hidden[index],))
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


def _in_flat_order(layers: list[nn.Linear], norms: list[Any]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for index, layer in enumerate(layers):
        tensors += [layer.weight, layer.bias]
        if index < len(norms):
            tensors += [norms[index].weight, norms[index].bias]
    return tensors


def _folded(layers: list[nn.Linear], norms: list[Any]) -> list[Tensor]:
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
    return torch.cat([tensor.flatten() for tensor in tensors]).to(compute_dtype(table))


def architecture_in_mode(head: Head, training: bool) -> Architecture:
    """The architecture of what `flatten` gives."""
    shape = head.architecture
    return shape if training else replace(shape, batch_norm=False, dropout=0.0)


@torch.no_grad()
def unflatten(head: Head, flat: Tensor) -> None:
    """Copy a vector that was flattened for training back into the head's parameters."""
    tensors = _in_flat_order(linears(head), _norms(head))
    pieces = flat.split([tensor.numel() for tensor in tensors])
    for tensor, values in zip(tensors, pieces, strict=True):
        tensor.copy_(values.view_as(tensor))


@torch.no_grad()
def track_statistics(head: Head, statistics: Tensor, pairs: int) -> None:
    """Move the running statistics as BatchNorm1d's forward does on a batch of `pairs` pairs."""
    by_layer = statistics.split(list(head.architecture.hidden), 1)
    for norm, (batch_mean, biased_variance) in zip(_norms(head), by_layer, strict=True):
        mean, variance, count = norm.buffers()
        count += 1
        share = 1 / count if norm.momentum is None else norm.momentum
        mean += share * (batch_mean - mean)
        variance += share * (biased_variance * (pairs / (pairs - 1)) - variance)
