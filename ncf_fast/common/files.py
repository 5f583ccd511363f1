"""Write a file so that a crash leaves the old one or the new one, whole."""

import errno
import gzip
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO, cast


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_suffix(path: Path) -> str:
    """The suffix that names the format: ``.csv`` for ``clicks.CSV.gz``."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Find a bad output path now, not after hours of work."""
    try:
        if Path(path).is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a directory")
        tempfile.TemporaryFile(dir=Path(path).resolve().parent).close()
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def sibling_of(path: Path) -> Iterator[Path]:
    """An empty file beside ``path`` that takes its place once the block has succeeded."""
    target = path.resolve()  # Write through a link, not over it.
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"cannot write {path}: it is not a regular file")
    sibling = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        sibling.touch(exist_ok=False)
        mode = sibling.stat().st_mode  # The umask's; safetensors would leave 0600.
        yield sibling
        sibling.chmod(mode)
        with open(sibling, "r+b") as file:
            os.fsync(file.fileno())
        sibling.replace(target)
    except OSError as error:
        if error.filename == str(sibling):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        sibling.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`sibling_of`, opened."""
    with sibling_of(path) as sibling, open(sibling, "wb") as file:
        yield file


@contextmanager
def replacing_maybe_gzipped(path: Path) -> Iterator[IO[bytes]]:
    """`replacing`, through gzip if the name ends in .gz."""
    with replacing(path) as file:
        if is_gzipped(path):
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
                yield cast(IO[bytes], compressed)
        else:
            yield file
