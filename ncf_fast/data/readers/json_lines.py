"""Read JSON Lines as text columns."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ...common.limits import MAX_NESTING
from ..arrays import as_text, to_arrow
from .source import Input, Job, NoRowsError, Text, check_width

_SAMPLE_RECORDS = 1000
_LIST = pa.list_(pa.string())
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), list: _LIST}
_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++')


def json_lines_source(text: Text) -> Input:
    types: dict[str, pa.DataType] = {}
    sample = list(islice(_records(text.start, 1 + text.options.skip_rows), _SAMPLE_RECORDS))
    for record in sample:
        check_width(len(record))
        for name, value in record.items():
            # A float column also holds 4, but not the reverse.
            if types.get(name) not in (pa.float64(), _LIST):
                types[name] = _ARROW_TYPES.get(type(value), pa.string())
    if not types:
        raise NoRowsError
    names, jobs = list(types), partial(_jobs, text, list(types.items()))
    return Input(names, jobs, lambda at: [record.get(names[at]) for record in sample])


def _records(block: str, first_line_number: int) -> Iterator[dict[str, Any]]:
    for line_number, line in enumerate(block.split("\n"), first_line_number):
        if not line.strip():
            continue
        if _nests_too_deep(line):
            raise ValueError(f"line {line_number:,} nests deeper than the limit of {MAX_NESTING}")
        record = None
        with suppress(json.JSONDecodeError):
            record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError(
                f"line {line_number:,} is not a whole JSON object; JSON Lines has one on each line"
            )
        yield record


def _nests_too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= MAX_NESTING:
        return False
    brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub("", line).encode(), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    depths = np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32)
    return depths.max(initial=0) > MAX_NESTING


def _jobs(text: Text, fields: list[tuple[str, pa.DataType]], positions: list[int]) -> Iterator[Job]:
    schema = pa.schema([fields[position] for position in positions])
    return (partial(_parse_as_text, schema, *block) for block in text.blocks())


def _parse_as_text(schema: pa.Schema, line_number: int, block: str) -> list[pa.ChunkedArray]:
    return [
        column.cast(_LIST) if pa.types.is_nested(column.type) else as_text(column).cast(pa.string())
        for column in _parse(block, line_number, schema)
    ]


def _parse(block: str, line_number: int, schema: pa.Schema) -> list[pa.ChunkedArray]:
    if re.match(r"\s*null", block):  # Up to version 25, Arrow crashes on this.
        next(_records(block, line_number))
    utf8 = block.encode()
    with suppress(pa.ArrowInvalid):
        columns = pyarrow.json.read_json(
            pa.BufferReader(utf8),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(utf8) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        ).columns
        floats = [column for column in columns if column.type == pa.float64()]
        if all((pc.max(pc.abs(column)).as_py() or 0) < 2**53 for column in floats):  # not rounded
            return columns
    # Arrow wants one type in a field, but 7, "a7" and 2**70 may all be ids.
    records = list(_records(block, line_number))
    fields = {name: [record.get(name) for record in records] for name in schema.names}
    return [to_arrow(fields[name], f"the values of {name!r}", lists=True) for name in fields]
