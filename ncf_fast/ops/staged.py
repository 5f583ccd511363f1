"""A prepared step, and the batch of its own that a call's arguments are copied into.

Arguments of the same shapes and types as some that were parsed and checked need neither again.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ncf_fast_kernels.contract import Batch, Objective
from ncf_fast_kernels.preparing import PreparedStep


class Given(NamedTuple):
    """A criterion's arguments, as they were passed. A `weight` is among the named ones."""

    positional: tuple[Any, ...]
    named: dict[str, Any]

    def tensors(self) -> tuple[Any, ...]:
        return *self.positional, *self.named.values()

    def likeness(self) -> list[Any]:
        """All that parsing and checking them looks at."""
        forms = [
            (type(each), each.shape, each.dtype, each.device, each.requires_grad)
            for each in self.tensors()
            if isinstance(each, Tensor)
        ]
        return [len(self.positional), *self.named, *forms]


def _parts_by_name(batch: Batch, objective: Objective) -> dict[str, Any]:
    """Where each of the criterion's arguments lies in a parsed batch, in their order."""
    if objective.target is not None:
        parts = {"items": batch.items, "labels": objective.target}
    else:
        negatives = batch.items[:, 1:] if batch.shared is None else batch.shared[None]
        parts = {"positives": batch.items[:, 0], "negatives": negatives}
    return {"users": batch.users, **parts, "weight": objective.weight}


class Staged:
    """`step` reads `batch` and `objective`, which were parsed from `given` and are its alone."""

    def __init__(
        self, step: PreparedStep, batch: Batch, objective: Objective, given: Given
    ) -> None:
        self.step = step
        self.seed = batch.seed
        self.pairs = batch.items.numel()
        self.likeness = given.likeness()
        parts = _parts_by_name(batch, objective)
        names = [*list(parts)[: len(given.positional)], *given.named]
        # A vector has a value for each user, so it is spread along the rows of a matrix.
        self.copiers = [
            step.copier(parts[name].t() if tensor.ndim == 1 else parts[name], tensor)
            for name, tensor in zip(names, given.tensors(), strict=True)
        ]

    def take(self, given: Given) -> None:
        """Copy in arguments that have the same likeness."""
        for copy, tensor in zip(self.copiers, given.tensors(), strict=True):
            copy(tensor)
