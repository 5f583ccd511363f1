"""Bring a column from any library into Arrow, and move ids between integers and text."""

import math
import uuid
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..common.messages import counted, first_line, logger

TEXT = pa.large_string()

_PLAIN_INTEGER = r"^(0|-?[1-9][0-9]{0,18})(\.0+)?$"
_INT64 = np.iinfo(np.int64)
_MOST_SHORT_TEXT = 2**31 - 2
_UUID = pa.binary(16)
_NUMBER_KINDS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
_LISTS = list | tuple | set | np.ndarray
_ONE_TYPE = {"string", "integer", "floating", "bytes", "datetime", "date", "empty"}


def to_arrow(values: Any, what: str, *, lists: bool = False) -> pa.ChunkedArray:
    """Convert a list, array, tensor or Series, sharing its memory where Arrow can.

    With ``lists``, a value may itself be a list.
    """
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _from_python(values, what, lists)
    column = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
    if pa.types.is_dictionary(column.type):
        chunks = [_as_large(chunk.dictionary).take(chunk.indices) for chunk in column.chunks]
        return pa.chunked_array(chunks or [pa.array([], TEXT)])
    return _without_views(column)


def _as_large(values: pa.Array) -> pa.Array:
    """Give text 64-bit offsets, without which it cannot pass 2 GB."""
    return values.cast(TEXT) if pa.types.is_string(values.type) else _without_views(values)


def _without_views(column: pa.Array) -> pa.Array:
    # Polars hands over string views, which few Arrow functions take.
    is_view = pa.types.is_string_view(column.type)
    return column.cast(TEXT) if is_view or pa.types.is_null(column.type) else column


def _from_python(values: Any, what: str, lists: bool) -> pa.Array:
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        raise ValueError(f"{what} must be a sequence, not one {type(values).__name__}")
    if not hasattr(values, "__array__"):
        values = np.fromiter(values, dtype=object)
    elif not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        values = values if np.ma.isMaskedArray(values) else np.asarray(values)
    if values.ndim != 1:
        raise ValueError(f"{what} must be one-dimensional, not of shape {values.shape}")
    if values.dtype != object or _has_one_type(values):
        try:
            return pa.array(values, from_pandas=True)
        except (OverflowError, pa.ArrowException):
            pass  # Integers beyond 64 bits, or mixed categories: they become text below.
    if lists and any(isinstance(value, _LISTS) for value in values):
        cells = (value if isinstance(value, _LISTS) else [value] for value in values)
        return pa.array([[_text_of(x, what) for x in cell] for cell in cells], pa.large_list(TEXT))
    return pa.array([_text_of(value, what) for value in values], TEXT)


def _has_one_type(values: Any) -> bool:
    kind = pd.api.types.infer_dtype(values)
    if kind == "date":  # pandas counts a datetime as a date, and Arrow would cut off its time.
        return not any(isinstance(value, datetime) for value in values)
    return kind in _ONE_TYPE


def without_masked_rows(*columns: Any) -> tuple[Any, ...]:
    """Drop the rows that a NumPy mask hides in any of the columns. A column may be None."""
    masks = [np.ma.getmaskarray(column) for column in columns if np.ma.is_masked(column)]
    if not masks or len({len(column) for column in columns if column is not None}) > 1:
        return columns
    hidden = np.logical_or.reduce(masks)
    logger.warning("dropped %s", counted(int(hidden.sum()), "masked row"))
    return tuple(None if x is None else to_arrow(x, "values").filter(~hidden) for x in columns)


def _text_of(value: Any, what: str) -> str | None:
    if value is np.ma.masked:
        return None
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, _LISTS | dict):
        raise ValueError(f"{what} must be numbers or text, not a {type(value).__name__}")
    if pd.isna(value):
        return None
    if isinstance(value, float) and math.isfinite(value) and value.is_integer():
        _refuse_rounded(abs(value), np.float64, what)
        return str(int(value))
    if isinstance(value, Decimal) and value.is_finite() and value == value.to_integral_value():
        return f"{value.to_integral_value():f}"
    return value.decode() if isinstance(value, bytes) else str(value)


