"""Decide which column of a table plays which role."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeAlias

from ...common.messages import listed, logger, option, shown
from .source import Input

Column: TypeAlias = str | int | None


def _with_id(nouns: str) -> set[str]:
    return {noun + suffix for noun in nouns.split() for suffix in ("", "id")}


USUAL_NAMES = {
    "user": _with_id("user customer visitor reviewer member") | {"uid"},
    "item": _with_id("item movie product article book track song artist game business")
    | {"iid", "asin", "isbn", "sku"},
    "rating": {"rating", "ratings", "score", "stars", "overall", "bookrating"},
    "weight": {"weight"},
    "timestamp": {"timestamp", "time", "ts", "date", "datetime", "createdat"}
    | {"eventtime", "eventdate", "invoicedate", "unixreviewtime"},
    "title": {"title", "name", "movietitle", "booktitle", "itemname", "productname"},
    "event": {
        noun + suffix
        for noun in ("event", "action", "behavior", "behaviour", "interaction", "activity")
        for suffix in ("", "type", "name")
    },
}


def plain_name(name: object) -> str:
    """Drop case, punctuation and RecBole's type: ``User_ID:token`` is ``userid``."""
    untyped = re.sub(r":(token|float)(_seq)?$", "", str(name).strip().casefold())
    return re.sub(r"[\W_]", "", untyped)


@dataclass(frozen=True)
class Columns:
    """The columns that the caller named."""

    user: Column = None
    item: Column = None
    rating: Column = None
    event: Column = None
    # For these, False is none, even if one has a usual name.
    weight: Column = None
    timestamp: Column = None
    label: Column = None

    def named(self) -> dict[str, str | int]:
        given = vars(self).items()
        return {role: name for role, name in given if name is not None and name is not False}


def header_words(*named: Column) -> set[str]:
    """The plain names that mark a line as the header."""
    words = {plain_name(name) for name in named if isinstance(name, str) and not name.isdecimal()}
    # "action" is also a genre, in a row of data.
    usual = (names for role, names in USUAL_NAMES.items() if role != "event")
    return words.union(*usual) - {""}


def describe(source: Input) -> str:
    if source.has_header:
        return f"the columns are {listed(source.names)}"
    return f"there is no header, and the first row is {listed(source.names)}"


def log_columns(source: Input, roles: list[tuple[str, int]]) -> None:
    def column(at: int) -> str:
        name = shown(source.names[at])
        return name if source.has_header else f"column {at} (first {name})"

    taken = ", ".join(f"{column(at)} as {role}" for role, at in sorted(roles, key=lambda x: x[1]))
    used = {at for _, at in roles}
    unused = [n if source.has_header else at for at, n in enumerate(source.names) if at not in used]
    logger.info("%s: took %s%s", source.label, taken, f"; left {listed(unused)}" if unused else "")


def named_column(source: Input, role: str, wanted: str | int) -> int:
    """Find a column by its name, exact or plain, or else by its 0-based position."""
    if isinstance(wanted, str) and source.has_header:
        for spelling in (str, plain_name):
            names = [spelling(name) for name in source.names]
            if names.count(spelling(wanted)) > 1:
                raise ValueError(
                    f"several columns are named {shown(wanted)}; "
                    f"pass {option(role)} as a 0-based position"
                )
            if spelling(wanted) in names:
                return names.index(spelling(wanted))
    if str(wanted).isdecimal() and int(wanted) < len(source.names):
        return int(wanted)
    raise ValueError(
        f"there is no column {shown(wanted)}: {describe(source)}; "
        f"pass {option(role)} as a name or a 0-based position"
    )


def usual_columns(source: Input, role: str, taken: Collection[int] = ()) -> list[int]:
    """The free columns whose name is usual for ``role``."""
    names = map(plain_name, source.names if source.has_header else ())
    return [at for at, name in enumerate(names) if name in USUAL_NAMES[role] and at not in taken]


def usual_column(source: Input, role: str, taken: Collection[int], fallback: int | None) -> int:
    """Find the one column with a usual name, or the ``fallback`` where there is no header."""
    matches = usual_columns(source, role, taken)
    if len(matches) == 1:
        return matches[0]
    is_free = fallback is not None and fallback < len(source.names) and fallback not in taken
    if fallback is not None and is_free and not source.has_header:
        return fallback
    cause = "several columns could be" if matches else "no column is recognised as"
    raise ValueError(f"{cause} the {role}: {describe(source)}; pass {option(role)}")
