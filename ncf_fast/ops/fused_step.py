"""The work of `optim.FusedStep`: bound steps on a batch whose buffers are refilled."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ncf_fast_kernels.contract import (
    Batch,
    Learner,
    Mirror,
    Objective,
    Precision,
    RowState,
    Rule,
    is_capturing,
)
from ncf_fast_kernels.traits import loss_traits, rule_traits, terms_per_user

from . import arguments, backends, checks
from .allocation import compute_dtype
from .backends import CheckedBackend
from .checks import as_table
from .graph import GRAPHED_DEVICES, Graphed
from .guard import Guard, are_same
from .head import Head, tensors_of, track_statistics, training_modes, with_modes
from .optimizer import RowOptimizer, check_rule, names_of, rule_options, state_of

_REQUIRES_GRAD = attrgetter("requires_grad")


class Mode(NamedTuple):
    """All that decides a step and can change between two, but for tensors and learning rates."""

    backend: str
    batch_norm: bool
    dropout: float
    is_dense: bool
    precision: Precision
    table_rule: tuple[Any, ...]  # betas, eps and weight decay
    head_rule: tuple[Any, ...]


def refusal(what: str) -> ValueError:
    return ValueError(f"FusedStep cannot take {what}; use backward() and optimizer.step()")


class AgreeingGroups:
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
        lr, options = self.first["lr"], rule_options(self.first)
        check_rule(self.first)
        for group in self.others:
            check_rule(group)
            if rule_options(group) != options or (group["lr"] is not lr and group["lr"] != lr):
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


def keeps_head_by_rows(optimizer: RowOptimizer, head: Head) -> bool:
    """Whether the head's state is for each row of a matrix, where a flat head's is per weight."""
    return head.architecture.has_output and rule_traits(names_of(optimizer)[0]).square_per == "row"


def _signature(positional: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    """All that parsing and checking a criterion's arguments looks at."""
    forms = [
        (type(each), each.shape, each.dtype, each.device, each.requires_grad)
        for each in (*positional, *named.values())
        if isinstance(each, Tensor)
    ]
    return [len(positional), *named, *forms]


def _parts_by_name(batch: Batch, objective: Objective) -> dict[str, Any]:
    """Where each of the criterion's arguments lies in a parsed batch, in their order."""
    if objective.target is not None:
        parts = {"items": batch.items, "labels": objective.target}
    else:
        negatives = batch.items[:, 1:] if batch.shared is None else batch.shared[None]
        parts = {"positives": batch.items[:, 0], "negatives": negatives}
    return {"users": batch.users, **parts, "weight": objective.weight}


