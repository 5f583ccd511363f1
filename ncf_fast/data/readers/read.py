"""Turn a table into pairs: pick its columns, drop what is unusable, and say what was dropped."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.messages import counted, listed, logger, option, shown
from ..arrays import distinct_values, id_column, is_text, plain_integers
from ..ids import Ids, number_distinct, number_ids
from ..pairs import Pairs
from ..values import parse_numbers, parse_timestamps
from .columns import Columns, named_column, usual_column, usual_columns
from .source import Source

# Beyond this, a table without a header is more likely lists of items than user, item, extras.
_WIDEST_WITHOUT_HEADER = 5
_ROUNDED_NUMBER = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"
_PLACEHOLDERS = ["NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"]


@dataclass(frozen=True)
class Filters:
    min_rating: float | None = None
    min_user_count: int | None = None
    min_item_count: int | None = None

    def __post_init__(self) -> None:
        if self.min_rating is not None and not math.isfinite(self.min_rating):
            raise ValueError(f"{option('min_rating')} must be finite, not {self.min_rating}")
        for name in ("min_user_count", "min_item_count"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{option(name)} must be at least 0, not {getattr(self, name)}")


def read_pairs(
    source: Source, columns: Columns, filters: Filters, timestamp_format: str | None
) -> Pairs:
    positions = _choose_columns(source, columns, needs_rating=filters.min_rating is not None)
    needs_timestamps = columns.timestamp is not None or timestamp_format is not None
    why_no_timestamps = ""
    if "timestamp" not in positions:
        try:
            is_like_movielens = all(name == "" for name in source.names[4:])
            fallback = 3 if is_like_movielens else None
            positions["timestamp"] = usual_column(source, "timestamp", positions.values(), fallback)
        except ValueError as error:
            if needs_timestamps:
                raise
            why_no_timestamps = str(error)
    loaded = _load(source, positions)

    # Columns are popped, so that the text of each is freed once it is numbered.
    with ThreadPoolExecutor(1) as pool:
        items = pool.submit(read_ids, loaded.pop("item"), "item", source.is_padded)
        user_ids, user_rows = read_ids(loaded.pop("user"), "user", source.is_padded)
        item_ids, item_rows = items.result()
    keep = _usable_rows(user_rows, item_rows, loaded.pop("rating", None), filters.min_rating)
    pairs = Pairs(user_ids, item_ids, user_rows, item_rows)
    if "weight" in loaded:
        pairs = replace(pairs, weights=parse_numbers(loaded.pop("weight"), "weights"))
    if not keep.all():
        pairs = pairs.select(keep).retyped()
    if "timestamp" in loaded:
        try:
            timestamps = parse_timestamps(loaded.pop("timestamp"), timestamp_format, keep)
            pairs = replace(pairs, timestamps=timestamps)
        except ValueError as error:
            if needs_timestamps:
                raise
            why_no_timestamps = str(error)
    pa.default_memory_pool().release_unused()
    return _apply_min_counts(replace(pairs, why_no_timestamps=why_no_timestamps).merged(), filters)


def _choose_columns(source: Source, columns: Columns, needs_rating: bool) -> dict[str, int]:
    named = {role: wanted for role, wanted in vars(columns).items() if wanted is not None}
    positions = {role: named_column(source, role, wanted) for role, wanted in named.items()}
    is_narrow = len(source.names) <= _WIDEST_WITHOUT_HEADER
    if not (source.has_header or is_narrow or {"user", "item"} <= positions.keys()):
        raise ValueError(
            f"there are {len(source.names)} columns and no header; pass {option('user')} and "
            f"{option('item')}, or {option('format', 'adjacency')} for lists of items"
        )
    for fallback, role in enumerate(("user", "item", "rating")):
        if role not in positions and (role != "rating" or needs_rating):
            positions[role] = usual_column(source, role, positions.values(), fallback)
    if positions["user"] == positions["item"]:
        raise ValueError(f"{option('user')} and {option('item')} name the same column")
    if not needs_rating and positions.pop("rating", None) is not None and "weight" not in named:
        logger.warning(
            "the rating column has no effect without %s; to weight by it, pass %s",
            option("min_rating"),
            option("weight"),
        )
    if "weight" not in positions and (
        weights := usual_columns(source, "weight", positions.values())
    ):
        # Among other columns, "weight" may well be a product's kilograms.
        known = {*positions.values(), *usual_columns(source, "timestamp"), weights[0]}
        if len(known) == len(source.names):
            positions["weight"] = weights[0]
        else:
            name = shown(source.names[weights[0]])
            logger.warning("the column %s is unused; pass %s to use it", name, option("weight"))
    return positions


def _load(source: Source, positions: dict[str, int]) -> dict[str, Any]:
    distinct = sorted(set(positions.values()))
    loaded = dict(zip(distinct, source.load(distinct), strict=True))
    return {role: loaded[position] for role, position in positions.items()}


def without_padding(texts: pa.Array) -> pa.Array:
    """Strip the space around values, and the quotes that the parser missed behind a space."""
    stripped = pc.utf8_trim_whitespace(texts)
    if stripped.equals(texts):
        return texts
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r'^ +"(.*)" *$', r"\1"))


def read_ids(values: Any, kind: str, is_padded: bool) -> tuple[Ids, np.ndarray]:
    """Number a column of ids, minding the marks that other programs leave in one."""
    column = id_column(values, f"{kind} ids")
    if not is_text(column):
        return number_ids(column, f"{kind} ids")
    spellings, places = distinct_values(column)
    if is_padded and not (stripped := without_padding(spellings)).equals(spellings):
        if merged := len(spellings) - len(stripped.unique()):
            twins = counted(merged, f"{kind} id")
            logger.warning("merged %s that differed from another only by spaces around it", twins)
        spellings = stripped
    ids, rows = number_distinct(spellings, places)
    if not ids.are_integers:
        _check_damaged_integers(ids.to_arrow(), kind)
    return ids, rows


def _check_damaged_integers(texts: pa.Array, kind: str) -> None:
    """Speak up where ids are integers but for what a spreadsheet or an export put there."""
    for sample in (texts[-100:], texts):  # The last few settle most columns of real text.
        others = sample.filter(plain_integers(sample).is_null())
        rounded = pc.match_substring_regex(others, _ROUNDED_NUMBER)
        is_damage = pc.or_(rounded, pc.is_in(others, pa.array(_PLACEHOLDERS)))
        if not pc.all(is_damage, min_count=0).as_py():
            return
    if pc.any(rounded).as_py():
        raise ValueError(
            f"the {kind} id {shown(others.filter(rounded)[0].as_py())} is a rounded number, "
            "so distinct ids may have merged; export the column as text"
        )
    logger.warning(
        "%s among the %s ids counts as an id; leave the cell empty to drop the row",
        listed(others.to_pylist()),
        kind,
    )


def _usable_rows(
    user_rows: np.ndarray, item_rows: np.ndarray, ratings: Any, min_rating: float | None
) -> np.ndarray:
    if len(user_rows) == 0:
        raise ValueError("there are no interactions")
    tests = {"with no user id": user_rows >= 0, "with no item id": item_rows >= 0}
    if min_rating is not None:
        numbers = parse_numbers(ratings, "ratings")
        tests["with no rating"] = ~np.isnan(numbers)
        tests[f"rated below {min_rating:g}"] = numbers >= min_rating
    keep = np.ones(len(user_rows), bool)
    for reason, passes in tests.items():
        dropped = int(np.count_nonzero(keep & ~passes))
        keep &= passes
        if not keep.any():
            raise ValueError(f"nothing is left after dropping {counted(dropped, 'row')} {reason}")
        if dropped:
            logger.warning("dropped %s %s", counted(dropped, "row"), reason)
    return keep


def _apply_min_counts(pairs: Pairs, filters: Filters) -> Pairs:
    kept = pairs.with_min_counts(filters.min_user_count or 0, filters.min_item_count or 0)
    if len(kept) == 0:
        raise ValueError(
            f"nothing is left; lower {option('min_user_count')} or {option('min_item_count')}"
        )
    if len(kept) < len(pairs):
        logger.warning(
            "dropped %s, %s and %s below the minimum counts",
            counted(len(pairs) - len(kept), "pair"),
            counted(len(pairs.user_ids) - len(kept.user_ids), "user"),
            counted(len(pairs.item_ids) - len(kept.item_ids), "item"),
        )
    return kept
