"""A fit's arguments, how long it trains, and which stages follow."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..common.limits import MAX_EPOCHS, checked_count
from ..data import Interactions
from ..fitted.record import Fitted
from ..options import Options, checked_values
from . import recipe
from .recipe import DataSizes
from .settings import Settings
from .tags import NO_FEATURES, GivenFeatures
from .validation import FEWEST_USERS

Callback = Callable[[dict[str, Any]], Any]
PathLike = str | os.PathLike[str]

PATIENCE = 5
MOST_EPOCHS = 200  # when validation decides
EPOCHS_WITHOUT_VALIDATION = 30


@dataclass(frozen=True)
class FitArguments:
    """The arguments of `Recommender.fit`, which describes them."""

    data: Interactions
    validation: Interactions | None = None
    patience: int | None = None
    callback: Callback | None = None
    show_progress: bool | None = None
    init: tuple[Fitted, Fitted] | None = None
    checkpoint: PathLike | None = None
    resume: bool = False
    features: GivenFeatures = NO_FEATURES

    def __post_init__(self) -> None:
        self.features.check(self.data.user_ids, self.data.item_ids)
        if self.patience is not None:
            checked_count("patience", self.patience, MAX_EPOCHS)
        if self.resume and self.checkpoint is None:
            raise ValueError("resume needs checkpoint= (--checkpoint)")


class Schedule(NamedTuple):
    """A checkpoint holds these fields. The defaults are for an older one that lacks them."""

    epochs: int | None = None  # what the recipe needs; with None, validation says when to stop
    trains_gmf_first: bool = False
    smoothing: float = 0.0  # if the options leave it to the library
    fewest_validation_users: int = 100  # a run must be resumed on the sample that it began with
    follows_time: bool = False  # whether its hold-out is cut by time, if the data has times
    adds_terms: bool = False  # those that the options leave to the library
    damping: float = 0.0  # of the smoothed items


def schedule_for(options: Options, settings: Settings, sizes: DataSizes) -> Schedule:
    values = checked_values(options)
    has_recipe = recipe.applies_to(values)
    is_calibrated = settings.initialization == "spectral" and values["learning_rate"] is None
    smooths = has_recipe and values["cosine"] is None  # whoever asks for cosines gets them
    return Schedule(
        epochs=recipe.epochs(settings.factors, sizes) if has_recipe and is_calibrated else None,
        trains_gmf_first=recipe.trains_gmf_first(values),
        smoothing=recipe.regime_of(settings.factors, sizes).smoothing if smooths else 0.0,
        fewest_validation_users=FEWEST_USERS,
        follows_time=True,
        adds_terms=smooths,
        damping=recipe.damping(settings.factors, sizes) if smooths and is_calibrated else 0.0,
    )


def saved_schedule(progress: Mapping[str, Any]) -> Schedule:
    saved = progress.get("schedule", {})
    return Schedule(**{name: saved[name] for name in Schedule._fields if name in saved})


class Length(NamedTuple):
    """When training ends."""

    epochs: int  # at the latest
    patience: int | None = None
    holds_out: bool = False  # whether the fit cuts a validation set out of its own data
    epochs_if_blind: int = EPOCHS_WITHOUT_VALIDATION  # if there are too few pairs for that


def length_of(
    schedule: Schedule,
    epochs: int | None,
    arguments: FitArguments,
    progress: Mapping[str, Any] | None,
) -> Length:
    """For the option `epochs`, in a run that may go on from a checkpoint's `progress`."""
    patience = arguments.patience
    is_validated = arguments.validation is not None
    holds_out = not is_validated and epochs != 0 and (epochs is None or patience is not None)
    epochs_if_blind = epochs or schedule.epochs or EPOCHS_WITHOUT_VALIDATION
    if epochs is None:
        planned = schedule.epochs if patience is None else None
        epochs = planned or MOST_EPOCHS
        if planned is None or is_validated:
            patience = patience or PATIENCE

    if progress is not None:
        held_out = progress.get("holds_out", False)
        if held_out and not holds_out:
            raise ValueError(
                "cannot resume with epochs or validation given: "
                "the checkpoint was validating on a hold-out of its own"
            )
        if holds_out and not held_out:  # it has trained on every pair, so it keeps to its plan
            if progress["best_epoch"]:
                raise ValueError("cannot resume without the validation set that the run had")
            return Length(progress["epochs"])
    if holds_out and arguments.init is not None:
        raise ValueError(
            "with init= (--init), give epochs or validation: "
            "its models have seen every pair that fit could hold out"
        )
    return Length(epochs, patience, holds_out, epochs_if_blind)


def usual_boost(smoothing: float, settings: Mapping[str, Any], damping: float) -> float:
    """Smoothing hides an item's popularity from its score. So does cosine, the more the softer."""
    least = 0.05 if damping and smoothing else 0.1  # damping too holds back the rarest items
    for_cosine = min(0.6, max(least, 1.5 * settings["temperature"] - 0.125))
    return round(for_cosine * settings["cosine"] + 0.1 * min(smoothing, 1.0), 2)
