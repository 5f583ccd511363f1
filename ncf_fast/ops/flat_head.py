"""A `Head` as the one flat vector that kernels take, and back."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ncf_fast_kernels.architecture import BATCH_NORM_EPS, Architecture

from .allocation import compute_dtype
from .head import Head


def linears(head: Head) -> list[nn.Linear]:
    return [layer for layer in (*head.layers, head.output) if isinstance(layer, nn.Linear)]


def batch_norms(head: Head) -> list[nn.BatchNorm1d]:
    return list(head.norms)  # type: ignore[arg-type]


def uses_batch_statistics(head: Head) -> bool:
    """Kernels stand in for the norms' `forward`, so settings they would ignore are refused."""
    norms = batch_norms(head)
    for norm in norms:
        if not isinstance(norm, nn.BatchNorm1d):
            raise ValueError(f"the head's norms must be BatchNorm1d, not {type(norm).__name__}")
        if norm.training != norms[0].training:
            raise ValueError("the head's BatchNorm layers must all be in one mode")
        if norm.training and norm.eps != BATCH_NORM_EPS:
            raise ValueError(f"BatchNorm trains with eps={BATCH_NORM_EPS}, not {norm.eps}")
    return bool(norms) and norms[0].training


def _in_flat_order(head: Head) -> list[Tensor]:
    norms, tensors = batch_norms(head), []
    for index, layer in enumerate(linears(head)):
        tensors += [layer.weight, layer.bias]
        if index < len(norms):
            tensors += [norms[index].weight, norms[index].bias]
    return tensors


def _folded(head: Head) -> list[Tensor]:
    """Each BatchNorm's running statistics, folded into the Linear layer after it."""
    layers = linears(head)
    tensors: list[Tensor] = [layers[0].weight, layers[0].bias]
    for norm, layer in zip(batch_norms(head), layers[1:], strict=True):
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        shift = norm.bias - norm.running_mean * scale
        reads, rest = layer.weight[:, : len(scale)], layer.weight[:, len(scale) :]
        tensors += [torch.cat([reads * scale, rest], 1), layer.bias + (reads * shift).sum(1)]
    return tensors


def flatten(head: Head, table: Tensor, training: bool) -> Tensor:
    """The one vector that kernels take, differentiable in the parameters."""
    if head.output is None:
        return table.new_empty(0, dtype=compute_dtype(table))
    tensors = _folded(head) if head.norms and not training else _in_flat_order(head)
    return torch.cat([tensor.flatten() for tensor in tensors]).to(compute_dtype(table))


def architecture_in_mode(head: Head, training: bool) -> Architecture:
    shape = head.architecture
    return shape if training else replace(shape, batch_norm=False, dropout=0.0)


@torch.no_grad()
def unflatten(head: Head, flat: Tensor) -> None:
    tensors = _in_flat_order(head)
    for tensor, values in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))


@torch.no_grad()
def track_statistics(head: Head, statistics: Tensor, pairs: int) -> None:
    """Move the running statistics as BatchNorm1d's forward does."""
    batches = statistics.split(list(head.architecture.hidden), 1)
    for norm, batch in zip(batch_norms(head), batches, strict=True):
        mean, variance, count = norm.buffers()
        count += 1
        share = 1 / count if norm.momentum is None else norm.momentum
        mean += share * (batch[0] - mean)
        variance += share * (batch[1] * (pairs / (pairs - 1)) - variance)
