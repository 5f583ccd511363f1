"""The plain PyTorch back end: the definition of the others, and the fallback on any device."""

from torch import Tensor

from .formulas import loss, score
from .ranking import top_k
from .sampling import sample
from .steps import bind_loss, bind_steps, bind_updates, steps_per_call
from .updates import update_rows

NAME = "reference"
CHUNK_FACTOR = 1
MOST_SHARED = 4096


def unsupported_table(table: Tensor) -> str | None:
    return None
