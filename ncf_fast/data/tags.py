"""Turn the columns of a table into tags, and refuse those that hold none."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..common.messages import shown
from .arrays import as_text, as_words, distinct_values, to_arrow
from .ids import Ids

# Fewer ids than this, such as a day's new items, may well share no tag.
_FEWEST_JUDGED = 50
_MOST_ALONE = 0.8
_MOST_FRACTIONS = 50  # Half stars and shoe sizes are tags already.
_FRACTION = r"^[-+$€£]?[0-9]*[.,][0-9]+$"


@dataclass(frozen=True)
class Tags:
    """Distinct texts, and an entry for each distinct pair of an id and one of them."""

    texts: pa.Array
    id_rows: np.ndarray
    tag_rows: np.ndarray

    @classmethod
    def of_entries(cls, spellings: pa.Array, id_rows: np.ndarray, places: np.ndarray) -> "Tags":
        """Sort and merge entries, each an id's row and a place among ``spellings``."""
        texts = spellings.take(np.unique(places)).unique().sort()
        tag_rows = pc.index_in(spellings, texts).take(places).to_numpy()
        keys = np.unique(id_rows.astype(np.int64) * len(texts) + tag_rows)
        id_rows, tag_rows = np.divmod(keys, max(len(texts), 1))
        return cls(texts, id_rows.astype(np.int32), tag_rows.astype(np.int32))

    def as_ids(self) -> Ids:
        """The texts as ids that stay text, even where all are digits."""
        lengths = pc.binary_length(self.texts).to_numpy()
        utf8 = np.frombuffer("".join(self.texts.to_pylist()).encode(), np.uint8)
        return Ids.from_arrays({"offsets": np.append(0, np.cumsum(lengths)), "utf8": utf8})


def read_tags(values: Any, id_rows: np.ndarray, separator: str | None) -> Tags:
    """Read a column whose cells hold a tag, a list of tags, or tags joined by ``separator``."""
    cells = to_arrow(values, "tags", lists=True)
    if len(cells) != len(id_rows):
        raise ValueError(f"ids and values differ in length: {len(id_rows):,} and {len(cells):,}")
    if pa.types.is_nested(cells.type):
        cells, id_rows = _flattened(cells, id_rows)
    cells = as_text(to_arrow(cells, "tags"))
    if separator is not None:
        cells, id_rows = _flattened(pc.split_pattern(cells, separator), id_rows)
    spellings, places = distinct_values(cells)
    spellings = as_words(pa.chunked_array([spellings]))
    is_tag = np.append(pc.binary_length(spellings).to_numpy() > 0, False)  # The last serves -1.
    keep = is_tag[places] & (id_rows >= 0)
    return Tags.of_entries(spellings, id_rows[keep], places[keep])


def _flattened(lists: pa.ChunkedArray, id_rows: np.ndarray) -> tuple[pa.ChunkedArray, np.ndarray]:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pc.list_flatten(lists), np.repeat(id_rows, lengths)


def joined(tags_by_label: dict[str, Tags]) -> Tags:
    """Join the tags of several columns, each spelled ``label=text``."""
    spellings, places, start = [], [], 0
    for label, tags in tags_by_label.items():
        spellings.append(pc.utf8_replace_slice(tags.texts, 0, 0, f"{label}="))
        places.append(tags.tag_rows + start)
        start += len(tags.texts)
    id_rows = np.concatenate([tags.id_rows for tags in tags_by_label.values()])
    return Tags.of_entries(pa.concat_arrays(spellings), id_rows, np.concatenate(places))


def check_are_shared(tags: Tags, what: str) -> None:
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
