"""The library's choice for each option that is left at None. docs/models.md explains them."""

import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.traits import look_up, loss_traits, optimizer_traits

from ..ops.head import architecture_of
from ..options import (
    SHAPE_OPTIONS,
    Options,
    check_has_gmf_part,
    check_shared_negatives,
    checked_values,
)
from . import recipe
from .recipe import WIDE_FACTORS, DataSizes
from .settings import Settings, device_of

LEARNING_RATES = {"lazy_adam": 3e-3, "adam": 1e-3, "rowwise_adagrad": 5e-2, "sgd": 1 / 16}
SGD_HEAD_RATE = 0.05
STEPS_PER_EPOCH = 256
SHARED_NEGATIVES = 512
WIDE_HEAD_SHARE = 1e-3  # of the tables' rate
SPARSE_PAIRS_PER_USER = 10
ADAGRAD_SHARE = 0.25
TOWER_NEGATIVES = 4

# Values that were tuned together, for a GMF part under lazy Adam. The narrow ones are by loss.
WIDE_TUNING = {"learning_rate": 1e-2, "learning_rate_decay": 0.1}
NARROW_TUNING = {
    # The head is slow so that it cannot outgrow the penalty on the rows.
    "bce": {
        "learning_rate": 2e-2,
        "learning_rate_decay": 0.1,
        "head_learning_rate": 1e-3,
        "l2": 4e-3,
    }
}
# Cosine and BatchNorm undo a row's length, so there the penalty has no hold.
NORMALISED_NARROW_TUNING = {"bce": {"learning_rate": 8e-3, "learning_rate_decay": 0.12}}


class LossDefaults(NamedTuple):
    negatives: int
    narrow_l2: float
    wide_l2_share: float  # of the amount that the data calls for


LOSS_DEFAULTS = {
    "bpr": LossDefaults(negatives=4, narrow_l2=0.0, wide_l2_share=0.4),
    "bce": LossDefaults(negatives=8, narrow_l2=2e-4, wide_l2_share=0.05),
    "softmax": LossDefaults(negatives=8, narrow_l2=0.0, wide_l2_share=1.0),
}


def _default(values: dict[str, Any], name: str, value: Any) -> Any:
    """Set the option if the user has not, and return what it then is."""
    if values[name] is None:
        values[name] = value
    return values[name]


def _choose_loss(values: dict[str, Any], shape: Architecture) -> None:
    loss = _default(values, "loss", "softmax")
    shared = _default(values, "shared_negatives", False)
    check_shared_negatives(loss, shared)
    own_negatives = look_up("loss", LOSS_DEFAULTS, loss).negatives
    _default(values, "negatives", SHARED_NEGATIVES if shared else own_negatives)
    by_popularity = _default(values, "negative_sampling", "uniform") == "popularity"
    can_correct = loss_traits(loss).takes_log_probability
    if _default(values, "popularity_correction", by_popularity and can_correct) and not can_correct:
        raise ValueError(f'popularity_correction does not work with loss="{loss}"')
    _default(values, "temperature", 0.12 if shape.cosine else 1.0)


def _tuning(values: dict[str, Any], is_wide: bool) -> dict[str, float]:
    """None of it applies with a rate that is given, or with another optimizer."""
    is_left_open = values["learning_rate"] is None and values["optimizer"] == "lazy_adam"
    if not (is_left_open and values["factors"]):
        return {}
    if is_wide:
        return WIDE_TUNING
    is_normalised = values["cosine"] or values["batch_norm"]
    by_loss = NORMALISED_NARROW_TUNING if is_normalised else NARROW_TUNING
    return by_loss.get(values["loss"], {})


