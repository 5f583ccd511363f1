"""Decide which column of a table plays which role, by its name or by its first values."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from ...common.messages import listed, logger, option, shown
from .source import Input

Column: TypeAlias = str | int | None

# Beyond this, a table without a header is more likely lists of items than user, item, extras.
_WIDEST_WITHOUT_HEADER = 5
LISTS_ADVICE = f"{option('format', 'adjacency')} if each line is a user and then only their items"
NO_TIMESTAMP = "timestamp=False (--no-timestamp)"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DAY = (
    r"(19|20)\d\d[-/.]\d\d?[-/.]\d\d?|[0-3]?\d[-/.][0-3]?\d[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d"
    rf"|([a-z]{{3}},? )?(\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} +\d\d?(, \d{{4}}|(?= \d\d:)))"
)
_DATE = rf"({_DAY})([ T]\d\d?:\d\d.{{0,30}})?|\d\d?:\d\d:\d\d"
_EVENTS = re.compile(
    r"pv|fav|buy|play|skip|search|transaction|order|checkout|(dis|un)?like|click(ed|out)?"
    r"|(page|product|item)?.?view(ed)?|impression|purchased?|(add.?to.?|remove.?from.?)?cart"
)
# From 1989 to 2033, which leaves out numbers such as 2024013109, a date and an hour.
_UNIX_SECONDS = (6 * 10**8, 2 * 10**9)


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


def _usual_column(source: Input, role: str, taken: Collection[int], fallback: int | None) -> int:
    """Find the one column with a usual name, or the ``fallback`` where there is no header."""
    matches = usual_columns(source, role, taken)
    if len(matches) == 1:
        return matches[0]
    is_free = fallback in range(len(source.names)) and fallback not in taken
    if fallback is not None and not source.has_header and is_free:
        return fallback
    cause = "several columns could be" if matches else "no column is recognised as"
    raise ValueError(f"{cause} the {role}: {describe(source)}; pass {option(role)}")


def choose_columns(source: Input, columns: Columns, needed: Collection[str]) -> dict[str, int]:
    """Find the user, the item, the named columns, and the ``needed`` ones."""
    named = columns.named()
    positions = {role: named_column(source, role, wanted) for role, wanted in named.items()}
    is_narrow = len(source.names) <= _WIDEST_WITHOUT_HEADER
    if not (source.has_header or is_narrow or {"user", "item"} <= positions.keys()):
        raise ValueError(
            f"there are {len(source.names)} columns and no header; pass {option('user')} and "
            f"{option('item')} for a table, or {LISTS_ADVICE}, with any {option('delimiter')}"
        )
    for role, fallback in (("user", 0), ("item", 1), ("rating", 2), ("event", None)):
        if role not in positions and role in ("user", "item", *needed):
            positions[role] = _usual_column(source, role, positions.values(), fallback)
    if positions["user"] == positions["item"]:
        raise ValueError(f"{option('user')} and {option('item')} name the same column")
    for role, position in positions.items():
        if not source.has_header or str(named.get(role)) == str(position):
            _check_values_fit(source, role, position, is_named=role in named)
    is_idle = "rating" not in needed and positions.pop("rating", None) is not None
    if is_idle and "weight" not in named:
        logger.warning(
            "the rating column has no effect without %s; to weight by it, pass %s",
            option("min_rating"),
            option("weight"),
        )
    if columns.timestamp is None:
        positions |= _usual_timestamp(source, positions.values())
    return positions


def _check_values_fit(source: Input, role: str, position: int, is_named: bool) -> None:
    """Reject a column chosen by position if its values contradict its role."""
    values = source.first_values(position)
    content = "times" if role == "rating" and looks_like_times(values) else ""
    if role in ("user", "item"):
        content = _non_id_content(source, role, position, is_named)
    if not content:
        return
    doubt = f"column {position} looks like {content}, such as {shown(values[0])}"
    if is_named:
        logger.warning("%s, but is taken for the %s", doubt, role)
        return
    options = option(role) if role == "rating" else f"{option('user')} and {option('item')}"
    advice = f"{describe(source)}; pass {options} as 0-based positions"
    raise ValueError(f"{doubt}, and not like the {role}: {advice}")


def _non_id_content(source: Input, role: str, position: int, is_named: bool) -> str:
    """What a column holds if not ids. Of one that was named, only what is beyond doubt."""
    values = source.first_values(position)
    if looks_like_dates(values):
        return "dates"
    if looks_like_fractions(values):
        return "measurements"
    if is_named:
        return ""
    later = [source.first_values(at) for at in range(2, len(source.names))]
    is_rated = bool(later) and (looks_like_ratings(later[0]) or looks_like_fractions(later[0]))
    # A test file with a row for each user counts up too, but it has no other ids to offer.
    others = later[2:] if is_rated else later
    has_ids = any(map(looks_like_ids, others))
    is_counting = looks_like_row_numbers(values) and (role == "user" or len(values) >= 100)
    if is_counting and (has_ids or any(map(looks_like_names, others))):
        return "row numbers"
    if has_ids and looks_like_unix_times(values):
        return "times"
    are_ratings = len(values) > 2 and looks_like_ratings(values)
    return "ratings" if role == "item" and later and not is_rated and are_ratings else ""


def usual_weight(source: Input, taken: Collection[int]) -> int | None:
    weights = usual_columns(source, "weight", taken)
    if not weights:
        return None
    # Among other columns, "weight" may well be a product's kilograms.
    understood = {*taken, *usual_columns(source, "timestamp"), weights[0]}
    others = [at for at in range(len(source.names)) if at not in understood]
    if any(source.names[at] or source.first_values(at) for at in others):
        name = source.names[weights[0]]
        raise ValueError(
            f"the column {shown(name)} may weigh the rows or describe the items; "
            f"pass {option('weight', name)} or weight=False (--no-weight)"
        )
    return weights[0]


def _usual_timestamp(source: Input, taken: Collection[int]) -> dict[str, int]:
    """Find the column of times, by its name or else by its values."""
    found = usual_columns(source, "timestamp", taken)
    found = [at for at in found if plain_name(source.names[at]) == "timestamp"] or found
    if not source.has_header:
        free = {at: source.first_values(at) for at in range(len(source.names)) if at not in taken}
        found = [at for at, values in free.items() if looks_like_dates(values)]
        found = found or [at for at, values in free.items() if looks_like_unix_times(values)]
        # MovieLens has the time fourth and last, and copies that lack it have 0 there.
        is_four = 3 in free and not any(source.names[4:])
        if is_four and (looks_like_times(free[3]) or set(free[3]) == {"0"}):
            found = [3]
    if len(found) > 1:
        raise ValueError(
            f"several columns could be the timestamp: {describe(source)}; "
            f"pass {option('timestamp')} or {NO_TIMESTAMP}"
        )
    return {"timestamp": found[0]} if found else {}


def _all_match(pattern: str, values: list[str]) -> bool:
    return bool(values) and all(re.fullmatch(pattern, value, re.IGNORECASE) for value in values)


def looks_like_dates(values: list[str]) -> bool:
    """Whether most are dates, as a few may be placeholders."""
    return sum(_all_match(_DATE, [value]) for value in values) > len(values) / 2


def ticks_per_second(number: float) -> int | None:
    """The unit in which a number is a likely Unix time, if there is one."""
    earliest, latest = _UNIX_SECONDS
    return next((n for n in (1, 10**3, 10**6, 10**9) if earliest <= number / n < latest), None)


def looks_like_unix_times(values: list[str]) -> bool:
    are_numbers = _all_match(r"[1-9][0-9]{8,18}(\.[0-9]+)?", values)
    return are_numbers and all(ticks_per_second(float(value)) for value in values)


def looks_like_times(values: list[str]) -> bool:
    return looks_like_dates(values) or looks_like_unix_times(values)


def looks_like_fractions(values: list[str]) -> bool:
    return _all_match(r"-?\d+(\.\d+)?", values) and not _all_match(r"-?\d+(\.0+)?", values)


def looks_like_ratings(values: list[str]) -> bool:
    return _all_match(r"[1-5](\.0)?", values)


def looks_like_ids(values: list[str]) -> bool:
    """Whether they are codes, and not words, times or ratings."""
    is_measure = looks_like_times(values) or looks_like_fractions(values)
    are_ratings = _all_match(r"-?(\d|10)([.,]\d+)?", values)
    return _all_match(r".*\d.*", values) and not is_measure and not are_ratings


def looks_like_names(values: list[str]) -> bool:
    are_words = _all_match(r".*[^\W\d].*", values) and len(set(values)) > 2
    return are_words and not looks_like_times(values) and not looks_like_events(values)


def looks_like_row_numbers(values: list[str]) -> bool:
    if len(values) < 3 or not _all_match(r"[0-9]{1,9}", values):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(values)}
    return steps == {1} or (min(steps) > 0 and len(values) >= 20)  # A filter leaves gaps.


def looks_like_events(values: list[str]) -> bool:
    distinct = {value.lower() for value in values}
    known = sum(bool(_EVENTS.fullmatch(value)) for value in distinct)
    return len(distinct) > 1 and known >= len(distinct) / 2
