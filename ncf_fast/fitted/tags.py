"""What a model knows of its users' or its items' features: their tags, and a row for each tag."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import Features, Ids
from ..data.lists import Lists


class Tags(NamedTuple):
    """The model's own tables hold finished rows, so only training and new ids need these."""

    ids: Ids  # all that were given features, in an order of their own
    names: Ids
    lists: Lists  # for each of `ids`, rows of `names`
    weights: Tensor  # [names, width] fp32 on the CPU; zero for a tag that training has not seen

    @classmethod
    def of(cls, features: Features, like: Ids, width: int) -> "Tags":
        """The ids become text if those of `like` are, so that any of its kind can join them."""
        ids = like.subset(np.zeros(len(like), bool)).extended(features.ids)
        lists = Lists.of(features.id_rows, features.tag_rows, len(ids))
        weights = torch.zeros(len(features.tags), width, dtype=torch.float32, device="cpu")
        return cls(ids, features.tags, lists, weights)

    @property
    def is_learned(self) -> np.ndarray:
        return self.weights.any(1).numpy()

    def lists_of(self, ids: Ids) -> Lists:
        """A list for each of these ids, which is empty if the id has no features."""
        rows = self.ids.find(ids)
        offsets = np.append(self.lists.offsets, self.lists.offsets[-1])
        return Lists(offsets, self.lists.items).of_users(np.where(rows < 0, len(self.ids), rows))

    def updated(self, features: Features) -> "Tags":
        """A copy in which each id of `features` has the tags that it has there, and no others."""
        ids, names = self.ids.extended(features.ids), self.names.extended(features.tags)
        given = ids.find(features.ids)
        stays = ~np.isin(self.lists.users, given)
        id_rows = np.append(self.lists.users[stays], given[features.id_rows])
        tag_rows = np.append(self.lists.items[stays], names.find(features.tags)[features.tag_rows])
        unseen = self.weights.new_zeros(len(names) - len(self.names), self.weights.shape[1])
        lists = Lists.of(id_rows, tag_rows, len(ids))
        return Tags(ids, names, lists, torch.cat([self.weights, unseen]))
