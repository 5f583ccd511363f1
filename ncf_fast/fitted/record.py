"""A trained model with what it needs to serve: its users' ids, and what each has seen."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ncf_fast_kernels.contract import Model

from ..data import Ids
from ..data.lists import Lists
from ..errors import not_fitted_error
from ..nn import NCF, as_model
from ..ops.ranking import without_unused_tower
from .saved_settings import checked_settings
from .scorer import Scorer
from .tags import Tags
from .terms import NO_TERMS, Histories, Terms

KINDS = ("user", "item")


class Population(NamedTuple):
    """A model's users, or its items."""

    ids: Ids
    table: Tensor
    tags: Tags | None


class PairValues(NamedTuple):
    """What the data said of each entry of a model's `seen`, if it said anything."""

    weights: np.ndarray | None = None  # float32
    times: np.ndarray | None = None  # float64: the latest, a date as Unix seconds
    ages: np.ndarray | None = None  # int32: the number of the user's later pairs

    def at(self, entries: np.ndarray) -> "PairValues":
        return PairValues(*(None if values is None else values[entries] for values in self))

    def fits(self, pairs: int) -> bool:
        if (self.times is None) != (self.ages is None):
            return False
        forms = zip(self, (np.float32, np.float64, np.int32), strict=True)
        return all(x is None or (x.shape, x.dtype) == ((pairs,), dtype) for x, dtype in forms)


class Move(NamedTuple):
    """How `training.smoothing` moves a table's rows towards their neighbours."""

    share: float  # of the smoothing
    power: float  # of a neighbour's degree, by which it is weighted
    ridge: float  # as a share of the mean eigenvalue of the neighbours' Gram matrix
    damping: float = 0.0  # the power of its coherence by which the moved row is divided


NO_VALUES = PairValues()
ITEM_MOVE = Move(share=0.3, power=0.0, ridge=2.0)
UNRECORDED_MOVE = Move(share=0.15, power=-0.5, ridge=1.0)  # of a stored model that names none
UNRECORDED_POWER = -0.25


@dataclass
class Fitted:
    module: NCF
    user_ids: Ids
    item_ids: Ids
    seen: Lists
    settings: dict[str, Any]  # as trained, with every default filled in
    history: list[dict[str, Any]] = field(default_factory=list)
    whitening: Tensor | None = None  # what smoothing a newcomer needs, kept from the first one
    user_tags: Tags | None = None
    item_tags: Tags | None = None
    values: PairValues = NO_VALUES
    terms: Terms = NO_TERMS
    item_move: Move = ITEM_MOVE  # which an update must undo
    user_move_power: float = 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be older than some of the options."""
        self.item_move, self.user_move_power = UNRECORDED_MOVE, UNRECORDED_POWER
        vars(self).update(state, settings=checked_settings(state["settings"], {}))

    def settings_as_options(self) -> dict[str, Any]:
        """The settings, with None for the widths of a part that the model lacks."""
        widths = ("factors", "mlp_dim", "hidden")
        return self.settings | {name: self.settings[name] or None for name in widths}

    @property
    def sides(self) -> tuple[Population, Population]:
        module = self.module
        return (
            Population(self.user_ids, module.user_embedding.weight.detach(), self.user_tags),
            Population(self.item_ids, module.item_embedding.weight.detach(), self.item_tags),
        )

    @property
    def tags(self) -> dict[str, Tags]:
        """Those that the model has, under "user" and "item"."""
        both = zip(KINDS, (self.user_tags, self.item_tags), strict=True)
        return {kind: tags for kind, tags in both if tags is not None}

    def weights(self) -> dict[str, Tensor]:
        """The live tensors that training changes."""
        of_tags = {f"{kind}_tags.weights": tags.weights for kind, tags in self.tags.items()}
        return self.module.state_dict() | of_tags

    def scorer(self, model: Model | None = None) -> Scorer:
        """With the terms, for a form of the module that has all its users and items."""
        model = model or without_unused_tower(as_model(self.module))
        histories = Histories(self.seen, self.values.ages, self.values.weights)
        return Scorer(model, self.module.backend, self.terms.to(model.head.device), histories)


class HoldsFitted:
    """A base of `Recommender`, through which the layers below it reach its model."""

    _fitted: Fitted | None = None


def fitted_of(recommender: HoldsFitted) -> Fitted:
    if not isinstance(recommender, HoldsFitted):
        raise TypeError(f"expected a fitted Recommender, not {type(recommender).__name__}")
    if recommender._fitted is None:
        raise not_fitted_error("this Recommender is not fitted: call fit, or Recommender.load")
    return recommender._fitted
