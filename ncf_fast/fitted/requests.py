"""From what a request names, in ids, to rows; and what becomes of the ids that are unknown."""

from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ..common.limits import MAX_K, check_choice, checked_count
from ..common.messages import counted, logger, option, shown, warn_of
from ..data import Ids, UnknownIdError
from ..data.arrays import to_arrow
from ..data.ids import number_ids
from ..data.lists import Lists, pair_keys
from ..data.readers.columns import USUAL_NAMES, plain_name
from .terms import Histories

UNKNOWN = ("raise", "skip", "popular")
NO_ROWS = np.empty(0, np.int64)
_COUNTS = ("count", "proportion")  # what `value_counts` names its result
_REMEDY = f'pass {option("unknown", "skip")} or "popular" to go on'


class RequestOptions(NamedTuple):
    """The arguments that requests share, as they were given."""

    k: int
    items: Any
    exclude: Any
    unknown: str
    groups: Any = None
    max_per_group: int | None = None
    exclude_seen: bool = True
    shortlist: int | None = None

    def check(self) -> None:
        checked_count("k", self.k, MAX_K)
        check_choice("unknown", self.unknown, UNKNOWN)
        if self.shortlist is not None:
            checked_count("shortlist, which cannot be below k,", self.shortlist, MAX_K, self.k)
        if (self.groups is None) != (self.max_per_group is None):
            raise ValueError(f"{option('groups')} and {option('max_per_group')} need each other")
        if self.max_per_group is not None:
            checked_count("max_per_group", self.max_per_group, MAX_K)


def _is_single(ids: Any) -> bool:
    is_iterable = isinstance(ids, Iterable) and not isinstance(ids, str | bytes)
    return not is_iterable or getattr(ids, "ndim", 1) == 0


def as_list(ids: Any) -> Any:
    """A single id is a list of one, and never a list of its characters."""
    if _is_single(ids):
        return [ids]
    return ids if hasattr(ids, "__getitem__") and not isinstance(ids, Mapping) else list(ids)


def _check_values_are_ids(ids: Ids, given: Any) -> None:
    """Refuse a Series that may hold a number for each id of its index, as `groupby` gives."""
    if not isinstance(given, pd.Series) or not pd.api.types.is_numeric_dtype(given):
        return
    index, name = given.index, plain_name(given.name or "")
    # A frame's column has a name, and the row numbers of the frame.
    is_column = name not in ("", *_COUNTS) or (not name and index.equals(pd.RangeIndex(len(index))))
    has_row_numbers = is_column and index.name is None and index.dtype.kind == "i"
    if has_row_numbers or name in USUAL_NAMES["item"] | USUAL_NAMES["user"]:
        return
    if index.is_unique and index.nlevels == 1 and (ids.find(index) >= 0).any():
        raise ValueError("a Series' ids could be its index or values; use .to_dict() or .tolist()")


def requested_rows(ids: Ids, wanted: Any, kind: str, unknown: str) -> np.ndarray:
    """The row of each id in a list. An unknown one raises, or else is counted and has row -1."""
    check_choice("unknown", unknown, UNKNOWN)
    _check_values_are_ids(ids, wanted)
    rows = ids.find(wanted)
    if count := int(np.count_nonzero(rows < 0)):
        if unknown == "raise":
            first = to_arrow(wanted, "ids")[int(rows.argmin())].as_py()
            others = f" (and {count - 1:,} more)" if count > 1 else ""
            raise UnknownIdError(f"unknown {kind} {shown(first)}{others}; {_REMEDY}")
        logger.warning("the request names %s that training never saw", counted(count, kind))
    return rows


def item_list(ids: Ids, given: Any, unknown: str) -> np.ndarray | None:
    """The known rows of an allow list or a deny list, ascending and distinct."""
    if given is None:
        return None
    if isinstance(given, Mapping) and not all(map(_is_single, given.values())):
        raise ValueError("only recommend_many takes a list for each user; pass one list of items")
    rows = np.sort(requested_rows(ids, as_list(given), "item", unknown))
    return rows[np.diff(rows, prepend=-1) != 0]


