"""Turn a table into pairs: pick its columns, drop what is unusable, and say what was done."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ...common.messages import logger, option
from ..pairs import Pairs
from ..values import parse_numbers, parse_timestamps
from .columns import Columns, say_what_was_read
from .filters import (
    Filters,
    passing,
    weigh_events,
    with_final_weights,
    with_min_counts,
    within_bounds,
)
from .id_columns import check_ids, read_ids
from .roles import choose_columns, usual_timestamp, warn_of_unused
from .source import NoRowsError, Source, started


def read_pairs(
    source: Source, columns: Columns, filters: Filters, timestamp_format: str | None
) -> Pairs:
    positions = _positions(source, columns, filters)
    needs_times = "timestamp" in positions or timestamp_format is not None or bool(filters.bounds())
    why_no_timestamps = ""
    if "timestamp" not in positions:
        try:
            positions["timestamp"] = usual_timestamp(source, positions, needs_times)
        except ValueError as error:
            if needs_times:
                raise
            why_no_timestamps = str(error)
    say_what_was_read(source, list(positions.items()))
    # Columns are popped from here on, so that the text of each is freed once it is parsed.
    loaded = _load(source, positions)
    pairs, keep = _usable_rows(loaded, source.is_padded, filters, columns.weight is not False)
    pa.default_memory_pool().release_unused()
    if "timestamp" in loaded:
        try:
            timestamps = parse_timestamps(loaded.pop("timestamp"), timestamp_format, keep)
            pairs = replace(pairs, timestamps=timestamps)
        except ValueError as error:
            if needs_times:
                raise
            why_no_timestamps = str(error)
            logger.warning("left out the timestamps: %s", error)
    pa.default_memory_pool().release_unused()
    pairs = within_bounds(replace(pairs, why_no_timestamps=why_no_timestamps), filters)
    check_ids(pairs.user_ids, "user")
    check_ids(pairs.item_ids, "item")
    warn_of_unused(source, positions)
    pairs = with_min_counts(pairs.merged(), filters)
    return with_final_weights(pairs, filters, "weight" in positions and columns.weight is None)


def _positions(source: Source, columns: Columns, filters: Filters) -> dict[str, int]:
    options = {"rating": filters.min_rating, "event": filters.event_weights}
    needed = [role for role, given in options.items() if given is not None]
    if columns.event is not None and "event" not in needed:
        raise ValueError(f"{option('event')} needs {option('event_weights')}")
    positions = choose_columns(source, columns, needed)
    has_weights = columns.weight is not False and positions.keys() & {"weight", "event"}
    if filters.weight_transform is not None and not has_weights:
        raise ValueError(
            f"{option('weight_transform')} needs weights, "
            f"from {option('weight')} or {option('event_weights')}"
        )
    return positions


def _load(source: Source, positions: dict[str, int]) -> dict[str, Any]:
    distinct = sorted(set(positions.values()))
    loaded = dict(zip(distinct, source.load(distinct), strict=True))
    return {role: loaded[position] for role, position in positions.items()}


def _usable_rows(
    loaded: dict[str, Any], is_padded: bool, filters: Filters, is_weighted: bool
) -> tuple[Pairs, np.ndarray]:
    """Return the rows that count, not yet merged, and their mask among all rows."""
    with ThreadPoolExecutor(1) as pool:
        items = started(pool, lambda: read_ids(loaded.pop("item"), "item", is_padded))
        user_ids, user_rows = read_ids(loaded.pop("user"), "user", is_padded)
    item_ids, item_rows = items.result()
    if len(user_rows) == 0:
        raise NoRowsError
    tests = {"with no user id": user_rows >= 0, "with no item id": item_rows >= 0}
    if filters.min_rating is not None:
        ratings = parse_numbers(loaded.pop("rating"), "ratings")
        tests["with no rating"] = ~np.isnan(ratings)
        tests[f"rated below {filters.min_rating:g}"] = ratings >= filters.min_rating
    weights = parse_numbers(loaded.pop("weight"), "weights") if "weight" in loaded else None
    if filters.event_weights is not None:
        by_event, reason = weigh_events(loaded.pop("event"), filters.event_weights)
        tests[reason] = by_event > 0
        if is_weighted:
            weights = by_event if weights is None else weights * by_event
    keep = passing(tests)
    pairs = Pairs(user_ids, item_ids, user_rows, item_rows, weights)
    return pairs if keep.all() else pairs.select(keep).retyped(), keep
