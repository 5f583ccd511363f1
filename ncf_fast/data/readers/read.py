"""Turn a table into pairs: pick its columns, drop what is unusable, and say what was done."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ...common.messages import option
from ..pairs import Pairs
from ..values import parse_numbers, parse_timestamps
from .columns import NO_TIMESTAMP, Columns, choose_columns, describe, log_columns, usual_weight
from .filters import (
    Filters,
    label_columns,
    label_masks,
    rows_passing,
    weigh_events,
    with_final_weights,
    with_min_counts,
    within_bounds,
)
from .id_columns import check_ids, read_ids
from .source import Input, NoRowsError, submit_or_run


def read_pairs(
    source: Input, columns: Columns, filters: Filters, timestamp_format: str | None, ordered: bool
) -> Pairs:
    positions, labels = _positions(source, columns, filters)
    if (timestamp_format is not None or filters.bounds()) and "timestamp" not in positions:
        raise ValueError(
            f"no column is taken for the timestamp: {describe(source)}; pass {option('timestamp')}"
        )
    roles = [*positions.items(), *(("label", at) for at in labels)]
    log_columns(source, roles)
    # Columns are popped from here on, so that the text of each is freed once it is parsed.
    loaded = dict(zip([*positions, *labels], source.load([at for _, at in roles]), strict=True))
    pairs, keep = _usable_rows(source, loaded, labels, columns, filters)
    pa.default_memory_pool().release_unused()
    if "timestamp" in loaded:
        try:
            timestamps = parse_timestamps(loaded.pop("timestamp"), timestamp_format, keep)
        except ValueError as error:
            raise ValueError(f"{error}; to read no times, pass {NO_TIMESTAMP}") from None
        pairs = replace(pairs, timestamps=timestamps)
    pa.default_memory_pool().release_unused()
    pairs = within_bounds(pairs, filters)
    check_ids(pairs.user_ids, "user")
    check_ids(pairs.item_ids, "item")
    pairs = (pairs.timed_by_row_order() if ordered else pairs).merged()
    pairs = with_min_counts(pairs, filters)
    return with_final_weights(pairs, filters, "weight" in positions and columns.weight is None)


def _positions(
    source: Input, columns: Columns, filters: Filters
) -> tuple[dict[str, int], list[int]]:
    """The column of each role, and the columns that may say "no"."""
    options = {"rating": filters.min_rating, "event": filters.event_weights}
    needed = [role for role, given in options.items() if given is not None]
    if columns.event is not None and "event" not in needed:
        raise ValueError(f"{option('event')} needs {option('event_weights')}")
    positions = choose_columns(source, columns, needed)
    labels = [positions.pop("label")] if "label" in positions else []
    if columns.label is None and not needed:  # Those options say which rows count.
        labels = label_columns(source, positions)
    taken = [*positions.values(), *labels]
    if columns.weight is None and (at := usual_weight(source, taken)) is not None:
        positions["weight"] = at
    has_weights = columns.weight is not False and positions.keys() & {"weight", "event"}
    if filters.weight_transform is not None and not has_weights:
        raise ValueError(
            f"{option('weight_transform')} needs weights, "
            f"from {option('weight')} or {option('event_weights')}"
        )
    return positions, labels


def _usable_rows(
    source: Input, loaded: dict[Any, Any], labels: list[int], columns: Columns, filters: Filters
) -> tuple[Pairs, np.ndarray]:
    """Return the rows that count, not yet merged, and their mask among all rows."""
    with ThreadPoolExecutor(1) as pool:
        items = submit_or_run(pool, lambda: read_ids(loaded.pop("item"), "item", source.is_padded))
        user_ids, user_rows = read_ids(loaded.pop("user"), "user", source.is_padded)
    item_ids, item_rows = items.result()
    if len(user_rows) == 0:
        raise NoRowsError
    tests = {"with no user id": user_rows >= 0, "with no item id": item_rows >= 0}
    tests |= label_masks(source, {at: loaded.pop(at) for at in labels}, columns.label is not None)
    if filters.min_rating is not None:
        ratings = parse_numbers(loaded.pop("rating"), "ratings")
        tests["with no rating"] = ~np.isnan(ratings)
        tests[f"rated below {filters.min_rating:g}"] = ratings >= filters.min_rating
    weights = parse_numbers(loaded.pop("weight"), "weights") if "weight" in loaded else None
    if filters.event_weights is not None:
        by_event, reason = weigh_events(loaded.pop("event"), filters.event_weights)
        tests[reason] = by_event > 0
        if columns.weight is not False:
            weights = by_event if weights is None else weights * by_event
    keep = rows_passing(tests)
    pairs = Pairs(user_ids, item_ids, user_rows, item_rows, weights)
    return pairs if keep.all() else pairs.select(keep).retyped(), keep