def _copy(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    if tensor is None:
        return None
    with torch.inference_mode(False):  # or it could be refilled only in that mode
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


class BatchBuffers:
    """A copy of a parsed batch, at addresses that a CUDA graph or the CPU's bound steps keep."""

    def __init__(self, batch: Batch, objective: Objective, dtype: torch.dtype) -> None:
        self.batch = Batch(*(_copy(ids, torch.int64) for ids in batch))
        target, weight = _copy(objective.target, dtype), _copy(objective.weight, dtype)
        self.objective = objective._replace(target=target, weight=weight)
        self.positives, self.pairs = len(batch.users), batch.items.numel()
        self.graph = Graphed(self.batch.users)
        self.signature: list[Any] | None = None

    def keep_for(self, positional: Sequence[Tensor], named: dict[str, Tensor]) -> None:
        """Prepare to be refilled from arguments like these, from which the batch was parsed."""
        self.signature = _signature(positional, named)
        parts = _parts_by_name(self.batch, self.objective)
        names = [*list(parts)[: len(positional)], *named]
        # A vector has a value for each user, so it is spread along the rows of a matrix.
        self.places = [
            parts[name].t() if tensor.ndim == 1 else parts[name]
            for name, tensor in zip(names, (*positional, *named.values()), strict=True)
        ]


class BoundStep:
    """`criterion` is the loss module, whose `model` is trained."""

    def __init__(self, criterion: Any, optimizer: RowOptimizer) -> None:
        module = criterion.model
        self.criterion, self.module, self.optimizer = criterion, module, optimizer
        self.head: Head = module.head
        self.embedding, self.norms = module.user_embedding, list(module.head.norms)
        tables = [module.user_embedding.weight, module.item_embedding.weight]
        weights = tensors_of(self.head)
        self.parameters = tables + weights
        groups = self._checked_groups(module, tables[0])
        self.table_groups = AgreeingGroups("the two tables", groups[:2], tables[0])
        self.head_groups = (
            AgreeingGroups("the head's tensors", groups[2:], tables[0]) if weights else None
        )

        self.kind, *names = names_of(optimizer)
        states = [state_of(optimizer, parameter) for parameter in self.parameters]
        moments = [RowState(*map(state.get, names)) for state in states]
        for parameter, moment in zip(self.parameters, moments, strict=True):
            checks.check_memory("a parameter", parameter, min(1, parameter.numel()))
            checks.check_state(as_table(parameter), moment, self.kind)
        no_weights = tables[0].new_empty(0, dtype=compute_dtype(tables[0]))
        head_state = RowState(*(_joined(states[2:], name, no_weights) for name in names))
        self.counts = cast(Tensor, _joined(states, "step", no_weights.long()))
        self.counts_version: int | None = None
        self.next_step = no_weights.new_zeros((), dtype=torch.int64)
        self.loss_sum = no_weights.new_zeros(())

        self.mirror = Mirror([weight.detach().view(-1) for weight in weights], self.counts)
        flat = torch.cat([no_weights, *self.mirror.pieces])
        self.trained = tables[0].detach(), tables[1].detach(), flat
        table_states = [
            RowState(*(None if name is None else state[name].detach() for name in names))
            for state in states[:2]
        ]
        self.states = table_states[0], table_states[1], head_state

        containers: list[Any] = [optimizer.state, *states, optimizer.param_groups]
        containers += [group["params"] for group in optimizer.param_groups]
        for owner in criterion.modules():
            containers += [owner._modules, owner._parameters, owner._buffers]
        entries = [state[name] for state in states for name in (*names, "step") if name]
        owners = criterion, optimizer, optimizer.state, optimizer.param_groups
        self.guard = Guard(owners, containers, [*self.parameters, *self.head.buffers()], entries)
        self.mode: Mode | None = None
        self.constants: tuple[Any, ...] = ()  # of `buffers` and their graph
        self.buffers: BatchBuffers | None = None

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

    def is_valid(self, criterion: Any, optimizer: RowOptimizer) -> bool:
        """Whether the model and the optimizer are still made of the same tensors."""
        owners = criterion, optimizer, optimizer.state, optimizer.param_groups
        return self.guard.is_valid(*owners) and all(map(_REQUIRES_GRAD, self.parameters))

    def _refresh(self, pairs: int) -> None:
        """Follow the modes, a scheduler and any ordinary steps, and bind again if need be."""
        batch_norm, dropout = training_modes(self.head, pairs)
        if self.head.architecture.batch_norm and not batch_norm:
            raise refusal("BatchNorm in eval mode")
        if self.counts._version != self.counts_version:
            fewest, most = self.counts.aminmax()
            if fewest != most:
                raise refusal("parameters that have taken different numbers of steps")
            self.next_step.copy_(most + 1)
        table_rule = self.table_groups.refreshed_options()
        head_rule = self.head_groups.refreshed_options() if self.head_groups else table_rule
        table, backend = self.trained[0], self.module.backend
        mode = Mode(
            self.table_groups.first["backend"] if backend == "auto" else backend,
            batch_norm,
            dropout,
            not self.embedding.sparse,
            backends.autocast_precision(table) or backends.matmul_precision(table),
            table_rule,
            head_rule,
        )
        if mode != self.mode:
            self._bind(mode)

    def _bind(self, mode: Mode) -> None:
        head_lr = (self.head_groups or self.table_groups).lr
        learner = Learner(
            with_modes(self.head.architecture, mode.batch_norm, mode.dropout),
            self.trained,
            self.states,
            rule=Rule(self.kind, self.next_step, self.table_groups.lr, *mode.table_rule),
            head_rule=Rule(self.kind, self.next_step, head_lr, *mode.head_rule),
            loss_sum=self.loss_sum,
            precision=mode.precision,
            is_dense=mode.is_dense,
        )
        backend = CheckedBackend(mode.backend)
        self.steps = backend.bind_steps(learner, self.mirror)
        # Only Triton's kernels check a batch's indices in a replay.
        is_triton = backend.name_for(learner.model) == "triton"
        self.is_graphed = is_triton and self.loss_sum.device.type in GRAPHED_DEVICES
        self.mode, self.buffers = mode, None

    def _parsed(
        self, objective: Objective, *given: Tensor, weight: Tensor | None = None, **named: Tensor
    ) -> BatchBuffers | None:
        """None for a batch without terms. The objective has any weight already."""
        traits = loss_traits(objective.kind)
        if traits.needs_target:
            batch, objective = arguments.labelled(objective, *given, **named)
        else:
            may_share = traits.takes_shared_negatives and self.head.architecture.shares_negatives
            batch, objective = arguments.ranked(objective, *given, **named, may_share=may_share)
        if not batch.items.numel():
            return None
        if not arguments.is_fusable(objective, self.criterion.reduction):
            raise refusal("labels or a weight that require a gradient")
        self._refresh(batch.items.numel())
        if self.criterion.reduction == "sum":
            positives, columns = batch.items.shape
            objective = objective._replace(
                scale=positives * terms_per_user(objective.kind, columns)
            )
        seed = self.next_step if self.mode and self.mode.dropout else None  # only for its form
        return BatchBuffers(batch._replace(seed=seed), objective, self.loss_sum.dtype)

    def _filled(
        self, objective: Objective, positional: Sequence[Tensor], named: dict[str, Tensor]
    ) -> BatchBuffers | None:
        """Buffers that hold these arguments: the kept ones, if they are for the same signature."""
        momenta = [norm.momentum for norm in self.norms]
        constants = objective.l2, objective.temperature, self.criterion.reduction, *named, *momenta
        if constants != self.constants:
            self.constants, self.buffers = constants, None
        # A caller's own graph would go on writing to kept buffers after they were freed.
        may_keep, buffers = not is_capturing(self.loss_sum), self.buffers
        if may_keep and buffers is not None and buffers.signature == _signature(positional, named):
            self._refresh(buffers.pairs)
            if buffers is self.buffers:
                for place, new in zip(buffers.places, (*positional, *named.values()), strict=True):
                    place.copy_(new)
                return buffers
        buffers = self._parsed(objective, *positional, **named)
        # A graph is worth more than the buffers of another shape, such as an epoch's last batch.
        if may_keep and buffers is not None and not (self.buffers and self.is_graphed):
            buffers.keep_for(positional, named)
            self.buffers = buffers
        return buffers

    def _learn(self, buffers: BatchBuffers) -> Tensor:
        loss, statistics, _ = self.steps(buffers.batch, buffers.objective, buffers.positives)
        if statistics is not None:
            track_statistics(self.head, statistics[0], buffers.pairs)
        return loss

    def step(
        self, objective: Objective, positional: Sequence[Tensor], named: dict[str, Tensor]
    ) -> Tensor | None:
        """The loss of a criterion's arguments. None, with nothing done, if they have no terms."""
        buffers = self._filled(objective, positional, named)
        if buffers is None:
            return None
        seed = buffers.batch.seed
        if seed is not None:  # the one that the criterion would draw, less what a step adds
            torch.sub(torch.randint(1 << 31, (), device=seed.device), self.next_step, out=seed)
        self.counts_version = None  # a step that fails may have advanced `next_step`
        if self.is_graphed:
            loss = buffers.graph(lambda _: self._learn(buffers), buffers.batch.users).clone()
        else:
            loss = self._learn(buffers)
        self.counts_version = self.counts._version
        torch.autograd.graph.increment_version(self.parameters)
        for parameter in self.parameters:
            parameter.grad = None
        return loss
