"""Options with every choice made. The defaults are explained in docs/models.md."""

import secrets
from dataclasses import dataclass
from typing import Any

import torch

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Precision

from ..head import architecture_of
from ..options import Options

LEARNING_RATES = {"lazy_adam": 3e-3, "adam": 1e-3, "rowwise_adagrad": 5e-2, "sgd": 1.0}
STEPS_AN_EPOCH = 256


@dataclass(frozen=True)
class Settings:
    model: str
    factors: int
    mlp_dim: int
    hidden: tuple[int, ...]
    batch_norm: bool
    dropout: float
    cosine: bool
    loss: str
    negatives: int
    shared_negatives: bool
    negative_sampling: str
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
        """For `NCF`."""
        names = ("model", "factors", "mlp_dim", "hidden", "batch_norm", "dropout", "cosine")
        return {name: getattr(self, name) for name in names}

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
        return torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"the device {str(wanted)!r} cannot be used: {reason}") from None


def resolve(options: Options, pairs: int, num_items: int) -> Settings:
    values = options._checked()
    shape = architecture_of(*(values[name] for name in list(values)[:7]))
    device = device_of(values["device"])
    values.update(factors=shape.factors, mlp_dim=shape.mlp_dim, hidden=shape.hidden)
    values.update(device=str(device))

    def default(name: str, value: Any) -> Any:
        if values[name] is None:
            values[name] = value
        return values[name]

    shared = default("shared_negatives", False)
    loss = default("loss", "softmax" if shared else "bpr")
    if shared and loss != "softmax":
        raise ValueError('shared_negatives needs loss="softmax"')
    default("negatives", 512 if shared else 16 if loss == "softmax" else 4)
    default("negative_sampling", "uniform")
    default("temperature", 0.1 if shape.cosine else 1.0)
    optimizer = default("optimizer", "lazy_adam")
    default("head_learning_rate", default("learning_rate", LEARNING_RATES[optimizer]))
    default("learning_rate_decay", 0.0)
    largest = 65_536 if device.type == "cuda" else 4096
    default("batch_size", min(largest, max(64, 1 << (pairs // STEPS_AN_EPOCH).bit_length())))
    default("l2", 0.0)
    default("weight_decay", 0.0)
    default("precision", "tf32" if device.type == "cuda" else "fp32")
    default("table_dtype", "fp32")
    default("random_state", secrets.randbits(31))
    return Settings(**values)
