"""Read CSV and its relatives as text columns."""

import io
import re
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.csv

from ...common.messages import counted, logger, option
from .dialect import csv
from .layout import LAYOUT_ADVICE, Layout, find_layout
from .source import Input, Job
from .text import Text, occurrences

# Split at commas or tabs, these would pass for tables with strange ids.
_LOOKALIKES = {"jsonl": r'\s*(\[\s*)?\{\s*"', "negatives": r"\s*\(\d+, ?\d+\)\s"}
_NO_QUOTING = "if quotes are part of the values, pass quoting=False (--no-quoting)"


def delimited_source(text: Text, header_words: set[str]) -> Input:
    for format_name, pattern in _LOOKALIKES.items():
        if text.options.delimiter is None and re.match(pattern, text.start):
            raise ValueError(f"this is not a table; pass {option('format', format_name)}")
    layout = find_layout(text.start, text.options, header_words)
    has_header = layout.header_line is not None
    jobs = partial(_jobs, text, layout)
    sample = layout.sample
    return Input(
        layout.first_row, jobs, lambda at: [row[at] for row in sample], has_header, is_padded=True
    )


def _jobs(text: Text, layout: Layout, positions: list[int]) -> Iterator[Job]:
    blocks = text.blocks(layout.lines_before_data, quoted=layout.dialect.quoting is not False)
    if layout.header_line is not None:
        blocks = _without_repeats(layout.header_line, blocks)
    return (partial(_parse, layout, positions, *block) for block in blocks)


def _without_repeats(header: str, blocks: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Blank out the headers of files that were joined end to end."""
    repeats = 0
    for line_number, block in blocks:
        if header in block:
            block, count = re.subn(f"(?m)^\ufeff?{re.escape(header)}$", "", block)
            repeats += count
        yield line_number, block
    if repeats:
        logger.warning("dropped %s that repeated the header", counted(repeats, "line"))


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
    names = [str(position) for position in range(len(layout.first_row))]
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
    width, lines = len(layout.first_row), block.split("\n")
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
                f"mend the line, or {LAYOUT_ADVICE}"
            )


def _are_rows(lines: list[str], layout: Layout) -> bool:
    separator = layout.dialect.separator
    rows = [line for line in lines if line.count(separator) == len(layout.first_row) - 1]
    if len(rows) <= max(1, len(lines) / 2):
        return False
    # A few lines of prose may have as many commas by chance, but do not start with ids too.
    starts = {any(map(str.isdigit, row.partition(separator)[0])) for row in rows}
    return separator != "," or len(rows) > 3 or len(starts) == 1
