"""The work of `optim.FusedStep`: one `train_steps`, which a GPU replays from a CUDA graph."""

from typing import Any

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Objective
from ncf_fast_kernels.traits import loss_traits, terms_per_user

from . import batches, dispatch, flat_head
from .arguments import contiguous
from .binding import Binding, Mode, refusal
from .door import Door
from .graph import GRAPHED_DEVICES, Graphed
from .row_optimizer import RowOptimizer, host_scalar
from .staged import Given, Staged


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
        if not batches.is_fusable(objective, self.criterion.reduction):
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
            flat_head.track_statistics(self.binding.head, statistics[0], positives * columns)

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
