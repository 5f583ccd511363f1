"""Open a file or a data frame as a table."""

import gzip
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ...common.files import format_suffix, is_gzipped
from ...common.messages import counted, first_line, logger, option, shown
from .delimited import delimited_source
from .json_lines import json_lines_source
from .source import Source, TextOptions, text_blocks

FORMATS = ("csv", "tsv", "jsonl", "parquet", "adjacency", "negatives")

_FORMAT_BY_SUFFIX = {
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".negative": "negatives",
}
_CONTAINERS = {".xlsx", ".xls", ".ods", ".zip", ".tar", ".bz2", ".xz", ".zst"}
_USER_AND_TEST_ITEM = r"^\(([^,()]+), ?[^,()]+\)"


def open_source(
    path: Path, format: str | None, options: TextOptions, header_words: set[str]
) -> Source:
    suffix = format_suffix(path)
    if format is None and suffix in _CONTAINERS:
        raise ValueError(f"{suffix} files are not read; unpack it, or save it as CSV or Parquet")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError("a pipe cannot be read twice; save its content to a file")
    match format or _FORMAT_BY_SUFFIX.get(suffix, "csv"):
        case "csv" | "tsv":
            return delimited_source(path, options, header_words)
        case "jsonl":
            return json_lines_source(path, options)
        case "parquet":
            return _parquet_source(path)
        case "adjacency" | "negatives" as name:
            return Source(["user", "item"], partial(_load_lists, path, options, name))
    raise ValueError(f"{option('format')} must be one of {', '.join(FORMATS)}, not {format!r}")


def frame_source(frame: Any) -> Source:
    if isinstance(frame, pd.DataFrame):
        return Source(list(frame.columns), lambda wanted: [frame.iloc[:, at] for at in wanted])
    if isinstance(frame, pa.Table):
        return Source(frame.column_names, lambda wanted: frame.select(wanted).columns)
    if hasattr(frame, "to_series"):
        return Source(frame.columns, lambda wanted: [frame.to_series(at) for at in wanted])
    raise ValueError(
        f"expected a pandas or Polars DataFrame or an Arrow table, not {type(frame).__name__}"
    )


def _parquet_source(path: Path) -> Source:
    content = pa.BufferReader(gzip.decompress(path.read_bytes())) if is_gzipped(path) else path
    try:
        names = pyarrow.parquet.read_schema(content).names
    except pa.ArrowException as error:
        raise ValueError(f"not a whole Parquet file: {first_line(error)}") from None

    def load(positions: list[int]) -> list[pa.ChunkedArray]:
        with pyarrow.parquet.ParquetFile(content) as file:
            return file.read([names[position] for position in positions]).columns

    return Source(names, load)


def _load_lists(
    path: Path, options: TextOptions, format: str, positions: list[int]
) -> list[pa.ChunkedArray]:
    """Read lines of ``user item item ...``, or of ``(user,test item) item item ...``."""
    users, items, without_items = [], [], 0
    skip_rows = options.skip_rows + bool(options.header)
    for line_number, block in text_blocks(path, options.encoding, skip_rows):
        if options.delimiter is not None and format == "adjacency":
            lines = pc.utf8_trim(pa.array(block.split("\n")), options.delimiter + " \t")
        else:
            lines = pc.utf8_trim_whitespace(pa.array(block.split("\n")))
        if format == "negatives":
            lines = _without_test_items(lines, line_number)
        lines = lines.filter(pc.not_equal(lines, ""))
        if options.delimiter is None or options.delimiter.isspace():
            lists = pc.utf8_split_whitespace(lines)
        else:
            lists = pc.split_pattern(lines, options.delimiter)
        owners, listed = pc.list_element(lists, 0), pc.list_slice(lists, 1)
        users.append(owners.take(pc.list_parent_indices(listed)))
        items.append(listed.flatten())
        without_items += int(np.count_nonzero(pc.list_value_length(listed).to_numpy() == 0))
    if without_items:
        logger.warning("skipped %s with a user and no items", counted(without_items, "line"))
    columns = [pc.utf8_trim_whitespace(pa.chunked_array(c, pa.string())) for c in (users, items)]
    return [columns[position] for position in positions]


def _without_test_items(lines: pa.Array, first_line_number: int) -> pa.Array:
    is_valid = pc.or_(pc.match_substring_regex(lines, _USER_AND_TEST_ITEM), pc.equal(lines, ""))
    if (invalid := pc.index(is_valid, False).as_py()) >= 0:
        raise ValueError(
            f"line {first_line_number + invalid:,} does not start with (user,item): "
            f"{shown(lines[invalid].as_py())}; for plain lists pass {option('format', 'adjacency')}"
        )
    return pc.replace_substring_regex(lines, _USER_AND_TEST_ITEM, r"\1")
