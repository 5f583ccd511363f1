"""The public data sets of `ncf-bench accuracy`, each with its usual protocol."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ncf_fast import Interactions, split
from ncf_fast.data import planted_interactions


class Corpus(NamedTuple):
    train: Interactions
    test: Interactions
    negatives: Interactions | None = None


def _ml_1m(folder: Path) -> Corpus:
    names = ("train.rating", "test.rating", "test.negative")
    return Corpus(*(Interactions.read(folder / f"ml-1m.{name}.gz") for name in names))


def _gowalla(folder: Path) -> Corpus:
    train, test = (
        Interactions.read(folder / f"{name}.txt.gz", format="adjacency")
        for name in ("train", "test")
    )
    return Corpus(train, test)


def _at_random(data: Interactions) -> Corpus:
    return Corpus(*split(data, method="random", random_state=0))


def _a_fifth_of(name: str) -> Callable[[Path], Corpus]:
    """Every pair counts once, since the rivals are given no weights either."""

    def read(folder: Path) -> Corpus:
        pairs = Interactions.read(folder / name, weight=False).to_frame()
        return _at_random(Interactions(pairs.user, pairs.item))

    return read


# The folder that each needs, and how to read it.
CORPORA: dict[str, tuple[str | None, Callable[[Path], Corpus]]] = {
    "ml-1m": ("ml-1m-ncf", _ml_1m),
    "gowalla": ("gowalla", _gowalla),
    "lastfm": ("lastfm", _a_fifth_of("user_artists.dat")),
    "citeulike": ("citeulike-a", _a_fifth_of("pairs.csv.gz")),
    "amazon-toys": ("amazon-toys", _a_fifth_of("pairs.csv.gz")),
    "ml-100k": ("ml-100k", _a_fifth_of("u.data")),
    "ml-latest-small": ("ml-latest-small", _a_fifth_of("ratings.csv")),
    "ml-1m-at-random": ("ml-1m-ncf", _a_fifth_of("ml-1m.train.rating.gz")),
    "generated": (None, lambda _: _at_random(planted_interactions())),
}


@lru_cache(maxsize=1)
def load(name: str, root: Path) -> Corpus | None:
    """None if its folder is absent."""
    folder, read = CORPORA[name]
    return read(root / (folder or "")) if folder is None or (root / folder).is_dir() else None
