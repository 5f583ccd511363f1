"""Ways to take a training step with BPR and Adam, all on the workload's own weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast import functional, optim
from ncf_fast_kernels.contract import Batch
from ncf_fast_kernels.reference.steps import averaged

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
    loss = _compiled(plain.bpr_of_ids, work) if compiled else plain.bpr_of_ids
    adam = _optimizer(torch.optim.Adam, work, [*parameters], fused=True)
    return looping(
        work,
        "dense adam",
        lambda b: loss(head, parameters[0], parameters[1], b.users, b.items),
        [adam],
        update,
    )


def torch_sparse(work: Workload, update: bool, compiled: bool = False) -> Stepper:
    """Lookups stay outside the compiled part, which cannot give sparse gradients."""
    (user, item, *dense), head = work.module.parameters(), work.module.head
    loss = _compiled(plain.bpr, work) if compiled else plain.bpr
    optimizers = [_optimizer(torch.optim.SparseAdam, work, [user, item])]
    if dense:
        optimizers.append(torch.optim.Adam(dense, lr=LEARNING_RATE, fused=True))

    def loss_of(batch: Batch) -> Tensor:
        rows = (
            F.embedding(batch.users, user, sparse=True),
            F.embedding(batch.items, item, sparse=True),
        )
        return loss(head, *rows)

    return looping(work, "lazy adam", loss_of, optimizers, update)


def ncf_fast_autograd(work: Workload, update: bool) -> Stepper:
    """`functional.bpr_loss` and `optim.LazyAdam` in the usual loop."""
    parameters, head = list(work.module.parameters()), work.module.head

    def loss_of(batch: Batch) -> Tensor:
        ids = batch.users, batch.items[:, 0], batch.items[:, 1:]
        return functional.bpr_loss(parameters[0], parameters[1], head, *ids, sparse=True)

    return looping(
        work, "lazy adam", loss_of, [_optimizer(optim.LazyAdam, work, [*parameters])], update
    )


def ncf_fast(work: Workload, update: bool = True) -> Stepper:
    """What `Recommender.fit` runs once a batch is drawn."""
    trainer = work.trainer
    door, learner = trainer.door, trainer.learner
    steps_per_call = trainer.steps_per_call if update else 1

    def learn(users: Tensor, items: Tensor) -> None:
        batch = Batch(users, items, seed=trainer.seed)
        if update:
            door.train_steps(learner, batch, trainer.objective, work.batch_size)
        else:
            mean = averaged(trainer.objective, *items.shape)
            result = door.loss(trainer.model, batch, mean, gradients=True)
            learner.loss_sum.add_(result.value, alpha=len(users))

    def advance(batch: Batch) -> None:
        if trainer.graph is None:
            learn(batch.users, batch.items)
        else:
            trainer.graph(learn, batch.users, batch.items)

    def run(steps: int) -> None:
        while steps:
            advance(batch := work.take(min(steps, steps_per_call)))
            steps -= len(batch.users) // work.batch_size

    def step(batch: Batch) -> Tensor:
        learner.loss_sum.zero_()
        advance(batch)
        trainer.publish()
        return learner.loss_sum / work.batch_size

    return Stepper("lazy adam" if update else "none", run, step)


STEPPERS: dict[str, Callable[[Workload, bool], Stepper]] = {
    "ncf_fast": ncf_fast,
    "ncf_fast_autograd": ncf_fast_autograd,
    "torch_dense": torch_dense,
    "torch_sparse": torch_sparse,
    "torch_compile_dense": partial(torch_dense, compiled=True),
    "torch_compile_sparse": partial(torch_sparse, compiled=True),
}
