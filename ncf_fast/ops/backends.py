"""The only way from tensors to a back end: choose one, check the arguments, and call it."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import (
    Backend,
    Batch,
    BoundLoss,
    BoundSteps,
    Differentiated,
    Draws,
    Halves,
    KernelError,
    Learner,
    Mirror,
    Model,
    Objective,
    Precision,
    Result,
    RowState,
    Rule,
    Seen,
    SortedPairs,
    Trained,
)
from ncf_fast_kernels.reference.steps import PLAIN, bind_loss
from ncf_fast_kernels.screen import Request

from ..common.limits import BACKENDS, check_choice
from . import checks
from .checks import GradientForm
from .guard import are_same
from .softmax import loss_in_chunks

_MODULES = {"triton": "gpu", "numba": "cpu", "reference": "reference"}
_FUSED = {"cuda": "triton", "cpu": "numba"}

if hasattr(os, "register_at_fork"):
    # The parent's OpenMP threads are gone, and torch would wait for them for ever. This cannot wait
    # for a back end to be loaded, which may first happen in the child.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


@cache
def load(name: str) -> Backend:
    return cast(Backend, import_module(f"ncf_fast_kernels.{_MODULES[name]}"))


@cache
def _is_installed(name: str) -> bool:
    return name == "reference" or find_spec(name) is not None


def why_not(name: str, subject: Model | Tensor) -> str | None:
    """Why a back end cannot take this model or table, or None if it can."""
    if not _is_installed(name):
        return f"the {name} package is not installed"
    tensors: Sequence[Tensor | None] = (
        (*subject.user, *subject.item, subject.head) if isinstance(subject, Model) else (subject,)
    )
    for tensor in tensors:
        if tensor is not None and (reason := load(name).unsupported_table(tensor)):
            return reason
    return None


@cache
def _warn_once(name: str, reason: str) -> None:
    message = f"ncf_fast is using plain PyTorch, which is slower, in place of {name}: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def choose(requested: str, subject: Model | Tensor) -> Backend:
    check_choice("backend", requested, BACKENDS)
    device = (subject.head if isinstance(subject, Model) else subject).device
    name = _FUSED.get(device.type, "reference") if requested == "auto" else requested
    reason = why_not(name, subject)
    if reason is None:
        return load(name)
    if requested != "auto":
        raise ValueError(f"the {name} back end cannot run this: {reason}")
    _warn_once(name, reason)
    return load("reference")


def raise_pending_index_error(device: torch.device | str | None) -> None:
    kernels = sys.modules.get("ncf_fast_kernels.gpu")  # never loaded, it has nothing to report
    if kernels is not None:
        default = "cuda" if torch.cuda.is_initialized() else "cpu"
        kernels.raise_pending_index_error(default if device is None else device)


def raise_flagged_index_error(device: torch.device) -> None:
    """The same, but only for kernels that have finished, so that a good step waits for nothing."""
    kernels = sys.modules.get("ncf_fast_kernels.gpu")
    if kernels is not None:
        kernels.raise_flagged_index_error(device)


def autocast_precision(tensor: Tensor) -> Precision | None:
    """What autocast allows on this tensor's device, if it is on."""
    kind = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else None
    if kind is None or not torch.is_autocast_enabled(kind):
        return None
    # fp16 has tf32's ten bits of mantissa, and tf32 cannot overflow under a scaled loss.
    return "bf16" if torch.get_autocast_dtype(kind) == torch.bfloat16 else "tf32"


def matmul_precision(tensor: Tensor) -> Precision:
    allowed = tensor.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "fp32"


