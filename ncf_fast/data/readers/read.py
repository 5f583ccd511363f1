"""Turn a table into pairs: decide which rows count and for how much, and say what was dropped."""

import math
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.limits import check_choice, checked_number
from ...common.messages import counted, listed, logger, option, shown
from ..arrays import as_words, distinct_values, to_arrow
from ..pairs import Pairs
from ..values import parse_numbers, parse_timestamps
from .columns import (
    NO_TIMESTAMP,
    USUAL_NAMES,
    Columns,
    choose_columns,
    describe,
    log_columns,
    looks_like_events,
    plain_name,
    ticks_per_second,
    usual_weight,
)
from .id_columns import check_ids, read_ids
from .source import Input, NoRowsError, submit_or_run

_HEAVY_TAIL = 50  # The largest weight over the median.
_NEGATIVE_EVENT = (
    r"impression|(dis|un)liked?|thumbs?down|downvoted?|skip(ped)?|hide|removefromcart"
    r"|not?(click(ed)?|interested|recommended)"
)
_NO = rf"-[0-9.]+|0|false|f|no|n|down|negative|{_NEGATIVE_EVENT}"
_LABEL_NAMES = (
    r"label|clk|click(s|ed)?|liked?|purchased?|bought|buy|ordered|converted|conversion|reward"
    r"|positive|relevant|relevance|watched|engaged|recommend(ed)?|votedup|upvoted?|thumbs?(up)?"
)
# These may also hold stars, counts or prose, where a 0 or a "no" is no label.
_OTHER_SCORES = {"y", "target", "vote", "feedback", "response", "reaction", "interaction"}
_SCORE_NAMES = "|".join(USUAL_NAMES["rating"] | _OTHER_SCORES)
# Column names, and the values that say "no" under them.
_NO_BY_NAME = {
    f"{_LABEL_NAMES}|{_SCORE_NAMES}": _NO,
    "disliked?|skip(ped)?|downvoted?|notinterested": "1|true|t|yes|y",
    "|".join(USUAL_NAMES["event"]): _NEGATIVE_EVENT,
}
_BINARY = {"-1", "0", "1", "-1.0", "0.0", "1.0", "true", "false"}
_MOST_WORDS = 20  # A column with more holds prose.
_MOST_UNNAMED = 50  # Columns that are judged by their values alone.
_ADVICE = f"pass the one that decides as {option('label')}, or label=False (--no-label) for none"


@dataclass(frozen=True)
class Filters:
    min_rating: float | None = None
    min_user_count: int | None = None
    min_item_count: int | None = None
    since: Any = None
    until: Any = None
    event_weights: Mapping[Any, float] | None = None
    weight_transform: str | None = None

    def __post_init__(self) -> None:
        if self.min_rating is not None and not math.isfinite(self.min_rating):
            raise ValueError(f"{option('min_rating')} must be finite, not {self.min_rating}")
        for name in ("min_user_count", "min_item_count"):
            checked_number(option(name), getattr(self, name) or 0)
        for name, bound in self.bounds().items():
            _parse_bound(name, bound)
        if self.weight_transform is not None:
            check_choice(option("weight_transform"), self.weight_transform, ["log"])
        if self.event_weights is not None:
            if not isinstance(self.event_weights, Mapping) or not self.event_weights:
                raise ValueError(f"{option('event_weights')} must map events to weights")
            for event, weight in self.event_weights.items():
                checked_number(f"the weight of the event {shown(event)}", weight)

    def bounds(self) -> dict[str, Any]:
        given = {"since": self.since, "until": self.until}
        return {name: bound for name, bound in given.items() if bound is not None}


def _rows_passing(tests: dict[str, np.ndarray]) -> np.ndarray:
    """Mark the rows that pass every test, and count the others under the first that they fail."""
    keep = np.ones(len(next(iter(tests.values()))), bool)
    for reason, passes in tests.items():
        dropped = int(np.count_nonzero(keep & ~passes))
        keep &= passes
        if not keep.any():
            raise ValueError(f"nothing is left after dropping {counted(dropped, 'row')} {reason}")
        if dropped:
            logger.warning("dropped %s %s", counted(dropped, "row"), reason)
    return keep


