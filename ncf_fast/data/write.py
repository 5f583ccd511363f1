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
# Any name that promises no format, such as "top.txt", gets CSV. These promise another.
_OTHER_FORMATS = {".xlsx", ".xlsm", ".xls", ".ods", ".json", ".xml", ".html", ".yaml", ".pdf"}
_OTHER_FORMATS |= {".feather", ".arrow", ".ipc", ".orc", ".avro", ".h5", ".hdf5", ".db", ".sqlite"}
_OTHER_FORMATS |= {".npy", ".npz", ".pkl", ".pickle", ".pt", ".safetensors", ".snappy"}
_OTHER_FORMATS |= {".zip", ".tar", ".tgz", ".7z", ".gzip", ".bz2", ".xz", ".zst", ".lz4"}


def check_table_output(path: str | os.PathLike[str]) -> None:
    """Refuse, before the work, a place that cannot be written or a format that is not."""
    check_writable(path)
    if format_suffix(Path(path)) not in (*_DELIMITER_BY_SUFFIX, ".parquet"):
        raise ValueError(
            f"cannot write {path}: the name must end in .csv, .tsv or .parquet, optionally with .gz"
        )


def write_table(table: pa.Table, path: Path, escape_formulas: bool) -> None:
    """Write pairs. Arrow is faster than pandas, but quotes all text."""
    check_table_output(path)
    with replacing_maybe_gzipped(path) as sink:
        if delimiter := _DELIMITER_BY_SUFFIX.get(format_suffix(path)):
            columns = [_as_cells(column, escape_formulas) for column in table.columns]
            sink.write(f"{delimiter.join(table.column_names)}\n".encode())
            options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
            pyarrow.csv.write_csv(pa.table(columns, table.column_names), sink, options)
        else:
            pyarrow.parquet.write_table(table, sink)


def _as_cells(column: pa.ChunkedArray, escape_formulas: bool) -> pa.ChunkedArray:
    """The column as it is written, provided that it reads back as it was."""
    if not is_text(column):
        return column
    ids, places = distinct_values(column)
    cells = escape(pa.chunked_array([ids])) if escape_formulas else ids
    differs = pc.not_equal(ids_of_cells(cells), ids).fill_null(True)
    changed = ids.filter(pc.or_(differs, pc.match_substring_regex(ids, r"[\r\x00]")))
    if len(changed):
        raise ValueError(
            f"the id {shown(changed[0].as_py())} would not read back from text as it is; "
            "write a .parquet file"
        )
    return cells.take(places)


def check_output(path: str | os.PathLike[str]) -> None:
    """The same for recommendations, which have more formats."""
    check_writable(path)
    if format_suffix(Path(path)) in _OTHER_FORMATS:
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
            for frame in filter(len, frames):
                lines = frame.to_json(orient="records", lines=True, double_precision=15)
                file.write(lines.encode())
        else:
            write_csv(frames, file, escape_formulas, _DELIMITER_BY_SUFFIX.get(suffix, ","))
