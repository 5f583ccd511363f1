"""What a fit was asked to do."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..common.limits import MAX_EPOCHS, checked_count
from ..data import Interactions
from ..fitted.record import Fitted
from .features import NO_FEATURES, GivenFeatures

Callback = Callable[[dict[str, Any]], Any]
PathLike = str | os.PathLike[str]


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
