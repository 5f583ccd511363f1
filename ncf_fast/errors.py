"""Errors that a program may want to tell apart."""


class NotFittedError(RuntimeError, ValueError, AttributeError):
    """Caught as scikit-learn's is, and false under `hasattr`."""


class DivergenceError(RuntimeError, ValueError):
    """The loss grew without bound. It is a ValueError too, since an option is the usual cause."""
