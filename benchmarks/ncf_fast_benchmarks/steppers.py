"""Ways to take a training step with Adam, all on the workload's own weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast import nn, optim
from ncf_fast.ops.flat_head import track_statistics
from ncf_fast.training.trainer import Trainer
from ncf_fast_kernels.contract import Batch
from ncf_fast_kernels.reference.steps import averaged
from ncf_fast_kernels.traits import loss_traits

from . import plain
from .measure import Repeatable, repeating
from .workload import LEARNING_RATE, Workload


class Stepper(NamedTuple):
    optimizer: str
    run: Repeatable
    step: Callable[[Batch], Tensor] | None = None  # gives its loss; None for a model of its own
    triples: int | None = None  # in one repetition, where that is not a batch


def _optimizer(
    kind: Any, work: Workload, parameters: list[Tensor], **options: Any
) -> torch.optim.Optimizer:
    """With the tables' state in the workload's tensors."""
    optimizer = kind(parameters, lr=LEARNING_RATE, **options)
    for table, state in zip(parameters[:2], work.trainer.learner.states, strict=False):
        dtype = torch.int64 if kind is optim.LazyAdam else torch.float32
        step = 0 if kind is torch.optim.SparseAdam else table.new_zeros((), dtype=dtype)
        optimizer.state[table] = {"step": step, "exp_avg": state.mean, "exp_avg_sq": state.square}
    return optimizer


def looping(
    work: Workload,
    label: str,
    loss_of: Callable[[Batch], Tensor],
    optimizers: list[torch.optim.Optimizer],
    update: bool = True,
) -> Stepper:
    """The usual loop."""
    device, low = work.case.device, work.case.precision == "bf16"

    def step(batch: Batch) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=low):
            loss = loss_of(batch)
        loss.backward()
        for optimizer in optimizers:
            if update:
                optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return Stepper(label if update else "none", repeating(lambda: step(work.take())), step)


def _compiled(function: Callable[..., Tensor], work: Workload) -> Callable[..., Tensor]:
    graphs = work.case.device.type == "cuda"
    compiled = torch.compile(function, dynamic=False, mode="reduce-overhead" if graphs else None)

    def call(*arguments: Any) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*arguments)

    return call


def torch_dense(work: Workload, update: bool, compiled: bool = False) -> Stepper:
    parameters, head = list(work.module.parameters()), work.module.head
    objective = work.trainer.objective
    loss = _compiled(plain.loss_of_tables, work) if compiled else plain.loss_of_tables
    adam = _optimizer(torch.optim.Adam, work, [*parameters], fused=True)

    def loss_of(batch: Batch) -> Tensor:
        return loss(head, objective, batch, parameters[0], parameters[1])

    return looping(work, "dense adam", loss_of, [adam], update)


def torch_sparse(work: Workload, update: bool, compiled: bool = False) -> Stepper:
    """Lookups stay outside the compiled part, which cannot give sparse gradients."""
    (user, item, *dense), head = work.module.parameters(), work.module.head
    objective = work.trainer.objective
    loss = _compiled(plain.loss, work) if compiled else plain.loss
    optimizers = [_optimizer(torch.optim.SparseAdam, work, [user, item])]
    if dense:
        optimizers.append(torch.optim.Adam(dense, lr=LEARNING_RATE, fused=True))

    def loss_of(batch: Batch) -> Tensor:
        p = F.embedding(batch.users, user, sparse=True)
        q = F.embedding(plain.item_ids(batch), item, sparse=True)
        return loss(head, objective, batch, p, q)

    return looping(work, "lazy adam", loss_of, optimizers, update)


def _criterion(work: Workload) -> tuple[torch.nn.Module, Callable[[Batch], tuple[Tensor, ...]]]:
    """One of `nn`'s losses, and what gives a batch as its arguments."""
    module, objective = work.module, work.trainer.objective

    def triples(batch: Batch) -> tuple[Tensor, ...]:
        negatives = batch.items[:, 1:] if batch.shared is None else batch.shared[None]
        return batch.users, batch.items[:, 0], negatives

    if objective.kind == "bpr":
        return nn.BPRLoss(module), triples
    if objective.kind == "softmax":
        return nn.SoftmaxLoss(module, temperature=objective.temperature), triples
    labels = work.labels[: work.batch_size]
    return nn.BCEWithLogitsLoss(module), lambda batch: (batch.users, batch.items, labels)


