"""Work out a delimited file's delimiter and header from its first lines, or ask for them."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ...common.messages import counted, listed, logger, option
from .columns import plain_name
from .source import TextOptions

_DELIMITERS = ("\t", "::", ";", ",", "|")
_SAMPLE_LINES = 300
_MOST_TITLE_ROWS = 20
_UNIT_SEPARATOR = "\x1f"
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


class Row(NamedTuple):
    start: int  # Lines before it.
    end: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    delimiter: str

    @property
    def separator(self) -> str:
        """The one ASCII character that stands for the delimiter, as parsers take no more."""
        is_simple = len(self.delimiter) == 1 and self.delimiter.isascii()
        return self.delimiter if is_simple else _UNIT_SEPARATOR

    def standardise(self, text: str) -> str:
        """Rewrite lines as standard CSV, keeping their numbering."""
        if self.delimiter == " ":
            text = re.sub(r'("[^"\n]*")|^ +| +$|( ) +', r"\1\2", text, flags=re.MULTILINE)
        elif self.separator != self.delimiter:
            text = text.replace(self.delimiter, self.separator)
        if "\\" in text and '\\"' in text:  # One character is far quicker to rule out.
            # MySQL writes a quote as \". In standard CSV that pair can only end a value.
            escape = re.compile(rf'\\"[^"{re.escape(self.separator)}]')
            lines = text.split("\n")
            text = "\n".join(x.replace('\\"', '""') if escape.search(x) else x for x in lines)
        return self._quote_literal_quotes(text) if '"' in text else text

    def _quote_literal_quotes(self, text: str) -> str:
        """Protect an unquoted value such as ``"Weird Al" Yankovic``, whose quotes are its own."""
        ends = rf"\x{ord(self.separator):02x}\n"
        pattern = rf'(^|[{ends}])("[^"{ends}]+" *[^" {ends}][^{ends}]*)'
        # Arrow's search is many times faster than Python's, and nearly always finds nothing.
        if not pc.match_substring_regex(pa.scalar(text), pattern).as_py():
            return text
        return re.sub(pattern, lambda m: '{}"{}"'.format(m[1], m[2].replace('"', '""')), text)

    def rows(self, text: str) -> list[Row]:
        """Parse a sample, leaving out its empty rows."""
        lines = self.standardise(text).split("\n")
        reader = csv.reader((line + "\n" for line in lines), delimiter=self.separator)
        rows, start = [], 0
        with suppress(csv.Error):  # An oversized value only ends the sample.
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    rows.append(Row(start, reader.line_num, [cell.strip() for cell in cells]))
                start = reader.line_num
        return rows


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    first_row: list[str]
    header_line: str | None
    lines_before_data: int


def find_layout(text: str, options: TextOptions, header_words: set[str]) -> Layout:
    """Lay out ``text``, the start of a file after its skipped rows."""
    lines = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    sample = "\n".join(lines)
    dialect = Dialect(options.delimiter or _find_delimiter(sample))
    rows = dialect.rows(sample)
    if not rows:
        raise ValueError("there are no interactions")
    width = _usual_width(rows)[0]
    if options.header is not False and (titles := _count_title_rows(rows, width, header_words)):
        logger.warning("skipped %s above the header", counted(titles, "line"))
        rows = rows[titles:]
    first = rows[0]
    may_be_lists = dialect.delimiter == " " and options.delimiter is None
    if len(first.cells) < 2 and not may_be_lists:
        raise ValueError(
            f"line {options.skip_rows + first.start + 1} has one column, {listed(first.cells)}; "
            f"pass {option('skip_rows')} if it is a title, or else {option('delimiter')}"
        )
    has_header = _is_header(rows, header_words) if options.header is None else options.header
    if may_be_lists and not has_header and len(first.cells) != 2:
        raise ValueError(
            "lines of space-separated values may be lists of items or a table; pass "
            f"{option('format', 'adjacency')} for lists, or delimiter=' ' (--delimiter ' ')"
        )
    if has_header:
        header_line = "\n".join(lines[first.start : first.end])
        return Layout(dialect, first.cells, header_line, options.skip_rows + first.end)
    return Layout(dialect, first.cells, None, options.skip_rows + first.start)


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The commonest width of two or more, and the share of rows that have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not widths:
        return 1, 0.0
    width, count = widths.most_common(1)[0]
    return width, count / len(rows)


def _find_delimiter(sample: str) -> str:
    shares = {mark: _usual_width(Dialect(mark).rows(sample))[1] for mark in _DELIMITERS}
    best = max(shares.values())
    if best < 0.5 and _usual_width(Dialect(" ").rows(sample))[1] > best:
        return " "
    tied = [mark for mark, share in shares.items() if share == best]
    if len(tied) > 1 and "," in tied and not re.search(r"\D,|,\D", sample):
        tied.remove(",")  # Decimal commas.
    if len(tied) > 1 and tied[0] not in ("\t", "::"):
        raise ValueError(
            f"the delimiter could be any of {listed(tied)}; pass {option('delimiter')}"
        )
    return tied[0]


def _count_words(row: Row, header_words: set[str]) -> int:
    return len({plain_name(cell) for cell in row.cells} & header_words)


def _count_title_rows(rows: list[Row], width: int, header_words: set[str]) -> int:
    """Count the rows above a header that is beyond doubt, and none if there is no such header."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if len(row.cells) == width and _count_words(row, header_words) >= 2:
            return index
    return 0


def _is_header(rows: list[Row], header_words: set[str]) -> bool:
    first = rows[0].cells
    words = _count_words(rows[0], header_words)
    if words >= 2:
        return True
    below = [row.cells for row in rows[1:] if len(row.cells) == len(first)]
    columns = [
        (cell, [row[at] for row in below if row[at]]) for at, cell in enumerate(first) if cell
    ]
    like_data = any(_is_like(cell, column) for cell, column in columns)
    like_names = words > 0 or any(
        column and not _NUMBER.fullmatch(cell) and all(map(_NUMBER.fullmatch, column))
        for cell, column in columns
    )
    # pandas heads unnamed columns 0, 1, 2.
    is_counting = len(first) > 2 and all(cell == str(at) for at, (cell, _) in enumerate(columns))
    if like_names and not like_data:
        if not words:
            logger.warning("took the first row, %s, for a header", listed(first))
        return True
    if like_data and not is_counting and (not like_names or _recurs(columns)):
        return False
    raise ValueError(
        f"cannot tell whether the first row, {listed(first)}, is a header; pass header=True "
        f"(--header) or header=False (--no-header), or {option('skip_rows')} if it is a title"
    )


def _recurs(columns: list[tuple[str, list[str]]]) -> bool:
    return any(cell in column for cell, column in columns)


def _is_like(cell: str, column: list[str]) -> bool:
    """Whether ``cell`` reads as one more of the column's values, not as its name."""
    if _NUMBER.fullmatch(cell) or cell in column:
        return True
    if not re.search(r"\d", cell):
        return False
    same_pattern = re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", value) for value in column}
    return same_pattern or (len(cell) >= 8 and {len(value) for value in column} == {len(cell)})
