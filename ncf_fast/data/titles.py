"""Item titles from a side file, for display."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from ..common.messages import warn_of
from .arrays import as_text, to_arrow
from .escaping import without_padding
from .ids import Ids
from .readers.columns import (
    Column,
    describe,
    header_words,
    log_columns,
    named_column,
    plain_name,
    usual_columns,
)
from .readers.formats import open_source
from .readers.id_columns import check_ids, read_ids
from .readers.source import Input, Places, TextOptions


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
    item_ids: Any = None,
) -> Titles:
    """Read a table of item ids and titles, such as ``movies.csv``, ``movies.dat`` or ``u.item``.

    Args:
        path: Where the table is, as for `Interactions.read`.
        item: The column of item ids, by name or 0-based position. None looks for a usual name.
        title: The column of titles, likewise.
        delimiter: What separates the values of a text file. None finds it in the first lines.
        header: Whether the first row holds names. None finds out.
        encoding: That of a text file. None is UTF-8.
        item_ids: The items that need titles. Of several columns of ids, this picks the one that
            holds the most of them.
    """
    options = TextOptions(delimiter, header, encoding=encoding)
    with open_source(path, None, options, header_words(item, title, "id")) as source:
        title_at = _choose(source, "title", title, 1)
        candidates = _id_columns(source, title_at) if item is None and item_ids is not None else []
        candidates = candidates or [_choose(source, "item", item, 0)]
        if title_at in candidates:
            raise ValueError("the ids and the titles must be different columns")
        *id_cells, title_cells = source.load([*candidates, title_at])
        best = _best_match(source, candidates, id_cells, item_ids) if len(candidates) > 1 else 0
        ids, rows = read_ids(id_cells[best], "item", source.is_padded)
        check_ids(ids, "item")
        titles = as_text(to_arrow(title_cells, "titles"))
    log_columns(source, [("item", candidates[best]), ("title", title_at)])
    numbers, firsts = np.unique(rows, return_index=True)
    warn_of("ignored %s with a missing or repeated item id", len(rows) - len(ids), "title")
    titles = titles.take(firsts[numbers >= 0])
    return Titles(ids, without_padding(titles) if source.is_padded else titles)


def _id_columns(source: Input, title_at: int) -> list[int]:
    names = map(plain_name, source.names if source.has_header else ())
    like_ids = {at for at, name in enumerate(names) if re.search(r"(id|isbn\d+)$", name)}
    return sorted(like_ids.union(usual_columns(source, "item")) - {title_at})


def _best_match(source: Input, positions: list[int], columns: list[Any], item_ids: Any) -> int:
    """Which of these columns holds the most of the items. A usual name settles a tie."""
    found = [read_ids(cells, "item", source.is_padded)[0].find(item_ids) for cells in columns]
    usual = usual_columns(source, "item")
    merits = [(np.sum(rows >= 0), at in usual) for rows, at in zip(found, positions, strict=True)]
    if merits.count(max(merits)) > 1:
        raise ValueError(
            f"no one column holds the most of the items' ids: {describe(source)}; "
            "keep only the right column of ids"
        )
    return merits.index(max(merits))


def _choose(source: Input, role: str, wanted: Column, fallback: int) -> int:
    if wanted is not None:
        return named_column(source, role, wanted)
    matches = usual_columns(source, role)
    if role == "item" and source.has_header and not matches:
        matches = [at for at, name in enumerate(source.names) if plain_name(name) == "id"]
    matches = [at for at in matches if plain_name(source.names[at]) == role] or matches
    if len(matches) == 1:
        return matches[0]
    if not source.has_header or len(source.names) == 2:
        return fallback
    raise ValueError(
        f"cannot tell which column is the {role}: {describe(source)}; "
        f"name exactly one of them {role!r}, or in Python pass {role}="
    )
