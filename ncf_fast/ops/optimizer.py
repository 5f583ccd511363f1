"""What `optim`'s optimizers share: each parameter is a table, whose touched rows are updated."""

from collections.abc import Callable
from functools import lru_cache, wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ncf_fast_kernels.contract import RowState, Rule, Trained
from ncf_fast_kernels.traits import RuleKind

from ..common.limits import BACKENDS, check_choice, checked_number
from . import allocation
from .backends import Door
from .checks import GradientForm, as_table
from .guard import Members, Pinned, are_same

# Options of torch's optimizers that change the rule, and that these optimizers lack.
_FOREIGN_OPTIONS = ("maximize", "amsgrad", "lr_decay", "momentum_decay")


@lru_cache(maxsize=8)
def host_scalar(value: float, dtype: torch.dtype) -> Tensor:
    """Never to be changed. As an operand it costs half of what a Python number does."""
    return torch.full((), value, dtype=dtype, device="cpu")


def learning_rate(lr: float | Tensor, table: Tensor) -> Tensor:
    dtype = allocation.compute_dtype(table)
    if isinstance(lr, Tensor):
        return lr.to(table.device, dtype).reshape(())
    if table.is_cpu:  # a GPU's is made each time, since a caller's CUDA graph may hold it
        return host_scalar(lr, dtype)
    return torch.full((), lr, dtype=dtype, device=table.device)


def check_rule(group: dict[str, Any]) -> None:
    foreign = [name for name in _FOREIGN_OPTIONS if group.get(name)]
    if group.get("decoupled_weight_decay") and group.get("weight_decay"):
        foreign.append("decoupled_weight_decay (AdamW)")
    if foreign:
        raise ValueError(f"this optimizer cannot follow a parameter group with {foreign[0]}")


