"""Tags that describe items or users, so that a model can place those it has never seen."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from json import JSONDecodeError
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..common.messages import counted, first_line, listed, logger, option, shown
from .arrays import TEXT
from .ids import Ids, number_ids
from .readers.columns import (
    USUAL_NAMES,
    Column,
    describe,
    header_words,
    log_columns,
    named_column,
    plain_name,
)
from .readers.formats import frame_source, open_source
from .readers.id_columns import check_ids, read_ids, warn_of_near_duplicates
from .readers.parts import Places
from .readers.source import Input
from .readers.text import TextOptions
from .tags import ONES, ZEROS, TagEntries, are_flags, check_are_shared, joined, read_tags, text_ids

TagColumns: TypeAlias = Sequence[str | int] | str | int | None

_ID_NAMES = {"id"} | USUAL_NAMES["item"] | USUAL_NAMES["user"]
_TAG_NAMES = {"tag", "tags", "genre", "genres", "category", "categories", "brand"}


class Features:
    """The tags of some items, or of some users. A tag is text, such as a genre or a brand.

    Args:
        ids: An id for each entry. An id with several tags repeats.
        values: A tag, or a list of tags, for each entry. None or "" leaves an id without one.
            Or a frame, or a matrix of 0 and 1, with a row for each entry.
        separator: What separates the tags within a text. None is "|".
        allow_distinct: Accept tags that hardly any two ids share, as those of new ids may be.
    """

    _label = ""  # of the only column of tags
    _zeros: tuple[tuple[str, np.ndarray], ...] = ()  # "column=0" and its ids, for columns of flags

    def __init__(
        self, ids: Any, values: Any, *, separator: str | None = None, allow_distinct: bool = False
    ) -> None:
        numbered, id_rows = number_ids(ids, "ids")
        if missing := int(np.count_nonzero(id_rows < 0)):
            raise ValueError(f"the id is missing in {counted(missing, 'row')}")
        if isinstance(values, Mapping) and not hasattr(values, "tocoo"):
            raise ValueError("for a mapping from ids to tags, pass its keys() and its values()")
        names, cells = [""], [values]
        if hasattr(values, "columns"):
            source = frame_source(values)
            names, cells = list(source.names), source.load(list(range(len(source.names))))
        self._hold(numbered, id_rows, names, cells, separator, allow_distinct)

    def _hold(
        self,
        ids: Ids,
        id_rows: np.ndarray,
        names: Sequence[Any],
        cells: list[Any],
        separator: str | None,
        allow_distinct: bool,
    ) -> None:
        if separator == "":
            raise ValueError("the separator cannot be empty")
        columns = [
            _column_tags(values, name, id_rows, separator, allow_distinct)
            for name, values in zip(names, cells, strict=True)
        ]
        if len(columns) == 1:
            tags, self._label = (
                columns[0],
                plain_name(names[0]) if isinstance(names[0], str) else "",
            )
        else:
            tags, self._zeros = _labelled(names, columns)
        if len(tags.id_rows) == 0 and not any(len(rows) for _, rows in self._zeros):
            raise ValueError("there are no tags")
        self._ids = ids
        self._tags = text_ids(tags.texts.to_pylist())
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

        With several columns of tags, each tag is spelled ``column=text``, and a column of 0 and 1
        is one tag, which has the column's name.

        Args:
            path: Where the table is, as for `Interactions.read`.
            id: The column of ids, by name or 0-based position. None looks for a usual name, or
                else takes the first.
            columns: The columns of tags. None is all the others.
            separator: What separates the tags within a cell. None is "|".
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
            id: The column of ids, by name or 0-based position, or "index" for an unnamed index.
                None looks for a usual name, or else takes a named index or the first column.
            columns: The columns of tags. None is all the others.
            separator: What separates the tags within a cell. None is "|".
            allow_distinct: Accept tags that hardly any two ids share, as those of new ids may be.
        """
        levels = 0
        if isinstance(frame, pd.DataFrame) and not set(frame.index.names) & set(frame.columns):
            # Unnamed integers may be the row numbers that a filter left.
            unnamed = (
                "index" if id == "index" or frame.index.dtype.kind != "i" else "__index_level_0__"
            )
            names = [name or unnamed for name in frame.index.names]
            index = frame.index.to_frame().set_axis(names, axis=1)
            if any(frame.index.names) or not frame.index.equals(pd.RangeIndex(len(frame))):
                frame, levels = pd.concat([frame, index], axis=1), len(names)
        return cls._from_source(frame_source(frame), id, columns, separator, allow_distinct, levels)

    @classmethod
    def _from_source(
        cls,
        source: Input,
        id: Column,
        columns: TagColumns,
        separator: str | None,
        allow_distinct: bool,
        index_levels: int = 0,
    ) -> Features:
        id_at, tags_at = _choose_columns(source, id, columns, index_levels)
        id_cells, *tag_cells = source.load([id_at, *tags_at])
        ids, id_rows = read_ids(id_cells, "feature", source.is_padded)
        check_ids(ids, "feature")
        # Ids that repeat in a wide table may be the users who tagged, or a column of tags.
        is_sure = id is not None or plain_name(source.names[id_at]) in {"id", *USUAL_NAMES["item"]}
        if not is_sure and _is_wide(source) and len(ids) < 0.8 * np.sum(id_rows >= 0):
            raise _no_id_column(source)
        log_columns(source, [("id", id_at), *(("tags", at) for at in tags_at)])
        if missing := int(np.count_nonzero(id_rows < 0)):
            logger.warning("dropped %s of tags with no id", counted(missing, "row"))
        names = [source.names[at] if source.has_header else at for at in tags_at]
        features = cls.__new__(cls)
        features._hold(ids, id_rows, names, tag_cells, separator, allow_distinct)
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


