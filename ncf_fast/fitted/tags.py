"""What a model knows of its users' or its items' features: their tags, and a row for each tag."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.messages import listed, option, shown
from ..data import Features, Ids
from ..data.features import ONES, entries_for, text_ids
from ..data.lists import Lists
from ..data.readers.columns import plain_name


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
        return cls(ids, text_ids(entries_for(features, set()).texts.to_pylist()), lists, weights)

    @property
    def is_learned(self) -> np.ndarray:
        return self.weights.any(1).numpy()

    def lists_of(self, ids: Ids) -> Lists:
        """A list for each of these ids, which is empty if the id has no features."""
        rows = self.ids.find(ids)
        offsets = np.append(self.lists.offsets, self.lists.offsets[-1])
        return Lists(offsets, self.lists.items).of_users(np.where(rows < 0, len(self.ids), rows))

    def only_of(self, ids: Ids) -> "Tags":
        """A tag that only the other ids had goes with them, since it may name one."""
        stays = ids.find(self.ids) >= 0
        lists = self.lists.of_users(np.flatnonzero(stays))
        names = np.arange(len(self.names))
        is_kept = np.isin(names, lists.items) | ~np.isin(names, self.lists.items)
        lists = lists._replace(items=(is_kept.cumsum(dtype=np.int32) - 1)[lists.items])
        return Tags(
            self.ids.subset(stays),
            self.names.subset(is_kept),
            lists,
            self.weights[torch.from_numpy(is_kept)],
        )

    def updated(self, features: Features) -> "Tags":
        """A copy in which each id of `features` has the tags that it has there, and no others."""
        known = set(self.names.values)
        entries = entries_for(features, known)
        texts = _known_names(entries.texts.to_pylist(), known)
        ids = self.ids.extended(features.ids)
        names = self.names.extended(text_ids(dict.fromkeys(texts)))
        given = ids.find(features.ids)
        stays = ~np.isin(self.lists.users, given)
        id_rows = np.append(self.lists.users[stays], given[entries.id_rows])
        tag_rows = np.append(self.lists.items[stays], names.find(texts)[entries.tag_rows])
        unseen = self.weights.new_zeros(len(names) - len(self.names), self.weights.shape[1])
        lists = Lists.of(id_rows, tag_rows, len(ids))
        return Tags(ids, names, lists, torch.cat([self.weights, unseen]))


def _known_names(tags: list[str], known: set[str]) -> list[str]:
    """Spell tags as a model does, where only one of the two names their column.

    So "jazz" is the model's "genre=jazz" or "jazz=1", and either of those is its "jazz".
    """
    by_text = defaultdict(list)
    for name in known:
        by_text[name.partition("=")[2]].append(name)
    flags = {plain_name(name): name for name in by_text[""]}
    names, unlabelled = list(tags), set()
    for at, tag in enumerate(tags):
        if tag in known:
            continue
        label, _, text = tag.partition("=")
        if not text:
            found = by_text[tag] or list(known & {f"{plain_name(tag)}={one}" for one in ONES})
        elif text in ONES and label in flags:
            found = [flags[label]]
        elif text in known:
            found = [text]
            unlabelled.add(label)
        else:
            found = by_text[tag]
        if len(found) > 1:
            raise ValueError(
                f"the tag {shown(tag)} could be any of {listed(sorted(found))}; "
                "spell it so, or give its column that name"
            )
        names[at] = found[0] if found else tag
    if len(unlabelled) > 1:
        raise ValueError(
            f"the model's tags could be those of any of the columns {listed(sorted(unlabelled))}; "
            f"name the one that it learned in {option('columns')}"
        )
    return names
