"""Ways to take a training step, all on the workload's own weights."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast import Recommender, nn, optim
from ncf_fast.ops.graph import Graphed
from ncf_fast.ops.head import track_statistics
from ncf_fast.training.trainer import Trainer
from ncf_fast_kernels.contract import Batch
from ncf_fast_kernels.reference.steps import averaged
from ncf_fast_kernels.traits import loss_traits

from . import plain
from .measure import Repeatable, on_one_thread, repeating
from .workload import LEARNING_RATE, Workload

ADAGRAD_EPS = 1e-20  # under the root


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
) -> Stepper:
    """The usual loop."""
    device, low = work.case.device, work.case.precision == "bf16"

    def step(batch: Batch) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=low):
            loss = loss_of(batch)
        loss.backward()
        for optimizer in optimizers:
            if work.updates:
                optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return Stepper(label if work.updates else "none", repeating(lambda: step(work.take())), step)


def _compiled(function: Callable[..., Tensor], work: Workload) -> Callable[..., Tensor]:
    graphs = work.case.device.type == "cuda"
    compiled = torch.compile(function, dynamic=False, mode="reduce-overhead" if graphs else None)

    def call(*arguments: Any) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*arguments)

    return call


def torch_dense(work: Workload, compiled: bool = False) -> Stepper:
    parameters, head = list(work.module.parameters()), work.module.head
    objective = work.trainer.objective
    loss = _compiled(plain.loss_of_tables, work) if compiled else plain.loss_of_tables
    adam = _optimizer(torch.optim.Adam, work, [*parameters], fused=True)

    def loss_of(batch: Batch) -> Tensor:
        return loss(head, objective, batch, parameters[0], parameters[1])

    return looping(work, "dense adam", loss_of, [adam])


def torch_sparse(work: Workload, compiled: bool = False) -> Stepper:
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

    return looping(work, "lazy adam", loss_of, optimizers)


def triples_of(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    negatives = batch.items[:, 1:] if batch.shared is None else batch.shared[None]
    return batch.users, batch.items[:, 0], negatives


def ncf_fast_modules(work: Workload, fused: bool = False) -> Stepper:
    """One of `nn`'s losses and `LazyAdam`, in the usual loop or in `FusedStep`, which updates."""
    module, objective = work.module, work.trainer.objective
    losses: dict[str, Any] = {
        "bpr": nn.BPRLoss,
        "bce": nn.BCEWithLogitsLoss,
        "softmax": partial(nn.SoftmaxLoss, temperature=objective.temperature),
    }
    criterion = losses[objective.kind](module)
    adam = _optimizer(optim.LazyAdam, work, list(module.parameters()))
    call = optim.FusedStep(criterion, adam) if fused else criterion
    labels = work.labels[: work.batch_size] if objective.kind == "bce" else None

    def loss_of(batch: Batch) -> Tensor:
        return call(*(triples_of(batch) if labels is None else (batch.users, batch.items, labels)))

    if not fused:
        return looping(work, "lazy adam", loss_of, [adam])
    if work.case.precision == "bf16":
        loss_of = torch.autocast(work.case.device.type, torch.bfloat16)(loss_of)
    return Stepper("lazy adam", repeating(lambda: loss_of(work.take())), loss_of)


def plugin_stepper(make_step: Callable[..., Any], work: Workload) -> Stepper:
    """Its module has the workload's weights, but layers of its own, whose options it may change."""
    module = deepcopy(work.module, {id(each): each for each in work.module.parameters()})
    take_step, weights = make_step(module, LEARNING_RATE), list(module.parameters())

    def step(batch: Batch) -> Tensor:
        loss = take_step(*triples_of(batch))
        for weight in weights:
            weight.grad = None  # or the next implementation would add to it
        return torch.as_tensor(loss).detach()

    return Stepper("its own", repeating(lambda: step(work.take())), step)


def optimizer_label(trainer: Trainer) -> str:
    return trainer.settings.optimizer.replace("rowwise", "row-wise").replace("_", " ")


def _trainer(work: Workload, **changes: Any) -> Trainer:
    """Of the workload's weights, with state of its own."""
    if changes.get("optimizer") == "sgd":
        # A row's gradient shrinks as the batch grows, and only SGD does not undo that.
        changes["learning_rate"] = LEARNING_RATE * work.batch_size
    return Trainer(work.module, work.trainer.examples, replace(work.settings, **changes))


def ncf_fast(work: Workload, **changes: Any) -> Stepper:
    """What `Recommender.fit` runs once a batch is drawn, with any changes to the settings."""
    trainer = _trainer(work, **changes) if changes else work.trainer
    backend, learner = trainer.backend, trainer.learner
    steps_per_call = trainer.steps_per_call if work.updates else 1
    has_labels = loss_traits(trainer.objective.kind).needs_target

    def learn(users: Tensor, items: Tensor, shared: Tensor | None = None) -> None:
        batch = Batch(users, items, shared, trainer.seed)
        objective = trainer.objective
        if has_labels:
            objective = objective._replace(target=work.labels[: len(users)])
        if work.updates:
            statistics = trainer.steps(batch, objective, work.batch_size).statistics
            for of_step in () if statistics is None else statistics:
                track_statistics(work.module.head, of_step, work.batch_size * items.shape[1])
        else:
            mean = averaged(objective, *items.shape)
            result = backend.loss(trainer.model, batch, mean, gradients=True)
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

    return Stepper(optimizer_label(trainer) if work.updates else "none", run, step)


