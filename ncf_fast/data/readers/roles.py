"""Choose the columns of a table of interactions, and doubt those that do not look their part."""

from collections.abc import Collection

from ...common.messages import logger, option, shown
from .columns import Columns, describe, named_column, plain_name, usual_column, usual_columns
from .looks import (
    looks_like_dates,
    looks_like_fractions,
    looks_like_ids,
    looks_like_names,
    looks_like_ratings,
    looks_like_row_numbers,
    looks_like_times,
    looks_like_unix_times,
)
from .source import Input

# Beyond this, a table without a header is more likely lists of items than user, item, extras.
_WIDEST_WITHOUT_HEADER = 5
NO_TIMESTAMP = "timestamp=False (--no-timestamp)"


def choose_columns(source: Input, columns: Columns, needed: Collection[str]) -> dict[str, int]:
    """Find the user, the item, the named columns, and the ``needed`` ones."""
    named = columns.named()
    positions = {role: named_column(source, role, wanted) for role, wanted in named.items()}
    is_narrow = len(source.names) <= _WIDEST_WITHOUT_HEADER
    if not (source.has_header or is_narrow or {"user", "item"} <= positions.keys()):
        raise ValueError(
            f"there are {len(source.names)} columns and no header; for a table, pass "
            f"{option('user')} and {option('item')}; if each line is a user and then only their "
            f"items, {option('format', 'adjacency')}, and {option('delimiter')} unless it is space"
        )
    for role, fallback in (("user", 0), ("item", 1), ("rating", 2), ("event", None)):
        if role not in positions and role in ("user", "item", *needed):
            positions[role] = usual_column(source, role, positions.values(), fallback)
    if positions["user"] == positions["item"]:
        raise ValueError(f"{option('user')} and {option('item')} name the same column")
    for role, position in positions.items():
        is_by_position = not source.has_header or str(named.get(role)) == str(position)
        if is_by_position:
            _check_values_fit(source, role, position, is_named=role in named)
    is_idle = "rating" not in needed and positions.pop("rating", None) is not None
    if is_idle and "weight" not in named:
        logger.warning(
            "the rating column has no effect without %s; to weight by it, pass %s",
            option("min_rating"),
            option("weight"),
        )
    return positions


def _check_values_fit(source: Input, role: str, position: int, is_named: bool) -> None:
    """Refuse a column that only its place speaks for, if it looks like something else."""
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
    is_stars = len(values) > 2 and looks_like_ratings(values)
    return "ratings" if role == "item" and later and not is_rated and is_stars else ""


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


def usual_timestamp(source: Input, taken: Collection[int]) -> int | None:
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
            return 3
    if len(found) > 1:
        raise ValueError(
            f"several columns could be the timestamp: {describe(source)}; "
            f"pass {option('timestamp')} or {NO_TIMESTAMP}"
        )
    return found[0] if found else None
