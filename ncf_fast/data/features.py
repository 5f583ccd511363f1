"""Tags that describe items or users, so that a model can place those it has never seen."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ..common.messages import counted, first_line, listed, logger, option, shown
from .ids import Ids, number_ids
from .readers.columns import (
    USUAL_NAMES,
    Column,
    describe,
    header_words,
    named_column,
    plain_name,
    say_what_was_read,
)
from .readers.formats import frame_source, open_source
from .readers.id_columns import check_ids, read_ids
from .readers.parts import Places
from .readers.source import Source
from .readers.text import TextOptions
from .tags import Tags, check_are_shared, joined, read_tags

TagColumns: TypeAlias = Sequence[str | int] | str | int | None

_ID_NAMES = {"id"} | USUAL_NAMES["item"] | USUAL_NAMES["user"]
_TAG_NAMES = {"tag", "tags", "genre", "genres", "category", "categories", "brand"}


class Features:
    """The tags of some items, or of some users. A tag is text, such as a genre or a brand.

    Args:
        ids: An id for each entry. An id with several tags repeats.
        values: A tag, or a list of tags, for each entry. None or "" leaves an id without one.
        allow_distinct: Accept tags that hardly any two ids share, as those of new ids may be.
    """

    def __init__(self, ids: Any, values: Any, *, allow_distinct: bool = False) -> None:
        numbered, id_rows = number_ids(ids, "ids")
        if missing := int(np.count_nonzero(id_rows < 0)):
            raise ValueError(f"the id is missing in {counted(missing, 'row')}")
        self._hold(numbered, _column_tags(values, "the values", id_rows, None, allow_distinct))

    def _hold(self, ids: Ids, tags: Tags) -> None:
        if len(tags.id_rows) == 0:
            raise ValueError("there are no tags")
        self._ids = ids
        self._tags = tags.as_ids()
        self._id_rows = tags.id_rows
        self._tag_rows = tags.tag_rows
        self._id_rows.flags.writeable = self._tag_rows.flags.writeable = False

    @classmethod
    def read(
        cls,
        path: Places,
        *,
        id: Column = None,
        columns: TagColumns = None,
        separator: str | None = None,
        allow_distinct: bool = False,
        format: str | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        encoding: str | None = None,
    ) -> Features:
        """Read a table with a row for each id and tag, or a row for each id.

        With several columns of tags, each tag is spelled ``column=text``.

        Args:
            path: Where the table is, as for `Interactions.read`.
            id: The column of ids, by name or 0-based position. None looks for a usual name, or
                else takes the first.
            columns: The columns of tags. None is all the others.
            separator: What separates the tags within a cell, such as "|".
            allow_distinct: Accept tags that hardly any two ids share, as those of new ids may be.
            format: "csv", "tsv", "jsonl", "parquet" or "adjacency". None goes by the file's name.
            delimiter: What separates the cells of a text file. None finds it in the first lines.
            header: Whether the first row holds names. None finds out.
            skip_rows: How many lines lie above the table.
            encoding: That of a text file. None is UTF-8.
        """
        text = TextOptions(delimiter, header, skip_rows or 0, encoding)
        words = header_words(id, *_as_list(columns), "id", *_TAG_NAMES)
        with open_source(path, format, text, words) as source:
            return cls._from_source(source, id, columns, separator, allow_distinct)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        id: Column = None,
        columns: TagColumns = None,
        separator: str | None = None,
        allow_distinct: bool = False,
    ) -> Features:
        """Take the tags of a table in memory, as `read` takes those of a file.

        Args:
            frame: A pandas or Polars DataFrame, or an Arrow table.
            id: The column of ids, by name or 0-based position. None looks for a usual name, or
                else takes the first.
            columns: The columns of tags. None is all the others.
            separator: What separates the tags within a cell, such as "|".
            allow_distinct: Accept tags that hardly any two ids share, as those of new ids may be.
        """
        return cls._from_source(frame_source(frame), id, columns, separator, allow_distinct)

    @classmethod
    def _from_source(
        cls,
        source: Source,
        id: Column,
        columns: TagColumns,
        separator: str | None,
        allow_distinct: bool,
    ) -> Features:
        if separator == "":
            raise ValueError("the separator cannot be empty")
        id_at, tags_at = _choose_columns(source, id, columns)
        id_cells, *tag_cells = source.load([id_at, *tags_at])
        ids, id_rows = read_ids(id_cells, "feature", source.is_padded)
        check_ids(ids, "feature")
        say_what_was_read(source, [("id", id_at), *(("tags", at) for at in tags_at)])
        if missing := int(np.count_nonzero(id_rows < 0)):
            logger.warning("dropped %s of tags with no id", counted(missing, "row"))
        names = [source.names[at] if source.has_header else at for at in tags_at]
        tags = [
            _column_tags(cells, f"the column {shown(name)}", id_rows, separator, allow_distinct)
            for name, cells in zip(names, tag_cells, strict=True)
        ]
        by_label = dict(zip(map(plain_name, names), tags, strict=True))
        if len(by_label) < len(tags):
            raise ValueError(f"the columns of tags need names that differ, not {listed(names)}")
        features = cls.__new__(cls)
        features._hold(ids, joined(by_label) if len(tags) > 1 else tags[0])
        return features

    @property
    def ids(self) -> Ids:
        """Every id in sorted order, with or without tags."""
        return self._ids

    @property
    def tags(self) -> Ids:
        """Every tag in sorted order, as text."""
        return self._tags

    @property
    def id_rows(self) -> np.ndarray:
        """Each distinct (id, tag)'s row in `ids`: int32, ascending."""
        return self._id_rows

    @property
    def tag_rows(self) -> np.ndarray:
        """Each distinct (id, tag)'s row in `tags`: int32, ascending within an id."""
        return self._tag_rows

    def __len__(self) -> int:
        return len(self._id_rows)

    def __repr__(self) -> str:
        sizes = ((len(self.ids), "id"), (len(self.tags), "tag"), (len(self), "pair"))
        return f"Features({', '.join(counted(*size) for size in sizes)})"


