"""Neural Collaborative Filtering on fused kernels."""

# pandas needs this, and it cannot be imported once the main thread has returned.
import concurrent.futures.thread  # noqa: F401
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .errors import DivergenceError, NotFittedError

if TYPE_CHECKING:
    from . import convert, data, functional, nn, optim
    from .data import Features, Interactions, UnknownIdError, load_movielens, split
    from .fitted.evaluation import compare, evaluate
    from .recommender import Recommender

__version__ = "0.1.0"
__all__ = [
    "DivergenceError",
    "Features",
    "Interactions",
    "NotFittedError",
    "Recommender",
    "UnknownIdError",
    "compare",
    "convert",
    "data",
    "evaluate",
    "functional",
    "load_movielens",
    "nn",
    "optim",
    "split",
]

_HOMES = {
    "Recommender": "recommender",
    "compare": "fitted.evaluation",
    "evaluate": "fitted.evaluation",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `ncf-fast --help` does not wait for torch.
    if name in ("convert", "data", "functional", "nn", "optim"):
        return import_module(f".{name}", __name__)
    if name in __all__:
        return getattr(import_module(f".{_HOMES.get(name, 'data')}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _FormerHomeOfHead(ModuleType):
    """Pickles of the first release name `ncf_fast.head.Head`."""

    @property
    def Head(self) -> type:
        return import_module(".ops.head", __name__).Head


sys.modules[f"{__name__}.head"] = _FormerHomeOfHead(f"{__name__}.head")
