"""Read JSON Lines as text columns."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from ncf_fast.data.arrays import TEXT, as_text, to_arrow
from ncf_fast.data.source import Source, TextOptions, text_blocks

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
    chunks: list[list[pa.Array]] = [[] for _ in positions]
    for line_number, block in text_blocks(path, options.encoding, options.skip_rows):
        for column_chunks, column in zip(chunks, _parse(block, line_number, schema), strict=True):
            column_chunks.extend(as_text(column).chunks)
    return [pa.chunked_array(column_chunks, TEXT) for column_chunks in chunks]


def _parse(block: str, line_number: int, schema: pa.Schema) -> list[pa.ChunkedArray]:
    utf8 = block.encode()
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(utf8),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(utf8) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        ).columns
    except pa.ArrowInvalid:
        # Arrow wants one type in a field, but 7 and "a7" may both be ids.
        records = list(_records(block, line_number))
        fields = {name: [record.get(name) for record in records] for name in schema.names}
        return [to_arrow(values, f"the values of {name!r}") for name, values in fields.items()]
