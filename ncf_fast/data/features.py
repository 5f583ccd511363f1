"""Tags that describe items or users, so that a model can place those it has never seen."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..common.messages import counted, first_line, listed, option, shown, warn_of
from .arrays import TEXT, as_text, as_words, distinct_values, to_arrow
from .escaping import MISSING_MARKS, MISSING_WORDS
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
from .readers.source import Input, Places, TextOptions

TagColumns: TypeAlias = Sequence[str | int] | str | int | None

_ID_NAMES = {"id"} | USUAL_NAMES["item"] | USUAL_NAMES["user"]
_TAG_NAMES = {"tag", "tags", "genre", "genres", "category", "categories", "brand"}

ONES = ("1", "true", "True", "TRUE")
_ZEROS = ("0", "false", "False", "FALSE")
# Fewer ids than this, such as a day's new items, may well share no tag.
_FEWEST_JUDGED = 50
_MOST_ALONE = 0.8
_MOST_FRACTIONS = 50  # Half stars and shoe sizes are tags already.
_FRACTION = r"^[-+$€£]?[0-9]*[.,][0-9]+$"
_PRINTED_LIST = r"(?s)^\s*(\[.*\]|\{.*\}|\(['\"].*\))\s*$"
_ELEMENT = re.compile(r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')|([^][,\s][^][,]*)""")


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
        self._set_tags(numbered, id_rows, names, cells, separator, allow_distinct)

    def _set_tags(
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
            (tags,), (name,) = columns, names
            self._label = plain_name(name) if isinstance(name, str) else ""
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
            may_be_ids = id == "index" or frame.index.dtype.kind != "i"
            unnamed = "index" if may_be_ids else "__index_level_0__"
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
        warn_of("dropped %s of tags with no id", np.count_nonzero(id_rows < 0), "row")
        names = [source.names[at] if source.has_header else at for at in tags_at]
        features = cls.__new__(cls)
        features._set_tags(ids, id_rows, names, tag_cells, separator, allow_distinct)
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
    is_flag = _are_flags(texts) and known.isdisjoint(texts.to_pylist())
    # Any other is one of the model's columns under another name.
    if label not in ("", "tag", "tags") and (is_known or is_flag or not known):
        texts = pc.utf8_replace_slice(texts, 0, 0, f"{label}=")
    # A few new ids may have only the codes 0 and 1 of a column that has more.
    codes = [_one_tag(name, id_rows) for name, id_rows in features._zeros if name in known]
    tags = TagEntries(texts, features.id_rows, features.tag_rows)
    return _joined([tags, *codes]) if codes else tags


def _one_tag(text: str, id_rows: np.ndarray) -> TagEntries:
    return TagEntries(pa.array([text], TEXT), id_rows, np.zeros_like(id_rows))


def _labelled(
    names: Sequence[Any], columns: list[TagEntries]
) -> tuple[TagEntries, tuple[tuple[str, np.ndarray], ...]]:
    """The tags of several columns, and the zeros that were left out of them."""
    parts, zeros, labels = [], [], set()
    for name, tags in zip(names, columns, strict=True):
        label = plain_name(name)
        if _are_flags(tags.texts) and label not in _TAG_NAMES:
            parts.append(_one_tag(str(name), tags.ids_with(ONES)))
            zeros += [(f"{label}={zero}", tags.ids_with([zero])) for zero in _ZEROS]
        elif label in labels:
            raise ValueError(f"the columns of tags need names that differ, not {listed(names)}")
        else:
            labels.add(label)
            texts = pc.utf8_replace_slice(tags.texts, 0, 0, f"{label}=")
            parts.append(TagEntries(texts, tags.id_rows, tags.tag_rows))
    return _joined(parts), tuple(zeros)


def _column_tags(
    values: Any, name: Any, id_rows: np.ndarray, separator: str | None, allow_distinct: bool
) -> TagEntries:
    what = "the values" if name == "" else f"the column {shown(name)}"
    if separator is None and str(name).endswith(":token_seq"):  # RecBole's
        separator = " "
    if isinstance(getattr(values, "dtype", None), pd.SparseDtype):
        values = values.to_numpy()
    try:
        tags = _read_tags(values, id_rows, separator, what)
    except (pa.ArrowException, SyntaxError, json.JSONDecodeError) as error:
        raise ValueError(f"{what} must hold text or lists of text: {first_line(error)}") from None
    if not allow_distinct:
        _check_are_shared(tags, what)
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


@dataclass(frozen=True)
class TagEntries:
    """Distinct texts, and an entry for each distinct pair of an id and one of them."""

    texts: pa.Array
    id_rows: np.ndarray
    tag_rows: np.ndarray

    @classmethod
    def of_entries(cls, spellings: pa.Array, id_rows: np.ndarray, places: np.ndarray) -> TagEntries:
        """Sort and merge entries, each an id's row and a place among ``spellings``."""
        texts = spellings.take(np.unique(places)).unique().sort()
        tag_rows = pc.index_in(spellings, texts).take(places).to_numpy()
        keys = np.unique(id_rows.astype(np.int64) * len(texts) + tag_rows)
        id_rows, tag_rows = np.divmod(keys, max(len(texts), 1))
        return cls(texts, id_rows.astype(np.int32), tag_rows.astype(np.int32))

    def ids_with(self, texts: Iterable[str]) -> np.ndarray:
        """The id's row in each entry that has one of these texts."""
        return self.id_rows[np.isin(self.texts.to_pylist(), list(texts))[self.tag_rows]]


def text_ids(texts: Iterable[str]) -> Ids:
    """Ids that stay text, even where all are digits."""
    encoded = [text.encode() for text in texts]
    utf8 = np.frombuffer(b"".join(encoded), np.uint8)
    return Ids.from_arrays({"offsets": np.cumsum([0, *map(len, encoded)]), "utf8": utf8})


def _are_flags(texts: pa.Array) -> bool:
    values = set(texts[:20].to_pylist()) - {"", *MISSING_MARKS, *MISSING_WORDS}
    return bool(values) and values <= {*ONES, *_ZEROS}


def _read_tags(values: Any, id_rows: np.ndarray, separator: str | None, what: str) -> TagEntries:
    """Read a matrix, or a column whose cells hold a tag, a list of tags, or joined tags."""
    if getattr(values, "ndim", 1) == 2:
        values = values if hasattr(values, "tocoo") else np.asarray(values)
        values = values if values.dtype.kind in "biuf" else list(values)
    is_matrix = getattr(values, "ndim", 1) == 2
    cells = values if is_matrix else to_arrow(values, "tags", lists=True)
    if (length := cells.shape[0] if is_matrix else len(cells)) != len(id_rows):
        raise ValueError(f"ids and values differ in length: {len(id_rows):,} and {length:,}")
    if is_matrix:
        return _matrix_tags(cells, id_rows)
    if not pa.types.is_nested(cells.type):
        cells = _split(as_text(cells), separator, what, len(np.unique(id_rows)) < len(id_rows))
    elif separator is not None:
        return _read_tags(*_flattened(cells, id_rows), separator, what)
    widths = pc.list_value_length(cells).unique().to_pylist()
    cells, entry_ids = _flattened(cells, id_rows)
    spellings, places = distinct_values(as_text(to_arrow(cells, "tags")))
    spellings = as_words(pa.chunked_array([spellings]))
    if len(widths) == 1 and len(places) > max(2, len(id_rows)) and _are_flags(spellings):
        is_set = np.append(np.isin(spellings.to_pylist(), ONES), False)  # a matrix, as lists
        return _matrix_tags(is_set[places].reshape(len(id_rows), -1), id_rows)
    is_tag = np.append(pc.binary_length(spellings).to_numpy() > 0, False)  # The last serves -1.
    keep = is_tag[places] & (entry_ids >= 0)
    return TagEntries.of_entries(spellings, entry_ids[keep], places[keep])


def _matrix_tags(matrix: Any, id_rows: np.ndarray) -> TagEntries:
    """Each column is a tag, named by its position."""
    # A sparse matrix may hold counts or TF-IDF. In a dense one, other numbers may as well be codes.
    is_sparse = hasattr(matrix, "tocoo")
    if not (matrix.tocoo().data >= 0 if is_sparse else np.isin(matrix, (0, 1))).all():
        raise ValueError(
            "a matrix of tags must hold 0 and 1; pass values > 0 for a tag in each such column, "
            "or values.tolist() if the numbers are tags themselves"
        )
    rows, columns = matrix.nonzero()
    keep = id_rows[rows] >= 0
    return TagEntries.of_entries(
        pa.array(columns).cast(TEXT), id_rows[rows[keep]], np.flatnonzero(keep)
    )


def _flattened(lists: pa.ChunkedArray, id_rows: np.ndarray) -> tuple[pa.ChunkedArray, np.ndarray]:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pc.list_flatten(lists), np.repeat(id_rows, lengths)


def _split(cells: pa.ChunkedArray, separator: str | None, what: str, is_long: bool) -> Any:
    """Each cell as a list. Only "|" separates unasked, as hardly any tag has one of its own."""
    texts, places = distinct_values(cells)
    is_list = pc.match_substring_regex(texts, _PRINTED_LIST)
    # Among plain words, "[unknown]" is one more.
    if is_list.true_count == 0 or is_list.true_count < len(texts) / 10:
        if separator is None:
            _check_are_single(texts.to_pylist(), what, is_long)
        return pc.split_pattern(cells, separator or "|")
    pairs = zip(texts.to_pylist(), is_list.to_pylist(), strict=True)
    lists = [_elements(text) if listed else text.split(separator or "|") for text, listed in pairs]
    return pa.array(lists, pa.large_list(TEXT)).take(pa.array(places, mask=places < 0))


def _elements(printed: str) -> list[str]:
    """Read a list as Python, NumPy, JSON, Spark or PostgreSQL prints it."""
    inside = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", printed.strip()[1:-1])
    if re.fullmatch(r"[\d\s.-]*", inside):
        return inside.split()
    elements = []
    for quoted, bare in _ELEMENT.findall(inside):
        if bare.startswith(("{", ":")):
            raise SyntaxError(f"{shown(printed)} holds records")
        if "\\" in quoted:
            elements.append((json.loads if quoted[0] == '"' else ast.literal_eval)(quoted))
        elif bare.strip() not in ("None", "nan", "null", "NULL"):
            elements.append(bare or quoted[1:-1])
    return elements


def _joined(columns: list[TagEntries]) -> TagEntries:
    starts = np.cumsum([0, *(len(tags.texts) for tags in columns)])
    places = [tags.tag_rows + start for tags, start in zip(columns, starts, strict=False)]
    id_rows = np.concatenate([tags.id_rows for tags in columns])
    spellings = pa.concat_arrays([tags.texts for tags in columns])
    return TagEntries.of_entries(spellings, id_rows, np.concatenate(places))


def _check_are_single(texts: list[str], what: str, is_long: bool) -> None:
    """Refuse what may be several tags in one: "Folk, Jazz" looks just like "Paris, France".

    A long table, whose ids repeat, has less need to join them.
    """
    unsplit = [text.strip() for text in texts if "|" not in text]
    for mark in ",;" if is_long else ",;/ ":
        lists = [[part.strip() for part in text.split(mark)] for text in unsplit]
        firsts = {parts[0] for parts in lists}
        marked = [text for text in unsplit if mark in text]
        overlapping = sum(not firsts.isdisjoint(parts[1:]) for parts in lists)
        if mark in ",;":
            is_doubtful = len(marked) > len(texts) / 20 or (overlapping > 0 and not is_long)
        else:
            is_doubtful = overlapping > max(1, len(texts) / 4)
        if is_doubtful and len(marked) > len(texts) - len(unsplit):
            raise ValueError(
                f"in {what}, {shown(marked[0])} could be one tag or several; give "
                f'{option("separator")} as "{mark}" to split it, or as "|" to keep it whole, '
                f"or leave it out of {option('columns')}"
            )


def _check_are_shared(tags: TagEntries, what: str) -> None:
    """Refuse titles, prices and the like: a tag teaches only through the ids that share it."""
    tagged = len(np.unique(tags.id_rows))
    if tagged < _FEWEST_JUDGED:
        return
    is_shared = np.bincount(tags.tag_rows)[tags.tag_rows] > 1
    alone = tagged - len(np.unique(tags.id_rows[is_shared]))
    fractions = tags.texts.filter(pc.match_substring_regex(tags.texts, _FRACTION))
    if alone > _MOST_ALONE * tagged:
        cause = f"nearly all values are distinct, such as {shown(tags.texts[0].as_py())}"
    elif len(fractions) > max(_MOST_FRACTIONS, len(tags.texts) / 2):
        cause = f"there are {len(fractions):,} distinct numbers, such as {fractions[0].as_py()}"
    else:
        return
    raise ValueError(
        f"in {what}, {cause}, but a tag must be shared by ids; bucket numbers into a few ranges, "
        "split lists with a separator, or name the other columns. If a model knows these tags "
        "already, pass allow_distinct=True"
    )
