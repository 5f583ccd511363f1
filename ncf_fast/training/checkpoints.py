"""Whether a checkpoint belongs to this run, and with which settings the run goes on."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..common.messages import counted, logger
from ..data import Interactions
from ..data.interactions import rows_of
from ..fitted import storage
from ..fitted.storage import Saved
from ..options import Options, checked_values
from .arguments import FitArguments, PathLike
from .settings import Settings

MAY_CHANGE_ON_RESUME = ("epochs", "device", "backend", "precision", "smoothing", "popularity_boost")


def fingerprint(data: Interactions) -> int:
    checksum = 0
    for array in (data.user_rows, data.item_rows, data.weights):
        if array is not None:
            checksum = zlib.crc32(array.data, checksum)
    return checksum


def checked_inputs(arguments: FitArguments, progress: Mapping[str, Any]) -> dict[str, Any]:
    """Fingerprints of the features and the validation set, which must be those in `progress`.

    An older checkpoint has neither: it had no features, and its validation set is taken on trust.
    """
    features = arguments.features.fingerprint()
    if progress and progress.get("features", [None, None]) != features:
        raise ValueError("cannot resume: the checkpoint was trained with other features")
    validation = earlier = progress.get("validation")
    if arguments.validation is not None:
        users, items = rows_of(
            arguments.validation, arguments.data.user_ids, arguments.data.item_ids
        )
        validation = zlib.crc32(items.data, zlib.crc32(users.data))
    if earlier not in (None, validation):
        raise ValueError(
            "cannot resume with another validation set: "
            "the checkpoint's best score was measured on the one that the run had"
        )
    return {"features": features, "validation": validation}


def check_is_finished(path: PathLike, progress: Mapping[str, Any] | None) -> None:
    """A new run may replace only the checkpoint of one that trained to its end."""
    if progress is None:
        raise ValueError(f"{path} exists and is no checkpoint; remove it, or name another")
    if not progress.get("is_finished", progress["epoch"] >= progress["epochs"]):
        raise ValueError(
            f"{path} holds an unfinished run, after {counted(progress['epoch'], 'epoch')}; pass "
            "resume=True (--resume) to go on with it, or remove it to start again"
        )


def check_can_replace(path: PathLike) -> None:
    if Path(path).is_file() and Path(path).stat().st_size:
        check_is_finished(path, storage.description_of(path).get("progress"))


def load_checkpoint(path: PathLike, data: Interactions, device: str) -> Saved | None:
    """The checkpoint of a run on this data, or None if there is no such file yet."""
    if not Path(path).exists():
        logger.warning("there is no checkpoint at %s yet; starting afresh", path)
        return None
    # Mapped, since the run has no room for a second copy of its optimizer's state.
    saved = storage.load(path, torch.device(device), mmap=True)
    if saved.snapshot is None:
        raise ValueError(f"cannot resume: {path} is a model, not a checkpoint")
    same_ids = saved.fitted.user_ids == data.user_ids and saved.fitted.item_ids == data.item_ids
    if not same_ids or saved.snapshot.progress["data"] != fingerprint(data):
        raise ValueError("cannot resume: the checkpoint was trained on other data")
    if saved.snapshot.progress["phase"] == "search":  # whose weights were to be discarded anyway
        logger.warning("%s was only searching for its number of epochs; starting afresh", path)
        return None
    return saved


def resumed_settings(options: Options, settings: Settings, saved: Mapping[str, Any]) -> Settings:
    """What the library chose for the saved run stands, even if it would now choose otherwise."""
    given = checked_values(options)
    kept = {name: saved[name] for name in given if name not in MAY_CHANGE_ON_RESUME}
    for name, was in kept.items():
        now = getattr(settings, name)
        if given[name] is not None and now != was:
            raise ValueError(f"cannot resume: the checkpoint has {name}={was!r}, not {now!r}")
    return replace(settings, **kept)
