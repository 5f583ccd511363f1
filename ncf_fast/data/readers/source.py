"""What every input format provides, and the text reading that they share."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...common.files import is_gzipped
from ...common.messages import first_line, option

BLOCK_CHARACTERS = 1 << 22
_MOST_THREADS = 4  # One thread reads and decodes, and cannot feed more.


@dataclass(frozen=True)
class Source:
    """A table whose columns are known, but not yet loaded."""

    names: Sequence[Any]  # Without a header: the first row's values.
    load: Callable[[list[int]], list[Any]]  # Takes distinct positions; gives those columns.
    has_header: bool = True
    is_padded: bool = False  # Space around a value is layout, not part of the value.


@dataclass(frozen=True)
class TextOptions:
    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.skip_rows < 0:
            raise ValueError(f"{option('skip_rows')} must be at least 0, not {self.skip_rows}")
        if self.delimiter is not None and (
            not self.delimiter or set(self.delimiter) & set('"\r\n')
        ):
            raise ValueError(f"{option('delimiter')} cannot be {self.delimiter!r}")
        if self.delimiter == r"\t":  # A shell passes the two characters.
            object.__setattr__(self, "delimiter", "\t")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{option('encoding')} {self.encoding!r} is unknown") from None


@contextmanager
def naming_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Start each complaint about a file's content with the file's name."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path}: not a whole gzip file: {first_line(error)}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {first_line(error)}") from None


def occurrences(character: str, block: str) -> int:
    """Count an ASCII character, several times faster than ``str.count``."""
    if character not in block:
        return 0
    return int(np.count_nonzero(np.frombuffer(block.encode(), np.uint8) == ord(character)))


def parse_blocks(
    parse: Callable[[int, str], list[pa.ChunkedArray]],
    blocks: Iterable[tuple[int, str]],
    width: int,
) -> list[pa.ChunkedArray]:
    """Parse blocks into ``width`` text columns, on threads, holding only a few blocks at once."""
    threads = min(pa.cpu_count(), _MOST_THREADS)
    futures: list[Future[list[pa.ChunkedArray]]] = []
    with ThreadPoolExecutor(threads) as pool:
        for line_number, block in blocks:
            futures.append(pool.submit(parse, line_number, block))
            if len(futures) > threads:
                futures[-threads - 1].result()
    parts = [future.result() for future in futures]
    chunks = ([chunk for part in parts for chunk in part[at].chunks] for at in range(width))
    return [pa.chunked_array(column, pa.string()) for column in chunks]


def text_blocks(
    path: Path, encoding: str | None, skip_rows: int, *, quoted: bool = False
) -> Iterator[tuple[int, str]]:
    """Yield whole lines a block at a time, each block with the number of its first line.

    With ``quoted``, a block does not end inside a quoted value that holds a line break.
    """
    remedy = f"pass {option('encoding')}, such as latin-1, cp1252 or utf-16"
    not_text = ValueError(f"the file is not {encoding or 'UTF-8'} text; {remedy}")
    opener: Any = gzip.open if is_gzipped(path) else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8") as file:
            line_number = 1 + sum(1 for _ in islice(file, skip_rows))
            while block := file.read(BLOCK_CHARACTERS) + file.readline():
                if quoted and occurrences('"', block) % 2:
                    block += "".join(_through_closing_quote(file))
                if "\0" in block:
                    raise not_text
                block = block.removeprefix("\ufeff")
                yield line_number, block if block.endswith("\n") else block + "\n"
                line_number += occurrences("\n", block)
    except UnicodeError:
        raise not_text from None


def _through_closing_quote(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        yield line
        if line.count('"') % 2:
            return
