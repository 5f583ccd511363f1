"""Who interacted with what: the one data type that training and evaluation take."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..common.messages import counted
from .arrays import without_masked_rows
from .ids import Ids, number_ids
from .pairs import Pairs
from .readers.columns import Column, Columns, header_words
from .readers.formats import frame_source, open_source
from .readers.read import Filters, read_pairs
from .readers.source import Places, TextOptions
from .values import parse_numbers, parse_timestamps
from .write import write_table


class Interactions:
    """Distinct (user, item) pairs, with a weight and a timestamp each if given.

    A repeated pair is merged: its weights add up and its earliest timestamp stands. With
    timestamps its events are kept too, for splits to cut. Ids are numbered in sorted order, and
    pairs are sorted by user row, then item row.

    Args:
        users: A user id for each pair, as integers or text.
        items: An item id for each pair.
        weights: A factor on each pair's loss, finite and at least 0. A 0 drops the pair.
        timestamps: A number or a date for each pair, which splits and a fit use.
        ordered: Whether each user's rows are in time order, for data with no timestamps.
    """

    def __init__(
        self,
        users: Any,
        items: Any,
        *,
        weights: Any = None,
        timestamps: Any = None,
        ordered: bool = False,
    ) -> None:
        users, items, weights, timestamps = without_masked_rows(users, items, weights, timestamps)
        user_ids, user_rows = number_ids(users, "user ids")
        item_ids, item_rows = number_ids(items, "item ids")
        weights = None if weights is None else parse_numbers(weights, "weights")
        timestamps = None if timestamps is None else parse_timestamps(timestamps)
        for name, values in (
            ("items", item_rows),
            ("weights", weights),
            ("timestamps", timestamps),
        ):
            if values is not None and len(values) != len(user_rows):
                raise ValueError(
                    f"users and {name} differ in length: {len(user_rows):,} and {len(values):,}"
                )
        for kind, rows in (("user", user_rows), ("item", item_rows)):
            if missing := int(np.count_nonzero(rows < 0)):
                raise ValueError(
                    f"the {kind} id is missing in {counted(missing, 'row')}; "
                    "Interactions.from_frame drops such rows"
                )
        pairs = Pairs(user_ids, item_ids, user_rows, item_rows, weights, timestamps)
        self._pairs = (pairs.timed_by_row_order() if ordered else pairs).merged()

    @classmethod
    def _of(cls, pairs: Pairs) -> Interactions:
        data = cls.__new__(cls)
        data._pairs = pairs
        return data

    @classmethod
    def read(
        cls,
        path: Places,
        *,
        format: str | None = None,
        user: Column = None,
        item: Column = None,
        rating: Column = None,
        weight: Column = None,
        timestamp: Column = None,
        timestamp_format: str | None = None,
        ordered: bool = False,
        min_rating: float | None = None,
        min_user_count: int | None = None,
        min_item_count: int | None = None,
        since: Any = None,
        until: Any = None,
        label: Column = None,
        event: Column = None,
        event_weights: Mapping[Any, float] | None = None,
        weight_transform: str | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        encoding: str | None = None,
        quoting: bool | None = None,
    ) -> Interactions:
        """Read delimited text, JSON Lines, Parquet, or lines that list items.

        Rows that are dropped or merged are counted in warnings on the ``ncf_fast`` logger.

        Args:
            path: A file, which may be compressed, a folder, a glob, a stream, or a list of those.
            format: "csv", "tsv", "jsonl", "parquet", "adjacency", "counted" or "negatives". None
                goes by the file's name.
            user: The column of user ids, by name or 0-based position. For this column and the
                others, None looks for a usual name.
            item: The column of item ids.
            rating: The column that `min_rating` reads.
            weight: The column of weights for the loss. False gives no weights.
            timestamp: The column of times. False gives no times.
            timestamp_format: A `strptime` pattern, such as "%d/%m/%Y".
            ordered: Whether each user's rows are in time order, for data with no timestamps.
            min_rating: Drop rows that are rated lower, or not rated.
            min_user_count: Drop users with fewer distinct items.
            min_item_count: Drop items with fewer distinct users.
            since: Drop rows before this date or number.
            until: Drop rows from this date or number on.
            label: The column whose "no", such as 0 or "dislike", drops a row. False drops none.
            event: The column that `event_weights` reads.
            event_weights: Each event's weight, such as {"view": 1, "buy": 5}. Others are dropped.
            weight_transform: "log" turns each merged weight w into log(1 + w).
            delimiter: What separates the values of a text file. None finds it in the first lines.
            header: Whether the first row holds names. None finds out.
            skip_rows: How many lines lie above the table.
            encoding: That of a text file. None is UTF-8.
            quoting: Whether quotes enclose values. None is True, but refuses a file in doubt.
        """
        columns = Columns(user, item, rating, event, weight, timestamp, label)
        filters = Filters(
            min_rating,
            min_user_count,
            min_item_count,
            since,
            until,
            event_weights,
            weight_transform,
        )
        text = TextOptions(delimiter, header, skip_rows or 0, encoding, quoting)
        with open_source(path, format, text, header_words(*columns.named().values())) as source:
            return cls._of(read_pairs(source, columns, filters, timestamp_format, ordered))

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        user: Column = None,
        item: Column = None,
        rating: Column = None,
        weight: Column = None,
        timestamp: Column = None,
        timestamp_format: str | None = None,
        ordered: bool = False,
        min_rating: float | None = None,
        min_user_count: int | None = None,
        min_item_count: int | None = None,
        since: Any = None,
        until: Any = None,
        label: Column = None,
        event: Column = None,
        event_weights: Mapping[Any, float] | None = None,
        weight_transform: str | None = None,
    ) -> Interactions:
        """Take the pairs of a table in memory, as `read` takes those of a file.

        Args:
            frame: A pandas or Polars DataFrame, or an Arrow table.
            user: The column of user ids, by name or 0-based position. For this column and the
                others, None looks for a usual name.
            item: The column of item ids.
            rating: The column that `min_rating` reads.
            weight: The column of weights for the loss. False gives no weights.
            timestamp: The column of times. False gives no times.
            timestamp_format: A `strptime` pattern, such as "%d/%m/%Y".
            ordered: Whether each user's rows are in time order, for data with no timestamps.
            min_rating: Drop rows that are rated lower, or not rated.
            min_user_count: Drop users with fewer distinct items.
            min_item_count: Drop items with fewer distinct users.
            since: Drop rows before this date or number.
            until: Drop rows from this date or number on.
            label: The column whose "no", such as 0 or "dislike", drops a row. False drops none.
            event: The column that `event_weights` reads.
            event_weights: Each event's weight, such as {"view": 1, "buy": 5}. Others are dropped.
            weight_transform: "log" turns each merged weight w into log(1 + w).
        """
        columns = Columns(user, item, rating, event, weight, timestamp, label)
        filters = Filters(
            min_rating,
            min_user_count,
            min_item_count,
            since,
            until,
            event_weights,
            weight_transform,
        )
        return cls._of(read_pairs(frame_source(frame), columns, filters, timestamp_format, ordered))

    @classmethod
    def from_sparse(cls, matrix: Any, *, weighted: bool = False) -> Interactions:
        """Take the non-zero entries of a matrix, whose indices become the ids.

        Args:
            matrix: A SciPy sparse matrix of users by items.
            weighted: Whether the entries' values become the pairs' weights.
        """
        if not hasattr(matrix, "tocoo") or matrix.ndim != 2:
            raise ValueError(f"expected a 2-D SciPy sparse matrix, not {type(matrix).__name__}")
        entries = matrix.tocoo()
        if not (entries.data >= 0).all():
            raise ValueError("the matrix has negative or NaN entries; keep only the interactions")
        present = entries.data != 0
        weights = entries.data[present] if weighted else None
        return cls(entries.row[present], entries.col[present], weights=weights)

    def select(self, keep: np.ndarray) -> Interactions:
        """Return some of the pairs, with their ids numbered afresh.

        Args:
            keep: A boolean for each pair.
        """
        keep = np.asarray(keep)
        if keep.dtype != bool or keep.shape != (len(self),) or not keep.any():
            raise ValueError(f"keep must be a mask of {len(self):,} booleans, not all false")
        return self._of(self._pairs.select(keep))

    def to_frame(self) -> pd.DataFrame:
        """Return the columns user and item, then weight and timestamp where present."""
        return self._table(slice(None), self.weights, self.timestamps).to_pandas()

    def write(self, path: str | os.PathLike[str], *, escape_formulas: bool = True) -> None:
        """Write a file that `read` restores: a row for each pair or, with timestamps, each event.

        Args:
            path: A name that ends in .csv, .tsv or .parquet, and optionally then in .gz.
            escape_formulas: Whether to put ' before text that a spreadsheet would run.
        """
        if self.timestamps is None:
            table = self._table(slice(None), self.weights, None)
        else:
            events = self._pairs.events()
            table = self._table(events.pair_rows, events.additive_weights(), events.timestamps)
            table = table.take(np.argsort(events.input_order))  # Ties in time keep their order.
        write_table(table, Path(path), escape_formulas)

    def _table(
        self, pairs: np.ndarray | slice, weights: np.ndarray | None, timestamps: np.ndarray | None
    ) -> pa.Table:
        columns = {
            "user": self.user_ids.to_arrow().take(self.user_rows[pairs]),
            "item": self.item_ids.to_arrow().take(self.item_rows[pairs]),
            "weight": weights,
            "timestamp": timestamps,
        }
        return pa.table({name: values for name, values in columns.items() if values is not None})

    @property
    def user_ids(self) -> Ids:
        """The users' ids, in the order of their rows."""
        return self._pairs.user_ids

    @property
    def item_ids(self) -> Ids:
        """The items' ids, in the order of their rows."""
        return self._pairs.item_ids

    @property
    def user_rows(self) -> np.ndarray:
        """Each pair's row in `user_ids`: int32, ascending."""
        return self._pairs.user_rows

    @property
    def item_rows(self) -> np.ndarray:
        """Each pair's row in `item_ids`: int32, ascending within a user."""
        return self._pairs.item_rows

    @property
    def weights(self) -> np.ndarray | None:
        """Each pair's weight as float32, or None if the data has none."""
        return self._pairs.weights

    @property
    def timestamps(self) -> np.ndarray | None:
        """Each pair's earliest time, if any: int64, float64, or datetime64 in UTC."""
        return self._pairs.timestamps

    @property
    def latest_timestamps(self) -> np.ndarray | None:
        """Each pair's latest time, which differs from `timestamps` where the pair recurs."""
        events = self._pairs.repeats
        if events is None or events.timestamps is None:
            return self.timestamps
        return events.per_pair(np.maximum, events.timestamps)

    @property
    def num_users(self) -> int:
        """The number of distinct users."""
        return len(self.user_ids)

    @property
    def num_items(self) -> int:
        """The number of distinct items."""
        return len(self.item_ids)

    def __len__(self) -> int:
        return len(self._pairs)

    def __repr__(self) -> str:
        sizes = ((self.num_users, "user"), (self.num_items, "item"), (len(self), "pair"))
        return f"Interactions({', '.join(counted(*size) for size in sizes)})"


