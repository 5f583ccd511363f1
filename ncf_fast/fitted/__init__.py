"""A trained model under its users' ids: scoring, serving, evaluating and storing it."""

# Pickles of the first release look for these two here.
from ..data.lists import Lists
from .record import Fitted

__all__ = ["Fitted", "Lists"]
