"""The library's choice for each option that is left at None. docs/models.md explains them."""

import secrets
from typing import Any

from ..ops.head import architecture_of
from ..options import SHAPE_OPTIONS, Options, checked_values
from .settings import Settings, device_of

LEARNING_RATES = {"lazy_adam": 3e-3, "adam": 1e-3, "rowwise_adagrad": 5e-2, "sgd": 1 / 16}
SGD_HEAD_RATE = 0.05
STEPS_AN_EPOCH = 256
WIDE_FACTORS = 32
WIDE_LEARNING_RATE, WIDE_DECAY = 1e-2, 0.1
SLOW_HEAD = 1e-3
SPARSE_PAIRS_A_USER = 10
NARROW_L2 = {"bce": 2e-4}
L2_SHARES = {"softmax": 1.0, "bpr": 0.4, "bce": 0.05}


def _wide_l2(loss: str, negatives: int, pairs: int, num_users: int) -> float:
    """Less data needs more. A softmax term reads all its negatives, so they share the amount."""
    sparse = pairs < SPARSE_PAIRS_A_USER * num_users
    amount = 0.04 if sparse else min(0.02, max(0.003, 4000 / pairs))
    return amount * L2_SHARES[loss] * (10 / (2 + negatives) if loss == "softmax" else 1)


def resolve(options: Options, pairs: int, num_users: int) -> Settings:
    values = checked_values(options)
    shape = architecture_of(**{name: values[name] for name in SHAPE_OPTIONS})
    device = device_of(values["device"])
    values.update(factors=shape.factors, mlp_dim=shape.mlp_dim, hidden=shape.hidden)
    values.update(device=str(device))

    def default(name: str, value: Any) -> Any:
        if values[name] is None:
            values[name] = value
        return values[name]

    loss, shared = default("loss", "softmax"), default("shared_negatives", False)
    if shared and loss != "softmax":
        raise ValueError('shared_negatives needs loss="softmax"')
    negatives = default("negatives", 512 if shared else 4 if loss == "bpr" else 8)
    default("negative_sampling", "uniform")
    default("temperature", 0.12 if shape.cosine else 1.0)
    largest = 65_536 if device.type == "cuda" else 4096
    batch_size = default(
        "batch_size", min(largest, max(64, 1 << (pairs // STEPS_AN_EPOCH).bit_length()))
    )
    optimizer = default("optimizer", "lazy_adam")
    wide = shape.factors >= WIDE_FACTORS
    scheduled = wide and optimizer == "lazy_adam" and values["learning_rate"] is None
    default("learning_rate_decay", WIDE_DECAY if scheduled else 0.0)
    rate = WIDE_LEARNING_RATE if scheduled else LEARNING_RATES[optimizer]
    # A row's gradient shrinks as the batch grows, and SGD alone does not rescale it.
    rate = default("learning_rate", rate * min(batch_size, pairs) if optimizer == "sgd" else rate)
    # A wide GMF part overfits unless l2 holds it, and a fast head would outgrow the penalty.
    head_rate = min(rate, SGD_HEAD_RATE) if optimizer == "sgd" else rate
    default("head_learning_rate", head_rate * (SLOW_HEAD if wide else 1))
    l2 = _wide_l2(loss, negatives, pairs, num_users) if wide else NARROW_L2.get(loss, 0.0)
    default("l2", 0.0 if shape.cosine else l2)
    default("weight_decay", 0.0)
    default("precision", "tf32" if device.type == "cuda" else "fp32")
    default("table_dtype", "fp32")
    default("random_state", secrets.randbits(31))
    return Settings(**values)