def _weigh_events(values: Any, event_weights: Mapping[Any, float]) -> tuple[np.ndarray, str]:
    """Return each row's weight, which is 0 for other events, and a phrase that names those."""
    spellings, places = distinct_values(to_arrow(values, "events"))
    events = as_words(pa.chunked_array([spellings]))
    wanted = as_words(to_arrow(list(event_weights), "events"))
    if absent := wanted.filter(pc.invert(pc.is_in(wanted, events))).to_pylist():
        found = listed(events[:100].to_pylist())
        logger.warning("no row has the event %s; the events are %s", listed(absent), found)
    weights = pa.array([float(weight) for weight in event_weights.values()])
    weights = weights.take(pc.index_in(events, wanted)).fill_null(0).to_numpy()
    others = listed(events.filter(weights == 0)[:100].to_pylist())
    reason = f"of other events ({others})" if others else "with no event"
    return np.append(weights, 0)[places], reason  # The spare slot serves place -1.


def _within_bounds(pairs: Pairs, filters: Filters) -> Pairs:
    """Keep the rows with ``since <= time < until``."""
    if pairs.timestamps is None or not filters.bounds():
        return pairs
    times, tests = pairs.timestamps, {}
    span = f"the times run from {times.min()} to {times.max()}"
    for name, bound in filters.bounds().items():
        moment: Any = _parse_bound(name, bound)
        is_date = isinstance(moment, np.datetime64)
        if is_date != (times.dtype.kind == "M"):
            if not is_date or not (ticks := ticks_per_second(times.max())):
                raise ValueError(f"{option(name)} cannot be compared with {shown(bound)}: {span}")
            micros = int(moment.astype(np.int64))  # The date, put as a Unix time.
            moment = micros * (ticks // 10**6) if ticks > 10**3 else micros * ticks / 10**6
        passes = times >= moment if name == "since" else times < moment
        if passes.all():
            logger.warning("%s drops no row: %s", option(name), span)
        elif not passes.any():
            raise ValueError(f"{option(name)} leaves no row: {span}")
        tests[f"before {bound}" if name == "since" else f"from {bound} on"] = passes
    return pairs.select(_rows_passing(tests)).retyped()


def _parse_bound(name: str, bound: Any) -> np.generic:
    try:
        return parse_timestamps([bound])[0]
    except ValueError:
        raise ValueError(
            f"{option(name)} must be a number or a date such as 2024-01-31, not {shown(bound)}"
        ) from None


def _with_min_counts(pairs: Pairs, filters: Filters) -> Pairs:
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


def _with_final_weights(pairs: Pairs, filters: Filters, are_unasked: bool) -> Pairs:
    """Transform the merged weights, or say so if raw ones may come as a surprise."""
    weights = pairs.weights
    if weights is None:
        return pairs
    if filters.weight_transform is not None:
        return pairs.with_log_weights()
    median, largest = float(np.median(weights[:: len(weights) // 10_000 + 1])), weights.max()
    is_heavy = largest > _HEAVY_TAIL * median
    if is_heavy or are_unasked:
        logger.warning(
            "%s, from a median of %g up to %g%s; pass %s to damp them, or weight=False "
            "(--no-weight) to train without them",
            "the column named weight gives the weights" if are_unasked else "the weights are raw",
            median,
            largest,
            ", so heavy-tailed that a few pairs will rule the training" if is_heavy else "",
            option("weight_transform", "log"),
        )
    return pairs


def _label_columns(source: Input, positions: dict[str, int]) -> list[int]:
    """The free columns that may say "no", going by their names and first values."""
    found, taken = [], [at for role, at in positions.items() if role != "weight"]
    for at in (at for at in range(len(source.names)) if at not in taken):
        if _negative_pattern(source, at) is not None:
            if not _is_no_label(source, at, source.first_values(at)):
                found.append(at)
        elif at < _MOST_UNNAMED and at not in positions.values():
            words = {value.lower() for value in source.first_values(at)}
            if looks_like_events(list(words)):
                found.append(at)
            elif not source.has_header and len(words) == 2 and words <= _BINARY:
                raise ValueError(f"column {at} may say which rows are positives; {_ADVICE}")
    return found


def _label_masks(source: Input, columns: dict[int, Any], is_named: bool) -> dict[str, np.ndarray]:
    """Mark the rows that do not say "no", under a phrase for those that do."""
    tests = {}
    for at, values in columns.items():
        spellings, places = distinct_values(to_arrow(values, "labels"))
        words = pc.utf8_lower(as_words(pa.chunked_array([spellings])))
        words = pc.replace_substring_regex(words, r"[\s_]|\b-|,0+$", "")
        pattern = _negative_pattern(source, at) or (_NO if is_named else _NEGATIVE_EVENT)
        says_no = pc.match_substring_regex(words, f"^({pattern})$").fill_null(False)
        distinct = [word for word in words.unique()[: _MOST_WORDS + 2].to_pylist() if word]
        is_unrated = distinct == ["0"] and _has_name(source, at, _SCORE_NAMES)
        if pc.any(says_no).as_py() and (
            is_named or not (is_unrated or _is_no_label(source, at, distinct))
        ):
            name = shown(source.names[at]) if source.has_header else at
            said = listed(spellings.filter(says_no).to_pylist())
            reason = f"whose column {name} says no ({said}); label=False (--no-label) keeps them"
            tests[reason] = ~np.append(says_no, False)[places]  # The spare slot serves place -1.
            if not np.array_equal(tests[reason], next(iter(tests.values()))):
                raise ValueError(
                    f"column {name} and an earlier one say no to other rows; {_ADVICE}"
                )
    return tests


def _has_name(source: Input, position: int, names: str) -> bool:
    name = source.names[position] if source.has_header else {2: "rating"}.get(position, "")
    return re.fullmatch(f"(is|has|was)?({names})", plain_name(name)) is not None


def _negative_pattern(source: Input, position: int) -> str | None:
    matches = (no for names, no in _NO_BY_NAME.items() if _has_name(source, position, names))
    return next(matches, None)


def _is_no_label(source: Input, position: int, values: list[str]) -> bool:
    if any(value.startswith(("[", "{")) for value in values):
        return True
    numbers = [value for value in values if re.match(r"-?\d", value)]
    is_graded = any(not re.fullmatch(r"(-1|0|1)([.,]0+)?", number) for number in numbers)
    return _has_name(source, position, _SCORE_NAMES) and (
        is_graded or len(set(values)) > _MOST_WORDS
    )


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
    pairs = _within_bounds(pairs, filters)
    check_ids(pairs.user_ids, "user")
    check_ids(pairs.item_ids, "item")
    pairs = (pairs.timed_by_row_order() if ordered else pairs).merged()
    pairs = _with_min_counts(pairs, filters)
    return _with_final_weights(pairs, filters, "weight" in positions and columns.weight is None)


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
        labels = _label_columns(source, positions)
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
    tests |= _label_masks(source, {at: loaded.pop(at) for at in labels}, columns.label is not None)
    if filters.min_rating is not None:
        ratings = parse_numbers(loaded.pop("rating"), "ratings")
        tests["with no rating"] = ~np.isnan(ratings)
        tests[f"rated below {filters.min_rating:g}"] = ratings >= filters.min_rating
    weights = parse_numbers(loaded.pop("weight"), "weights") if "weight" in loaded else None
    if filters.event_weights is not None:
        by_event, reason = _weigh_events(loaded.pop("event"), filters.event_weights)
        tests[reason] = by_event > 0
        if columns.weight is not False:
            weights = by_event if weights is None else weights * by_event
    keep = _rows_passing(tests)
    pairs = Pairs(user_ids, item_ids, user_rows, item_rows, weights)
    return pairs if keep.all() else pairs.select(keep).retyped(), keep
