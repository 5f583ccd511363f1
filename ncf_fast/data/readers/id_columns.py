"""Number a column of ids, minding the marks that people and other programs leave in one."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.messages import counted, listed, logger, shown
from ..arrays import distinct_values, id_column, is_text, plain_integers
from ..escaping import MISSING_WORDS, ids_of_cells
from ..ids import Ids, number_distinct, number_ids

_ROUNDED_NUMBER = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"
_THOUSANDS = r"^[1-9][0-9]{0,2}([,.'\p{Zs}][0-9]{3})+$"
_SAMPLE = 200
_LONGEST_JUDGED = 10_000  # The start and the end of a cell show whether it is a list.
_MOST_BYTES_BY_HAND = 10**6  # More text than this comes from a program, which spells it one way.


def read_ids(values: Any, kind: str, is_padded: bool) -> tuple[Ids, np.ndarray]:
    """Return the distinct ids, and each cell's row among them, or -1 where it is empty."""
    column = id_column(values, f"{kind} ids")
    if not is_text(column):
        del values  # Free the text, and then the pieces, before numbering makes its own arrays.
        column = column.combine_chunks()
        pa.default_memory_pool().release_unused()
        return number_ids(column, f"{kind} ids")
    spellings, places = distinct_values(column)
    if is_padded and not (meant := ids_of_cells(spellings)).equals(spellings):
        if merged := len(meant) - meant.null_count - pc.count_distinct(meant).as_py():
            twins = counted(merged, f"{kind} id")
            logger.warning("merged %s that differed from another only by spaces around it", twins)
        spellings = meant
    return number_distinct(spellings, places)


def check_ids(ids: Ids, kind: str) -> None:
    """Refuse text that cannot be ids, and speak up about text that may not be meant as one."""
    if ids.are_integers:
        return
    texts = ids.to_arrow()
    sample = texts.take(np.arange(0, len(texts), len(texts) // _SAMPLE + 1))
    if _look_like_lists([text[:-1][:_LONGEST_JUDGED] + text[-1] for text in sample.to_pylist()]):
        raise ValueError(
            f"the {kind} column holds lists, such as {shown(max(sample.to_pylist(), key=len))}, "
            f"but each row must have one {kind}"
        )
    odd = texts.filter(pc.is_in(texts, pa.array(MISSING_WORDS)))
    if pc.mean(pc.match_substring_regex(sample, r"^-?[0-9]")).as_py() >= 0.5 or len(texts) < 10:
        others = texts.filter(plain_integers(texts).is_null())
        rounded = others.filter(pc.match_substring_regex(others, _ROUNDED_NUMBER))
        if len(rounded) and len(rounded) + len(odd) == len(others):
            raise ValueError(
                f"the {kind} id {shown(rounded[0].as_py())} is a rounded number, "
                "so distinct ids may have merged; export the column as text"
            )
        if len(others) <= min(len(texts) / 2, 2 + len(texts) / 100):
            odd = others  # Such as a row of units, or a total, among integers.
    if len(odd):
        logger.warning(
            "%s among the %s ids counts as an id; if it is none, leave the cell empty",
            listed(odd.to_pylist()),
            kind,
        )
    marked = sample.filter(pc.match_substring_regex(sample, _THOUSANDS))
    if len(marked) > len(sample) / 2:
        logger.warning("%s ids such as %s are kept as text", kind, shown(marked[0].as_py()))
    warn_of_near_duplicates(texts, f"{kind} ids")


def warn_of_near_duplicates(texts: pa.Array, what: str) -> None:
    """Only the user knows whether "Tea" and "tea" are one thing."""
    if texts.nbytes > _MOST_BYTES_BY_HAND:
        return
    plain = pc.utf8_lower(pc.utf8_trim(pc.utf8_normalize(texts, "NFKD"), ". \t"))
    folded, places = distinct_values(pa.chunked_array([plain]))
    if len(folded) < len(texts):
        alike = listed(texts.filter(places == np.bincount(places).argmax())[:2].to_pylist())
        logger.warning("%s that are spelled almost alike stay apart, such as %s", what, alike)


def _look_like_lists(values: list[str]) -> bool:
    """Whether cells hold several ids each, and not one name of several words."""
    lists = [re.split(r"[\s,;|]+", value) for value in values]
    if sum(len(words) > 1 for words in lists) < len(values) / 5:
        return False
    if all(re.fullmatch(r"\[.*\]", value) for value in values):
        return True
    if not all(re.search(r"\d", word) for words in lists for word in words):
        lists = [re.split(r" *[,;|] *", value) for value in values]
        firsts = {words[0] for words in lists}
        return _lengths_vary(lists) and any(firsts.intersection(words[1:]) for words in lists)
    if all(re.fullmatch(r"\d{1,3}([\s,]\d{3})*", value) for value in values):
        # These may be one number with its thousands marked.
        return _lengths_vary(lists) and all(len(words[0]) == 3 for words in lists)
    shape, *others = {re.sub(r"\d+", "0", word) for words in lists for word in words}
    return _lengths_vary(lists) or (not others and bool(re.search("[A-Za-z]", shape)))


def _lengths_vary(lists: list[list[str]]) -> bool:
    return max(Counter(map(len, lists)).values()) < 0.8 * len(lists)