def _hooked_when_watched(step: Callable[..., Any]) -> Callable[..., Any]:
    """torch wraps `step` for hooks and the profiler, at a cost even if there are none."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def either(self: Any, *arguments: Any, **named: Any) -> Any:
        is_watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
        return (hooked if is_watched else step)(self, *arguments, **named)

    either.hooked = True  # type: ignore[attr-defined]  # so torch does not wrap it again
    return either


class RowOptimizer(torch.optim.Optimizer):
    _kind: RuleKind
    # The state dict's names for `RowState.mean` and `RowState.square`.
    _mean_name: str | None
    _square_name: str

    def __init__(self, params: ParamsT, backend: str, **defaults: Any) -> None:
        check_choice("backend", backend, BACKENDS)
        checked_number("lr", float(defaults["lr"]))
        checked_number("eps", defaults["eps"])
        checked_number("weight_decay", defaults["weight_decay"])
        super().__init__(params, {**defaults, "backend": backend})

    @_hooked_when_watched
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: Computes the loss and its gradients first. Its result is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            check_rule(group)
            parameters = [p for p in group["params"] if p.grad is not None and p.numel()]
            if parameters and not self._update_prepared(parameters, group):
                with torch.no_grad():
                    for parameter in self._update_together(parameters, group):
                        self._update(parameter, group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset every gradient.

        Args:
            set_to_none: Whether to drop them, which is quicker than filling them with zeros.
        """
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:  # torch's own wraps this loop in costly profiler marks
            for parameter in group["params"]:
                parameter.grad = None

    def _rule(self, group: dict[str, Any], table: Tensor, step: Tensor) -> Rule:
        return Rule(
            self._kind,
            step=step,
            lr=learning_rate(group["lr"], table),
            betas=tuple(group.get("betas", (0.0, 0.0))),
            eps=group["eps"],
            weight_decay=group["weight_decay"],
        )

    def _update_prepared(self, parameters: list[Any], group: dict[str, Any]) -> bool:
        """Update them all, if their back end can prepare for that. Return whether it could."""
        if not parameters[0].is_cpu:
            return False
        scratch, key = scratch_of(self), (id(group), "prepared")
        first, backend = parameters[0], group["backend"]
        updates = scratch.get(key)
        if updates is None or not updates.serves(parameters, self.state, backend):
            states = [state_of(self, parameter) for parameter in parameters]
            names = self._mean_name, self._square_name
            rule = self._rule(group, first, states[0]["step"])
            updates = scratch[key] = GroupUpdates(parameters, self.state, names, rule, backend)
        return updates.step(self._rule(group, first, self.state[first]["step"]))

    def _update_together(self, parameters: list[Any], group: dict[str, Any]) -> list[Any]:
        """Update those that can share a call, and return the others."""
        return parameters

    def _row_state(self, parameter: Tensor, table: Tensor, state: dict[str, Tensor]) -> RowState:
        rows = scratch_of(self).setdefault(parameter, RowState())
        rows.mean = None if self._mean_name is None else state.get(self._mean_name)
        rows.square = state.get(self._square_name)
        owners = rows.owners
        if owners is not None and (len(owners), owners.device) != (len(table), table.device):
            rows.owners = None  # the user has grown or moved the table, and perhaps its state too
        return rows

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        values = parameter.contiguous()
        table = as_table(values)
        indices, gradients = GradientForm(table, parameter.shape).rows_of(parameter.grad)
        ids = None if indices is None else indices[0]
        state = state_of(self, parameter)
        rows = self._row_state(parameter, table, state)
        rule = self._rule(group, table, state["step"])
        rule.step.add_(host_scalar(1, torch.int64))
        try:
            Door(group["backend"]).update_rows(
                table, rows, ids, gradients, rule, keep_gradients=True
            )
        except Exception:
            rule.step.sub_(1)  # a step that was refused does not count
            raise
        if values is not parameter:
            parameter.copy_(values)
        torch.autograd.graph.increment_version(parameter)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take saved state whole, or raise ValueError and change nothing.

        Args:
            state_dict: That of this class or, for LazyAdam, of torch's Adam or SparseAdam.
        """
        saved_groups = state_dict["param_groups"]
        for group in saved_groups:
            check_rule(group)
            for name in ("lr", "eps", "betas"):
                if name in self.defaults and name not in group:
                    raise ValueError(f"the saved optimizer state does not fit: it has no {name}")
        indices = chain.from_iterable(group["params"] for group in saved_groups)
        parameters = chain.from_iterable(group["params"] for group in self.param_groups)
        states = {
            parameter: self._restored(parameter, state_dict["state"][index])
            for index, parameter in zip(indices, parameters, strict=False)  # torch compares lengths
            if state_dict["state"].get(index)
        }
        groups = self.param_groups
        # torch would cast the state to each parameter's dtype, but a bf16 table's must stay fp32.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(states)
        self.__dict__.pop("_scratch", None)
        for before, group in zip(groups, self.param_groups, strict=True):
            group.setdefault("weight_decay", 0.0)
            group["backend"] = before["backend"]  # a matter of the machine, not of the run

    def _initial_state(self, table: Tensor) -> dict[str, Tensor]:
        fresh = allocation.new_state(self._kind, table)
        state = {}
        for name, tensor in ((self._mean_name, fresh.mean), (self._square_name, fresh.square)):
            if name is not None and tensor is not None:
                state[name] = tensor
        state["step"] = torch.zeros((), dtype=torch.int64, device=table.device)
        return state

    def _restored(self, parameter: Tensor, saved: dict[str, Any]) -> dict[str, Tensor]:
        state = self._initial_state(as_table(parameter.detach()))
        for name, tensor in state.items():
            value = torch.as_tensor(saved.get(name, ()))
            # torch shapes its moments as the parameter, and we shape ours as its table.
            has_layout = name == "step" or value.shape in (tensor.shape, parameter.shape)
            if value.numel() != tensor.numel() or not has_layout:
                found = list(value.shape) if name in saved else "missing"
                shapes = f"{name} is {found} for a parameter of {list(parameter.shape)}"
                raise ValueError(f"the saved optimizer state does not fit: {shapes}")
            tensor.copy_(value.reshape(tensor.shape))
        return state


def names_of(optimizer: RowOptimizer) -> tuple[RuleKind, Any, Any]:
    """Its rule, and its state dict's names for `RowState.mean` and `RowState.square`."""
    return optimizer._kind, optimizer._mean_name, optimizer._square_name


def scratch_of(optimizer: RowOptimizer) -> dict[Any, Any]:
    """What is kept between steps, but out of `state` and so out of checkpoints and copies."""
    return optimizer.__dict__.setdefault("_scratch", {})


def state_of(optimizer: RowOptimizer, parameter: Tensor) -> dict[str, Tensor]:
    """A parameter's state, which is made if it has none."""
    state = optimizer.state[parameter]
    if not state:
        state.update(optimizer._initial_state(as_table(parameter.detach())))
    step, device = state["step"], parameter.device
    is_ours = isinstance(step, Tensor) and step.dtype == torch.int64 and not step.ndim
    if not is_ours or step.device != device:  # torch's optimizers count in other types
        state["step"] = torch.as_tensor(step).to(device, torch.int64).reshape(())
    return state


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
