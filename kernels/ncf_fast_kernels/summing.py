"""An operation that a back end may add to the contract: a loss that may sum its gradients by id.

A batch that is large beside its tables names each row many times. `loss` writes a gradient row for
every mention, which no cache holds, where this can write one for each row of the table.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from .contract import Batch, Objective


class TableGradient(NamedTuple):
    # [1, n] int64, as in a sparse tensor. None if there is a row for each of the table's, in order.
    indices: Tensor | None
    rows: Tensor  # [n, width], packed


def gradient_at(ids: Tensor, rows: Tensor, table_rows: int) -> TableGradient:
    """From a row for each of a batch's ids, which are copied, since their owner may reuse them."""
    # A GPU reports a bad index later. Until then its row of zeros must land inside the table.
    return TableGradient(ids.clamp(0, table_rows - 1).unsqueeze_(0), rows)


class Differentiated(NamedTuple):
    """A `Result` whose gradient rows have indices of their own, all inside the tables."""

    value: Tensor
    statistics: Tensor | None
    user: TableGradient
    item: TableGradient
    head: Tensor


class PreparedLoss(Protocol):
    """What a back end's `prepare_loss(model, dense)` returns, for tables that stay in place."""

    def __call__(self, head: Tensor, batch: Batch, objective: Objective) -> Differentiated | None:
        """Fresh gradients, which have no indices only if `dense`. None if `loss` is better."""
