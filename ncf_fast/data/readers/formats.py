"""Open files, streams or a data frame as one table."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ...common.limits import check_choice
from ...common.messages import counted, logger, option
from .columns import describe, plain_name
from .delimited import delimited_source
from .item_lists import LIST_FORMATS, lists_source
from .json_lines import json_lines_source
from .source import (
    SAMPLE_ROWS,
    Input,
    Job,
    NoRowsError,
    Part,
    Places,
    TextOptions,
    find_parts,
    naming_file,
    open_text,
    reporting_damage,
)

FORMATS = ("csv", "tsv", "jsonl", "parquet", *LIST_FORMATS)

_SUFFIXES = {"jsonl": ".json .jsonl .ndjson", "parquet": ".parquet .pq", "negatives": ".negative"}
_FORMAT_BY_SUFFIX = {suffix: name for name, text in _SUFFIXES.items() for suffix in text.split()}
_LATER_SAMPLE_LINES = 25
_CONTAINERS = {".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".7z", ".xz"}


@contextmanager
def open_source(
    places: Places, format: str | None, options: TextOptions, header_words: set[str]
) -> Iterator[Input]:
    """Open a table. A complaint from within the block starts with the table's name."""
    check_choice(option("format"), "csv" if format is None else format, FORMATS)
    parts = find_parts(places)
    if len(parts) == 1 and not parts[0].folder_columns:
        (part,) = parts
        with naming_file(part.name), _open_part(part, format, options, header_words) as source:
            yield replace(source, label=part.name)
        return
    label = counted(len(parts), "file")
    if isinstance(places, str | os.PathLike):
        label = f"{os.fspath(places)} ({label})"
    with naming_file(label), closing(_each_opened(parts, format, options, header_words)) as opened:
        if format == "counted":
            raise ValueError("counted lists number their users by line, so they must be one file")
        yield replace(joined(opened), label=label)


def frame_source(frame: Any) -> Input:
    if isinstance(frame, pd.DataFrame):
        names, column = list(frame.columns), lambda at: frame.iloc[:, at]
    elif isinstance(frame, pa.Table):
        names, column = frame.column_names, frame.column
    elif hasattr(frame, "to_series"):
        names, column = frame.columns, lambda at: frame.to_series(at).to_arrow()
    else:
        raise ValueError(
            f"expected a pandas or Polars DataFrame or an Arrow table, not {type(frame).__name__}"
        )

    def head(at: int) -> list[Any]:
        if isinstance(values := column(at), pd.Series):
            return [str(value) for value in values.iloc[:SAMPLE_ROWS].dropna()]
        return values[:SAMPLE_ROWS].to_pylist()

    return Input(names, lambda positions: [lambda: [column(at) for at in positions]], head)


@contextmanager
def _open_part(
    part: Part, format: str | None, options: TextOptions, header_words: set[str]
) -> Iterator[Input]:
    if format is None and part.suffix in _CONTAINERS:
        raise ValueError(
            f"{part.suffix} files are not read; unpack it, or save it as CSV or Parquet"
        )
    format = format or _FORMAT_BY_SUFFIX.get(part.suffix, "csv")
    if format == "parquet":
        yield _parquet_source(part)
        return
    with open_text(part, options) as text:
        if format in LIST_FORMATS:
            yield lists_source(text, format)
        elif format == "jsonl":
            yield json_lines_source(text)
        else:
            yield delimited_source(text, header_words)


