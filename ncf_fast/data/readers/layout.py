"""Work out a delimited file's delimiter and header from its first lines, or ask for them."""

import re
from collections import Counter
from dataclasses import dataclass

from ...common.messages import counted, listed, logger, option
from .columns import plain_name
from .dialect import CsvRow, Dialect
from .source import NoRowsError
from .text import TextOptions

_DELIMITERS = ("\t", "::", ";", ",", "|")
_SAMPLE_CHARACTERS = 1 << 20
_MOST_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_THROUGH_QUOTE = re.compile(r'(?:[^"]++|"")*+".*\n')
LAYOUT_ADVICE = (
    f"pass {option('delimiter')} if another mark separates the values, {option('skip_rows')} if a "
    f"title lies above them, or {option('format', 'adjacency')} if each line is a user and then "
    "only their items"
)


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    rows: list[CsvRow]  # The first rows, from the header on.
    header_line: str | None

    @property
    def first_row(self) -> list[str]:
        return self.rows[0].cells

    @property
    def lines_before_data(self) -> int:
        return self.rows[0].start if self.header_line is None else self.rows[0].end

    @property
    def sample(self) -> list[list[str]]:
        data = self.rows if self.header_line is None else self.rows[1:]
        return [row.cells for row in data if len(row.cells) == len(self.first_row)]


def find_layout(text: str, options: TextOptions, header_words: set[str]) -> Layout:
    """Lay out ``text``, the start of a file after its skipped rows."""
    sample = _first_lines(text, options.sample_lines)
    if not sample.strip():
        raise NoRowsError
    delimiter = options.delimiter or _find_delimiter(sample[:_SAMPLE_CHARACTERS], options.quoting)
    dialect = Dialect(delimiter, options.quoting)
    dialect.check_widths(sample)
    rows = dialect.rows(sample)
    if not rows:
        raise NoRowsError
    width = _usual_width(rows[1:] or rows)[0]
    rows = _with_aligned_header(rows, width)
    if options.header is not False and (titles := _count_title_rows(rows, width, header_words)):
        logger.warning("skipped %s above the header", counted(titles, "line"))
        rows = rows[titles:]
    first = rows[0]
    may_be_lists = dialect.delimiter == " " and options.delimiter is None
    if len(first.cells) < 2 and not may_be_lists:
        line = f"line {options.skip_rows + first.start + 1} has one column, {listed(first.cells)}"
        raise ValueError(f"{line}; {LAYOUT_ADVICE}")
    has_header = _is_header(rows, header_words) if options.header is None else options.header
    if may_be_lists and not has_header and len(first.cells) != 2:
        raise ValueError(
            f"the values are separated by spaces; pass {option('delimiter', ' ')} if they are a "
            f"table, or {option('format', 'adjacency')} if each line is a user and then only their "
            "items"
        )
    header_line = "\n".join(sample.split("\n")[first.start : first.end]) if has_header else None
    return Layout(dialect, rows, header_line)


def _first_lines(text: str, count: int) -> str:
    """Whole lines, and more of them if the last is inside a quoted cell."""
    end = 0
    for _ in range(count):
        if end < _SAMPLE_CHARACTERS:
            end = text.find("\n", end) + 1 or end
    if text.count('"', 0, end) % 2 and (closed := _THROUGH_QUOTE.match(text, end)):
        end = closed.end()
    return text[:end]


def _usual_width(rows: list[CsvRow]) -> tuple[int, float]:
    """The commonest width of two or more, and the share of rows that have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not widths:
        return 1, 0.0
    width, count = widths.most_common(1)[0]
    return width, count / len(rows)


def _find_delimiter(sample: str, quoting: bool | None) -> str:
    shares = {
        mark: _usual_width(Dialect(mark, quoting).rows(sample))[1] if mark in sample else 0.0
        for mark in _DELIMITERS
    }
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


def _with_aligned_header(rows: list[CsvRow], width: int) -> list[CsvRow]:
    """Fit the header to the rows below, where only it or only they end with a delimiter."""
    first = next((at for at, row in enumerate(rows) if len(row.cells) == width), 0)
    header, below = rows[first - 1], [row for row in rows if len(row.cells) == width]
    extra = header.cells[width:] or [
        cell for row in below for cell in row.cells[len(header.cells) :]
    ]
    if not first or any(extra) or len(header.cells) < 2:
        return rows
    cells = (header.cells + [""] * width)[:width]
    return [*rows[: first - 1], header._replace(cells=cells), *rows[first:]]


def _count_words(row: CsvRow, header_words: set[str]) -> int:
    return len({plain_name(cell) for cell in row.cells} & header_words)


def _count_title_rows(rows: list[CsvRow], width: int, header_words: set[str]) -> int:
    """Count the rows above a header that is beyond doubt, and none if there is no such header."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if len(row.cells) == width and _count_words(row, header_words) >= 2:
            return index
    return 0


def _is_header(rows: list[CsvRow], header_words: set[str]) -> bool:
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
