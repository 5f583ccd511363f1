"""The plain PyTorch back end: the definition of the others, and the fallback on any device."""

from torch import Tensor

from ..contract import Model
from .formulas import loss, score
from .ranking import top_k
from .sampling import sample
from .updates import update_rows

__all__ = ["loss", "sample", "score", "top_k", "update_rows"]

NAME = "reference"
SUMS_IN_PLACE = False


def unsupported(model: Model) -> str | None:
    return None


def unsupported_table(table: Tensor) -> str | None:
    return None
