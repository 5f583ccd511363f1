"""A parameter group's updates, checked once and then repeated for as long as nothing moves."""

from typing import Any

import torch
from torch import Tensor

from ncf_fast_kernels.contract import RowState, Rule
from ncf_fast_kernels.preparing import Trained

from .door import Door
from .pinned import Pinned, are_same
from .table_form import as_table, gradient_rows


def _entries(states: list[dict[str, Any]]) -> list[Any]:
    return [value for state in states for value in state.values()]


class GroupUpdates:
    """`names` are the states' keys for `RowState.mean` and `RowState.square`."""

    def __init__(
        self,
        parameters: list[Tensor],
        states: list[dict[str, Any]],
        names: tuple[Any, Any],
        rule: Rule,
        backend: str,
    ) -> None:
        self.backend = backend
        self.entries = _entries(states)
        self.pinned = Pinned(parameters, [x for x in self.entries if isinstance(x, Tensor)])
        self.tables = [as_table(alias) for alias in self.pinned.aliases]
        self.shapes = [parameter.shape for parameter in parameters]
        self.written = parameters + [state["step"] for state in states]
        self.run = None
        if all(parameter.is_cpu and parameter.is_contiguous() for parameter in parameters):
            trained = [
                Trained(table, RowState(*map(state.get, names)), state["step"])
                for table, state in zip(self.tables, states, strict=True)
            ]
            self.run = Door(backend).prepared_updates(trained, rule)

    def serves(self, parameters: list[Tensor], states: list[dict[str, Any]], backend: str) -> bool:
        """Whether these are still the tensors that were checked."""
        return (
            backend == self.backend
            and are_same(parameters, self.pinned.tensors)
            and are_same(_entries(states), self.entries)
            and self.pinned.holds()
        )

    def step(self, rule: Rule) -> bool:
        """Update every parameter, or return False if the back end takes them one by one."""
        parameters = self.pinned.tensors
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        if self.run is None or [gradient.shape for gradient in gradients] != self.shapes:
            return False
        torch.autograd.graph.increment_version(self.written)
        self.run(list(map(gradient_rows, gradients, self.tables)), rule)
        return True
