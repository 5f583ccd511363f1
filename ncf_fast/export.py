"""Stream frames of recommendations to CSV or Parquet."""

import gzip
import os
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from .data.source import format_suffix
from .data.write import replacing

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
    suffix, delimiter = (
        Path(path).suffix.lower(),
        "\t" if format_suffix(Path(path)) == ".tsv" else ",",
    )
    with replacing(Path(path)) as file:
        if suffix in (".parquet", ".pq"):
            tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
            first = next(tables)
            with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table.cast(first.schema))
        else:
            with (
                gzip.GzipFile("", "wb", fileobj=file)
                if suffix == ".gz"
                else nullcontext(file) as sink
            ):
                write_csv(frames, cast(IO[bytes], sink), escape_formulas, delimiter)
