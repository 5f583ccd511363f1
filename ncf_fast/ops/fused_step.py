"""The work of `optim.FusedStep`: one `train_steps`, which a GPU replays from a CUDA graph."""

from typing import Any

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Objective
from ncf_fast_kernels.preparing import PreparedStep
from ncf_fast_kernels.traits import loss_traits, terms_per_user

from . import batches, dispatch, flat_head
from .arguments import contiguous
from .binding import Binding, Mode, refusal
from .door import Door
from .graph import Graphed
from .row_optimizer import RowOptimizer, host_scalar

GRAPHED_DEVICES = {"cuda"}


class BoundStep:
    """Good for as long as it `serves`, since a graph holds the addresses of what it trains."""

    def __init__(self, criterion: Any, optimizer: RowOptimizer) -> None:
        self.criterion = criterion
        self.module = criterion.model
        self.binding = Binding(criterion, optimizer)
        self.mode: Mode | None = None
        self.prepared: PreparedStep | None = None
        self.prepared_by: Door | None = None
        self.is_graphed = self.binding.counts.device.type in GRAPHED_DEVICES
        self.graph = Graphed()
        self.constants: tuple[Any, ...] = ()  # what the graph takes to be constant

    def serves(self, criterion: Any, optimizer: RowOptimizer) -> bool:
        is_same = criterion is self.criterion and optimizer is self.binding.optimizer
        return is_same and self.binding.holds()

    def parsed(
        self, objective: Objective, *given: Tensor, **named: Tensor
    ) -> tuple[Batch, Objective]:
        traits = loss_traits(objective.kind)
        if traits.needs_target:
            return batches.labelled(objective, *given, **named)
        may_share = (
            traits.takes_shared_negatives and self.binding.head.architecture.shares_negatives
        )
        return batches.ranked(objective, *given, **named, may_share=may_share)

    def _refresh(self, pairs: int) -> Mode:
        binding = self.binding
        batch_norm, dropout = flat_head.training_modes(binding.head, pairs)
        if binding.head.architecture.batch_norm and not batch_norm:
            raise refusal("BatchNorm in eval mode")
        table = binding.trained[0]
        precision = dispatch.autocast_precision(table) or dispatch.matmul_precision(table)
        is_dense = not binding.embedding.sparse
        mode = Mode(batch_norm, dropout, is_dense, precision, *binding.refresh())
        if mode != self.mode:
            self.learner = binding.learner(mode)
            self.mode = mode
            self.prepared = None
        return mode

    def step(self, batch: Batch, objective: Objective) -> Tensor:
        """The loss of a batch that has at least one term."""
        if not batches.is_fusable(objective, self.criterion.reduction):
            raise refusal("labels or a weight that require a gradient")
        binding = self.binding
        positives, columns = batch.items.shape
        mode = self._refresh(positives * columns)
        seed = None
        if mode.dropout:  # the seed that the criterion would draw; a step adds its number
            seed = torch.randint(1 << 31, (), device=binding.counts.device) - binding.next_step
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
        if self.is_graphed:
            self._replay(objective, inputs)
        elif (loss := self._learn_prepared(objective, *inputs)) is None:
            self._learn(objective, *inputs)
        binding.finish()
        return binding.loss_sum.div(host_scalar(positives, dtype)) if loss is None else loss

    def _door(self) -> Door:
        backend = self.module.backend
        return Door(self.binding.table_groups.first["backend"] if backend == "auto" else backend)

    def _examples(self, objective: Objective, *inputs: Any) -> tuple[Batch, Objective]:
        users, items, shared, seed, target, weight = inputs
        positives, columns = items.shape
        is_mean = self.criterion.reduction == "mean"
        scale = 1 if is_mean else positives * terms_per_user(objective.kind, columns)
        objective = Objective(
            objective.kind, target, weight, objective.l2, objective.temperature, float(scale)
        )
        return Batch(users, items, shared, seed), objective

    def _learn_prepared(self, objective: Objective, *inputs: Any) -> Tensor | None:
        """The loss, or None if the back end does not prepare for this kind of step."""
        batch, objective = self._examples(objective, *inputs)
        door = self._door()
        if self.prepared is not None and door == self.prepared_by:
            loss = self.prepared(batch, objective)
            if loss is not None:
                return loss
        self.prepared = door.prepared_step(self.learner, self.binding.mirror, batch, objective)
        self.prepared_by = door
        return None if self.prepared is None else self.prepared(batch, objective)

    def _learn(self, objective: Objective, *inputs: Any) -> None:
        batch, objective = self._examples(objective, *inputs)
        positives, columns = batch.items.shape
        self.binding.before_step()
        statistics = self._door().train_steps(self.learner, batch, objective, positives)
        self.binding.after_step()
        if statistics is not None:
            flat_head.track_statistics(self.binding.head, statistics[0], positives * columns)

    def _replay(self, objective: Objective, inputs: tuple[Tensor | None, ...]) -> None:
        devices = [None if tensor is None else tensor.device for tensor in inputs]
        momenta = [norm.momentum for norm in self.binding.head.norms]
        loss = objective.l2, objective.temperature, self.criterion.reduction
        constants = self.mode, self._door(), loss, devices, momenta
        if constants != self.constants:
            self.graph = Graphed()
            self.constants = constants

        def learn(*tensors: Tensor) -> None:
            given = iter(tensors)
            self._learn(objective, *(None if each is None else next(given) for each in inputs))

        self.graph(learn, *(tensor for tensor in inputs if tensor is not None))