def _choose_steps(values: dict[str, Any], is_wide: bool, on_cuda: bool, pairs: int) -> None:
    power_of_two = 1 << (pairs // STEPS_PER_EPOCH).bit_length()
    largest = 65_536 if on_cuda else 4096
    batch_size = _default(values, "batch_size", min(largest, max(64, power_of_two)))
    optimizer = _default(values, "optimizer", "lazy_adam")
    rescales = optimizer_traits(optimizer).rescales_gradients

    for name, value in _tuning(values, is_wide).items():
        _default(values, name, value)
    _default(values, "learning_rate_decay", 0.0)
    rate = look_up("optimizer", LEARNING_RATES, optimizer)
    if not rescales:  # a row's gradient shrinks as the batch grows
        rate *= min(batch_size, pairs)
    rate = _default(values, "learning_rate", rate)

    head_rate = rate if rescales else min(rate, SGD_HEAD_RATE)
    # A wide GMF part overfits unless l2 holds it, and a fast head would outgrow the penalty.
    _default(values, "head_learning_rate", head_rate * (WIDE_HEAD_SHARE if is_wide else 1))


def _l2(loss: str, negatives: int, is_wide: bool, pairs: int, num_users: int) -> float:
    """Less data needs more."""
    of_loss = look_up("loss", LOSS_DEFAULTS, loss)
    if not is_wide:
        return of_loss.narrow_l2
    is_sparse = pairs < SPARSE_PAIRS_PER_USER * num_users
    amount = 0.04 if is_sparse else min(0.02, max(0.003, 4000 / pairs))
    amount *= of_loss.wide_l2_share
    if loss_traits(loss).term_per == "user":  # the term reads all its negatives, which share it
        amount *= 10 / (2 + negatives)
    return amount


def resolve(options: Options, sizes: DataSizes) -> Settings:
    """The settings with which training on data of these sizes begins."""
    values = checked_values(options)
    check_has_gmf_part(values)
    device = device_of(values["device"])
    on_cuda = device.type == "cuda"
    if recipe.applies_to(values):
        for name, value in recipe.choices(values, sizes, on_cuda).items():
            _default(values, name, value)
    _default(values, "cosine", False)
    _default(values, "initialization", "random")
    _default(values, "smoothing_ridge", recipe.smoothing_ridge(sizes))
    values.update(smoothing=0.0, popularity_boost=0.0, recency=0.0, item_to_item=0.0, trend=0.0)
    shape = architecture_of(**{name: values[name] for name in SHAPE_OPTIONS})
    values.update(factors=shape.factors, mlp_dim=shape.mlp_dim, hidden=shape.hidden)
    values.update(device=str(device))
    is_wide = shape.factors >= WIDE_FACTORS

    _choose_loss(values, shape)
    _choose_steps(values, is_wide, on_cuda, sizes.pairs)
    l2 = _l2(values["loss"], values["negatives"], is_wide, sizes.pairs, sizes.users)
    _default(values, "l2", 0.0 if shape.cosine else l2)
    _default(values, "weight_decay", 0.0)
    _default(values, "precision", "tf32" if on_cuda else "fp32")
    _default(values, "table_dtype", "fp32")
    _default(values, "random_state", secrets.randbits(31))
    return Settings(**values)


def continuing_rate_share(settings: Settings) -> float:
    """For a new optimizer on trained rows. Adagrad's empty accumulators make its steps large."""
    return ADAGRAD_SHARE if optimizer_traits(settings.optimizer).rule == "adagrad" else 1.0


def tower_settings(settings: Settings) -> Settings:
    """Those of the MLP that takes a short turn on top of a trained GMF part."""
    rate = look_up("optimizer", LEARNING_RATES, settings.optimizer)
    rescales = optimizer_traits(settings.optimizer).rescales_gradients
    is_cosine_undone = settings.cosine and not settings.architecture.cosine
    return replace(
        settings,
        model="mlp",
        factors=0,
        negatives=TOWER_NEGATIVES if settings.shared_negatives else settings.negatives,
        shared_negatives=False,
        negative_sampling="uniform",
        popularity_correction=False,
        temperature=1.0 if is_cosine_undone else settings.temperature,
        learning_rate=rate if rescales else settings.learning_rate,
        head_learning_rate=rate if rescales else SGD_HEAD_RATE,
    )
