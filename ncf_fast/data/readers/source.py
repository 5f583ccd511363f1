"""Where a table comes from: its files or streams, their text, and the jobs that load it."""

import glob
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any, TypeAlias
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from ...common.limits import MAX_COLUMNS, MAX_LINE_CHARACTERS, checked_number
from ...common.messages import first_line, option
from ..arrays import as_text, to_arrow

Job: TypeAlias = Callable[[], list[Any]]  # Gives some rows of each wanted column.
Place: TypeAlias = str | os.PathLike[str] | IO[Any]
Places: TypeAlias = Place | Sequence[Place]

SAMPLE_ROWS = 300
BLOCK_CHARACTERS = 1 << 22
_MOST_THREADS = 4  # One thread reads and decodes, and cannot feed more.
_CODEC_BY_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".br": "brotli",
}
# By custom, these name the codec inside a plain Parquet file.
_INNER_CODEC = re.compile(r"(?<=\.parquet)\.(gzip|zstd|brotli|snappy)$")


class NoRowsError(ValueError):
    def __init__(self, message: str = "there are no interactions") -> None:
        super().__init__(message)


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
        threads, distinct = min(pa.cpu_count(), _MOST_THREADS), list(dict.fromkeys(positions))
        futures = []
        with ThreadPoolExecutor(threads) as pool:
            for job in self.jobs(distinct):
                futures.append(submit_or_run(pool, job))
                if len(futures) > threads:
                    futures[-threads - 1].result()
        if not futures:
            raise NoRowsError
        results = [future.result() for future in futures]
        columns = dict(zip(distinct, map(_concatenated, zip(*results, strict=True)), strict=True))
        return [columns[at] for at in positions]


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
    except NoRowsError as error:
        raise NoRowsError(f"{path}: {error}") from None
    except (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise ValueError(f"{path}: {first_line(error)}") from None


@dataclass(frozen=True)
class Part:
    """One file or stream."""

    name: str
    content: Path | IO[Any]
    # A folder named ``day=2024-01-31`` is a column, as Spark and Hive write it.
    folder_columns: dict[str, str | None] = field(default_factory=dict)

    @property
    def codec(self) -> str | None:
        # A stream from `gzip.open` keeps the name that it undid.
        is_packed = isinstance(self.content, Path) and not _INNER_CODEC.search(self.name.lower())
        return _CODEC_BY_SUFFIX.get(Path(self.name.lower()).suffix) if is_packed else None

    @property
    def suffix(self) -> str:
        """The suffix that names the format: ``.csv`` for ``clicks.CSV.gz``."""
        name = Path(_INNER_CODEC.sub("", self.name.lower()))
        return (Path(name.stem) if name.suffix in _CODEC_BY_SUFFIX else name).suffix

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Its content, decompressed. A caller's stream stays open."""
        if not isinstance(self.content, Path):
            yield self.content
            return
        with open(self.content, "rb") as file:
            yield file if self.codec is None else pa.input_stream(file, compression=self.codec)


@contextmanager
def reporting_damage(kind: str | None) -> Iterator[None]:
    """Arrow reports damaged content as an OSError, but one with no error number."""
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        if kind is None or getattr(error, "errno", None):
            raise
        raise ValueError(f"not a whole {kind} file: {first_line(error)}") from None


def find_parts(places: Any) -> list[Part]:
    """Expand a file, a folder, a glob, a stream, ``"-"`` for stdin, or a list of those."""
    if isinstance(places, str | os.PathLike):
        return _parts_at(os.fspath(places))
    if hasattr(places, "read"):
        name = getattr(places, "name", None)
        return [Part(name if isinstance(name, str) else "the stream", places)]
    if isinstance(places, list | tuple | Iterator):
        return [part for place in places for part in find_parts(place)]
    raise TypeError(f"expected a path, a stream or a list of them, not {type(places).__name__}")


def _parts_at(name: str) -> list[Part]:
    if os.path.isdir(name):
        folder = os.path.abspath(name)
        files = pyarrow.dataset.dataset(Path(folder), pa.schema([])).files
        inner = [Path(file).relative_to(folder) for file in sorted(files)]
        return [Part(str(path), folder / path, _folder_columns(path.parts[:-1])) for path in inner]
    if not os.path.lexists(name):
        if name == "-":
            return [Part("stdin", getattr(sys.stdin, "buffer", sys.stdin))]
        if matches := sorted(glob.glob(name, recursive=True)):
            return _parts_matching(Path(name).parts, matches)
    return [Part(name, Path(name))]


def _parts_matching(pattern: tuple[str, ...], matches: list[str]) -> list[Part]:
    """As in a folder, pass over names such as Spark's ``_temporary``, unless they are asked for."""
    asked = [piece for piece in pattern if piece.startswith("_")]
    hidden = {name for match in matches for name in Path(match).parts if name.startswith("_")}
    hidden = {name for name in hidden if not any(fnmatch(name, piece) for piece in asked)}
    matches = [match for match in matches if hidden.isdisjoint(Path(match).parts)]
    files = [match for match in matches if not os.path.isdir(match)]
    parts = find_parts(files or matches)  # ``**`` matches a folder as well as its files.
    for part in parts:
        folders = Path(os.path.relpath(str(part.content))).parts[:-1]
        part.folder_columns.update(_folder_columns([x for x in folders if x not in pattern]))
    return parts


def _folder_columns(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (unquote(name).split("=", 1) for name in folders if "=" in name)
    return {key: None if text == "__HIVE_DEFAULT_PARTITION__" else text for key, text in pairs}


@dataclass(frozen=True)
class TextOptions:
    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    encoding: str | None = None
    quoting: bool | None = None
    sample_lines: int = SAMPLE_ROWS  # How many to find the layout from.

    def __post_init__(self) -> None:
        checked_number(option("skip_rows"), self.skip_rows)
        if self.delimiter is not None and not re.fullmatch(r'[^"\r\n]+', self.delimiter):
            raise ValueError(f"{option('delimiter')} cannot be {self.delimiter!r}")
        if self.delimiter == r"\t":  # A shell passes the two characters.
            object.__setattr__(self, "delimiter", "\t")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{option('encoding')} {self.encoding!r} is unknown") from None


class Text:
    """The text after the skipped rows. `start` is its first block, from which to lay it out."""

    def __init__(self, file: IO[str], options: TextOptions, codec: str | None) -> None:
        self._file = file
        self._codec = codec
        self.options = options
        with self._decoding():
            for _ in range(options.skip_rows):
                if not self._rest_of_line():
                    break
            self.start = self._block()

    def blocks(self, skip_lines: int = 0, *, quoted: bool = False) -> Iterator[tuple[int, str]]:
        """Yield each block with the number of its first line.

        With ``quoted``, a block does not end inside a quoted value that holds a line break.
        """
        line_number = 1 + self.options.skip_rows + skip_lines
        with self._decoding():
            block = self.start.split("\n", skip_lines)[-1] or self._block()
            self.start = ""
            while block:
                if quoted and occurrences('"', block) % 2:
                    block += self._through_closing_quote()
                yield line_number, block
                line_number += occurrences("\n", block)
                block = self._block()

    def _block(self) -> str:
        block = self._file.read(BLOCK_CHARACTERS)
        block += self._rest_of_line(begun=len(block) - block.rfind("\n") - 1)
        return _as_lines(block.removeprefix("\ufeff"))

    def _rest_of_line(self, begun: int = 0) -> str:
        room = MAX_LINE_CHARACTERS - begun
        rest = self._file.readline(room + 1)
        if len(rest) > room and not rest.endswith("\n"):
            raise ValueError(
                f"a line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
            )
        return rest

    def _through_closing_quote(self) -> str:
        """Read on, but not for ever: the quote may be an inch mark, which nothing closes."""
        lines = io.StringIO()
        while lines.tell() < MAX_LINE_CHARACTERS and (line := self._rest_of_line()):
            lines.write(line)
            if line.count('"') % 2:
                break
        return _as_lines(lines.getvalue())

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            with reporting_damage(self._codec):
                yield
        except UnicodeError:
            raise ValueError(
                f"this is not {self.options.encoding or 'UTF-8'} text; if it is other text, pass "
                f"{option('encoding')}, such as latin-1, cp1252 or utf-16; if it is Parquet, pass "
                f"{option('format', 'parquet')}; if it is compressed, its name must say so"
            ) from None


def _as_lines(block: str) -> str:
    if "\0" in block:
        raise UnicodeError
    if "\r" in block:  # Only a caller's text stream still has these.
        block = block.replace("\r\n", "\n").replace("\r", "\n")
    return block + "\n" if block and not block.endswith("\n") else block


@contextmanager
def open_text(part: Part, options: TextOptions) -> Iterator[Text]:
    with part.opened() as file:
        if isinstance(file.read(0), str):
            yield Text(file, options, None)
            return
        decoded = io.TextIOWrapper(file, options.encoding or "utf-8")
        try:
            yield Text(decoded, options, part.codec)
        finally:
            decoded.detach()  # Or it would close a caller's stream.


def occurrences(character: str, block: str) -> int:
    """Count an ASCII character, several times faster than ``str.count``."""
    if character not in block:
        return 0
    return int(np.count_nonzero(np.frombuffer(block.encode(), np.uint8) == ord(character)))
