"""Everything in a model but its two tables."""

from collections.abc import Sequence
<<<<<<< Updated upstream
from typing import cast

import torch
from torch import nn

from ncf_fast_kernels.architecture import Architecture

from ..common.limits import (
    MAX_WIDTH,
    MODELS,
    check_choice,
    checked_count,
    checked_number,
    checked_widths,
)
=======
from dataclasses import replace

import torch
from torch import Tensor, nn

from ncf_fast_kernels.architecture import BATCH_NORM_EPS, Architecture

from .allocation import compute_dtype
from .limits import MAX_WIDTH, MODELS, check_choice, checked_count, checked_number, checked_widths
>>>>>>> Stashed changes

DEFAULT_FACTORS = 64
DEFAULT_MLP_DIM = 32
DEFAULT_HIDDEN = (32, 16)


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
    gmf = tower = 0
    widths: tuple[int, ...] = ()
    if model != "mlp":
        gmf = checked_count("factors", DEFAULT_FACTORS if factors is None else factors, MAX_WIDTH)
    if model in ("mlp", "neumf"):
        tower = checked_count("mlp_dim", DEFAULT_MLP_DIM if mlp_dim is None else mlp_dim, MAX_WIDTH)
        widths = checked_widths("hidden", DEFAULT_HIDDEN if hidden is None else hidden)
    return Architecture(
        factors=gmf,
        mlp_dim=tower,
        hidden=widths,
        has_output=model != "mf",
        cosine=bool(cosine and gmf),
        batch_norm=bool(batch_norm and tower),
        dropout=dropout if tower else 0.0,
    )


class Head(nn.Module):
    """The tower and the output layer, for `functional` to use with tables of your own."""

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
        self.model, self.architecture = model, shape
        self.layers = nn.ModuleList(
            nn.Linear(layer.inputs, layer.outputs, device=device, dtype=dtype)
            for layer in shape.layers
        )
        self.norms = nn.ModuleList(
            nn.BatchNorm1d(width, device=device, dtype=dtype)
            for width in shape.hidden * shape.batch_norm
        )
        inputs = shape.output_bias - shape.tower_output
        self.output = nn.Linear(inputs, 1, device=device, dtype=dtype) if model != "mf" else None
        self.reset_parameters()

    @property
    def embedding_dim(self) -> int:
        """The width of a packed row."""
        return self.architecture.width

    def reset_parameters(self) -> None:
<<<<<<< Updated upstream
        for layer in (*self.layers, self.output):
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        for norm in self.norms:
            cast(nn.BatchNorm1d, norm).reset_parameters()
=======
        for layer in self._linears():
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        for norm in self._batch_norms():
            norm.reset_parameters()
>>>>>>> Stashed changes
        if self.output is not None and self.architecture.factors:
            # GMF starts as MF. Small weights here would starve both tables of gradient.
            nn.init.ones_(self.output.weight[:, -self.architecture.factors :])

    def extra_repr(self) -> str:
        return f"{self.model!r}, {self.architecture}"
<<<<<<< Updated upstream
=======

    def _linears(self) -> list[nn.Linear]:
        return [layer for layer in (*self.layers, self.output) if isinstance(layer, nn.Linear)]

    def _batch_norms(self) -> list[nn.BatchNorm1d]:
        return list(self.norms)  # type: ignore[arg-type]

    def _uses_batch_statistics(self) -> bool:
        """Kernels stand in for the norms' `forward`, so settings they would ignore are refused."""
        norms = self._batch_norms()
        for norm in norms:
            if not isinstance(norm, nn.BatchNorm1d):
                raise ValueError(f"the head's norms must be BatchNorm1d, not {type(norm).__name__}")
            if norm.training != norms[0].training:
                raise ValueError("the head's BatchNorm layers must all be in one mode")
            if norm.training and norm.eps != BATCH_NORM_EPS:
                raise ValueError(f"BatchNorm trains with eps={BATCH_NORM_EPS}, not {norm.eps}")
        return bool(norms) and norms[0].training

    def _in_flat_order(self) -> list[Tensor]:
        norms, tensors = self._batch_norms(), []
        for index, layer in enumerate(self._linears()):
            tensors += [layer.weight, layer.bias]
            if index < len(norms):
                tensors += [norms[index].weight, norms[index].bias]
        return tensors

    def _folded(self) -> list[Tensor]:
        """Each BatchNorm's running statistics, folded into the Linear layer after it."""
        linears = self._linears()
        tensors: list[Tensor] = [linears[0].weight, linears[0].bias]
        for norm, layer in zip(self._batch_norms(), linears[1:], strict=True):
            assert norm.running_mean is not None
            assert norm.running_var is not None
            scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
            shift = norm.bias - norm.running_mean * scale
            reads, rest = layer.weight[:, : len(scale)], layer.weight[:, len(scale) :]
            tensors += [torch.cat([reads * scale, rest], 1), layer.bias + (reads * shift).sum(1)]
        return tensors

    def _flatten(self, table: Tensor, training: bool) -> Tensor:
        """The one vector that kernels take, differentiable in the parameters."""
        if self.output is None:
            return table.new_empty(0, dtype=compute_dtype(table))
        tensors = self._folded() if self.norms and not training else self._in_flat_order()
        return torch.cat([tensor.flatten() for tensor in tensors]).to(compute_dtype(table))

    def _architecture(self, training: bool) -> Architecture:
        shape = self.architecture
        return shape if training else replace(shape, batch_norm=False, dropout=0.0)

    @torch.no_grad()
    def _unflatten(self, flat: Tensor) -> None:
        tensors = self._in_flat_order()
        for tensor, values in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(values.view_as(tensor))

    @torch.no_grad()
    def _track(self, statistics: Tensor, pairs: int) -> None:
        """Move the running statistics as BatchNorm1d's forward does."""
        batches = statistics.split(list(self.architecture.hidden), 1)
        for norm, batch in zip(self._batch_norms(), batches, strict=True):
            mean, variance, count = norm.buffers()
            count += 1
            share = 1 / count if norm.momentum is None else norm.momentum
            mean += share * (batch[0] - mean)
            variance += share * (batch[1] * (pairs / (pairs - 1)) - variance)
>>>>>>> Stashed changes
