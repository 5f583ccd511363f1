"""Turn the columns of a table into tags, and refuse those that hold none."""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..common.messages import option, shown
from .arrays import TEXT, as_text, as_words, distinct_values, to_arrow
from .escaping import MISSING_MARKS, MISSING_WORDS
from .ids import Ids

ONES = ("1", "true", "True", "TRUE")
ZEROS = ("0", "false", "False", "FALSE")

# Fewer ids than this, such as a day's new items, may well share no tag.
_FEWEST_JUDGED = 50
_MOST_ALONE = 0.8
_MOST_FRACTIONS = 50  # Half stars and shoe sizes are tags already.
_FRACTION = r"^[-+$€£]?[0-9]*[.,][0-9]+$"
_PRINTED_LIST = r"(?s)^\s*(\[.*\]|\{.*\}|\(['\"].*\))\s*$"
_ELEMENT = re.compile(r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')|([^][,\s][^][,]*)""")


@dataclass(frozen=True)
class TagEntries:
    """Distinct texts, and an entry for each distinct pair of an id and one of them."""

    texts: pa.Array
    id_rows: np.ndarray
    tag_rows: np.ndarray

    @classmethod
    def of_entries(
        cls, spellings: pa.Array, id_rows: np.ndarray, places: np.ndarray
    ) -> "TagEntries":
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


def are_flags(texts: pa.Array) -> bool:
    values = set(texts[:20].to_pylist()) - {"", *MISSING_MARKS, *MISSING_WORDS}
    return bool(values) and values <= {*ONES, *ZEROS}


def read_tags(values: Any, id_rows: np.ndarray, separator: str | None, what: str) -> TagEntries:
    """Read a matrix, or a column whose cells hold a tag, a list of tags, or joined tags."""
    if getattr(values, "ndim", 1) == 2:
        values = values if hasattr(values, "tocoo") else np.asarray(values)
        if values.dtype.kind in "biuf":
            return _matrix_tags(values, id_rows)
        values = list(values)
    cells = to_arrow(values, "tags", lists=True)
    _check_length(len(cells), id_rows)
    if not pa.types.is_nested(cells.type):
        cells = _split(as_text(cells), separator, what, len(np.unique(id_rows)) < len(id_rows))
    elif separator is not None:
        return read_tags(*_flattened(cells, id_rows), separator, what)
    widths = pc.list_value_length(cells).unique().to_pylist()
    cells, entry_ids = _flattened(cells, id_rows)
    spellings, places = distinct_values(as_text(to_arrow(cells, "tags")))
    spellings = as_words(pa.chunked_array([spellings]))
    if len(widths) == 1 and len(places) > max(2, len(id_rows)) and are_flags(spellings):
        is_set = np.append(np.isin(spellings.to_pylist(), ONES), False)  # a matrix, as lists
        return _matrix_tags(is_set[places].reshape(len(id_rows), -1), id_rows)
    is_tag = np.append(pc.binary_length(spellings).to_numpy() > 0, False)  # The last serves -1.
    keep = is_tag[places] & (entry_ids >= 0)
    return TagEntries.of_entries(spellings, entry_ids[keep], places[keep])


def _check_length(length: int, id_rows: np.ndarray) -> None:
    if length != len(id_rows):
        raise ValueError(f"ids and values differ in length: {len(id_rows):,} and {length:,}")


def _matrix_tags(matrix: Any, id_rows: np.ndarray) -> TagEntries:
    """Each column is a tag, named by its position."""
    _check_length(matrix.shape[0], id_rows)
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


def joined(columns: list[TagEntries]) -> TagEntries:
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


def check_are_shared(tags: TagEntries, what: str) -> None:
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
