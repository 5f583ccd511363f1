"""Read CSV and its relatives as text columns, finding their delimiter and header."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec, module_from_spec
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...common.messages import counted, listed, logger, option, warn_of
from .columns import LISTS_ADVICE, plain_name
from .source import (
    SAMPLE_ROWS,
    Input,
    Job,
    NoRowsError,
    Text,
    check_width,
    occurrences,
)

_UNIT_SEPARATOR = "\x1f"
_DELIMITERS = ("\t", "::", ";", ",", "|")
_SAMPLE_CHARACTERS = 1 << 20
_MOST_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_THROUGH_QUOTE = re.compile(r'(?:[^"]++|"")*+".*\n')
_LAYOUT_ADVICE = (
    f"pass {option('delimiter')} if another mark separates the values, {option('skip_rows')} if a "
    f"title lies above them, or {LISTS_ADVICE}"
)
# Split at commas or tabs, these would pass for tables with strange ids.
_LOOKALIKES = {"jsonl": r'\s*(\[\s*)?\{\s*"', "negatives": r"\s*\(\d+, ?\d+\)\s"}
_NO_QUOTING = "if quotes are part of the values, pass quoting=False (--no-quoting)"


def _own_csv_module() -> Any:
    """The csv module refuses a cell over 128 KB. Lift that in a copy, not for the whole process."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


csv = _own_csv_module()


def _quoted(cell: re.Match[str]) -> str:
    return '{}"{}"'.format(cell[1], cell[2].replace('"', '""'))


class CsvRow(NamedTuple):
    start: int  # Lines before it.
    end: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool | None = None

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
        ends = rf"\x{ord(self.separator):02x}\n"
        if self.quoting is False:
            return re.sub(rf'(?<![^{ends}])()([^"{ends}]*+"[^{ends}]*)', _quoted, text)
        if "\\" in text and '\\"' in text:  # One character is far quicker to rule out.
            # MySQL writes a quote as \". In standard CSV that pair can only end a value.
            escape = re.compile(rf'\\"[^"{re.escape(self.separator)}]')
            lines = text.split("\n")
            text = "\n".join(x.replace('\\"', '""') if escape.search(x) else x for x in lines)
        # Protect an unquoted value such as `"Weird Al" Yankovic`, whose quotes are its own.
        pattern = rf'(^|[{ends}])("[^"{ends}]+" *[^" {ends}][^{ends}]*)'
        # Arrow's search is many times faster than Python's, and nearly always finds nothing.
        is_found = '"' in text and pc.match_substring_regex(pa.scalar(text), pattern).as_py()
        return re.sub(pattern, _quoted, text) if is_found else text

    def rows(self, text: str) -> list[CsvRow]:
        """Parse a sample, leaving out its empty rows."""
        lines = self.standardise(text).split("\n")
        reader = csv.reader((line + "\n" for line in lines), delimiter=self.separator)
        rows, start = [], 0
        for cells in islice(reader, SAMPLE_ROWS):
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(CsvRow(start, reader.line_num, cells))
            start = reader.line_num
        return rows

    def check_widths(self, text: str) -> None:
        """Refuse a row of too many columns before a parser has made an object of each."""
        lines = re.sub(r'"[^"]*"', "", text).split("\n")
        mark = self.delimiter if self.delimiter in text else self.separator
        check_width(1 + max(line.count(mark) for line in lines))


class Layout(NamedTuple):
    dialect: Dialect
    width: int
    lines_before_data: int
    header_line: str | None


def delimited_source(text: Text, header_words: set[str]) -> Input:
    options = text.options
    for format_name, pattern in _LOOKALIKES.items():
        if options.delimiter is None and re.match(pattern, text.start):
            raise ValueError(f"this is not a table; pass {option('format', format_name)}")
    sample = _first_lines(text.start, options.sample_lines)
    delimiter = options.delimiter or _find_delimiter(sample[:_SAMPLE_CHARACTERS], options.quoting)
    dialect = Dialect(delimiter, options.quoting)
    rows = _table_rows(sample, dialect, header_words if options.header is not False else set())
    first, width = rows[0], len(rows[0].cells)
    may_be_lists = delimiter == " " and options.delimiter is None
    if width < 2 and not may_be_lists:
        line = f"line {options.skip_rows + first.start + 1} has one column, {listed(first.cells)}"
        raise ValueError(f"{line}; {_LAYOUT_ADVICE}")
    has_header = _is_header(rows, header_words) if options.header is None else options.header
    if may_be_lists and not has_header and width != 2:
        raise ValueError(
            f"the values are separated by spaces; pass {option('delimiter', ' ')} if they are a "
            f"table, or {LISTS_ADVICE}"
        )
    header_line = "\n".join(sample.split("\n")[first.start : first.end]) if has_header else None
    layout = Layout(dialect, width, first.end if has_header else first.start, header_line)
    body = [row.cells for row in (rows[1:] if has_header else rows) if len(row.cells) == width]
    jobs = partial(_jobs, text, layout)
    return Input(first.cells, jobs, lambda at: [x[at] for x in body], has_header, is_padded=True)


