"""Item titles from a side file, for display."""

from typing import Any

import numpy as np
import pyarrow as pa

from ..common.messages import counted, logger
from .arrays import as_text, to_arrow
from .ids import Ids
from .readers.columns import (
    Column,
    describe,
    header_words,
    named_column,
    plain_name,
    say_what_was_read,
    usual_columns,
)
from .readers.formats import open_source
from .readers.id_columns import check_ids, read_ids, without_padding
from .readers.parts import Places
from .readers.source import Source
from .readers.text import TextOptions


class Titles:
    """A title for each of some items.

    Args:
        item_ids: The items.
        titles: Their titles, in the same order.
    """

    def __init__(self, item_ids: Ids, titles: pa.ChunkedArray) -> None:
        self._item_ids = item_ids
        self._titles = titles

    def __len__(self) -> int:
        return len(self._item_ids)

    def of(self, item_ids: Any) -> np.ndarray:
        """Return each item's title, or "" where it has none.

        Args:
            item_ids: A sequence of item ids.
        """
        rows = self._item_ids.find(item_ids)
        return self._titles.take(pa.array(rows, mask=rows < 0)).fill_null("").to_numpy()


def read_titles(
    path: Places,
    *,
    item: Column = None,
    title: Column = None,
    delimiter: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> Titles:
    """Read a table of item ids and titles, such as ``movies.csv``, ``movies.dat`` or ``u.item``.

    Args:
        path: Where the table is, as for `Interactions.read`.
        item: The column of item ids, by name or 0-based position. None looks for a usual name.
        title: The column of titles, likewise.
        delimiter: What separates the values of a text file. None finds it in the first lines.
        header: Whether the first row holds names. None finds out.
        encoding: That of a text file. None is UTF-8.
    """
    options = TextOptions(delimiter, header, encoding=encoding)
    with open_source(path, None, options, header_words(item, title, "id")) as source:
        positions = [_choose(source, "item", item, 0), _choose(source, "title", title, 1)]
        if positions[0] == positions[1]:
            raise ValueError("the ids and the titles must be different columns")
        id_cells, title_cells = source.load(positions)
        ids, rows = read_ids(id_cells, "item", source.is_padded)
        check_ids(ids, "item")
        titles = as_text(to_arrow(title_cells, "titles"))
    say_what_was_read(source, [("item", positions[0]), ("title", positions[1])])
    numbers, firsts = np.unique(rows, return_index=True)
    if ignored := len(rows) - len(ids):
        logger.warning("ignored %s with a missing or repeated item id", counted(ignored, "title"))
    titles = titles.take(firsts[numbers >= 0])
    return Titles(ids, without_padding(titles) if source.is_padded else titles)


def _choose(source: Source, role: str, wanted: Column, fallback: int) -> int:
    if wanted is not None:
        return named_column(source, role, wanted)
    matches = usual_columns(source, role)
    if role == "item" and source.has_header and not matches:
        matches = [at for at, name in enumerate(source.names) if plain_name(name) == "id"]
    if len(matches) == 1:
        return matches[0]
    if not source.has_header or len(source.names) == 2:
        return fallback
    raise ValueError(
        f"cannot tell which column is the {role}: {describe(source)}; "
        f"name exactly one of them {role!r}, or pass {role}= to read_titles"
    )
