"""Everything in a model but its two tables."""

from collections.abc import Sequence
from typing import Any, cast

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
