"""Interactions, their ids, and the ways to read, generate and split them."""

from .datasets import load_movielens, load_movielens_titles
from .features import Features
from .ids import Ids, UnknownIdError
from .interactions import Interactions
from .split import split
from .synthetic import planted_interactions
from .titles import Titles, read_titles

__all__ = [
    "Features",
    "Ids",
    "Interactions",
    "Titles",
    "UnknownIdError",
    "load_movielens",
    "load_movielens_titles",
    "planted_interactions",
    "read_titles",
    "split",
]
