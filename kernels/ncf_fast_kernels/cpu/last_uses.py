"""Update a row once the batch has no more use for it, while it is still in the cache.

No later pair of the step reads that row, so the weights are those of an update at the step's end.
"""

from typing import NamedTuple

from . import simd, updates
from .jit import helper
from .matrix import at
from .rows import Sink
from .updates import RawRule, Target


class Uses(NamedTuple):
    """One table's part in a step."""

    target: Target
    ids: int  # the distinct ones
    gradients: Sink
    per_positive: int  # positions in the batch
    last: int  # for each distinct id, its last position


@helper
def find(uses: Uses, positives: int) -> None:
    """Fill in `uses.last`."""
    for position in range(positives * uses.per_positive):
        simd.int32s(uses.last)[simd.int32s(uses.gradients.slots)[position] >> 1] = position


@helper
def update(uses: Uses, rule: RawRule, step: int, start: int, stop: int, scratch: int) -> None:
    """Update the rows that are last used by the positives from `start` up to `stop`."""
    flags = simd.flush_denormals(simd.FLUSH)
    first, end = start * uses.per_positive, stop * uses.per_positive
    ids, sums, count = scratch, scratch + 8 * (end - first), 0
    for position in range(first, end):
        place = simd.int32s(uses.gradients.slots)[position] >> 1
        simd.int64s(ids)[count] = simd.int64s(uses.ids)[place]  # kept only at its last use
        simd.int64s(sums)[count] = at(uses.gradients.rows, place, 0)
        count += simd.int32s(uses.last)[place] == position
    updates.update_owned(uses.target, rule, step, ids, sums, count, uses.gradients.rows)
    simd.flush_denormals(flags)
