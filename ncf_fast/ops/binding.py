"""A module's weights and its optimizer's state, as the `Learner` that `train_steps` takes.

The tables and their state are used where they are. The state of the head's tensors, and all step
counts, move into flat vectors, of which the optimizer keeps views. The head's weights are copied
into a flat vector before a step and back after it, so they remain tensors of their own.
"""

from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Learner, Precision, RowState, Rule
from ncf_fast_kernels.preparing import Mirror
from ncf_fast_kernels.traits import rule_traits

from . import checks, flat_head
from .allocation import compute_dtype
from .head import Head
from .pinned import Members, Pinned, are_same
from .row_optimizer import RowOptimizer, check_rule, host_scalar, names_of, state_of
from .table_form import as_table

_REQUIRES_GRAD = attrgetter("requires_grad")


class Mode(NamedTuple):
    """All that decides a step and can change between two, but for tensors and learning rates."""

    batch_norm: bool
    dropout: float
    is_dense: bool
    precision: Precision
    table_rule: tuple[Any, ...]  # betas, eps and weight decay
    head_rule: tuple[Any, ...]


def refusal(what: str) -> ValueError:
    return ValueError(f"FusedStep cannot take {what}; use backward() and optimizer.step()")


def _rule_options(group: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(group.get("betas", (0.0, 0.0))), group["eps"], group["weight_decay"]


class Groups:
    """The parameter groups of the tables, or of the head, which must agree with each other."""

    def __init__(self, name: str, groups: list[dict[str, Any]], table: Tensor) -> None:
        self.name = name
        self.first, *self.others = {id(group): group for group in groups}.values()
        self.lr = torch.zeros((), dtype=compute_dtype(table), device=table.device)
        self.held_lr: float | None = 0.0
        self.values = [group.values() for group in (self.first, *self.others)]
        self.checked_values: list[Any] = []
        self.options: tuple[Any, ...] = ()

    def refreshed_options(self) -> tuple[Any, ...]:
        """Bring `lr` up to date, and return the rule's other options."""
        values = list(chain.from_iterable(self.values))
        if self.held_lr is not None and are_same(values, self.checked_values):
            return self.options
        lr, options = self.first["lr"], _rule_options(self.first)
        check_rule(self.first)
        for group in self.others:
            check_rule(group)
            if _rule_options(group) != options or (group["lr"] is not lr and group["lr"] != lr):
                raise refusal(f"parameter groups that give {self.name} different options")
        if isinstance(lr, Tensor):
            self.lr.copy_(lr.reshape(()))
            self.held_lr = None
        elif lr != self.held_lr:
            self.lr.fill_(lr)
            self.held_lr = lr
        if isinstance(self.first.get("betas", ()), tuple):  # a list could change unseen
            self.checked_values = values
        self.options = options
        return options


def _joined(states: list[dict[str, Any]], name: str | None, empty: Tensor) -> Tensor | None:
    """One vector with this entry of every state, which is left holding a view of it."""
    if name is None:
        return None
    flat = torch.cat([empty, *(state[name].flatten() for state in states)])
    pieces = flat.split([state[name].numel() for state in states])
    for state, piece in zip(states, pieces, strict=False):  # no sizes still give one piece
        state[name] = piece.view(state[name].shape)
    return flat


class Binding:
    """`criterion` is the loss module, whose `model` is trained."""

    def __init__(self, criterion: Any, optimizer: RowOptimizer) -> None:
        module = criterion.model
        self.optimizer = optimizer
        self.head: Head = module.head
        self.embedding = module.user_embedding
        tables = [module.user_embedding.weight, module.item_embedding.weight]
        weights = flat_head.tensors_of(self.head)
        self.parameters = tables + weights
        groups = self._checked_groups(module, tables[0])
        self.table_groups = Groups("the two tables", groups[:2], tables[0])
        self.head_groups = Groups("the head's tensors", groups[2:], tables[0]) if weights else None

        self.kind, *names = names_of(optimizer)
        states = [state_of(optimizer, parameter) for parameter in self.parameters]
        moments = [RowState(*map(state.get, names)) for state in states]
        for parameter, moment in zip(self.parameters, moments, strict=True):
            checks.check_memory("a parameter", parameter, min(1, parameter.numel()))
            checks.check_state(as_table(parameter), moment, self.kind)
        no_weights = tables[0].new_empty(0, dtype=compute_dtype(tables[0]))
        head_state = RowState(*(_joined(states[2:], name, no_weights) for name in names))
        self.counts: Any = _joined(states, "step", no_weights.long())
        self.counts_version = None
        self.next_step = no_weights.new_zeros((), dtype=torch.int64)
        self.loss_sum = no_weights.new_zeros(())

        self.pieces = [weight.detach().view(-1) for weight in weights]
        flat = torch.cat([no_weights, *self.pieces])
        self.flat_pieces = flat.split([len(piece) for piece in self.pieces])
        self.trained = tables[0].detach(), tables[1].detach(), flat
        table_states = [
            RowState(*(None if name is None else state[name].detach() for name in names))
            for state in states[:2]
        ]
        self.states = table_states[0], table_states[1], head_state
        self._watch(criterion, states, [name for name in (*names, "step") if name])

    def _checked_groups(self, module: Any, table: Tensor) -> list[dict[str, Any]]:
        """The parameter group of each of `parameters`."""
        names = {parameter: name for name, parameter in module.named_parameters()}
        groups = {p: group for group in self.optimizer.param_groups for p in group["params"]}
        for index, parameter in enumerate(self.parameters):
            if parameter not in names:
                raise refusal("a parametrized weight")
            name = names[parameter]
            if not parameter.requires_grad:
                raise refusal(f"a frozen parameter, {name}")
            if parameter not in groups:
                raise refusal(f"an optimizer that lacks {name}")
            if index >= 2:
                dtype, device = compute_dtype(table), table.device
                checks.check_contiguous(name, parameter, parameter.shape, dtype, device)
        if len(set(self.parameters)) < len(self.parameters):
            raise refusal("tied weights")
        return [groups[parameter] for parameter in self.parameters]

    def _watch(self, criterion: Any, states: list[dict[str, Any]], names: list[str]) -> None:
        optimizer = self.optimizer
        self.state, self.groups = optimizer.state, optimizer.param_groups
        containers: list[Any] = [self.state, *states, self.groups]
        containers += [group["params"] for group in self.groups]
        for owner in criterion.modules():
            containers += [owner._modules, owner._parameters, owner._buffers]
        self.members = Members(containers)
        moments = [state[name] for state in states for name in names]
        self.pinned = Pinned([*self.parameters, *self.head.buffers()], moments)

    def holds(self) -> bool:
        """Whether the model and the optimizer are still made of the same tensors."""
        return (
            self.optimizer.state is self.state  # `load_state_dict` replaces this and the next
            and self.optimizer.param_groups is self.groups
            and self.members.are_unchanged()
            and self.pinned.holds()
            and all(map(_REQUIRES_GRAD, self.parameters))
        )

    def refresh(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Follow a scheduler, and any ordinary steps. Return the two rules' other options."""
        if self.counts._version != self.counts_version:
            fewest, most = self.counts.aminmax()
            if fewest != most:
                raise refusal("parameters that have taken different numbers of steps")
            self.next_step.copy_(most + 1)
            self.counts_version = self.counts._version
        of_tables = self.table_groups.refreshed_options()
        return of_tables, self.head_groups.refreshed_options() if self.head_groups else of_tables

    def learner(self, mode: Mode) -> checks.CheckedLearner:
        head_lr = (self.head_groups or self.table_groups).lr
        learner = Learner(
            flat_head.with_modes(self.head.architecture, mode.batch_norm, mode.dropout),
            self.trained,
            self.states,
            rule=Rule(self.kind, self.next_step, self.table_groups.lr, *mode.table_rule),
            head_rule=Rule(self.kind, self.next_step, head_lr, *mode.head_rule),
            loss_sum=self.loss_sum,
            precision=mode.precision,
            is_dense=mode.is_dense,
        )
        return checks.CheckedLearner(learner)

    @property
    def mirror(self) -> Mirror:
        return Mirror(self.pieces, self.counts)

    def before_step(self) -> None:
        self.counts_version = None  # a step that fails may have advanced `next_step`
        self.loss_sum.zero_()
        if self.pieces:
            torch.cat(self.pieces, out=self.trained[2])

    def after_step(self) -> None:
        self.counts.add_(host_scalar(1, torch.int64))
        if self.pieces:
            torch._foreach_copy_(self.pieces, self.flat_pieces)

    def finish(self) -> None:
        """What a step does on the host, and so outside any graph."""
        self.counts_version = self.counts._version
        torch.autograd.graph.increment_version(self.parameters)
        for parameter in self.parameters:
            parameter.grad = None


def keeps_head_by_rows(optimizer: RowOptimizer, head: Head) -> bool:
    """Whether the head's state is for each row of a matrix, where a flat head's is per weight."""
    return head.architecture.has_output and rule_traits(names_of(optimizer)[0]).square_per == "row"
