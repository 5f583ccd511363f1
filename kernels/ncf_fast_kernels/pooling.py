"""Rows that are pooled from tags, and an operation for them that a back end may add.

An id's finished row is its own row plus the mean of its tags' rows. A step pools the batch's rows
into the model's table, where the fused pass reads them like any others, and spreads their gradients
back over the rows that they came from. `reference.pooled` is the definition.
"""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from .contract import Draws, Learner, Model, Objective, Table

# A table's ids are dropped as this unit plus the table's place, which no tower reaches.
FIRST_UNIT = 1 << 30


class Bags(NamedTuple):
    """The tags of one table's ids.

    The learner's table then has a row for each id, a row for each tag, and a spare row of zeros.
    A step leaves out the own row of an id that has tags unless `counter.keeps` keeps the id, under
    the step's dropout seed. A row that is left out is not updated.
    """

    finished: Tensor  # [ids, width]: the model's table, of the learner's table's dtype
    offsets: Tensor  # [ids + 1] int64: where each id's tags start
    tags: Tensor  # int32 rows of the learner's table; there is at least one
    most_tags: np.ndarray  # [ids + 1]: entry n is the most tags that any n ids have together
    dropout: float


BothBags = tuple[Bags | None, Bags | None]  # the users' and the items'


def finished_tables(learner: Learner, bags: BothBags) -> list[Tensor]:
    return [
        learner.parameters[side] if own is None else own.finished for side, own in enumerate(bags)
    ]


def finished_model(learner: Learner, bags: BothBags) -> Model:
    shape = learner.architecture
    user, item = (Table.from_packed(table, shape) for table in finished_tables(learner, bags))
    return learner.model._replace(user=user, item=item)


class PooledSteps(Protocol):
    """A back end's `pooled_steps`."""

    def __call__(
        self, learner: Learner, bags: BothBags, draws: Draws, objective: Objective, batch_size: int
    ) -> Tensor | None:
        """`train_steps` on pooled rows, for any steps that `are_fusable`. It gives None."""


def are_fusable(learner: Learner, shared: bool) -> bool:
    """Whether a back end's `pooled_steps` must take these. All others are made of operations."""
    shape = learner.architecture
    return not learner.is_dense and not shape.batch_norm and (shape.shares_negatives or not shared)
