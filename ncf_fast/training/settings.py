"""Options with every choice made, and the seeds that follow from them. `defaults` chooses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Precision

from ..fitted.record import Fitted
from ..ops.head import architecture_of
from ..options import checked_value, shape_options_of

# Purposes. An epoch's purpose starts with its number, so these lie far above any epoch.
INITIAL_HEAD = 1 << 32
HOLD_OUT = 1 << 33
INITIAL_ROWS = 1 << 34
TOWER = 1 << 35


@dataclass(frozen=True)
class Settings:
    """A field for each of `Options`. A part that the model lacks has a width of 0."""

    model: str
    factors: int
    mlp_dim: int
    hidden: tuple[int, ...]
    batch_norm: bool
    dropout: float
    cosine: bool
    initialization: str
    smoothing: float  # with the next, what the tables hold now: both are 0 during training
    popularity_boost: float
    smoothing_ridge: float
    recency: float  # with the next two, what the terms hold now
    item_to_item: float
    trend: float
    loss: str
    negatives: int
    shared_negatives: bool
    negative_sampling: str
    popularity_correction: bool
    temperature: float
    epochs: int | None
    batch_size: int
    learning_rate: float
    head_learning_rate: float
    learning_rate_decay: float
    optimizer: str
    l2: float
    weight_decay: float
    precision: Precision
    table_dtype: str
    device: str
    backend: str
    random_state: int

    @property
    def shape_options(self) -> dict[str, Any]:
        """The options that `NCF` takes too."""
        return shape_options_of(vars(self))

    @property
    def architecture(self) -> Architecture:
        return architecture_of(**self.shape_options)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.table_dtype == "bf16" else torch.float32


def device_of(wanted: Any) -> torch.device:
    if wanted is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=checked_value("device", wanted)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"the device {str(wanted)!r} cannot be used: {reason}") from None


def settings_of(fitted: Fitted, **changes: Any) -> Settings:
    """The settings that a model was trained with, for the device and back end that it has now."""
    module = fitted.module
    here: dict[str, Any] = {
        "device": str(module.user_embedding.weight.device),
        "backend": module.backend,
    }
    return Settings(**fitted.settings | here | changes)


def seed_for(random_state: int, *purpose: int) -> int:
    return int(np.random.SeedSequence([random_state, *purpose]).generate_state(1)[0])
