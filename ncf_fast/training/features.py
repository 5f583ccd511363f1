"""The features that a call brings: whether they fit the model, and which are of no use."""

import zlib
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..common.messages import counted, logger, shown
from ..data import Features, Ids
from ..fitted.record import KINDS, Fitted, Population
from ..fitted.tags import Tags
from .cold import have_pairs, with_cold_ids
from .memory import TagSizes


class GivenFeatures(NamedTuple):
    user: Features | None = None
    item: Features | None = None

    def check(self, user_ids: Ids, item_ids: Ids, tagged: Container[str] = ()) -> None:
        """For a model with these ids, whose `tagged` kinds have learned some tags already."""
        for kind, features, ids in zip(KINDS, self, (user_ids, item_ids), strict=True):
            if features is None:
                continue
            check_is_features(kind, features)
            is_known = ids.find(features.ids) >= 0
            if kind not in tagged and not is_known[features.id_rows].any():
                raise ValueError(
                    f"{kind}_features has tags for no {kind} of the data: its ids are like "
                    f"{_first(features.ids)}, and the data's like {_first(ids)}"
                )
            if ids.are_integers and not features.ids.are_integers:
                raise ValueError(
                    f"the {kind} ids are integers, but {kind}_features has text among its ids, "
                    f"such as {_first(features.ids.subset(~is_known))}"
                )

    def sizes(self, rows: tuple[int, int], earlier: Mapping[str, Tags]) -> list[TagSizes]:
        """Bounds for a model with this many users and items that have pairs, and `earlier` tags."""
        sizes = []
        for kind, features, count in zip(KINDS, self, rows, strict=True):
            parts = []
            if features is not None:
                parts.append((len(features.ids), len(features.tags), len(features)))
            if (tags := earlier.get(kind)) is not None:
                parts.append((len(tags.ids), len(tags.names), len(tags.lists.items)))
            if parts:
                ids, names, entries = map(sum, zip(*parts, strict=True))
                sizes.append(TagSizes(max(count, ids), names, entries))
        return sizes

    def fingerprint(self) -> list[int | None]:
        return [None if features is None else _checksum(features) for features in self]


NO_FEATURES = GivenFeatures()


def check_is_features(kind: str, features: object) -> None:
    if not isinstance(features, Features):
        raise TypeError(
            f"{kind}_features must be Features, not {type(features).__name__}; "
            "make them with Features.read or Features.from_frame"
        )


def _first(ids: Ids) -> str:
    return shown(ids.take([0]).tolist()[0])


def _checksum(features: Features) -> int:
    names = *features.ids.to_arrays().values(), *features.tags.to_arrays().values()
    checksum = 0
    for array in (*names, features.id_rows, features.tag_rows):
        checksum = zlib.crc32(array.data, checksum)
    return checksum


def with_features(fitted: Fitted, given: GivenFeatures) -> Fitted:
    """The same module, with tags of its own that include these."""

    def updated(side: Population, features: Features | None) -> Tags | None:
        ids, table, tags = side
        if features is None:
            return None if tags is None else tags._replace(weights=tags.weights.clone())
        if tags is None:
            return Tags.of(features, ids, table.shape[1])
        return tags.updated(features)

    user_tags, item_tags = map(updated, fitted.sides, given)
    return replace(fitted, user_tags=user_tags, item_tags=item_tags)


def _warn(text: str, count: int | np.integer, noun: str) -> None:
    if count:
        logger.warning(text, counted(int(count), noun))


def report_unused(fitted: Fitted, given: GivenFeatures, *, of_all_ids: bool = False) -> None:
    """Count the given features that a finished model could not use, and the ids that lack any."""
    if given == NO_FEATURES:
        return
    for kind, features, (ids, _, tags), is_warm in zip(
        KINDS, given, fitted.sides, have_pairs(fitted), strict=True
    ):
        if features is None or tags is None:
            continue
        concerned = ids if of_all_ids else features.ids
        lists, is_learned = tags.lists_of(concerned), tags.is_learned
        has_none = np.bincount(lists.users[is_learned[lists.items]], minlength=len(concerned)) == 0
        has_pairs = is_warm[ids.find(concerned)]
        _warn("no tags for %s with pairs", np.count_nonzero(has_none & has_pairs), kind)
        unseen = np.count_nonzero(~is_learned[np.unique(tags.lists_of(features.ids).items)])
        _warn("left out %s that training never saw", unseen, f"{kind} tag")
        average = "gave the average row to %s with no pairs, and no tags that training saw"
        _warn(average, np.count_nonzero(has_none & ~has_pairs), kind)


def with_added_ids(fitted: Fitted, kind: str, features: Features) -> Fitted:
    """`add_items` and `add_users`: a copy that has these features' ids too."""
    check_is_features(kind, features)
    if kind not in fitted.tags:
        raise ValueError(
            f"this model has learned no {kind} tags: give {kind}_features to fit or partial_fit"
        )
    given = GivenFeatures(**{kind: features})
    given.check(fitted.user_ids, fitted.item_ids, fitted.tags)
    result = with_cold_ids(with_features(fitted, given))
    report_unused(result, given)
    return result
