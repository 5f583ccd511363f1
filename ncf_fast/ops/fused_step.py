"""The work of `optim.FusedStep`: one `train_steps`, which a GPU replays from a CUDA graph."""

from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ncf_fast_kernels.contract import (
    Batch,
    Learner,
    Mirror,
    Objective,
    Precision,
    PreparedStep,
    RowState,
    Rule,
)
from ncf_fast_kernels.traits import loss_traits, rule_traits, terms_per_user

from . import arguments, backends, checks
from .allocation import compute_dtype
from .arguments import contiguous
from .backends import Door
from .checks import as_table
from .graph import GRAPHED_DEVICES, Graphed
from .guard import Members, Pinned, are_same
from .head import Head, tensors_of, track_statistics, training_modes, with_modes
from .optimizer import RowOptimizer, check_rule, host_scalar, names_of, state_of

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
        weights = tensors_of(self.head)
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
            with_modes(self.head.architecture, mode.batch_norm, mode.dropout),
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


class BoundStep:
    """Good for as long as it `serves`, since a graph holds the addresses of what it trains."""

    def __init__(self, criterion: Any, optimizer: RowOptimizer) -> None:
        self.criterion = criterion
        self.module = criterion.model
        self.binding = Binding(criterion, optimizer)
        self.mode: Mode | None = None
        self.staged: Staged | None = None
        self.graph = Graphed()
        self.constants: tuple[Any, ...] = ()  # what the graph or the staged step takes as constant

    def serves(self, criterion: Any, optimizer: RowOptimizer) -> bool:
        is_same = criterion is self.criterion and optimizer is self.binding.optimizer
        return is_same and self.binding.holds()

    def parsed(
        self, objective: Objective, *given: Tensor, **named: Tensor
    ) -> tuple[Batch, Objective]:
        traits = loss_traits(objective.kind)
        if traits.needs_target:
            return arguments.labelled(objective, *given, **named)
        may_share = (
            traits.takes_shared_negatives and self.binding.head.architecture.shares_negatives
        )
        return arguments.ranked(objective, *given, **named, may_share=may_share)

    def _refresh(self, pairs: int) -> Mode:
        binding = self.binding
        batch_norm, dropout = training_modes(binding.head, pairs)
        if binding.head.architecture.batch_norm and not batch_norm:
            raise refusal("BatchNorm in eval mode")
        table = binding.trained[0]
        precision = backends.autocast_precision(table) or backends.matmul_precision(table)
        is_dense = not binding.embedding.sparse
        mode = Mode(batch_norm, dropout, is_dense, precision, *binding.refresh())
        if mode != self.mode:
            self.learner = binding.learner(mode)
            self.mode = mode
            self.staged = None
        return mode

    def _dropout_seed(self) -> Tensor:
        """The seed that the criterion would draw, less the number that a step adds."""
        next_step = self.binding.next_step
        return torch.randint(1 << 31, (), device=next_step.device) - next_step

    def _options(self, objective: Objective) -> tuple[Any, ...]:
        return self._backend(), objective.l2, objective.temperature, self.criterion.reduction

    def repeat(self, objective: Objective, given: Given) -> Tensor | None:
        """The loss of a step like the last. None, with nothing done, if it is not like it."""
        staged = self.staged
        if staged is None or given.likeness() != staged.likeness:
            return None
        self._refresh(staged.pairs)
        if staged is not self.staged or self._options(objective) != self.constants:
            return None
        staged.take(given)
        if staged.seed is not None:
            staged.seed.copy_(self._dropout_seed())
        loss = staged.step()
        self.binding.finish()
        return loss

    def step(self, batch: Batch, objective: Objective, given: Given) -> Tensor:
        """The loss of a batch that has at least one term, and that was parsed from `given`."""
        if not arguments.is_fusable(objective, self.criterion.reduction):
            raise refusal("labels or a weight that require a gradient")
        binding = self.binding
        positives, columns = batch.items.shape
        mode = self._refresh(positives * columns)
        seed = self._dropout_seed() if mode.dropout else None
        dtype = binding.loss_sum.dtype
        inputs = (
            batch.users.contiguous(),
            batch.items.contiguous(),
            contiguous(batch.shared),
            seed,
            None if objective.target is None else objective.target.to(dtype).contiguous(),
            None if objective.weight is None else objective.weight.to(dtype).contiguous(),
        )
        loss = None
        if self._is_graphed():
            self._replay(objective, inputs)
        elif (loss := self._learn_staged(objective, inputs, given)) is None:
            self._learn(objective, *inputs)
        binding.finish()
        return binding.loss_sum.div(host_scalar(positives, dtype)) if loss is None else loss

    def _backend(self) -> str:
        backend = self.module.backend
        return self.binding.table_groups.first["backend"] if backend == "auto" else backend

    def _is_graphed(self) -> bool:
        """Only Triton's kernels check a batch's indices in a replay."""
        model = self.learner.model
        is_graphed = model.head.device.type in GRAPHED_DEVICES
        return is_graphed and Door(self._backend()).served_by(model) == "triton"

    def _examples(self, objective: Objective, *inputs: Any) -> tuple[Batch, Objective]:
        users, items, shared, seed, target, weight = inputs
        positives, columns = items.shape
        is_mean = self.criterion.reduction == "mean"
        scale = 1 if is_mean else positives * terms_per_user(objective.kind, columns)
        objective = Objective(
            objective.kind, target, weight, objective.l2, objective.temperature, float(scale)
        )
        return Batch(users, items, shared, seed), objective

    def _learn_staged(
        self, objective: Objective, inputs: tuple[Tensor | None, ...], given: Given
    ) -> Tensor | None:
        """The loss, or None if the back end does not prepare for this kind of step."""
        copies = [None if tensor is None else tensor.clone() for tensor in inputs]
        batch, objective = self._examples(objective, *copies)
        self.staged = None  # which frees its scratch first
        door = Door(self._backend())
        prepared = door.prepared_step(self.learner, self.binding.mirror, batch, objective)
        if prepared is None:
            return None
        self.staged = Staged(prepared, batch, objective, given)
        self.constants = self._options(objective)
        return prepared()

    def _learn(self, objective: Objective, *inputs: Any) -> None:
        batch, objective = self._examples(objective, *inputs)
        positives, columns = batch.items.shape
        self.binding.before_step()
        statistics = Door(self._backend()).train_steps(self.learner, batch, objective, positives)
        self.binding.after_step()
        if statistics is not None:
            track_statistics(self.binding.head, statistics[0], positives * columns)

    def _replay(self, objective: Objective, inputs: tuple[Tensor | None, ...]) -> None:
        devices = [None if tensor is None else tensor.device for tensor in inputs]
        momenta = [norm.momentum for norm in self.binding.head.norms]
        constants = self.mode, self._options(objective), devices, momenta
        if constants != self.constants:
            self.graph = Graphed()
            self.constants = constants

        def learn(*tensors: Tensor) -> None:
            given = iter(tensors)
            self._learn(objective, *(None if each is None else next(given) for each in inputs))

        self.graph(learn, *(tensor for tensor in inputs if tensor is not None))
