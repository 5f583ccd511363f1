"""Interactions, their ids, and the ways to read, generate and split them."""

from ncf_fast.data.datasets import load_movielens, load_movielens_titles
from ncf_fast.data.ids import Ids, UnknownIdError
from ncf_fast.data.interactions import Interactions
from ncf_fast.data.split import split
from ncf_fast.data.synthetic import planted_interactions
from ncf_fast.data.titles import Titles, read_titles

__all__ = [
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
