"""The tags that a call brings, and cold ids: those that have tags and no pairs.

Cold ids never take part in training, so nothing pushes them down as negatives, and they move
neither the smoothing nor validation. They join the tables afterwards, with the mean of their tags'
rows.
"""

import zlib
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.counter import random_bits

from ..common.messages import shown, warn_of
from ..data import Features, Ids
from ..data.lists import Lists, pair_keys
from ..fitted.record import KINDS, Fitted, Population
from ..fitted.requests import as_list, requested_rows
from ..fitted.tags import Tags
from ..nn import module_holding
from ..ops import allocation
from ..options import shape_options_of
from .memory import TagSizes
from .neighbours import blocks_of
from .tag_rows import TagRows

ROWS_SAMPLED = 10_000
LENGTH_SHARE = 0.8  # of the median row with pairs, whose place is surer
JITTER = 3e-5  # of each weight, at most: enough to show in an fp32 score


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
        warn_of("no tags for %s with pairs", np.count_nonzero(has_none & has_pairs), kind)
        unseen = np.count_nonzero(~is_learned[np.unique(tags.lists_of(features.ids).items)])
        warn_of("left out %s that training never saw", unseen, f"{kind} tag")
        average = "gave the average row to %s with no pairs, and no tags that training saw"
        warn_of(average, np.count_nonzero(has_none & ~has_pairs), kind)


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


def have_pairs(fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
    """A boolean for each user, and one for each item."""
    return fitted.seen.counts > 0, fitted.seen.item_counts(len(fitted.item_ids)) > 0


def _jitter(rows: np.ndarray, like: Tensor) -> Tensor:
    """Without it, of the items that have the same tags, every user would be shown the first."""
    numbers = torch.from_numpy(rows).to(like.device)
    columns = torch.arange(like.shape[1], device=like.device)
    return 1 + JITTER * (random_bits(numbers.new_zeros(()), numbers, columns) / (1 << 31) - 1)


def _fill_cold(fitted: Fitted, side: Population, is_warm: np.ndarray) -> None:
    ids, table, tags = side
    if tags is None or is_warm.all():
        return
    warm = np.flatnonzero(is_warm)
    typical = table[warm[:: max(1, len(warm) // ROWS_SAMPLED)]].float()
    gmf = slice(fitted.settings["mlp_dim"], None)
    # Smoothing and the boost lengthen the other rows, which would then outscore every cold one.
    is_served_form = fitted.settings["smoothing"] or fitted.settings["popularity_boost"]
    length = LENGTH_SHARE * typical[:, gmf].norm(dim=1).median()
    cold = np.flatnonzero(~is_warm)
    lists = tags.lists_of(ids.subset(~is_warm))
    lists = lists.without(np.flatnonzero(~tags.is_learned[lists.items]))
    has_none = lists.counts == 0
    for rows, means in TagRows(lists, tags.weights).means(table[: len(cold)]):
        if is_served_form:
            means[:, gmf] = length * F.normalize(means[:, gmf])
        means[has_none[rows]] = typical.mean(0)
        means *= _jitter(cold[rows], means)
        table[cold[rows]] = means.to(table.dtype)


def _rows_at(table: Tensor, places: np.ndarray) -> Tensor:
    """A copy of these rows. A place of -1 gives some row, for the caller to write over."""
    rows = allocation.zeros((len(places), table.shape[1]), table.dtype, table.device)
    for block in blocks_of(rows):
        rows[block] = table[places[block]]
    return rows


def _renumbered(fitted: Fitted, user_ids: Ids, item_ids: Ids) -> Fitted:
    """A copy with a row for each of these ids, and the pairs among them."""
    state = fitted.module.state_dict()
    names = "user_embedding.weight", "item_embedding.weight"
    for name, side, ids in zip(names, fitted.sides, (user_ids, item_ids), strict=True):
        state[name] = _rows_at(side.table, side.ids.find(ids))
    shape = shape_options_of(fitted.settings)
    module = module_holding(state, **shape, copy_tables=False, backend=fitted.module.backend)
    users = user_ids.find(fitted.user_ids)[fitted.seen.users]
    item_rows = item_ids.find(fitted.item_ids)
    items = item_rows[fitted.seen.items]
    kept = np.flatnonzero((users >= 0) & (items >= 0))
    kept = kept[np.argsort(pair_keys(users[kept], items[kept]), kind="stable")]
    return replace(
        fitted,
        module=module.eval(),
        user_ids=user_ids,
        item_ids=item_ids,
        seen=Lists.of_sorted(users[kept], items[kept].astype(np.int32), len(user_ids)),
        values=fitted.values.at(kept),
        terms=fitted.terms.renumbered(item_rows, len(item_ids)),
        whitening=None,
    )


def without_ids(fitted: Fitted, kind: str, removed: Any, unknown: str) -> Fitted:
    """A copy that lacks these users or items, their pairs and their tags."""
    ids, _, tags = fitted.sides[KINDS.index(kind)]
    rows = requested_rows(ids, as_list(removed), kind, unknown)
    stays = ~np.isin(np.arange(len(ids)), rows)
    if not stays[fitted.seen.users if kind == "user" else fitted.seen.items].any():
        raise ValueError(f"without these {kind}s the model would have no pairs")
    both = {"user": fitted.user_ids, "item": fitted.item_ids, kind: ids.subset(stays)}
    result = _renumbered(fitted, *both.values())
    if tags is not None:
        setattr(result, f"{kind}_tags", tags.only_of(both[kind]))
    return result


def without_cold_ids(fitted: Fitted) -> Fitted:
    if not fitted.tags:
        return fitted
    users, items = have_pairs(fitted)
    if users.all() and items.all():
        return fitted
    return _renumbered(fitted, fitted.user_ids.subset(users), fitted.item_ids.subset(items))


def with_cold_ids(fitted: Fitted, earlier: Fitted | None = None) -> Fitted:
    """The model with a fresh row for each cold id. The ids of an `earlier` form keep their rows."""
    if not fitted.tags:
        return fitted
    user_ids, item_ids = (
        first.ids.extended(side.ids).extended(side.ids if side.tags is None else side.tags.ids)
        for first, side in zip((earlier or fitted).sides, fitted.sides, strict=True)
    )
    result = _renumbered(fitted, user_ids, item_ids)
    with torch.autocast(result.sides[0].table.device.type, enabled=False):
        for side, is_warm in zip(result.sides, have_pairs(result), strict=True):
            _fill_cold(result, side, is_warm)
    return result