def ncf_fast_autograd(work: Workload, update: bool) -> Stepper:
    """One of `nn`'s losses and `optim.LazyAdam` in the usual loop."""
    criterion, arguments = _criterion(work)
    adam = _optimizer(optim.LazyAdam, work, list(work.module.parameters()))
    return looping(work, "lazy adam", lambda batch: criterion(*arguments(batch)), [adam], update)


def ncf_fast_fused_step(work: Workload, update: bool = True) -> Stepper:
    """The same loss and optimizer in `optim.FusedStep`, which always updates."""
    criterion, arguments = _criterion(work)
    adam = _optimizer(optim.LazyAdam, work, list(work.module.parameters()))
    fused = optim.FusedStep(criterion, adam)

    def step(batch: Batch) -> Tensor:
        return fused(*arguments(batch))

    if work.case.precision == "bf16":
        step = torch.autocast(work.case.device.type, torch.bfloat16)(step)
    return Stepper("lazy adam", repeating(lambda: step(work.take())), step)


def optimizer_label(trainer: Trainer) -> str:
    return trainer.settings.optimizer.replace("rowwise", "row-wise").replace("_", " ")


def ncf_fast(work: Workload, update: bool = True, trainer: Trainer | None = None) -> Stepper:
    """What `Recommender.fit` runs once a batch is drawn."""
    trainer = trainer or work.trainer
    door, learner = trainer.door, trainer.learner
    steps_per_call = trainer.steps_per_call if update else 1
    has_labels = loss_traits(trainer.objective.kind).needs_target

    def learn(users: Tensor, items: Tensor, shared: Tensor | None = None) -> None:
        batch = Batch(users, items, shared, trainer.seed)
        objective = trainer.objective
        if has_labels:
            objective = objective._replace(target=work.labels[: len(users)])
        if update:
            statistics = door.train_steps(learner, batch, objective, work.batch_size)
            for of_step in () if statistics is None else statistics:
                track_statistics(work.module.head, of_step, work.batch_size * items.shape[1])
        else:
            mean = averaged(objective, *items.shape)
            result = door.loss(trainer.model, batch, mean, gradients=True)
            learner.loss_sum.add_(result.value, alpha=len(users))

    def advance(batch: Batch) -> None:
        indices = [tensor for tensor in batch if tensor is not None]
        if trainer.graph is None:
            learn(*indices)
        else:
            trainer.graph(learn, *indices)

    def run(steps: int) -> None:
        while steps:
            advance(batch := work.take(min(steps, steps_per_call)))
            steps -= len(batch.users) // work.batch_size

    def step(batch: Batch) -> Tensor:
        learner.loss_sum.zero_()
        trainer.model.head.copy_(work.trainer.model.head)
        advance(batch)
        trainer.publish()
        return learner.loss_sum / work.batch_size

    return Stepper(optimizer_label(trainer) if update else "none", run, step)


STEPPERS: dict[str, Callable[[Workload, bool], Stepper]] = {
    "ncf_fast": ncf_fast,
    "ncf_fast_fused_step": ncf_fast_fused_step,
    "ncf_fast_autograd": ncf_fast_autograd,
    "torch_dense": torch_dense,
    "torch_sparse": torch_sparse,
    "torch_compile_dense": partial(torch_dense, compiled=True),
    "torch_compile_sparse": partial(torch_sparse, compiled=True),
}
