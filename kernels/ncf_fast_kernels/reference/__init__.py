"""The plain PyTorch back end: the definition of the others, and the fallback on any device."""

from torch import Tensor

from ..contract import Model
from .formulas import loss, score
from .ranking import top_k
from .sampling import sample
from .steps import steps_per_call, train_steps
from .updates import update_rows

__all__ = ["loss", "sample", "score", "steps_per_call", "top_k", "train_steps", "update_rows"]

NAME = "reference"
SUMS_IN_PLACE = False
CHUNK_FACTOR = 1


def unsupported(model: Model) -> str | None:
    return None


def unsupported_table(table: Tensor) -> str | None:
    return None
