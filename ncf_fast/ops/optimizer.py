"""What `optim`'s optimizers share: each parameter is a table, whose touched rows are updated."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ncf_fast_kernels.contract import RowState, Rule, Trained
from ncf_fast_kernels.traits import RuleKind

from ..common.limits import BACKENDS, check_choice, checked_number
from . import allocation
from .backends import CheckedBackend
from .checks import as_table
from .guard import Guard

# Options of torch's optimizers that change the rule, and that these optimizers lack.
_FOREIGN_OPTIONS = ("maximize", "amsgrad", "lr_decay", "momentum_decay")


def _learning_rate(lr: float | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if isinstance(lr, Tensor):
        return lr.to(device, dtype).reshape(())
    return torch.full((), lr, dtype=dtype, device=device)


def rule_options(group: dict[str, Any]) -> tuple[Any, ...]:
    """The fields of a `Rule` after its rate."""
    return tuple(group.get("betas", (0.0, 0.0))), group["eps"], group["weight_decay"]


def check_rule(group: dict[str, Any]) -> None:
    foreign = [name for name in _FOREIGN_OPTIONS if group.get(name)]
    if group.get("decoupled_weight_decay") and group.get("weight_decay"):
        foreign.append("decoupled_weight_decay (AdamW)")
    if foreign:
        raise ValueError(f"this optimizer cannot follow a parameter group with {foreign[0]}")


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
            if parameters:
                self._update(parameters, group)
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

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        scratch = scratch_of(self)
        bound = scratch.get(id(group))
        if bound is None or not bound.guard.is_valid(self.state, group["backend"], *parameters):
            bound = BoundGroup(self, parameters, group)
            scratch[id(group)] = bound if bound.guard else None
        bound.step(group)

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


def _trained(optimizer: RowOptimizer, parameter: Tensor, values: Tensor) -> Trained:
    """`values` are the parameter's, and contiguous."""
    table, state = as_table(values), state_of(optimizer, parameter)
    # It outlives any one binding, since a caller's CUDA graph may hold the address of `owners`.
    rows = scratch_of(optimizer).setdefault(parameter, RowState())
    moments = map(state.get, names_of(optimizer)[1:])
    rows.mean, rows.square = (
        each.detach() if isinstance(each, Tensor) else each for each in moments
    )
    owners = rows.owners
    if owners is not None and (len(owners), owners.device) != (len(table), table.device):
        rows.owners = None  # the user has grown or moved the table, and perhaps its state too
    return Trained(table, rows, state["step"])


class BoundGroup:
    """The updates of a group's parameters: one call for each device, dtype and back end."""

    def __init__(
        self, optimizer: RowOptimizer, parameters: list[Tensor], group: dict[str, Any]
    ) -> None:
        self.kind, backend = optimizer._kind, CheckedBackend(group["backend"])
        self.copies = []  # of the parameters that are not contiguous
        parts = defaultdict(list)
        for parameter in parameters:
            values = parameter.detach().contiguous()
            if not parameter.is_contiguous():
                self.copies.append((parameter.detach(), values))
            trained = _trained(optimizer, parameter, values)
            key = values.device, allocation.compute_dtype(values), backend.name_for(trained.table)
            parts[key].append((parameter, trained))
        self.calls = []
        for (device, dtype, _), part in parts.items():
            members, tables = zip(*part, strict=True)
            lr = _learning_rate(group["lr"], device, dtype)
            rule = Rule(self.kind, tables[0].steps, lr, *rule_options(group))
            update = backend.bind_updates(tables, [each.shape for each in members], rule)
            self.calls.append((update, members, rule.step, device, dtype))

        states = [optimizer.state[parameter] for parameter in parameters]
        self.written = parameters + [state["step"] for state in states]
        self.guard = None  # without one, it serves for one step
        if not self.copies and all(each.is_cpu or each.is_cuda for each in parameters):
            owners = optimizer.state, group["backend"], *parameters
            entries = [x for state in states for x in state.values() if isinstance(x, Tensor)]
            self.guard = Guard(owners, [optimizer.state, *states], parameters, entries)

    def step(self, group: dict[str, Any]) -> None:
        torch.autograd.graph.increment_version(self.written)
        for update, members, step, device, dtype in self.calls:
            lr = _learning_rate(group["lr"], device, dtype)
            update([each.grad for each in members], Rule(self.kind, step, lr, *rule_options(group)))
        for parameter, values in self.copies:
            parameter.copy_(values)
