"""A trained model with what it needs to serve: its users' ids, and what each has seen."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..data import Ids
from ..data.lists import Lists
from ..errors import NotFittedError
from ..nn import NCF, as_model
from ..ops.ranking import without_silent_tower
from .saved_settings import checked_settings
from .scorer import Scorer


@dataclass
class Fitted:
    module: NCF
    user_ids: Ids
    item_ids: Ids
    seen: Lists
    settings: dict[str, Any]  # as trained, with every default filled in
    history: list[dict[str, Any]] = field(default_factory=list)
    whitening: Tensor | None = None  # what smoothing a newcomer needs, kept from the first one

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be older than some of the options."""
        vars(self).update(state, settings=checked_settings(state["settings"], {}))

    def settings_as_options(self) -> dict[str, Any]:
        """The settings, with None for the widths of a part that the model lacks."""
        widths = ("factors", "mlp_dim", "hidden")
        return self.settings | {name: self.settings[name] or None for name in widths}

    def scorer(self) -> Scorer:
        return Scorer(without_silent_tower(as_model(self.module)), self.module.backend)


class HoldsFitted:
    """A base of `Recommender`, through which the layers below it reach its model."""

    _fitted: Fitted | None = None


def fitted_of(recommender: HoldsFitted) -> Fitted:
    if not isinstance(recommender, HoldsFitted):
        raise TypeError(f"expected a fitted Recommender, not {type(recommender).__name__}")
    if recommender._fitted is None:
        raise NotFittedError("this Recommender is not fitted: call fit, or Recommender.load")
    return recommender._fitted
