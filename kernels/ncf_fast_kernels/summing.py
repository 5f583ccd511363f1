"""An operation that a back end may add to the contract: a loss whose gradients are summed by id.

A batch that is large beside its tables names each row many times. `loss` writes a gradient row for
every mention, which no cache holds, where this writes one for each row of the table.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from .contract import Batch, Model, Objective


class TableGradient(NamedTuple):
    ids: Tensor | None  # [n] int64; None if there is a row for each of the table's, in order
    rows: Tensor  # [n, width], packed


class Differentiated(NamedTuple):
    """A `Result` whose gradient rows say which rows of the tables they belong to."""

    value: Tensor
    statistics: Tensor | None
    user: TableGradient
    item: TableGradient
    head: Tensor


class SummedLoss(Protocol):
    """A back end's `summed_loss`."""

    def __call__(
        self, model: Model, batch: Batch, objective: Objective, dense: bool
    ) -> Differentiated | None:
        """Fresh gradients with distinct ids or, if `dense`, with none. None if `loss` is better."""
