"""Read CSV and its relatives as text columns."""

import csv
import io
import re
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from ncf_fast.data.layout import Layout, find_layout
from ncf_fast.data.messages import counted, first_line, logger, option
from ncf_fast.data.source import Source, TextOptions, text_blocks

# Split at commas or tabs, these would pass for tables with strange ids.
_LOOKALIKES = {"jsonl": r'\s*(\[\s*)?\{\s*"', "negatives": r"\s*\(\d+, ?\d+\)\s"}


def delimited_source(path: Path, options: TextOptions, header_words: set[str]) -> Source:
    _, start = next(text_blocks(path, options.encoding, options.skip_rows), (0, ""))
    for format_name, pattern in _LOOKALIKES.items():
        if options.delimiter is None and re.match(pattern, start):
            raise ValueError(f"this is not a table; pass {option('format', format_name)}")
    layout = find_layout(start, options, header_words)
    load = partial(_load, path, options.encoding, layout)
    return Source(layout.first_row, load, layout.header_line is not None, is_padded=True)


def _load(
    path: Path, encoding: str | None, layout: Layout, positions: list[int]
) -> list[pa.ChunkedArray]:
    chunks: list[list[pa.Array]] = [[] for _ in positions]
    repeated_headers = 0
    for line_number, block in text_blocks(path, encoding, layout.lines_before_data, quoted=True):
        if layout.header_line is not None and layout.header_line in block:  # Files joined by cat.
            header = f"(?m)^\ufeff?{re.escape(layout.header_line)}$"
            block, count = re.subn(header, "", block)
            repeated_headers += count
        table = _parse(layout.dialect.standardise(block), line_number, layout, positions)
        for column_chunks, column in zip(chunks, table.columns, strict=True):
            column_chunks.extend(column.chunks)
    if repeated_headers:
        logger.warning("dropped %s that repeated the header", counted(repeated_headers, "line"))
    return [pa.chunked_array(column_chunks, pa.string()) for column_chunks in chunks]


def _parse(block: str, line_number: int, layout: Layout, positions: list[int]) -> pa.Table:
    names = [str(position) for position in range(len(layout.first_row))]
    separator = layout.dialect.separator
    parse = partial(
        pyarrow.csv.read_csv,
        parse_options=pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(
            include_columns=[names[position] for position in positions],
            column_types=dict.fromkeys(names, pa.string()),
        ),
    )

    def parse_text(text: str) -> pa.Table:
        utf8 = text.encode()
        options = pyarrow.csv.ReadOptions(
            column_names=names, block_size=len(utf8) + 1, use_threads=False
        )
        return parse(pa.BufferReader(utf8), options)

    try:
        table = parse_text(block)
    except pa.ArrowInvalid:
        block = re.sub(rf"(?m)^[ \t\x1a{re.escape(separator)}]+$", "", block)  # Empty rows.
        _check_records(block, line_number, layout)
        try:
            return parse_text(block)
        except pa.ArrowInvalid as error:
            raise ValueError(f"cannot be read as a table: {first_line(error)}") from None
    if '"' in block and table.num_rows < block.count("\n"):
        _check_records(block, line_number, layout)  # An open quote may have swallowed rows.
    return table


def _check_records(block: str, first_line_number: int, layout: Layout) -> None:
    """Name the first line that has the wrong width, or a quote that is not properly closed."""
    reader = csv.reader(io.StringIO(block), delimiter=layout.dialect.separator, strict=True)
    width = len(layout.first_row)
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
            raise ValueError(f"{line} opens a quote that is not closed") from None
        if cells and len(cells) != width:
            raise ValueError(
                f"{line} has {counted(len(cells), 'column')}, but the first row has {width}; "
                f"mend the line, or pass {option('delimiter')}, {option('skip_rows')} or, "
                f"for lists of items, {option('format', 'adjacency')}"
            )
