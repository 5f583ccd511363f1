"""The public data sets of `ncf-bench accuracy`, each with its usual protocol."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from ncf_fast import Interactions, split
from ncf_fast.data import planted_interactions

Cut = Callable[[Interactions], tuple[Interactions, Interactions]]
VALIDATION_SHARE = 0.125  # of the training side, so a tenth of all pairs


class Corpus(NamedTuple):
    train: Interactions
    test: Interactions
    negatives: Interactions | None = None
    # Divides a training side, to tune the rivals on.
    cut: Cut = partial(split, method="random", test_size=VALIDATION_SHARE, random_state=1)
    windows: int = 1

    def folds(self) -> list[tuple[Interactions, Interactions]]:
        """Each window's training and test sides, the earliest first."""
        folds = [(self.train, self.test)]
        while len(folds) < self.windows:
            folds.insert(0, self.cut(folds[0][0]))
        return folds


def _ml_1m(folder: Path) -> Corpus:
    names = ("train.rating", "test.rating", "test.negative")
    train, test, negatives = (Interactions.read(folder / f"ml-1m.{name}.gz") for name in names)
    return Corpus(train, test, negatives)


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


def _last_item(name: str, format: str | None = None) -> Callable[[Path], Corpus]:
    def read(folder: Path) -> Corpus:
        cut = partial(split, method="last", test_size=1)
        return Corpus(*cut(Interactions.read(folder / name, format=format, ordered=True)), cut=cut)

    return read


def _last_four_tenths(name: str) -> Callable[[Path], Corpus]:
    def read(folder: Path) -> Corpus:
        data = Interactions.read(folder / name, weight=False)
        cut = partial(split, method="time", test_size=len(data) // 10)
        return Corpus(*cut(data), cut=cut, windows=4)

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
    "amazon-toys-last": ("amazon-toys", _last_item("pairs.csv.gz")),
    "yelp-last": ("yelp", _last_item("sequences.txt.gz", "adjacency")),
    "ml-100k-windows": ("ml-100k", _last_four_tenths("u.data")),
    "ml-latest-small-windows": ("ml-latest-small", _last_four_tenths("ratings.csv")),
    "generated": (None, lambda _: _at_random(planted_interactions())),
}


@lru_cache(maxsize=1)
def load(name: str, root: Path) -> Corpus | None:
    """None if its folder is absent."""
    folder, read = CORPORA[name]
    return read(root / (folder or "")) if folder is None or (root / folder).is_dir() else None
