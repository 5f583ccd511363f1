"""Stream frames of recommendations to CSV or Parquet."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ..common.files import format_suffix, replacing_maybe_gzipped

FORMULA_START = r"^([=+\-@\t\r])"


def write_csv(
    frames: Iterable[pd.DataFrame], sink: IO[Any], escape_formulas: bool, delimiter: str = ","
) -> None:
    for number, frame in enumerate(frames):
        if escape_formulas:
            for name in frame.select_dtypes(exclude="number"):
                frame[name] = frame[name].str.replace(FORMULA_START, r"'\1", regex=True)
        frame.to_csv(sink, sep=delimiter, index=False, header=number == 0, lineterminator="\n")


def write_frames(
    frames: Iterable[pd.DataFrame], path: str | os.PathLike[str], escape_formulas: bool
) -> None:
    """Parquet, TSV or gzip if the name says so, else CSV. The file appears only when whole."""
    suffix = format_suffix(Path(path))
    with replacing_maybe_gzipped(Path(path)) as file:
        if suffix in (".parquet", ".pq"):
            tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
            first = next(tables)
            with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table.cast(first.schema))
        else:
            write_csv(frames, file, escape_formulas, "\t" if suffix == ".tsv" else ",")
