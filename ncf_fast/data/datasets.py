"""The MovieLens data sets, downloaded from GroupLens on request."""

import hashlib
import http.client
import os
import re
import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ..common.files import replacing
from ..common.messages import first_line, logger
from .interactions import Interactions
from .titles import Titles, read_titles

GROUPLENS_URL = "https://files.grouplens.org/datasets/movielens"

_TIMEOUT_SECONDS = 60
_TERMS = (
    "%s belongs to GroupLens Research, University of Minnesota. It is for research: cite Harper "
    "and Konstan 2015, 'The MovieLens Datasets: History and Context'; imply no endorsement; ask "
    "GroupLens before any commercial use. The full terms, redistribution included, are in %s"
)


@dataclass(frozen=True)
class MovieLens:
    md5: str | None  # None where GroupLens replaces the archive: its .md5 file is used.
    ratings: str
    titles: str
    titles_encoding: str = "utf-8"


MOVIELENS = {
    "ml-100k": MovieLens("0e33842e24a9c977be4e0107933c0723", "u.data", "u.item", "latin-1"),
    "ml-1m": MovieLens("c4d9eecfca2ab87c1945afe126590906", "ratings.dat", "movies.dat", "latin-1"),
    "ml-10m": MovieLens("ce571fd55effeba0271552578f2648bd", "ratings.dat", "movies.dat"),
    "ml-20m": MovieLens("cd245b17a1ae2cc31bb14903e1204af3", "ratings.csv", "movies.csv"),
    "ml-25m": MovieLens("6b51fb2759a8657d3bfcbfc42b592ada", "ratings.csv", "movies.csv"),
    "ml-latest-small": MovieLens(None, "ratings.csv", "movies.csv"),
}


def load_movielens(
    name: str,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    base_url: str = GROUPLENS_URL,
    **options: Any,
) -> Interactions:
    """Return a MovieLens set, downloading it once.

    Args:
        name: "ml-100k", "ml-1m", "ml-10m", "ml-20m", "ml-25m" or "ml-latest-small".
        cache_dir: Where the files are kept. None is `ncf_fast` in the user's cache folder.
        base_url: The folder on the web that holds the archives.
        **options: Passed on to `Interactions.read`.
    """
    folder = _fetch(name, cache_dir, base_url)
    logger.warning(_TERMS, name, next(folder.glob("README*"), f"{GROUPLENS_URL}/{name}.zip"))
    return Interactions.read(folder / MOVIELENS[name].ratings, **options)


def load_movielens_titles(
    name: str, *, cache_dir: str | os.PathLike[str] | None = None, base_url: str = GROUPLENS_URL
) -> Titles:
    """Return a MovieLens set's movie titles, from the same download as its ratings.

    Args:
        name: "ml-100k", "ml-1m", "ml-10m", "ml-20m", "ml-25m" or "ml-latest-small".
        cache_dir: Where the files are kept. None is `ncf_fast` in the user's cache folder.
        base_url: The folder on the web that holds the archives.
    """
    folder = _fetch(name, cache_dir, base_url)
    dataset = MOVIELENS[name]
    return read_titles(folder / dataset.titles, encoding=dataset.titles_encoding)


def _fetch(name: str, cache_dir: str | os.PathLike[str] | None, base_url: str) -> Path:
    if name not in MOVIELENS:
        raise ValueError(f"unknown data set {name!r}; choose from {', '.join(MOVIELENS)}")
    if cache_dir is None:
        cache_dir = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ncf_fast")
    dataset, folder = MOVIELENS[name], Path(cache_dir, name)
    wanted = {dataset.ratings, dataset.titles}
    if all((folder / file).is_file() for file in wanted):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    url = f"{base_url}/{name}.zip"
    try:
        _download_into(folder, url, dataset.md5 or _published_md5(url), wanted)
    except OSError as error:
        files = " and ".join(sorted(wanted))
        raise OSError(f"{error}; try again, or unpack its {files} into {folder}") from None
    return folder


def _download_into(folder: Path, url: str, expected: str, wanted: set[str]) -> None:
    logger.warning("downloading %s to %s", url, folder)
    with tempfile.TemporaryFile(dir=folder) as archive:
        with _download(url) as response:
            shutil.copyfileobj(response, archive)
            size = int(response.headers.get("Content-Length", 0))
        if archive.tell() < size:
            raise OSError(f"{url} was cut short, at {archive.tell():,} of {size:,} bytes")
        archive.seek(0)
        found = hashlib.file_digest(archive, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if found != expected:
            raise OSError(f"{url} is damaged or has changed: its MD5 is {found}, not {expected}")
        _unpack(zipfile.ZipFile(archive), wanted, folder)


def _unpack(archive: zipfile.ZipFile, wanted: set[str], folder: Path) -> None:
    members = {PurePosixPath(member).name: member for member in archive.namelist()}
    if missing := wanted - members.keys():
        raise OSError(f"the downloaded archive lacks {', '.join(sorted(missing))}")
    # The terms come first, so that a cache that holds the data holds them too.
    for file in [*(name for name in members if re.fullmatch(r"README(\.\w+)?", name)), *wanted]:
        with archive.open(members[file]) as content, replacing(folder / file) as target:
            shutil.copyfileobj(content, target)


def _published_md5(url: str) -> str:
    with _download(f"{url}.md5") as response:
        checksum = re.search(rb"\b[0-9a-f]{32}\b", response.read(1024).lower())
    if checksum is None:
        raise OSError(f"{url}.md5 holds no checksum")
    return checksum[0].decode()


@contextmanager
def _download(url: str) -> Iterator[Any]:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            yield response
    except http.client.IncompleteRead:
        raise OSError(f"{url} was cut short") from None
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"cannot download {url}: {first_line(error)}") from None