def _table_rows(sample: str, dialect: Dialect, header_words: set[str]) -> list[CsvRow]:
    """The first rows, less the titles above a header that is beyond doubt."""
    dialect.check_widths(sample)
    if not (rows := dialect.rows(sample)):
        raise NoRowsError
    width = _usual_width(rows[1:] or rows)[0]
    rows = _with_aligned_header(rows, width)
    for titles, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if len(row.cells) == width and len(header_words & set(map(plain_name, row.cells))) >= 2:
            warn_of("skipped %s above the header", titles, "line")
            return rows[titles:]
    return rows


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
    width, count = max(widths.items(), key=lambda entry: entry[1], default=(1, 0))
    return width, count / max(len(rows), 1)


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
    shared = min(width, len(header.cells))
    if not first or shared < 2 or any(any(row.cells[shared:]) for row in (header, *below)):
        return rows
    cells = (header.cells + [""] * width)[:width]
    return [*rows[: first - 1], header._replace(cells=cells), *rows[first:]]


def _is_header(rows: list[CsvRow], header_words: set[str]) -> bool:
    first = rows[0].cells
    words = len(header_words & set(map(plain_name, first)))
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
    recurs = any(cell in column for cell, column in columns)
    if like_data and not is_counting and (not like_names or recurs):
        return False
    raise ValueError(
        f"cannot tell whether the first row, {listed(first)}, is a header; pass header=True "
        f"(--header) or header=False (--no-header), or {option('skip_rows')} if it is a title"
    )


def _is_like(cell: str, column: list[str]) -> bool:
    """Whether ``cell`` reads as one more of the column's values, not as its name."""
    if _NUMBER.fullmatch(cell) or cell in column:
        return True
    if not re.search(r"\d", cell):
        return False
    same_pattern = re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", value) for value in column}
    return same_pattern or (len(cell) >= 8 and {len(value) for value in column} == {len(cell)})


def _jobs(text: Text, layout: Layout, positions: list[int]) -> Iterator[Job]:
    header, repeats = layout.header_line, 0
    quoted = layout.dialect.quoting is not False
    for line_number, block in text.blocks(layout.lines_before_data, quoted=quoted):
        if header is not None and header in block:  # Files were joined end to end.
            block, count = re.subn(f"(?m)^\ufeff?{re.escape(header)}$", "", block)
            repeats += count
        yield partial(_parse, layout, positions, line_number, block)
    warn_of("dropped %s that repeated the header", repeats, "line")


def _parse(
    layout: Layout, positions: list[int], line_number: int, block: str
) -> list[pa.ChunkedArray]:
    block = layout.dialect.standardise(block)
    try:
        columns = _read_csv(block, layout, positions)
    except pa.ArrowInvalid:
        empty_row = rf"(?m)^[ \t\x1a{re.escape(layout.dialect.separator)}]+$"
        block = re.sub(empty_row, "", block)
        _check_records(block, line_number, layout)
        return _read_csv(block, layout, positions)
    quotes = occurrences('"', block)
    if quotes % 2 or (quotes and len(columns[0]) < occurrences("\n", block)):
        _check_records(block, line_number, layout)  # An open quote may have swallowed rows.
    return columns


def _read_csv(block: str, layout: Layout, positions: list[int]) -> list[pa.ChunkedArray]:
    utf8 = block.encode()
    names = [str(position) for position in range(layout.width)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(utf8),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(utf8) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=layout.dialect.separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            include_columns=[names[position] for position in positions],
            column_types=dict.fromkeys(names, pa.string()),
            check_utf8=False,
        ),
    ).columns


def _check_records(block: str, first_line_number: int, layout: Layout) -> None:
    """Name the first line that has the wrong width, or a quote that is not properly closed."""
    layout.dialect.check_widths(block)
    reader = csv.reader(io.StringIO(block), delimiter=layout.dialect.separator, strict=True)
    width, lines = layout.width, block.split("\n")
    while True:
        start = reader.line_num
        line = f"line {first_line_number + start:,}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num == start + 1 and "end of data" not in str(error):
                continue  # Within one line, a stray quote swallows no rows.
            raise ValueError(f"{line} opens a quote that is not closed; {_NO_QUOTING}") from None
        spanned = lines[start : reader.line_num]
        if len(spanned) > 1 and layout.dialect.quoting is None and _are_rows(spanned, layout):
            raise ValueError(
                f"{line} opens a quote that takes in {counted(len(spanned) - 1, 'more line')} "
                f"like rows; {_NO_QUOTING}, and if they are one cell, quoting=True (--quoting)"
            )
        if cells and len(cells) != width:
            raise ValueError(
                f"{line} has {counted(len(cells), 'column')}, but the first row has {width}; "
                f"mend the line, or {_LAYOUT_ADVICE}"
            )


def _are_rows(lines: list[str], layout: Layout) -> bool:
    separator = layout.dialect.separator
    rows = [line for line in lines if line.count(separator) == layout.width - 1]
    if len(rows) <= max(1, len(lines) / 2):
        return False
    # A few lines of prose may have as many commas by chance, but do not start with ids too.
    starts = {any(map(str.isdigit, row.partition(separator)[0])) for row in rows}
    return separator != "," or len(rows) > 3 or len(starts) == 1
