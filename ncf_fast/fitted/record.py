"""A trained model with what it needs to serve: its users' ids, and what each has seen."""

from dataclasses import dataclass, field
from typing import Any

from ..data import Ids
from ..data.lists import Lists
from ..errors import NotFittedError
from ..nn import NCF, as_model
from .scorer import Scorer


@dataclass
class Fitted:
    module: NCF
    user_ids: Ids
    item_ids: Ids
    seen: Lists
    settings: dict[str, Any]  # as trained, with every default filled in
    history: list[dict[str, Any]] = field(default_factory=list)

    def scorer(self) -> Scorer:
        return Scorer(as_model(self.module), self.module.backend)


class HoldsFitted:
    """A base of `Recommender`, through which the layers below it reach its model."""

    _fitted: Fitted | None = None


def fitted_of(recommender: HoldsFitted) -> Fitted:
    if recommender._fitted is None:
        raise NotFittedError("this Recommender is not fitted: call fit, or Recommender.load")
    return recommender._fitted
