"""Errors that a program may want to tell apart."""

import sys
from functools import cache


class NotFittedError(RuntimeError, ValueError, AttributeError):
    """Also caught as scikit-learn's error of this name, and false under `hasattr`."""


class DivergenceError(RuntimeError, ValueError):
    """The loss grew without bound. It is a ValueError too, since an option is the usual cause."""


@cache
def _joined_with(theirs: type) -> type[NotFittedError]:
    # pickle cannot find this class by its name, and a search's workers send their errors back.
    members = {"__reduce__": lambda error: (not_fitted_error, error.args)}
    return type("NotFittedError", (NotFittedError, theirs), members)


def not_fitted_error(message: str) -> NotFittedError:
    """scikit-learn is no dependency, and a program that catches its error has imported it."""
    theirs = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", None)
    return NotFittedError(message) if theirs is None else _joined_with(theirs)(message)
