"""Ways to take a step that suit only some cases, or that run only when they are asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast import Recommender
from ncf_fast.ops.graph import Graphed
from ncf_fast.training.trainer import Trainer
from ncf_fast_kernels.contract import Batch

from . import plain
from .libraries import MOST_DENSE_ROWS
from .measure import repeating
from .steppers import Stepper, looping, ncf_fast, optimizer_label
from .workload import LEARNING_RATE, Workload

ADAGRAD_EPS = 1e-20  # under the root


def torch_four_tables(work: Workload) -> Stepper | None:
    """It trains a copy of the tables, which it exchanges with the workload's only when checked."""
    shape, case = work.settings.architecture, work.case
    if not (shape.factors and shape.hidden) or case.num_users + case.num_items > MOST_DENSE_ROWS:
        return None
    head, objective = work.module.head, work.trainer.objective
    packed = work.trainer.model.user.parts + work.trainer.model.item.parts
    tables = [part.contiguous().requires_grad_() for part in packed]
    adam = torch.optim.Adam([*tables, *head.parameters()], lr=LEARNING_RATE, fused=True)
    loss_of = partial(plain.loss_of_four_tables, head, objective, tables=tables)
    stepper: Any = looping(work, "dense adam", loss_of, [adam])

    def step(batch: Batch) -> Tensor:
        for table, part in zip(tables, packed, strict=True):
            table.detach().copy_(part)
        loss = stepper.step(batch)
        for table, part in zip(tables, packed, strict=True):
            part.copy_(table.detach())
        return loss

    return stepper._replace(step=step)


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


def _trainer(work: Workload, optimizer: str | None = None, backend: str = "auto") -> Trainer:
    """Of the workload's weights, with state of its own."""
    settings = replace(work.settings, backend=backend)
    if optimizer is not None:
        # A row's gradient shrinks as the batch grows, and only SGD does not undo that.
        rate = LEARNING_RATE * (work.batch_size if optimizer == "sgd" else 1)
        settings = replace(settings, optimizer=optimizer, learning_rate=rate)
    return Trainer(work.module, work.trainer.examples, settings)


def whole_epochs(work: Workload, optimizer: str | None = None) -> Stepper:
    """As `fit` runs them, shuffling and sampling included."""
    trainer = _trainer(work, optimizer)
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


def _step_with(optimizer: str, work: Workload) -> Stepper:
    return ncf_fast(work, trainer=_trainer(work, optimizer))


def _reference(work: Workload) -> Stepper:
    return ncf_fast(work, trainer=_trainer(work, backend="reference"))


def _on_one_thread(make: Callable[[Workload], Stepper | None], work: Workload) -> Stepper | None:
    stepper = make(work)
    if stepper is None:
        return None

    def run(count: int) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        stepper.run(count)
        torch.set_num_threads(threads)

    return stepper._replace(run=run)


VARIANTS: dict[str, Callable[[Workload], Stepper | None]] = {
    "torch_four_tables": torch_four_tables,
    "torch_compile_adagrad": torch_compile_adagrad,
    "ncf_fast_fit": whole_epochs,
    "ncf_fast_sgd": partial(_step_with, "sgd"),
    "ncf_fast_adagrad": partial(_step_with, "rowwise_adagrad"),
    "ncf_fast_fit_sgd": partial(whole_epochs, optimizer="sgd"),
    "ncf_fast_fit_adagrad": partial(whole_epochs, optimizer="rowwise_adagrad"),
    "ncf_fast_reference": _reference,
    "ncf_fast_one_thread": partial(_on_one_thread, ncf_fast),
    "ncf_fast_fit_one_thread": partial(_on_one_thread, whole_epochs),
    "ncf_fast_default_fit": default_fit,
    "ncf_fast_default_fit_one_thread": partial(_on_one_thread, default_fit),
}


def usual_variants(work: Workload) -> list[str]:
    """Those that run unless `--only` chooses."""
    names = ["torch_four_tables", "torch_compile_adagrad"]
    if work.case.data is not None:
        names.append("ncf_fast_fit")
    if work.is_plain and work.settings.model == "mf":  # implicit's BPR keeps no moments either
        names += ["ncf_fast_sgd", "ncf_fast_adagrad", "ncf_fast_fit_sgd", "ncf_fast_fit_adagrad"]
    if work.settings.batch_norm:
        names.append("ncf_fast_reference")
    return names
