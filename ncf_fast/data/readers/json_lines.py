"""Read JSON Lines as text columns."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ..arrays import as_text, to_arrow
from .source import Source, TextOptions, parse_blocks, text_blocks

_SAMPLE_RECORDS = 1000
_ARROW_TYPES = {int: pa.int64(), float: pa.float64()}


def json_lines_source(path: Path, options: TextOptions) -> Source:
    line_number, start = next(text_blocks(path, options.encoding, options.skip_rows), (0, ""))
    types: dict[str, pa.DataType] = {}
    for record in islice(_records(start, line_number), _SAMPLE_RECORDS):
        for name, value in record.items():
            if types.get(name) != pa.float64():  # A float column also holds 4, but not the reverse.
                types[name] = _ARROW_TYPES.get(type(value), pa.string())
    if not types:
        raise ValueError("there are no interactions")
    return Source(list(types), partial(_load, path, options, list(types.items())))


def _records(block: str, first_line_number: int) -> Iterator[dict[str, Any]]:
    for line_number, line in enumerate(block.split("\n"), first_line_number):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError:
            record = None
        if not isinstance(record, dict):
            raise ValueError(
                f"line {line_number:,} is not a whole JSON object; JSON Lines has one on each line"
            )
        yield record


def _load(
    path: Path, options: TextOptions, fields: list[tuple[str, pa.DataType]], positions: list[int]
) -> list[pa.ChunkedArray]:
    schema = pa.schema([fields[position] for position in positions])
    blocks = text_blocks(path, options.encoding, options.skip_rows)
    return parse_blocks(partial(_parse_as_text, schema), blocks, len(positions))


def _parse_as_text(schema: pa.Schema, line_number: int, block: str) -> list[pa.ChunkedArray]:
    return [as_text(column).cast(pa.string()) for column in _parse(block, line_number, schema)]


def _parse(block: str, line_number: int, schema: pa.Schema) -> list[pa.ChunkedArray]:
    utf8 = block.encode()
    with suppress(pa.ArrowInvalid):
        columns = pyarrow.json.read_json(
            pa.BufferReader(utf8),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(utf8) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        ).columns
        if not any(map(_may_be_rounded, columns)):
            return columns
    # Arrow wants one type in a field, but 7, "a7" and 2**70 may all be ids.
    records = list(_records(block, line_number))
    fields = {name: [record.get(name) for record in records] for name in schema.names}
    return [to_arrow(values, f"the values of {name!r}") for name, values in fields.items()]


def _may_be_rounded(column: pa.ChunkedArray) -> bool:
    return column.type == pa.float64() and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53
