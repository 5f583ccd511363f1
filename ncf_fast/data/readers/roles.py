"""Choose the columns of a table of interactions, and doubt those that do not look their part."""

import re
from collections.abc import Collection

from ...common.messages import logger, option, shown
from . import looks
from .columns import (
    USUAL_NAMES,
    Column,
    Columns,
    describe,
    named_column,
    plain_name,
    usual_column,
    usual_columns,
)
from .item_lists import advice_for_lists
from .source import Source

# Beyond this, a table without a header is more likely lists of items than user, item, extras.
_WIDEST_WITHOUT_HEADER = 5
_LABEL_NAME = re.compile(
    r"(is|has|was)?(label|target|y|clk|click(s|ed)?|liked?|purchased?|bought|buy|ordered"
    r"|converted|conversion|response|reward|positive|relevant|relevance|watched|engaged)"
)


def choose_columns(source: Source, columns: Columns, needed: Collection[str]) -> dict[str, int]:
    """Find the user, the item, the named columns, and the ``needed`` ones but for the time."""
    named = columns.named()
    positions = {role: named_column(source, role, wanted) for role, wanted in named.items()}
    is_narrow = len(source.names) <= _WIDEST_WITHOUT_HEADER
    if not (source.has_header or is_narrow or {"user", "item"} <= positions.keys()):
        for_lists = advice_for_lists(source.sample, source.delimiter)
        raise ValueError(
            f"there are {len(source.names)} columns and no header; for a table, pass "
            f"{option('user')} and {option('item')}{for_lists}"
        )
    for role, fallback in (("user", 0), ("item", 1), ("rating", 2), ("event", None)):
        if role not in positions and role in ("user", "item", *needed):
            positions[role] = usual_column(source, role, positions.values(), fallback)
    if positions["user"] == positions["item"]:
        raise ValueError(f"{option('user')} and {option('item')} name the same column")
    for role, position in positions.items():
        is_by_position = not source.has_header or str(named.get(role)) == str(position)
        if is_by_position:
            _check_looks(source, role, position, is_named=role in named)
    is_idle = "rating" not in needed and positions.pop("rating", None) is not None
    if is_idle and "weight" not in named:
        logger.warning(
            "the rating column has no effect without %s; to weight by it, pass %s",
            option("min_rating"),
            option("weight"),
        )
    if columns.weight is None:
        positions |= _usual_weight(source, positions.values())
    return positions


def _check_looks(source: Source, role: str, position: int, is_named: bool) -> None:
    """Refuse a column that only its place speaks for, if it is plainly something else."""
    values = source.first_values(position)
    content, is_plain = "", True
    if role == "rating" and looks.like_times(values):
        content = "times"
    elif role in ("user", "item"):
        content, is_plain = _other_than_ids(source, role, position)
    if not content or (is_named and not is_plain):
        return
    doubt = f"column {position} looks like {content}, such as {shown(values[0])}"
    if is_named:
        logger.warning("%s, but is taken for the %s", doubt, role)
        return
    options = option(role) if role == "rating" else f"{option('user')} and {option('item')}"
    advice = f"{describe(source)}; pass {options} as 0-based positions"
    if is_plain:
        raise ValueError(f"{doubt}, and not like the {role}: {advice}")
    logger.warning("%s, but is taken for the %s: %s", doubt, role, advice)


def _other_than_ids(source: Source, role: str, position: int) -> tuple[str, bool]:
    """What a column holds if not ids, and whether that is beyond doubt."""
    values = source.first_values(position)
    if looks.like_dates(values):
        return "dates", True
    if looks.like_fractions(values):
        return "measurements", True
    later = [source.first_values(at) for at in range(2, len(source.names))]
    is_rated = bool(later) and (looks.like_stars(later[0]) or looks.like_fractions(later[0]))
    # A test file with a row for each user counts up too, but it has no other ids to offer.
    if any(map(looks.like_ids, later[2:] if is_rated else later)):
        if looks.like_row_numbers(values) and (role == "user" or len(values) >= 100):
            seconds = source.first_values(1)
            return "row numbers", role == "item" or len(set(seconds)) < len(seconds)
        if looks.like_unix_times(values):
            return "times", False
    if role == "item" and later and not is_rated and looks.like_stars(values):
        return "ratings", False
    return "", False


def _usual_weight(source: Source, taken: Collection[int]) -> dict[str, int]:
    weights = usual_columns(source, "weight", taken)
    if not weights:
        return {}
    # Among other columns, "weight" may well be a product's kilograms.
    understood = {*taken, *usual_columns(source, "timestamp"), weights[0]}
    others = [at for at in range(len(source.names)) if at not in understood]
    if not any(source.names[at] or source.first_values(at) for at in others):
        return {"weight": weights[0]}
    name = shown(source.names[weights[0]])
    logger.warning("the column %s is unused; pass %s to use it", name, option("weight"))
    return {}


def usual_timestamp(source: Source, positions: dict[str, int], is_needed: bool) -> int:
    """Find the column of times. Without a header, MovieLens has it fourth, after the ids."""
    taken = positions.values()
    if source.has_header:
        return usual_column(source, "timestamp", taken, None)
    ids_lead = {positions["user"], positions["item"]} == {0, 1}
    is_four = len(source.names) > 3 and 3 not in taken and not any(source.names[4:])
    if is_four and looks.like_times(source.first_values(3)):
        return 3
    if is_four or is_needed or not ids_lead:
        free = [at for at in range(len(source.names)) if at not in taken]
        for test in (looks.like_dates, looks.like_unix_times):
            if len(found := [at for at in free if test(source.first_values(at))]) == 1:
                return found[0]
    if is_four and ids_lead and len(set(source.first_values(3))) > 1:
        logger.warning(
            "column 3 is taken for the time, though it holds no dates or Unix times; "
            "if it is something else, do not split by time"
        )
    return usual_column(source, "timestamp", taken, 3 if is_four and ids_lead else None)


def warn_of_unused(source: Source, positions: dict[str, int]) -> None:
    """Name a column which says that some rows are no sign of interest."""
    if "event" in positions:
        return
    ids = positions["user"], positions["item"]
    others = [at for at in range(len(source.names)) if at not in ids]
    labels = [at for at in others if _is_label(source, at)]
    events = usual_columns(source, "event", ids)
    events += [at for at in others if looks.like_events(source.first_values(at))]
    if (name := _first_if_unused(source, labels, positions)) is not None:
        logger.warning(
            "the column %s is unused, so rows marked 0 count as interactions; to drop them, "
            "pass %s and %s",
            shown(name),
            option("rating", name),
            option("min_rating", 1),
        )
    if (name := _first_if_unused(source, events, positions)) is not None:
        logger.warning(
            "the column %s is unused, so every kind of event counts alike; to choose and weight "
            "them, pass %s and %s",
            shown(name),
            option("event", name),
            option("event_weights"),
        )


def _is_label(source: Source, position: int) -> bool:
    name = plain_name(source.names[position])
    if source.has_header and name not in USUAL_NAMES["rating"]:
        return _LABEL_NAME.fullmatch(name) is not None
    return looks.like_labels(source.first_values(position))


def _first_if_unused(source: Source, found: list[int], positions: dict[str, int]) -> Column:
    if not found or set(found) & set(positions.values()):
        return None
    return source.names[found[0]] if source.has_header else found[0]