def entries_for(features: Features, known: set[str]) -> TagEntries:
    """The tags for a model that has the `known` ones: an only column's are labelled too."""
    texts, label = features.tags.to_arrow(), features._label
    is_known = any(name.startswith(f"{label}=") for name in known)
    is_flag = are_flags(texts) and known.isdisjoint(texts.to_pylist())
    # Any other is one of the model's columns under another name.
    if label not in ("", "tag", "tags") and (is_known or is_flag or not known):
        texts = pc.utf8_replace_slice(texts, 0, 0, f"{label}=")
    # A few new ids may have only the codes 0 and 1 of a column that has more.
    codes = [_one_tag(name, id_rows) for name, id_rows in features._zeros if name in known]
    tags = TagEntries(texts, features.id_rows, features.tag_rows)
    return joined([tags, *codes]) if codes else tags


def _one_tag(text: str, id_rows: np.ndarray) -> TagEntries:
    return TagEntries(pa.array([text], TEXT), id_rows, np.zeros_like(id_rows))


def _labelled(
    names: Sequence[Any], columns: list[TagEntries]
) -> tuple[TagEntries, tuple[tuple[str, np.ndarray], ...]]:
    """The tags of several columns, and the zeros that were left out of them."""
    parts, zeros, labels = [], [], set()
    for name, tags in zip(names, columns, strict=True):
        label = plain_name(name)
        if are_flags(tags.texts) and label not in _TAG_NAMES:
            parts.append(_one_tag(str(name), tags.ids_with(ONES)))
            zeros += [(f"{label}={zero}", tags.ids_with([zero])) for zero in ZEROS]
        elif label in labels:
            raise ValueError(f"the columns of tags need names that differ, not {listed(names)}")
        else:
            labels.add(label)
            texts = pc.utf8_replace_slice(tags.texts, 0, 0, f"{label}=")
            parts.append(TagEntries(texts, tags.id_rows, tags.tag_rows))
    return joined(parts), tuple(zeros)


def _column_tags(
    values: Any, name: Any, id_rows: np.ndarray, separator: str | None, allow_distinct: bool
) -> TagEntries:
    what = "the values" if name == "" else f"the column {shown(name)}"
    if separator is None and str(name).endswith(":token_seq"):  # RecBole's
        separator = " "
    if isinstance(getattr(values, "dtype", None), pd.SparseDtype):
        values = values.to_numpy()
    try:
        tags = read_tags(values, id_rows, separator, what)
    except (pa.ArrowException, SyntaxError, JSONDecodeError) as error:
        raise ValueError(f"{what} must hold text or lists of text: {first_line(error)}") from None
    if not allow_distinct:
        check_are_shared(tags, what)
    warn_of_near_duplicates(tags.texts, "tags")
    return tags


def _as_list(columns: TagColumns) -> list[str | int]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str | int) else list(columns)


def _choose_columns(
    source: Input, id: Column, columns: TagColumns, index_levels: int
) -> tuple[int, list[int]]:
    """The last `index_levels` columns are a frame's index, which may be ids but is no tags."""
    tags_at = [named_column(source, "columns", name) for name in _as_list(columns)]
    width = len(source.names) - index_levels
    order = [at for at in (*range(width, len(source.names)), *range(width)) if at not in tags_at]
    names = {at: plain_name(source.names[at]) if source.has_header else str(at) for at in order}
    id_at = _usual_id_column(source, names) if id is None else named_column(source, "id", id)
    if columns is None:
        tags_at = [at for at in order if at < width and at != id_at and _is_named(names[at])]
        if names[id_at] not in USUAL_NAMES["user"]:  # Who gave a tag does not describe the item.
            tags_at = [at for at in tags_at if names[at] not in USUAL_NAMES["user"]] or tags_at
    if not tags_at or id_at in tags_at:
        raise ValueError(f"features need a column of ids and another of tags: {describe(source)}")
    return id_at, list(dict.fromkeys(tags_at))


def _is_named(name: str) -> bool:
    """pandas saves an index that has no name under these."""
    return not re.fullmatch(r"(unnamed\d+|indexlevel0)?", name)


def _is_wide(source: Input) -> bool:
    return sum(_is_named(plain_name(name)) for name in source.names) > 2


def _usual_id_column(source: Input, names: dict[int, str]) -> int:
    free = [at for at, name in names.items() if _is_named(name)]
    usual = [at for at in free if names[at] in _ID_NAMES]
    # After the first column, "artist" or "product" may as well be a tag.
    plain = [at for at in usual if at == free[0] or names[at].endswith(("id", "item", "user"))]
    if _is_wide(source) and plain and names[plain[0]] in USUAL_NAMES["user"]:
        plain = usual  # Beside a user, it may be the item that they tagged.
    kinds = {(names[at] in USUAL_NAMES["user"], names[at] == "id") for at in plain}
    if len(kinds) == 1 and (len(plain) == 1 or plain[0] == free[0]):
        return plain[0]
    unnamed = [at for at in names if at not in free and (at == 0 or names[at] == "indexlevel0")]
    if len(unnamed) == 1 and (not free or len(source.names) == 2):
        return unnamed[0]
    if free and not usual and not unnamed and names[free[0]] not in _TAG_NAMES:
        return free[0]
    raise _no_id_column(source)


def _no_id_column(source: Input) -> ValueError:
    return ValueError(
        f"cannot tell which column holds the ids: {describe(source)}; pass {option('id')}"
    )
