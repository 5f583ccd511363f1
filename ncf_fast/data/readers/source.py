"""What every input format provides: the names of its columns, and jobs that load them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from ...common.limits import MAX_COLUMNS
from ...common.messages import first_line
from ..arrays import as_text, to_arrow

Job: TypeAlias = Callable[[], list[Any]]  # Gives some rows of each wanted column.

SAMPLE_ROWS = 300
_MOST_THREADS = 4  # One thread reads and decodes, and cannot feed more.


class NoRowsError(ValueError):
    def __init__(self) -> None:
        super().__init__("there are no interactions")


@dataclass(frozen=True)
class Input:
    """A table whose columns are known, and which can be loaded once."""

    names: Sequence[Any]  # Without a header: the first row's values.
    jobs: Callable[[list[int]], Iterable[Job]]  # Takes the distinct positions that are wanted.
    head: Callable[[int], list[Any]]  # Gives a column's values in the first rows.
    has_header: bool = True
    is_padded: bool = False  # Space around a value is layout, not part of the value.
    label: str = "the frame"

    def __post_init__(self) -> None:
        check_width(len(self.names))

    def first_values(self, position: int) -> list[str]:
        return [str(value) for value in self.head(position) if value not in (None, "")]

    def load(self, positions: list[int]) -> list[Any]:
        """Run the jobs on threads, holding the input of only a few at once."""
        threads = min(pa.cpu_count(), _MOST_THREADS)
        futures = []
        with ThreadPoolExecutor(threads) as pool:
            for job in self.jobs(positions):
                futures.append(submit_or_run(pool, job))
                if len(futures) > threads:
                    futures[-threads - 1].result()
        if not futures:
            raise NoRowsError
        results = [future.result() for future in futures]
        return [_concatenated(pieces) for pieces in zip(*results, strict=True)]


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"there are more columns than the limit of {MAX_COLUMNS:,}")


def submit_or_run(pool: ThreadPoolExecutor, job: Callable[[], Any]) -> Future[Any]:
    """Submit a job, or run it here: a pool takes none once the main thread has returned."""
    try:
        return pool.submit(job)
    except RuntimeError:
        future: Future[Any] = Future()
        future.set_result(job())
        return future


def _concatenated(pieces: Sequence[Any]) -> Any:
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    if len({piece.type for piece in pieces}) > 1:  # One file has 7 where another has "a7".
        pieces = [as_text(to_arrow(piece, "values")) for piece in pieces]
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.chunks])


@contextmanager
def naming_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Start each complaint about a file's content with the file's name."""
    try:
        yield
    except (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise ValueError(f"{path}: {first_line(error)}") from None
