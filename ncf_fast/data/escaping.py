"""Keep text as it is on its way through CSV and TSV.

A spreadsheet runs ``=1+1``, and our reader trims ``" a"`` and takes ``NULL`` among integers for an
empty cell. An apostrophe in front prevents each. Text that would pass for such an escape gets one
more, so that no two texts are written alike.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from .arrays import distinct_values, plain_integers

# What programs write for a missing value. The words could also be names.
MISSING_MARKS = ["\\N", "<NA>", "#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"]
MISSING_WORDS = ["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "undefined", "-", "?"]

_MISSING = "|".join(map(re.escape, MISSING_MARKS + MISSING_WORDS))
_SPACE = r"\s\p{Z}\v\x1c-\x1f\x85"
_NEEDS_ESCAPE = rf"^'*[=+\-@{_SPACE}]|[{_SPACE}]$"
_ESCAPED = rf"^'+([=+\-@{_SPACE}]|({_MISSING})$)|(?s:^'.*[{_SPACE}]$)"


def escape(column: pa.ChunkedArray) -> pa.Array:
    """The cells to write for a column of text."""
    texts, places = distinct_values(column)
    needs_escape = pc.match_substring_regex(texts, f"{_NEEDS_ESCAPE}|{_ESCAPED}")
    needs_escape = pc.or_(needs_escape, _spells_missing(texts, fewest_integers=0))
    cells = pc.if_else(needs_escape, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
    return cells.take(pa.array(places, mask=places < 0))


def ids_of_cells(cells: pa.Array) -> pa.Array:
    """The id that each of a column's distinct cells stands for, or null."""
    if not _is_escaped(cells):
        cells = without_padding(cells)
    cells = pc.if_else(_spells_missing(cells, fewest_integers=1), None, cells)
    if not _is_escaped(cells):
        return cells
    is_escape = pc.match_substring_regex(cells, _ESCAPED)
    return pc.if_else(is_escape, pc.utf8_slice_codeunits(cells, 1), cells)


def without_padding(texts: pa.Array) -> pa.Array:
    """Strip the space around values, and the quotes that the parser missed behind a space."""
    stripped = pc.utf8_trim_whitespace(texts)
    if stripped.equals(texts):
        return texts
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r'^ +"(.*)" *$', r"\1"))


def _is_escaped(cells: pa.Array) -> bool:
    """One bare formula shows that a column's writer did not escape, and meant its apostrophes."""
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return False
    others = cells.filter(pc.invert(pc.match_substring_regex(cells, _ESCAPED)))
    return not pc.any(pc.match_substring_regex(others, _NEEDS_ESCAPE)).as_py()


def _spells_missing(texts: pa.Array, fewest_integers: int) -> pa.Array:
    is_mark = pc.is_in(texts, pa.array(MISSING_MARKS))
    is_word = pc.is_in(texts, pa.array(MISSING_WORDS))
    if not pc.any(is_word).as_py():
        return is_mark
    is_either = pc.or_(is_mark, is_word)
    others = texts.filter(pc.and_not(pc.not_equal(texts, ""), is_either))
    are_integers = len(others) >= fewest_integers and not plain_integers(others).null_count
    return is_either if are_integers else is_mark
