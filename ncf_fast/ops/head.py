"""Everything in a model but its two tables."""

from collections.abc import Sequence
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
        for layer in (*self.layers, self.output):
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        for norm in self.norms:
            cast(nn.BatchNorm1d, norm).reset_parameters()
        if self.output is not None and self.architecture.factors:
            # GMF starts as MF. Small weights here would starve both tables of gradient.
            nn.init.ones_(self.output.weight[:, -self.architecture.factors :])

    def extra_repr(self) -> str:
        return f"{self.model!r}, {self.architecture}"