def pairs_of(data: Interactions) -> Pairs:
    return data._pairs


def select_events(data: Interactions, keep: np.ndarray) -> Interactions:
    return Interactions._of(data._pairs.select_events(keep))


def of_pairs(pairs: Pairs) -> Interactions:
    return Interactions._of(pairs)


def as_interactions(data: Any) -> Interactions:
    """Take `Interactions` as they are, and read a path or a frame with no options."""
    places = data if isinstance(data, list | tuple) and data else [data]
    if all(isinstance(place, str | os.PathLike) for place in places):
        return Interactions.read(data)
    if hasattr(data, "columns"):
        return Interactions.from_frame(data)
    check_is_interactions(data)
    return data


def check_is_interactions(data: object) -> None:
    if not isinstance(data, Interactions):
        raise TypeError(
            f"expected Interactions, not {type(data).__name__}; "
            "make them with Interactions.read, .from_frame or .from_sparse"
        )


def rows_of(data: Interactions, user_ids: Ids, item_ids: Ids) -> tuple[np.ndarray, np.ndarray]:
    """Each pair in another numbering, with -1 for an id that it lacks."""
    check_is_interactions(data)
    users, items = user_ids.find(data.user_ids), item_ids.find(data.item_ids)
    return users[data.user_rows], items[data.item_rows]
