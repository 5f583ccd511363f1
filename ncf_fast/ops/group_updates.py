"""A parameter group's updates, checked once and then repeated for as long as nothing moves."""

from typing import Any

import torch
from torch import Tensor

from ncf_fast_kernels.contract import RowState, Rule
from ncf_fast_kernels.preparing import Trained

from .door import Door
from .pinned import Members, Pinned, are_same
from .table_form import as_table


class GroupUpdates:
    """`state` is the optimizer's, and `names` its keys for the two moments of a `RowState`."""

    def __init__(
        self,
        parameters: list[Tensor],
        state: dict[Tensor, dict[str, Any]],
        names: tuple[Any, Any],
        rule: Rule,
        backend: str,
    ) -> None:
        self.backend = backend
        self.state = state
        states = [state[parameter] for parameter in parameters]
        self.members = Members([state, *states])
        entries = [x for each in states for x in each.values() if isinstance(x, Tensor)]
        self.pinned = Pinned(parameters, entries)
        self.written = parameters + [each["step"] for each in states]
        self.run = None
        if all(parameter.is_cpu and parameter.is_contiguous() for parameter in parameters):
            trained = [
                Trained(as_table(alias), RowState(*map(each.get, names)), each["step"])
                for alias, each in zip(self.pinned.aliases, states, strict=True)
            ]
            shapes = [parameter.shape for parameter in parameters]
            self.run = Door(backend).prepared_updates(trained, shapes, rule)

    def serves(self, parameters: list[Tensor], state: dict[Tensor, Any], backend: str) -> bool:
        """Whether these are still the tensors that were checked."""
        return (
            backend == self.backend
            and are_same(parameters, self.pinned.tensors)
            and state is self.state
            and self.members.are_unchanged()
            and self.pinned.holds()
        )

    def step(self, rule: Rule) -> bool:
        """Update every parameter, or return False if the back end takes them one by one."""
        if self.run is None:
            return False
        gradients: list[Any] = [parameter.grad for parameter in self.pinned.tensors]
        torch.autograd.graph.increment_version(self.written)
        self.run(gradients, rule)
        return True
