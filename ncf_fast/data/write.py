"""Write a table as CSV, TSV or Parquet, in a form that reads back as it was."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ..common.files import check_writable, format_suffix, replacing_maybe_gzipped
from ..common.messages import shown
from .arrays import distinct_values, is_text
from .escaping import escape, ids_of_cells

_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_DELIMITER_BY_SUFFIX, ".parquet")
_BAD_SUFFIX = "the name must end in .csv, .tsv or .parquet, optionally with .gz"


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
