"""The map between the ids that users know and the row numbers of a table."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..common.messages import shown
from .arrays import TEXT, distinct_values, id_column, is_text, plain_integers, to_arrow

# One of many binary searches in Arrow strings costs about as much as hashing this many of them.
_HASHES_PER_SEARCH = 30
_FEWEST_SEARCHED_TOGETHER = 16


class UnknownIdError(KeyError):
    """A user or item id that the data or the model does not hold."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""  # KeyError would quote the sentence.


class Ids:
    """Distinct ids, all integers or all text; an id's position is its row number.

    An id is its text: ``7`` and ``"7"`` are one id, and ``"007"`` is another.

    Args:
        values: The ids, which are numbered in the order given.
    """

    def __init__(self, values: Any) -> None:
        ids, rows = number_ids(values, "ids")
        if len(ids) != len(rows):
            raise ValueError("ids must be distinct, and none may be missing or empty")
        self._array: pa.Array = ids._array.take(rows)

    @classmethod
    def _of(cls, distinct: pa.Array) -> Ids:
        ids = cls.__new__(cls)
        ids._array = distinct
        return ids

    def __len__(self) -> int:
        return len(self._array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ids) and self._array.equals(other._array)

    def __repr__(self) -> str:
        return f"Ids({len(self):,} {'integers' if self.are_integers else 'strings'})"

    @property
    def are_integers(self) -> bool:
        """Whether the ids are integers, and not text."""
        return not is_text(self._array)

    @property
    def values(self) -> np.ndarray:
        """Every id in row order: a read-only int64 view, or a new array of Python strings."""
        return self._array.to_numpy(zero_copy_only=False)

    def to_arrow(self) -> pa.Array:
        """Return every id in row order, without a copy."""
        return self._array

    def take(self, rows: Any) -> np.ndarray:
        """Return the ids at some rows.

        Args:
            rows: Row numbers, in the shape that the result will have.
        """
        rows = np.asarray(rows, dtype=np.int64)
        taken = self._array.take(rows.ravel())
        return taken.to_numpy(zero_copy_only=False, writable=True).reshape(rows.shape)

    def subset(self, keep: np.ndarray) -> Ids:
        """Return some of the ids, renumbered in the same order.

        Args:
            keep: A boolean for each id.
        """
        return Ids._of(self._array.filter(keep))

    def find(self, wanted: Any) -> np.ndarray:
        """Return each wanted id's row, or -1 where it is unknown.

        Args:
            wanted: A sequence of ids.
        """
        if type(wanted) is list and len(wanted) == 1 and self._is_of_own_type(wanted[0]):
            return np.array([self._find_one(wanted[0])], np.int64)  # sooner than Arrow converts it
        column = id_column(wanted, "ids")
        if len(self) == 0 or len(column) == 0:
            return np.full(len(column), -1, np.int64)
        if self.are_integers:
            return self._find_integers(plain_integers(column) if is_text(column) else column)
        texts = column.cast(TEXT)
        if len(texts) < _FEWEST_SEARCHED_TOGETHER:
            return np.array([self._find_one(text) for text in texts.to_pylist()], np.int64)
        if len(texts) * _HASHES_PER_SEARCH < len(self):
            return self._find_texts(texts.combine_chunks())
        return pc.index_in(texts, value_set=self._array).fill_null(-1).to_numpy().astype(np.int64)

    def rows(self, wanted: Any, kind: str = "user") -> np.ndarray:
        """Return each wanted id's row; an unknown one raises `UnknownIdError`.

        Args:
            wanted: A sequence of ids.
            kind: What an error calls them, such as "user" or "item".
        """
        column = to_arrow(wanted, f"{kind} ids")
        rows = self.find(column)
        unknown = np.flatnonzero(rows < 0)
        if len(unknown):
            others = f" (and {len(unknown) - 1:,} more)" if len(unknown) > 1 else ""
            raise UnknownIdError(f"unknown {kind} {shown(column[unknown[0]].as_py())}{others}")
        return rows

    def extended(self, other: Ids) -> Ids:
        """Return these ids followed by new ones, so that known ids keep their rows.

        Args:
            other: Ids, of which the unknown ones are added.
        """
        new = other._array.filter(self.find(other) < 0)
        if self.are_integers and is_text(new):
            integers = plain_integers(new)
            if integers.null_count:
                example = shown(new.filter(integers.is_null())[0].as_py())
                raise ValueError(
                    f"the id {example} cannot join ids that are all integers; "
                    "fit a new model on the old and the new data together"
                )
            new = integers.unique()
        return Ids._of(pa.concat_arrays([self._array, new.cast(self._array.type)]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return ``integers``, or ``offsets`` into ``utf8``: numeric arrays, fit for saving."""
        if self.are_integers:
            return {"integers": self.values.copy()}
        _, offsets, utf8 = self._array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(self) + 1, 8 * self._array.offset)
        text = np.frombuffer(utf8, np.uint8)[bounds[0] : bounds[-1]]
        return {"offsets": bounds - bounds[0], "utf8": text.copy()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], *, copy: bool = True) -> Ids:
        """Rebuild what `to_arrays` gave, refusing arrays that it could not have given.

        Args:
            arrays: The arrays, by name.
            copy: Whether to copy them. If not, they must never change.
        """
        arrays = {name: array.copy() if copy else array for name, array in arrays.items()}
        layout = {name: (array.dtype.name, array.ndim) for name, array in arrays.items()}
        if layout == {"integers": ("int64", 1)}:
            ids = cls._of(pa.array(arrays["integers"]))
        elif layout == {"offsets": ("int64", 1), "utf8": ("uint8", 1)}:
            ids = cls._of(_checked_strings(arrays["offsets"], arrays["utf8"]))
        else:
            raise ValueError("saved ids must be int64 integers, or int64 offsets with uint8 utf8")
        ascending = ids._sorted[0]
        if pc.any(pc.equal(ascending[1:], ascending[:-1])).as_py():
            raise ValueError("saved ids are not distinct")
        return ids

    @cached_property
    def _sorted(self) -> tuple[pa.Array, np.ndarray | None]:
        """The ids in ascending order, and their rows where that is not the row order."""
        if pc.all(pc.less(self._array[:-1], self._array[1:]), min_count=0).as_py():
            return self._array, None
        order = pc.sort_indices(self._array)
        return self._array.take(order), order.to_numpy().astype(np.int64)

    def _find_integers(self, wanted: pa.ChunkedArray) -> np.ndarray:
        ascending, rows = self._sorted
        known = ascending.to_numpy()
        numbers = (wanted.fill_null(0) if wanted.null_count else wanted).to_numpy()
        places = np.searchsorted(known, numbers).clip(max=len(known) - 1)
        found = known[places] == numbers
        if wanted.null_count:
            found &= wanted.is_valid().to_numpy()
        return np.where(found, places if rows is None else rows[places], -1)

    def _is_of_own_type(self, value: Any) -> bool:
        if self.are_integers:
            return type(value) in (int, np.int64) and abs(int(value)) < 2**63
        return type(value) is str

    def _find_one(self, value: int | str | None) -> int:
        if value is None:
            return -1
        ascending, rows = self._sorted
        if isinstance(value, str):
            # Arrow sorts by UTF-8 bytes and Python by code points, which is the same order.
            place = bisect_left(ascending, value, key=lambda scalar: scalar.as_py())
        else:
            place = int(ascending.to_numpy().searchsorted(value))
        if place == len(ascending) or ascending[place].as_py() != value:
            return -1
        return place if rows is None else int(rows[place])

    def _find_texts(self, texts: pa.Array) -> np.ndarray:
        """Binary searches in step, each for the last id that is not above its text."""
        ascending, rows = self._sorted
        texts = texts.fill_null("")  # which is no id
        places = np.zeros(len(texts), np.int64)
        span = len(ascending)
        while half := span // 2:
            is_beyond = pc.less_equal(ascending.take(places + half), texts)
            places += half * is_beyond.to_numpy(zero_copy_only=False)
            span -= half
        found = pc.equal(ascending.take(places), texts).to_numpy(zero_copy_only=False)
        return np.where(found, places if rows is None else rows[places], -1)


def _checked_strings(offsets: np.ndarray, utf8: np.ndarray) -> pa.Array:
    spans_text = len(offsets) > 0 and offsets[0] == 0 and offsets[-1] == len(utf8)
    if not spans_text or (offsets[1:] <= offsets[:-1]).any():
        raise ValueError("the offsets of saved ids do not match their text")
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(utf8)]
    strings = pa.Array.from_buffers(TEXT, len(offsets) - 1, buffers)
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        raise ValueError("saved ids are not valid UTF-8") from None
    return strings


def number_ids(values: Any, what: str) -> tuple[Ids, np.ndarray]:
    """Number a column's ids in sorted order. Its int32 rows are -1 where an id is missing."""
    column = id_column(values, what)
    if not is_text(column) and len(column) and not column.null_count:
        numbers = column.to_numpy()
        if numbers.min() >= 0 and numbers.max() < 2 * len(numbers):
            # Small integers index a table, which is leaner and faster than hashing them.
            occurs = np.zeros(numbers.max() + 1, bool)
            occurs[numbers] = True
            rows = np.cumsum(occurs, dtype=np.int32) - 1
            return Ids._of(pa.array(np.flatnonzero(occurs))), rows[numbers]
    return number_distinct(*distinct_values(column))


def number_distinct(spellings: pa.Array, places: np.ndarray) -> tuple[Ids, np.ndarray]:
    """Do `number_ids` for a column given as its values and each row's place among them."""
    if is_text(spellings):
        spellings = pc.if_else(pc.equal(spellings, ""), None, spellings)
        # The first few settle most columns of text, without a pass over all of it.
        is_integer = _all_integers(spellings[:100]) and _all_integers(spellings)
        spellings = plain_integers(spellings) if is_integer else spellings.cast(TEXT)
    order = pc.sort_indices(spellings).to_numpy()[: len(spellings) - spellings.null_count]
    ascending = spellings.take(order)
    is_new = np.ones(len(order), bool)  # "7" and "7.0" were two spellings and are now one id.
    is_new[1:] = pc.not_equal(ascending[1:], ascending[:-1]).to_numpy(zero_copy_only=False)
    rows = np.full(len(spellings) + 1, -1, np.int32)  # The spare slot serves place -1.
    rows[order] = np.cumsum(is_new, dtype=np.int32) - 1
    return Ids._of(ascending.filter(is_new)), rows[places]


def _all_integers(texts: pa.Array) -> bool:
    return plain_integers(texts).null_count == texts.null_count