def _parquet_source(part: Part) -> Input:
    content: Any = part.content
    with part.opened() as file, reporting_damage("Parquet"):
        # Parquet is read from its end, which only a plain file allows.
        if part.codec or not (isinstance(content, Path) and content.is_file()):
            content = pa.py_buffer(file.read())
        schema = pyarrow.parquet.read_schema(content)
    # pandas saves an index such as 1, 2, 3 only as its range.
    indices = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = {x["name"]: x for x in indices if isinstance(x, dict) and x["name"]}
    names = [*schema.names, *(name for name in ranges if name not in schema.names)]
    options = {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}
    opened = partial(pyarrow.parquet.ParquetFile, content, **options)

    def load(positions: list[int]) -> list[pa.ChunkedArray]:
        wanted = [names[at] for at in positions]
        with reporting_damage("Parquet"), opened() as file:
            table = file.read([name for name in wanted if name in schema.names])
        for name in set(wanted) - set(schema.names):
            bounds = (ranges[name][key] for key in ("start", "stop", "step"))
            table = table.append_column(name, [np.arange(*bounds)])
        return table.select(wanted).columns

    def head(at: int) -> list[Any]:
        with reporting_damage("Parquet"), opened() as file:
            batch = next(file.iter_batches(SAMPLE_ROWS, columns=[names[at]]), None)
        return batch[0].to_pylist() if batch else []

    return Input(names, lambda positions: [partial(load, positions)], head)


def _each_opened(
    parts: list[Part], format: str | None, options: TextOptions, header_words: set[str]
) -> Generator[tuple[Part, Input], None, None]:
    """Open one file at a time, rows_passing over the empty ones."""
    for part in parts:
        with naming_file(part.name):
            try:
                with _open_part(part, format, options, header_words) as source:
                    yield part, with_folder_columns(source, part)
            except NoRowsError:
                logger.warning("skipped %s, which is empty", part.name)
                continue
        if source.has_header:
            header_words = header_words | set(map(plain_name, source.names)) - {""}
        if source.has_header or any(name.isdecimal() for name in source.names):
            # Names or numbers show at once whether the next file starts alike.
            options = replace(options, sample_lines=_LATER_SAMPLE_LINES)


def with_folder_columns(source: Input, part: Part) -> Input:
    """Add the columns that the names of the file's folders hold."""
    added = {key: text for key, text in part.folder_columns.items() if key not in source.names}
    if not added or not source.has_header:
        return source
    width, texts = len(source.names), list(added.values())

    def widened(job: Job, stored: list[int], positions: list[int]) -> list[pa.ChunkedArray]:
        columns = dict(zip(stored, job(), strict=True))
        for at in set(positions) - set(stored):
            repeated = pa.repeat(pa.scalar(texts[at - width], pa.string()), len(columns[stored[0]]))
            columns[at] = pa.chunked_array([repeated])
        return [columns[at] for at in positions]

    def jobs(positions: list[int]) -> Iterator[Job]:
        stored = [at for at in positions if at < width] or [0]
        return (partial(widened, job, stored, positions) for job in source.jobs(stored))

    def head(at: int) -> list[Any]:
        return source.head(at) if at < width else [texts[at - width]]

    return replace(source, names=[*source.names, *added], jobs=jobs, head=head)


def joined(opened: Iterator[tuple[Part, Input]]) -> Input:
    """The rows of several files, under the columns of the first."""
    if (head := next(opened, None)) is None:
        raise NoRowsError
    first = head[1]

    def jobs(positions: list[int]) -> Iterator[Job]:
        for part, source in chain([head], opened):
            with naming_file(part.name):
                for job in source.jobs(_same_columns(source, part, first, positions)):
                    yield naming_file(part.name)(job)

    return replace(first, jobs=jobs)


def _same_columns(source: Input, part: Part, first: Input, positions: list[int]) -> list[int]:
    if not first.has_header and not source.has_header and len(first.names) == len(source.names):
        return positions
    if first.has_header and source.has_header:
        if source.names == first.names:
            return positions
        wanted = [first.names[at] for at in positions]
        if all(source.names.count(name) == 1 for name in wanted):
            if set(source.names) != set(first.names):
                logger.warning("%s differs from the first file: %s", part.name, describe(source))
            return [source.names.index(name) for name in wanted]
    raise ValueError(f"{describe(source)}, but in the first file {describe(first)}")
