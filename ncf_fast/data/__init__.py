"""Interactions, their ids, and the ways to read, generate and split them."""

from ncf_fast.data.datasets import MOVIELENS, load_movielens, load_movielens_titles
from ncf_fast.data.formats import FORMATS
from ncf_fast.data.ids import Ids, UnknownIdError
from ncf_fast.data.interactions import Interactions
from ncf_fast.data.split import SPLIT_METHODS, hold_out, split
from ncf_fast.data.synthetic import planted_interactions
from ncf_fast.data.titles import Titles, read_titles

__all__ = [
    "FORMATS",
    "MOVIELENS",
    "SPLIT_METHODS",
    "Ids",
    "Interactions",
    "Titles",
    "UnknownIdError",
    "hold_out",
    "load_movielens",
    "load_movielens_titles",
    "planted_interactions",
    "read_titles",
    "split",
]
