"""Find the files that hold a table, and open their bytes."""

import glob
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any, TypeAlias
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset

from ...common.messages import first_line

Place: TypeAlias = str | os.PathLike[str] | IO[Any]
Places: TypeAlias = Place | Sequence[Place]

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


@dataclass(frozen=True)
class Part:
    """One file or stream."""

    name: str
    content: Path | IO[Any]
    # A folder named ``day=2024-01-31`` is a column, as Spark and Hive write it.
    folder_columns: dict[str, str | None] = field(default_factory=dict)

    @property
    def _plain_name(self) -> Path:
        return Path(_INNER_CODEC.sub("", self.name.lower()))

    @property
    def codec(self) -> str | None:
        is_file = isinstance(self.content, Path)  # `gzip.open` keeps the name that it undid.
        return _CODEC_BY_SUFFIX.get(self._plain_name.suffix) if is_file else None

    @property
    def suffix(self) -> str:
        """The suffix that names the format: ``.csv`` for ``clicks.CSV.gz``."""
        name = self._plain_name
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

    def is_hidden(name: str) -> bool:
        return name.startswith("_") and not any(fnmatch(name, piece) for piece in asked)

    matches = [match for match in matches if not any(map(is_hidden, Path(match).parts))]
    files = [match for match in matches if not os.path.isdir(match)]
    parts = find_parts(files or matches)  # ``**`` matches a folder as well as its files.
    for part in parts:
        folders = Path(os.path.relpath(str(part.content))).parts[:-1]
        part.folder_columns.update(_folder_columns([x for x in folders if x not in pattern]))
    return parts


def _folder_columns(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (unquote(name).split("=", 1) for name in folders if "=" in name)
    return {key: None if text == "__HIVE_DEFAULT_PARTITION__" else text for key, text in pairs}
