"""Read files in which each line lists one user's items."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.messages import counted, option, shown, warn_of
from .source import Input, Job, Text

LIST_FORMATS = ("adjacency", "counted", "negatives")

_USER_AND_TEST_ITEM = r"^\(([^,()]+), ?[^,()]+\)"


def lists_source(text: Text, format: str) -> Input:
    return Input(["user", "item"], partial(_jobs, text, format), lambda _: [])


def _jobs(text: Text, format: str, positions: list[int]) -> Iterator[Job]:
    lists_before = without_items = 0
    for line_number, block in text.blocks(skip_lines=bool(text.options.header)):
        lists = _split(block, line_number, format, text.options.delimiter)
        owners, items = pc.list_element(lists, 0), pc.list_slice(lists, 1)
        lengths = pc.list_value_length(items).to_numpy()
        if format == "counted" or not lists_before:
            _check_counts(owners, lengths, format)
        if format == "counted":
            owners = pa.array(lists_before + np.arange(len(lists))).cast(pa.string())
        lists_before += len(lists)
        without_items += int(np.count_nonzero(lengths == 0))
        yield partial(_columns, owners, items, positions)
    warn_of("skipped %s with a user and no items", without_items, "line")


def _split(block: str, line_number: int, format: str, delimiter: str | None) -> pa.ListArray:
    lines = pc.utf8_trim_whitespace(pa.array(block.split("\n")))
    if format == "negatives":
        is_valid = pc.match_substring_regex(lines, f"{_USER_AND_TEST_ITEM}|^$")
        if (invalid := pc.index(is_valid, False).as_py()) >= 0:
            line, found = line_number + invalid, shown(lines[invalid].as_py())
            raise ValueError(f"line {line:,} does not start with (user,item): {found}")
        lines = pc.replace_substring_regex(lines, _USER_AND_TEST_ITEM, r"\1")
    elif delimiter is not None:
        lines = pc.utf8_trim(lines, delimiter + " \t")
    lines = lines.filter(pc.not_equal(lines, ""))
    if delimiter is None or delimiter.isspace():
        return pc.utf8_split_whitespace(lines)
    return pc.split_pattern(lines, delimiter)


def _columns(owners: pa.Array, items: pa.ListArray, positions: list[int]) -> list[pa.ChunkedArray]:
    columns = owners.take(pc.list_parent_indices(items)), items.flatten()
    return [pa.chunked_array([pc.utf8_trim_whitespace(columns[at])]) for at in positions]


def _check_counts(firsts: pa.Array, lengths: np.ndarray, format: str) -> None:
    """Lines start with their length if they are counted, or by chance: user 2 has two items."""
    wrong = pc.index(pc.equal(firsts, pa.array(lengths).cast(pa.string())), False).as_py()
    if format == "counted" and wrong >= 0:
        raise ValueError(
            f"a line of {counted(lengths[wrong], 'item')} starts with "
            f"{shown(firsts[wrong].as_py())}, which is not their number"
        )
    by_chance = lengths.max(initial=0) < 2 or (np.diff(lengths) == 1).all()
    if format == "adjacency" and wrong < 0 and not by_chance:
        raise ValueError(
            f"each line starts with the number of items on it; pass {option('format', 'counted')}"
        )
