"""An operation that a back end may add to the contract: a loss that may sum its gradients by id.

A batch that is large beside its tables names each row many times. `loss` writes a gradient row for
every mention, which no cache holds, where this can write one for each row of the table.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from .contract import Batch, Objective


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


class PreparedLoss(Protocol):
    """What a back end's `prepare_loss(model, dense)` returns, for tables that stay in place."""

    def __call__(self, head: Tensor, batch: Batch, objective: Objective) -> Differentiated | None:
        """Fresh gradients, which have no ids only if `dense`. None if `loss` is better."""
