"""Make one table of several files."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from ...common.messages import logger
from .columns import describe
from .parts import Part
from .source import Input, Job, NoRowsError, naming_file


def with_folder_columns(source: Input, part: Part) -> Input:
    """Add the columns that the names of the file's folders hold."""
    added = {key: text for key, text in part.folder_columns.items() if key not in source.names}
    if not added or not source.has_header:
        return source
    width, texts = len(source.names), list(added.values())

    def widened(job: Job, stored: list[int], positions: list[int]) -> list[pa.ChunkedArray]:
        columns = dict(zip(stored, job(), strict=True))
        for at, text in enumerate(texts, width):
            if at in positions:
                repeated = pa.repeat(pa.scalar(text, pa.string()), len(columns[stored[0]]))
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
    try:
        first_part, first = next(opened)
    except StopIteration:
        raise NoRowsError from None

    def jobs(positions: list[int]) -> Iterator[Job]:
        for part, source in chain([(first_part, first)], opened):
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
