"""Write a file so that a crash leaves the old one or the new one, whole."""

import errno
import gzip
import os
import shutil
import signal
import stat
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, cast

_PARTIAL_FOLDERS = "." + "[0-9a-f]" * 32 + ".partial"


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_suffix(path: Path) -> str:
    """The suffix that names the format: ``.csv`` for ``clicks.CSV.gz``."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def _status_of_replaced(path: Path) -> os.stat_result | None:
    """That of the file which is there now, if any. Only a regular file may be replaced."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "it is a directory", str(path))
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"cannot write {path}: it is not a regular file")
    return status


def _target_and_folder(path: Path) -> tuple[Path, Path]:
    target = Path(os.path.realpath(path))  # Write through a link, not over it.
    return target, target.with_name(f".{uuid.uuid4().hex}.partial")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Find a bad output path now, not after hours of work."""
    try:
        _status_of_replaced(Path(path))
        # Not by `tempfile`, which on Windows answers a refusal by trying other names for ever.
        _, folder = _target_and_folder(Path(path))
        folder.mkdir()
        folder.rmdir()
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _removed_afterwards(folder: Path) -> Iterator[None]:
    """Also on SIGTERM, whose default action runs no `finally`. A program's own handler stays."""

    def remove_and_end(number: int, frame: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # a container's first process outlives that signal

    is_main_thread = threading.current_thread() is threading.main_thread()
    handles_signal = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if handles_signal:
        signal.signal(signal.SIGTERM, remove_and_end)
    try:
        yield
    finally:
        if handles_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        shutil.rmtree(folder, ignore_errors=True)


def _lock(file: BinaryIO) -> None:
    """Held until the file is closed or its process dies. Raises OSError if another holds it."""
    if os.name == "posix":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _in_use(folder: Path) -> Iterator[None]:
    with open(folder / "lock", "wb", buffering=0) as file:
        with suppress(OSError):  # some file systems have no locks
            _lock(file)
            file.write(b"taken")
        yield


def _remove_abandoned(parent: Path) -> None:
    """The folders of killed writers, whose lock was taken and is free again."""
    for folder in parent.glob(_PARTIAL_FOLDERS):
        lock = folder / "lock"
        with suppress(OSError):
            if lock.stat().st_size:
                with open(lock, "r+b") as file:
                    _lock(file)
                lock.unlink()  # which Windows refuses while its writer has it open
                shutil.rmtree(folder)


def _give_access_as(replaced: os.stat_result, sibling: Path) -> None:
    if os.name == "posix":
        with suppress(OSError):  # only root may give a file away
            os.chown(sibling, -1, replaced.st_gid)
            os.chown(sibling, replaced.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        sibling.chmod(stat.S_IMODE(replaced.st_mode))


def sync_folder(folder: Path) -> None:
    """A rename lasts through a power cut only after this."""
    with suppress(OSError):  # Windows, and some network file systems, cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing_by_path(path: Path) -> Iterator[Path]:
    """A new file that takes the place of ``path`` once the block has succeeded.

    It lies in a private folder beside ``path``, and so do any temporary files of its writer's.
    """
    replaced = _status_of_replaced(path)
    target, folder = _target_and_folder(path)
    sibling = folder / "partial"
    try:
        _remove_abandoned(target.parent)
        with _removed_afterwards(folder):
            folder.mkdir(0o700)
            with _in_use(folder):
                sibling.touch()
                fresh = sibling.stat()  # has the umask's mode, where safetensors would leave 0600
                yield sibling
                with open(sibling, "r+b") as file:
                    os.fsync(file.fileno())
                _give_access_as(replaced or fresh, sibling)
                sibling.replace(target)
    except OSError as error:
        if str(error.filename).startswith(str(folder)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    sync_folder(target.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`replacing_by_path`, with the new file opened."""
    with replacing_by_path(path) as sibling, open(sibling, "wb") as file:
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