def _column_tags(
    values: Any, what: str, id_rows: np.ndarray, separator: str | None, allow_distinct: bool
) -> Tags:
    try:
        tags = read_tags(values, id_rows, separator)
    except pa.ArrowException as error:
        raise ValueError(f"{what} must hold text or lists of text: {first_line(error)}") from None
    if not allow_distinct:
        check_are_shared(tags, what)
    return tags


def _as_list(columns: TagColumns) -> list[str | int]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str | int) else list(columns)


def _choose_columns(source: Source, id: Column, columns: TagColumns) -> tuple[int, list[int]]:
    tags_at = [named_column(source, "columns", name) for name in _as_list(columns)]
    # pandas saves its row numbers in a column with no name.
    free = [
        at
        for at, name in enumerate(source.names)
        if at not in tags_at
        and not (source.has_header and re.fullmatch(r"(unnamed\d+|indexlevel0)?", plain_name(name)))
    ]
    id_at = _usual_id_column(source, free) if id is None else named_column(source, "id", id)
    if columns is None:
        tags_at = [at for at in free if at != id_at]
    if not tags_at or id_at in tags_at:
        raise ValueError(f"features need a column of ids and another of tags: {describe(source)}")
    return id_at, list(dict.fromkeys(tags_at))


def _usual_id_column(source: Source, free: list[int]) -> int:
    names = {at: plain_name(source.names[at]) for at in free if source.has_header}
    usual = [at for at, name in names.items() if name in _ID_NAMES]
    if free and (not usual or usual[0] == free[0]):
        return free[0]
    # After the first column, "artist" or "product" may as well be a tag.
    if len(usual) == 1 and names[usual[0]].endswith(("id", "item", "user")):
        return usual[0]
    raise ValueError(
        f"cannot tell which column holds the ids: {describe(source)}; pass {option('id')}"
    )