STEPPERS: dict[str, Callable[[Workload], Stepper]] = {
    "ncf_fast": ncf_fast,
    "ncf_fast_fused_step": partial(ncf_fast_modules, fused=True),
    "ncf_fast_autograd": ncf_fast_modules,
    "torch_dense": torch_dense,
    "torch_sparse": torch_sparse,
    "torch_compile_dense": partial(torch_dense, compiled=True),
    "torch_compile_sparse": partial(torch_sparse, compiled=True),
}


def torch_compile_adagrad(work: Workload) -> Stepper:
    """The compiled loss and row-wise Adagrad by `index_add_`, all in one graph on a GPU.

    It sorts nothing, so a row that repeats adds each gradient's square, and not their sum's.
    """
    head, objective, device = work.module.head, work.trainer.objective, work.case.device
    tables, dense = work.trainer.learner.parameters[:2], list(head.parameters())
    squares = [table.new_zeros(len(table)) for table in tables]
    on_gpu, low = device.type == "cuda", work.case.precision == "bf16"
    adam = torch.optim.Adam(dense, LEARNING_RATE, fused=True, capturable=on_gpu) if dense else None
    loss_of, last_loss = torch.compile(plain.loss, dynamic=False), torch.zeros((), device=device)

    def learn(users: Tensor, items: Tensor, shared: Tensor | None = None) -> None:
        batch = Batch(users, items, shared)
        p = F.embedding(users, tables[0]).requires_grad_()
        q = F.embedding(plain.item_ids(batch), tables[1]).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, enabled=low, cache_enabled=False):
            loss = loss_of(head, objective, batch, p, q)
        loss.backward()
        for table, square, ids, rows in zip(
            tables, squares, (users, batch.item_ids), (p, q), strict=True
        ):
            gradient = cast(Tensor, rows.grad).flatten(0, -2)
            square.index_add_(0, ids, gradient.square().mean(1))
            change = gradient * (square[ids, None] + ADAGRAD_EPS).rsqrt()
            table.index_add_(0, ids, change, alpha=-LEARNING_RATE)
        if adam is not None:
            adam.step()
            adam.zero_grad()
        last_loss.copy_(loss.detach())

    advance = partial(Graphed(), learn) if on_gpu else learn

    def step(batch: Batch) -> Tensor:
        advance(*(tensor for tensor in batch if tensor is not None))
        return last_loss

    return Stepper("row-wise adagrad", repeating(lambda: step(work.take())), step)


def whole_epochs(work: Workload, **changes: Any) -> Stepper:
    """As `fit` runs them, shuffling and sampling included."""
    trainer = _trainer(work, **changes)
    run = repeating(lambda: max(trainer.epoch(0)))
    return Stepper(optimizer_label(trainer), run, triples=trainer.examples.count * work.negatives)


def default_fit(work: Workload) -> Stepper | None:
    """A whole `fit` with no options. Its rate counts each pair of the data once."""
    data = work.case.data
    if data is None:
        return None
    model = Recommender(device=work.case.device, random_state=0)
    run = repeating(lambda: model.fit(data, show_progress=False))
    return Stepper("lazy adam", run, triples=len(data))


def _on_one_thread(make: Callable[[Workload], Stepper | None], work: Workload) -> Stepper | None:
    stepper = make(work)
    return None if stepper is None else stepper._replace(run=on_one_thread(stepper.run))


VARIANTS: dict[str, Callable[[Workload], Stepper | None]] = {
    "torch_compile_adagrad": torch_compile_adagrad,
    "ncf_fast_fit": whole_epochs,
    "ncf_fast_sgd": partial(ncf_fast, optimizer="sgd"),
    "ncf_fast_adagrad": partial(ncf_fast, optimizer="rowwise_adagrad"),
    "ncf_fast_fit_sgd": partial(whole_epochs, optimizer="sgd"),
    "ncf_fast_fit_adagrad": partial(whole_epochs, optimizer="rowwise_adagrad"),
    "ncf_fast_reference": partial(ncf_fast, backend="reference"),
    "ncf_fast_one_thread": partial(_on_one_thread, ncf_fast),
    "ncf_fast_default_fit": default_fit,
    "ncf_fast_default_fit_one_thread": partial(_on_one_thread, default_fit),
}


def applicable(work: Workload, is_asked_for: bool) -> list[str]:
    """The names of those that can take this workload. Some run only when they are asked for."""
    names = list(STEPPERS)
    if work.trainer.objective.log_probability is not None:  # which `nn`'s losses do not take
        names = [name for name in names if name not in ("ncf_fast_fused_step", "ncf_fast_autograd")]
    if not work.updates:
        return [name for name in names if name != "ncf_fast_fused_step"]
    if is_asked_for:
        return [*names, *VARIANTS]
    names.append("torch_compile_adagrad")
    if work.case.data is not None:
        names.append("ncf_fast_fit")
    if work.is_plain and work.settings.model == "mf":  # implicit's BPR keeps no moments either
        names += ["ncf_fast_sgd", "ncf_fast_adagrad", "ncf_fast_fit_sgd", "ncf_fast_fit_adagrad"]
    if work.settings.batch_norm:
        names.append("ncf_fast_reference")
    return names