class ListsByUser:
    """A mapping from users to their items, for the users of one request in their order there."""

    def __init__(
        self, given: Mapping[Any, Any], users: pa.Array, user_ids: Ids, item_ids: Ids, unknown: str
    ) -> None:
        given = {user: as_list(items) for user, items in given.items() if items is not None}
        if unknown == "raise":
            requested_rows(user_ids, list(given), "user", unknown)
        requested, places = number_ids(users, "user ids")
        owners = requested.find(list(given))
        lists = [items for items, owner in zip(given.values(), owners, strict=True) if owner >= 0]
        owners = owners[owners >= 0]
        items = requested_rows(item_ids, list(chain.from_iterable(lists)), "item", unknown)
        entries = np.repeat(owners, [len(each) for each in lists])
        # A spare list, which is empty, serves a user whose id is missing.
        self.places = np.where(places < 0, len(requested), places)
        self.lists = Lists.of(entries[items >= 0], items[items >= 0], len(requested) + 1)
        self.has_list = np.isin(self.places, owners)

    def of_one(self, position: int) -> np.ndarray | None:
        if not self.has_list[position]:
            return None
        return items_of(self.lists, self.places[position])


def items_of(lists: Lists, user: int) -> np.ndarray:
    return lists.items[lists.offsets[user] : lists.offsets[user + 1]].astype(np.int64)


def _weights_of(history: Mapping[Any, Any]) -> np.ndarray:
    try:
        weights = np.fromiter(history.values(), np.float64)
    except (TypeError, ValueError):
        raise ValueError("a history that is a mapping must give each item a number") from None
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("the weights of a history must be finite, and at least 0")
    return weights


def _entries_of(ids: Ids, history: Any) -> tuple[Any, np.ndarray, bool]:
    """A history's items, their weights, and whether they are in order."""
    if isinstance(history, pd.Series) and history.name in _COUNTS:
        history = history.to_dict()
    _check_values_are_ids(ids, history)
    items = as_list(history)
    weights = _weights_of(history) if isinstance(history, Mapping) else np.ones(len(items))
    return items, weights, not isinstance(history, Mapping | Set)


def histories_of(ids: Ids, given: Sequence[Any], unknown: str) -> Histories:
    """Their known items, less any of weight 0. Only "raise" refuses one that is left empty."""
    lists, weights, in_order = zip(*(_entries_of(ids, history) for history in given), strict=True)
    items = lists[0] if len(lists) == 1 else list(chain.from_iterable(lists))
    rows, all_weights = ids.find(items), np.concatenate(weights)
    owners = np.repeat(np.arange(len(lists)), [len(each) for each in weights])
    usable = np.flatnonzero((rows >= 0) & (all_weights > 0))
    counts = np.bincount(owners[usable], minlength=len(lists))
    if unknown == "raise" and not counts.all():
        empty = counts.argmin()
        if len(weights[empty]) and (rows[owners == empty] < 0).all():
            first = shown(next(iter(lists[empty])))
            raise UnknownIdError(f"unknown item {first}, like all in this history; {_REMEDY}")
        raise ValueError(f"the history is empty; {_REMEDY}")
    warn_of("left out %s that training never saw", np.count_nonzero(rows < 0), "history item")

    usable = usable[::-1]  # so that a repeated item counts once, at its latest place
    keys, firsts = np.unique(pair_keys(owners[usable], rows[usable]), return_index=True)
    known = Lists.of_sorted(keys >> 32, keys.astype(np.int32), len(lists))
    owners, chosen = keys >> 32, usable[firsts]
    ages = np.empty(len(keys), np.int32)
    ages[np.argsort(chosen)] = known.offsets[1:][owners] - 1 - np.arange(len(keys))
    largest = np.array([each.max(initial=0) for each in weights])
    shares = all_weights[chosen] / largest[owners]  # whose sum cannot overflow
    return Histories(known, np.where(np.array(in_order)[owners], ages, -1), shares)
