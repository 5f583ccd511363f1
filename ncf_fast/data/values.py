"""Read ratings, weights and timestamps from a column of any type."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from ..common.messages import counted, first_line, option, shown
from .arrays import distinct_values, is_text, to_arrow

_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_DECIMAL_COMMA = r"^(-?[0-9]+),([0-9]{1,2}|[0-9]{4,})$"
# pandas 2 guesses a pattern that holds "EST" as mere text, and so reads the time as UTC.
_IGNORED_ZONE = re.compile(r"\b(?!GMT|UTC)[A-Z]{2,5}\b")
_HALF_DAY = re.compile(r"\d\d?((:[\d:.]+)?\s?)[ap]m\b", re.IGNORECASE)
_MOMENT = pa.timestamp("us")


def _trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip padding from text, and make empty text null."""
    if not is_text(column):
        return column
    column = pc.utf8_trim_whitespace(column)
    is_empty = pc.equal(column, "")
    return pc.if_else(is_empty, None, column) if pc.any(is_empty).as_py() else column


def _first_cast(column: pa.ChunkedArray, *types: pa.DataType) -> pa.ChunkedArray | None:
    for target in types:
        try:
            column[:100].cast(target)  # Arrow is slow to fail on a long column.
            return column.cast(target)
        except pa.ArrowException:
            continue
    return None


def parse_numbers(values: Any, what: str) -> np.ndarray:
    """Return float64, with NaN where a value is missing."""
    column = _trimmed(to_arrow(values, what))
    numbers = _first_cast(column, pa.float64(), pa.bool_())  # A label may be true or false.
    if numbers is not None:
        return numbers.cast(pa.float64()).to_numpy()
    if not is_text(column):
        raise ValueError(f"{what} must be numbers, not {column.type}")
    # "4,5" can only be a decimal comma, while "1,234" could also be a thousand.
    if not pc.any(pc.match_substring(column, ".")).as_py():
        column = pc.replace_substring_regex(column, _DECIMAL_COMMA, r"\1.\2")
        if (numbers := _first_cast(column, pa.float64())) is not None:
            return numbers.to_numpy()
    row = pc.index(pc.match_substring_regex(column, _NUMBER), False).as_py()
    raise ValueError(
        f"{what} must be plain numbers such as 1234.5, "
        f"but row {row + 1:,} has {shown(column[row].as_py())}"
    )


def check_weights(weights: np.ndarray) -> None:
    valid = (weights >= 0) & (weights <= np.finfo(np.float32).max)
    if not valid.all():
        value = weights[np.argmin(valid)]
        found = "missing" if np.isnan(value) else f"{value:g}"
        raise ValueError(f"weights must be finite and at least 0, but one is {found}")


def parse_timestamps(
    values: Any, date_format: str | None = None, keep: np.ndarray | None = None
) -> np.ndarray:
    """Return the kept rows' numbers as int64 or float64, or their dates as datetime64 in UTC."""
    column = to_arrow(values, "timestamps")
    column = _trimmed(column if keep is None or keep.all() else column.filter(keep))
    if column.null_count:
        raise ValueError(f"the timestamp is missing in {counted(column.null_count, 'row')}")
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(_MOMENT, safe=False).to_numpy()
    if date_format is not None:
        return _parse_dates(column.cast(pa.string()), date_format)
    parsed = _first_cast(column, pa.int64(), pa.float64(), _MOMENT, pa.timestamp("us", "UTC"))
    if parsed is None and is_text(column):
        return _parse_dates(column, None)
    if parsed is None:
        raise ValueError(f"timestamps must be numbers or dates, not {column.type}")
    timestamps = parsed.to_numpy()
    if not np.isfinite(timestamps).all():
        raise ValueError("timestamps must be finite, but one is NaN or infinite")
    return timestamps


def _parse_dates(column: pa.ChunkedArray, date_format: str | None) -> np.ndarray:
    distinct, places = distinct_values(column)
    texts = distinct.to_pandas()
    formats = _likely_formats(texts[0]) if date_format is None else [date_format]
    readings = [_read_dates(texts, candidate) for candidate in formats]
    fitting = [at for at, dates in enumerate(readings) if not np.isnat(dates).any()]
    complete = [readings[at] for at in fitting]
    remedy = f"pass its strptime pattern as {option('timestamp_format')}"
    if not complete:
        furthest = max(int(np.isnat(dates).argmax()) for dates in readings)
        raise ValueError(f"cannot read the timestamp {shown(texts[furthest])}; {remedy}")
    differs = complete[0] != complete[-1]
    if differs.any():
        example = shown(texts[int(differs.argmax())])
        raise ValueError(
            f"the timestamp {example} could be day first or month first; {remedy}: "
            f"{formats[fitting[0]]!r} or {formats[fitting[-1]]!r}"
        )
    return complete[0][places]


def _likely_formats(example: str) -> list[str]:
    # Nobody writes year, day, month.
    orders = [False] if example[:4].isdigit() else [False, True]
    # pandas finds the pattern of a 12-hour clock only where it agrees with a 24-hour one.
    example = _HALF_DAY.sub(r"1\1AM", example[:100])
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(example, dayfirst=first) for first in orders]
    guesses = [guess for guess in guesses if guess and not _IGNORED_ZONE.search(guess)]
    # "May" is both a month's name and its abbreviation.
    guesses += [guess.replace("%B", "%b") for guess in guesses]
    return ["ISO8601", *dict.fromkeys(guess for guess in guesses if "%Y" in guess)]


def _read_dates(texts: pd.Series, date_format: str) -> np.ndarray:
    try:
        dates = pd.to_datetime(texts, format=date_format, utc=True, errors="coerce")
    except ValueError as error:
        raise ValueError(f"{option('timestamp_format')} is invalid: {first_line(error)}") from None
    return dates.dt.tz_localize(None).to_numpy("datetime64[us]")