def _refuse_rounded(largest: float, dtype: Any, what: str) -> None:
    if largest >= 2 ** (np.finfo(dtype).nmant + 1):
        raise ValueError(
            f"{what} such as {largest:g} are stored as {np.dtype(dtype)}, which has rounded "
            "them; load them as integers or as text"
        )


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Spell a column as text, with whole floats as integers: 7.0 is "7"."""
    if _holds_uuids(column):
        distinct, places = distinct_values(column.cast(_UUID))
        texts = pa.array([str(uuid.UUID(bytes=value)) for value in distinct.to_pylist()], TEXT)
        return pa.chunked_array([texts.take(pa.array(places, mask=places < 0))])
    if pa.types.is_decimal(column.type):
        with suppress(pa.ArrowInvalid):  # One has a fraction.
            column = column.cast(pa.decimal256(76, 0))
    if not pa.types.is_floating(column.type):
        return column.cast(TEXT)
    column = _widened(column)
    whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**53))
    digits = column.cast(pa.int64(), safe=False).cast(TEXT)
    return pc.if_else(pc.is_nan(column), None, pc.if_else(whole, digits, column.cast(TEXT)))


def _widened(floats: pa.ChunkedArray) -> pa.ChunkedArray:
    # Few Arrow functions take float16.
    return floats.cast(pa.float32()) if floats.type == pa.float16() else floats


def _holds_uuids(column: pa.ChunkedArray) -> bool:
    if column.type in (_UUID, pa.binary(), pa.large_binary(), pa.binary_view()):
        column = column.cast(pa.large_binary())
        has_size = pc.all(pc.equal(pc.binary_length(column), _UUID.byte_width)).as_py()
        return bool(has_size and pc.any(pc.match_substring_regex(column, "[^ -~]")).as_py())
    return getattr(column.type, "extension_name", "") == "arrow.uuid"


def as_words(column: pa.ChunkedArray) -> pa.Array:
    """Spell a few values as they are spelled in any file: " 7", "7.0" and 7 are all "7"."""
    texts = pc.utf8_trim_whitespace(as_text(column)).combine_chunks()
    return pc.coalesce(plain_integers(texts).cast(TEXT), texts)


def id_column(values: Any, what: str) -> pa.ChunkedArray:
    """Return ids as int64 or as text, with null where one is missing."""
    column = to_arrow(values, what)
    if pa.types.is_nested(column.type):
        raise ValueError(f"{what} must be integers or text, one a row, not {column.type}")
    if is_text(column):
        return column.cast(pa.int64()) if _is_counting_numbers(column) else column
    if pa.types.is_floating(column.type):
        dtype, column = column.type.to_pandas_dtype(), _widened(column)
        _refuse_rounded(pc.max(pc.abs(column)).as_py() or 0.0, dtype, what)
    if any(is_kind(column.type) for is_kind in _NUMBER_KINDS):
        try:
            return column.cast(pa.int64())
        except pa.ArrowInvalid:
            pass  # A fraction, or an unsigned integer beyond int64.
    try:
        return as_text(column)
    except pa.ArrowException as error:
        raise ValueError(f"{what} must be integers or text: {first_line(error)}") from None


def _is_counting_numbers(texts: pa.ChunkedArray) -> bool:
    """A quick test for the commonest ids, which spares hashing their text."""
    if not pc.all(pc.ascii_is_decimal(texts)).as_py():
        return False
    lengths = pc.binary_length(texts)
    has_leading_zero = pc.and_(pc.starts_with(texts, "0"), pc.greater(lengths, 1))
    return pc.max(lengths).as_py() <= 18 and not pc.any(has_leading_zero).as_py()


def plain_integers(texts: pa.Array) -> pa.Array:
    """Read "7" and "7.0" as 7, and anything else ("007", "+7", beyond int64) as null."""
    # Given a scalar null, pyarrow 17 garbles a sliced array.
    nulls = pa.nulls(len(texts), texts.type)
    digits = pc.if_else(pc.match_substring_regex(texts, _PLAIN_INTEGER), texts, nulls)
    if pc.any(pc.match_substring(digits, ".")).as_py():
        digits = pc.replace_substring_regex(digits, r"\.0+$", "")
    try:
        return digits.cast(pa.int64())
    except pa.ArrowInvalid:
        numbers = (None if text is None else int(text) for text in digits.to_pylist())
        fitting = [n if n is not None and _INT64.min <= n <= _INT64.max else None for n in numbers]
        return pa.array(fitting, pa.int64())


def distinct_values(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return a column's distinct values and each row's int32 place among them, -1 for null."""
    if column.nbytes > _MOST_SHORT_TEXT:
        column = _as_large(column)
    chunks = column.dictionary_encode().chunks
    if not chunks:
        return pa.array([], column.type), np.empty(0, np.int32)
    places = np.concatenate([chunk.indices.fill_null(-1).to_numpy() for chunk in chunks])
    return chunks[-1].dictionary, places
