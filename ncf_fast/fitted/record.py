"""A trained model with what it needs to serve: its users' ids, and what each has seen."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..data import Ids
from ..data.lists import Lists
from ..errors import not_fitted_error
from ..nn import NCF, as_model
from ..ops.ranking import without_unused_tower
from .saved_settings import checked_settings
from .scorer import Scorer
from .tags import Tags

KINDS = ("user", "item")


class Population(NamedTuple):
    """A model's users, or its items."""

    ids: Ids
    table: Tensor
    tags: Tags | None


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be older than some of the options."""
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

    def scorer(self) -> Scorer:
        return Scorer(without_unused_tower(as_model(self.module)), self.module.backend)


class HoldsFitted:
    """A base of `Recommender`, through which the layers below it reach its model."""

    _fitted: Fitted | None = None


def fitted_of(recommender: HoldsFitted) -> Fitted:
    if not isinstance(recommender, HoldsFitted):
        raise TypeError(f"expected a fitted Recommender, not {type(recommender).__name__}")
    if recommender._fitted is None:
        raise not_fitted_error("this Recommender is not fitted: call fit, or Recommender.load")
    return recommender._fitted
