"""Two operations that a back end may add to the contract, for a loop that calls once a batch.

At a small batch, working out addresses takes longer than the arithmetic. These do it once. Their
caller must keep every tensor that it gave them alive, and where it was.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .contract import RowState, Rule
from .summing import TableGradient


class Mirror(NamedTuple):
    """What a user's module and optimizer hold in place of a learner's flat head and step."""

    pieces: Sequence[Tensor]  # vectors, which end to end are the head
    counts: Tensor  # int64; each rises by one in a step


class PreparedStep(Protocol):
    """What a back end's `prepare_step(learner, mirror, batch, objective)` may return."""

    def __call__(self) -> Tensor:
        """Take one step on what the batch and the objective now hold, and return its loss."""

    def copier(self, place: Tensor, like: Tensor) -> Callable[[Tensor], object]:
        """`place.copy_`, or something quicker for tensors of `like`'s class, shape and type."""


class Trained(NamedTuple):
    table: Tensor
    state: RowState
    steps: Tensor  # how many it has taken


class PreparedUpdates(Protocol):
    """What a back end's `prepare_updates(trained)` returns."""

    def __call__(self, gradients: Sequence[TableGradient], rule: Rule) -> None:
        """Count a step of each table, and take it. `rule.step` is not read."""