class CheckedBackend(NamedTuple):
    """The contract's operations. Each validates its arguments and calls a back end."""

    requested: str  # the user's `backend`, so perhaps "auto"

    def name_for(self, subject: Model | Tensor) -> str:
        """The name of the back end that takes this model or table."""
        return choose(self.requested, subject).NAME

    def _operation(self, subject: Model | Tensor, get: Callable[[Backend], Any]) -> Any:
        """Under "auto", a kernel that fails its first-use check gives way to the reference."""
        backend = choose(self.requested, subject)
        run = get(backend)

        def call(*arguments: Any) -> Any:
            try:
                return run(*arguments)
            except KernelError as error:
                if self.requested != "auto":
                    raise
                _warn_once(backend.NAME, f"A KERNEL FAILED ITS CHECK, please report this. {error}")
                return get(load("reference"))(*arguments)

        return call

    def _call(self, subject: Model | Tensor, operation: str, *arguments: Any) -> Any:
        return self._operation(subject, attrgetter(operation))(*arguments)

    def _for(self, batch: Batch) -> "CheckedBackend":
        """Kernels expect at least one item per user, which the reference does not."""
        return self if batch.items.shape[1] else CheckedBackend("reference")

    def _chunk_size(self, model: Model, batch: Batch, objective: Objective) -> int:
        """Of the shared negatives, or 0 if the back end should take them all at once."""
        if batch.shared is None or objective.l2:
            return 0
        most = choose(self.requested, model).MOST_SHARED
        return most // 8 if len(batch.shared) > most else 0  # small chunks stay in the cache

    def score(self, model: Model, batch: Batch) -> Result:
        checks.check_model(model)
        checks.check_batch(model.architecture, batch, model.head.device)
        return self._for(batch)._call(model, "score", model, batch)

    def loss(self, model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
        checks.check_model(model)
        checks.check_loss(model, batch, objective)
        if size := self._chunk_size(model, batch, objective):
            return loss_in_chunks(self.loss, size, model, batch, objective, gradients)
        return self._for(batch)._call(model, "loss", model, batch, objective, gradients)

    def top_k(
        self, model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
    ) -> tuple[Tensor, Tensor]:
        checks.check_model(model)
        checks.check_halves("the users' halves", users, model)
        checks.check_halves("the items' halves", items, model)
        if seen is not None:
            checks.check_seen(seen, users.rows, model.head.device)
        if not users.rows or not 1 <= k <= items.rows:
            raise ValueError(f"cannot rank the best {k} of {items.rows} for {users.rows} users")
        return self._call(model, "top_k", model, users, items, seen, k)

    def can_search(self, model: Model) -> bool:
        return hasattr(choose(self.requested, model), "search")

    def search(self, model: Model, request: Request) -> tuple[np.ndarray, np.ndarray]:
        """Only if `can_search`."""
        checks.check_request(model, request)
        return self._call(model, "search", model, request)

    def update_rows(
        self, table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
    ) -> None:
        checks.check_trained(table, state, rule)
        checks.check_gradients(table, ids, gradients)
        self._call(table, "update_rows", table, state, ids, gradients, rule)

    def sample(
        self, model: Model, pairs: SortedPairs, positions: Tensor, negatives: int, seed: Tensor
    ) -> Batch:
        """`model` is not read: the back end that takes it draws its batches too."""
        checks.check_sampling(pairs, positions, seed)
        if positions.device != model.head.device:
            raise ValueError(f"the pairs must be on {model.head.device}, not {positions.device}")
        return self._call(model, "sample", pairs, positions, negatives, seed)

    def bind_loss(self, model: Model, dense: bool) -> BoundLoss:
        checks.check_model(model)
        form = model.head.shape, model.head.dtype, model.head.device
        run = self._operation(model, lambda backend: backend.bind_loss(model, dense))

        def loss(head: Tensor, batch: Batch, objective: Objective) -> Differentiated:
            checks.check_contiguous("the head", head, *form)
            checks.check_loss(model, batch, objective)
            if batch.items.shape[1] and not self._chunk_size(model, batch, objective):
                return run(head, batch, objective)
            return bind_loss(model, dense, PLAIN._replace(loss=self.loss))(head, batch, objective)

        return loss

    def bind_updates(
        self, tables: Sequence[Trained], shapes: Sequence[torch.Size], rule: Rule
    ) -> Callable[[Sequence[Tensor], Rule], None]:
        """For tables that one back end takes, and rules of this kind.

        What it returns takes the `grad` of each table's parameter, which has one of `shapes`.
        """
        for table, state, steps in tables:
            checks.check_trained(table, state, rule._replace(step=steps))
        run = self._operation(tables[0].table, lambda backend: backend.bind_updates(tables))
        forms = list(map(GradientForm, (each.table for each in tables), shapes))

        def update(gradients: Sequence[Tensor], rule: Rule) -> None:
            run(list(map(GradientForm.rows_of, forms, gradients)), rule)

        return update

    def bind_steps(self, learner: Learner, mirror: Mirror | None = None) -> BoundSteps:
        """Whoever refills the batch of the last call must see to it that no tensor has moved."""
        checks.check_learner(learner)
        model, last = learner.model, None
        run = self._operation(model, lambda backend: backend.bind_steps(learner, mirror))

        def steps(examples: Draws | Batch, objective: Objective, batch_size: int) -> Result:
            nonlocal last
            if last is None or not are_same((examples, objective, batch_size), last):
                checks.check_learner(learner)
                checks.check_examples(model, examples, objective, batch_size)
                if any(learner.tags) and examples.seed is None:
                    raise ValueError("steps with tags need a seed")
                last = (examples, objective, batch_size) if isinstance(examples, Batch) else None
            return run(examples, objective, batch_size)

        return steps

    def chunk_factor(self, model: Model) -> int:
        return choose(self.requested, model).CHUNK_FACTOR

    def steps_per_call(self, learner: Learner, batch_size: int, columns: int) -> int:
        return choose(self.requested, learner.model).steps_per_call(learner, batch_size, columns)
