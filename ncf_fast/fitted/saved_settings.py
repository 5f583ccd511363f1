"""Settings that come from a file or a pickle, which any release may have written."""

from collections.abc import Mapping
from typing import Any

from ..options import (
    OPTION_NAMES,
    Options,
    check_has_gmf_part,
    check_shared_negatives,
    checked_value,
    checked_values,
)

# What training does when it knows nothing of an option, and so what a file that lacks the setting
# was trained with. This is not today's default, and an entry never changes. Every option that is
# added gets one; a setting that has none has always been saved.
WITHOUT_THE_OPTION: dict[str, Any] = {
    "batch_norm": False,
    "dropout": 0.0,
    "cosine": False,
    "initialization": "random",
    "smoothing": 0.0,
    "smoothing_ridge": 0.2,
    "popularity_boost": 0.0,
    "recency": 0.0,
    "item_to_item": 0.0,
    "trend": 0.0,
    "shared_negatives": False,
    "negative_sampling": "uniform",
    "popularity_correction": False,
    "temperature": 1.0,
    "epochs": None,
    "learning_rate_decay": 0.0,
    "l2": 0.0,
    "weight_decay": 0.0,
    "precision": "fp32",
    "table_dtype": "fp32",
    "device": "cpu",
    "backend": "auto",
}
# The settings of a part that the model lacks, which are no valid values for an option.
_ABSENT_PARTS: dict[str, Any] = {"factors": 0, "mlp_dim": 0, "hidden": ()}


def _check_names(saved: Any) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"its settings are a {type(saved).__name__}, not names with values")
    if unknown := saved.keys() - set(OPTION_NAMES):
        raise ValueError(f"it has the unknown setting {min(unknown)!r}; upgrade ncf_fast")


def checked_options(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What the user had asked for. An option that did not exist then was not asked for."""
    _check_names(saved)
    return checked_values(Options(**saved))


def _setting(name: str, saved: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    if name in saved:
        value = saved[name]
    elif options.get(name) is not None:
        value = options[name]
    elif name in WITHOUT_THE_OPTION:
        value = WITHOUT_THE_OPTION[name]
    else:
        raise ValueError(f"it lacks the setting {name}")
    if name in _ABSENT_PARTS and value in (0, [], ()):
        return _ABSENT_PARTS[name]
    if value is None and WITHOUT_THE_OPTION.get(name, ...) is not None:
        raise ValueError(f"its setting {name} has no value")
    return checked_value(name, value)


def checked_settings(saved: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of this release, at a value that a fit could have had, or a ValueError.

    One that `saved` lacks is what the saved `options` asked for, or else `WITHOUT_THE_OPTION`.
    """
    _check_names(saved)
    settings = {name: _setting(name, saved, options) for name in OPTION_NAMES}
    check_shared_negatives(settings["loss"], settings["shared_negatives"])
    check_has_gmf_part(settings)
    return settings
