"""Write pairs and recommendations as CSV, TSV, JSON Lines or Parquet."""

import csv
import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ..common.files import check_writable, format_suffix, replacing_maybe_gzipped
from ..common.messages import shown
from .arrays import TEXT, distinct_values, is_text, to_arrow
from .escaping import escape, ids_of_cells

_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_DELIMITER_BY_SUFFIX, ".parquet")
_BAD_SUFFIX = "the name must end in .csv, .tsv or .parquet, optionally with .gz"
# Any name that promises no format, such as "top.txt", gets CSV. These promise another.
OTHER_FORMATS = {".xlsx", ".xlsm", ".xls", ".ods", ".json", ".xml", ".html", ".yaml", ".pdf"}
OTHER_FORMATS |= {".feather", ".arrow", ".ipc", ".orc", ".avro", ".h5", ".hdf5", ".db", ".sqlite"}
OTHER_FORMATS |= {".npy", ".npz", ".pkl", ".pickle", ".pt", ".safetensors"}
OTHER_FORMATS |= {".zip", ".tar", ".tgz", ".7z", ".gzip", ".bz2", ".xz", ".zst", ".lz4", ".snappy"}


def check_table_output(path: str | os.PathLike[str]) -> None:
    """Refuse now what `write_table` would refuse after the work."""
    check_writable(path)
    if format_suffix(Path(path)) not in _SUFFIXES:
        raise ValueError(f"cannot write {path}: {_BAD_SUFFIX}")


def write_table(table: pa.Table, path: Path, escape_formulas: bool) -> None:
    suffix = format_suffix(path)
    if suffix not in _SUFFIXES:
        raise ValueError(_BAD_SUFFIX)
    if suffix in _DELIMITER_BY_SUFFIX:
        columns = [_as_cells(column, escape_formulas) for column in table.columns]
        table = pa.table(columns, table.column_names)
    with replacing_maybe_gzipped(path) as sink:
        if suffix == ".parquet":
            pyarrow.parquet.write_table(table, sink)
        else:
            delimiter = _DELIMITER_BY_SUFFIX[suffix]
            sink.write(f"{delimiter.join(table.column_names)}\n".encode())
            options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
            pyarrow.csv.write_csv(table, sink, options)


def _as_cells(column: pa.ChunkedArray, escape_formulas: bool) -> pa.ChunkedArray:
    """The column as it is written, provided that it reads back as it was."""
    if not is_text(column):
        return column
    ids, places = distinct_values(column)
    cells = escape(pa.chunked_array([ids])) if escape_formulas else ids
    is_changed = pc.not_equal(ids_of_cells(cells), ids).fill_null(True)
    fragile = ids.filter(pc.or_(is_changed, pc.match_substring_regex(ids, r"[\r\x00]")))
    if len(fragile):
        raise ValueError(
            f"the id {shown(fragile[0].as_py())} would not read back from text as it is; "
            "write a .parquet file"
        )
    return cells.take(places)


def check_output(path: str | os.PathLike[str]) -> None:
    """Refuse, before the work, a place that cannot be written or a format that is not."""
    check_writable(path)
    if format_suffix(Path(path)) in OTHER_FORMATS:
        raise ValueError(
            f"cannot write {path}: the formats are .csv, .tsv, .jsonl and .parquet, "
            "optionally with .gz"
        )


def write_csv(
    frames: Iterable[pd.DataFrame], sink: IO[Any], escape_formulas: bool, delimiter: str = ","
) -> None:
    for number, frame in enumerate(frames):
        texts = list(frame.select_dtypes(exclude="number"))
        if escape_formulas:
            for name in texts:
                frame[name] = escape(to_arrow(frame[name], name)).to_pandas()
        # Readers end a row at a bare carriage return, which Python before 3.13 leaves unquoted.
        has_return = any(frame[name].str.contains("\r", regex=False).any() for name in texts)
        frame.to_csv(
            sink,
            sep=delimiter,
            index=False,
            header=number == 0,
            lineterminator="\n",
            quoting=csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL,
        )


def _write_parquet(frames: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    # pandas 2 gives text no type where there are no rows.
    fields = [x.with_type(TEXT) if pa.types.is_null(x.type) else x for x in first.schema]
    with pyarrow.parquet.ParquetWriter(file, pa.schema(fields)) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(writer.schema))


def _write_json_lines(frames: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    for frame in frames:
        if len(frame):
            file.write(frame.to_json(orient="records", lines=True, double_precision=15).encode())


def write_frames(
    frames: Iterable[pd.DataFrame], path: str | os.PathLike[str], escape_formulas: bool
) -> None:
    """In the format that the name says, or else as CSV. The file appears only when whole."""
    check_output(path)
    suffix = format_suffix(Path(path))
    with replacing_maybe_gzipped(Path(path)) as file:
        if suffix in (".parquet", ".pq"):
            _write_parquet(frames, file)
        elif suffix in (".jsonl", ".ndjson"):
            _write_json_lines(frames, file)
        else:
            write_csv(frames, file, escape_formulas, "\t" if suffix == ".tsv" else ",")
