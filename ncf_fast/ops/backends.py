"""Which back end serves a call. Only `door` runs an operation on the answer."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import (
    Backend,
    Batch,
    BothBags,
    Differentiated,
    Draws,
    Gradients,
    Halves,
    KernelError,
    Learner,
    Mirror,
    Model,
    Objective,
    Pairs,
    PooledSteps,
    Precision,
    PreparedLoss,
    PreparedStep,
    PreparedUpdates,
    Result,
    RowState,
    Rule,
    Seen,
    Trained,
    are_fusable,
    finished_model,
    gradient_at,
)
from ncf_fast_kernels.screen import Request, Search

from ..common.limits import BACKENDS, check_choice
from . import checks
from .checks import GradientForm, check_bags

T = TypeVar("T")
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
    if isinstance(subject, Model):
        return load(name).unsupported(subject)
    return load(name).unsupported_table(subject)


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


def run(requested: str, subject: Model | Tensor, operation: Callable[[Backend], T]) -> T:
    return run_on(choose(requested, subject), requested, operation)


def run_on(backend: Backend, requested: str, operation: Callable[[Backend], T]) -> T:
    """Under "auto", a kernel that fails its first-use check gives way to the reference."""
    try:
        return operation(backend)
    except KernelError as error:
        if requested != "auto":
            raise
        _warn_once(backend.NAME, f"A KERNEL FAILED ITS CHECK, please report this. {error}")
        return operation(load("reference"))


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


Differentiator = Callable[[Tensor, Batch, Objective], Differentiated]  # the tensor is the flat head


class Door(NamedTuple):
    """The contract's operations. Each checks its arguments, then runs where `dispatch` says."""

    backend: str  # as the user asked for it, so perhaps "auto"

    def served_by(self, model: Model) -> str:
        """The name of the back end that takes this model, to show to the user."""
        return choose(self.backend, model).NAME

    def score(self, model: Model, batch: Batch) -> Result:
        checks.check_model(model)
        checks.check_batch(model.architecture, batch, model.head.device)
        return run(self._for(batch), model, lambda backend: backend.score(model, batch))

    def loss(self, model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
        checks.check_loss(model, batch, objective)

        def loss(backend: Backend) -> Result:
            return backend.loss(model, batch, objective, gradients)

        return run(self._for(batch), model, loss)

    def differentiator(self, model: Model, dense: bool) -> Differentiator:
        """`loss` with its gradients, while the caller sees to it that the tables do not move.

        They are summed by id if the back end prefers that.
        """
        checks.check_model(model)
        form = model.head.shape, model.head.dtype, model.head.device
        chosen = choose(self.backend, model)
        prepare = getattr(chosen, "prepare_loss", None)
        prepared: PreparedLoss | None = prepare(model, dense) if prepare else None

        def differentiate(head: Tensor, batch: Batch, objective: Objective) -> Differentiated:
            checks.check_contiguous("the head", head, *form)
            checks.check_batch(model.architecture, batch, head.device)
            checks.check_objective(objective, batch, model)
            backend = chosen if batch.items.shape[1] else load("reference")
            if prepared and backend is chosen and (found := prepared(head, batch, objective)):
                return found

            def loss(backend: Backend) -> Result:
                return backend.loss(model._replace(head=head), batch, objective, True)

            result = run_on(backend, self.backend, loss)
            user_rows, item_rows, of_head = cast(Gradients, result.gradients)
            user = gradient_at(batch.users, user_rows, model.user.rows)
            item = gradient_at(batch.item_ids, item_rows, model.item.rows)
            return Differentiated(result.value, result.statistics, user, item, of_head)

        return differentiate

    def _for(self, batch: Batch) -> str:
        """Kernels expect at least one item per user, which the reference does not."""
        return self.backend if batch.items.shape[1] else "reference"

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

        def top_k(backend: Backend) -> tuple[Tensor, Tensor]:
            return backend.top_k(model, users, items, seen, k)

        return run(self.backend, model, top_k)

    def can_search(self, model: Model) -> bool:
        return hasattr(choose(self.backend, model), "search")

    def search(self, model: Model, request: Request) -> tuple[np.ndarray, np.ndarray]:
        """Only if `can_search`."""
        checks.check_request(model, request)
        search: Search = cast(Any, choose(self.backend, model)).search
        return search(model, request)

    def update_rows(
        self,
        table: Tensor,
        state: RowState,
        ids: Tensor | None,
        gradients: Tensor,
        rule: Rule,
        *,
        keep_gradients: bool = False,
    ) -> None:
        """Unless told to keep them, a back end may overwrite the gradients."""
        checks.check_trained(table, state, rule)
        checks.check_gradients(table, ids, gradients)

        def update_rows(backend: Backend) -> None:
            needs_copy = keep_gradients and backend.SUMS_IN_PLACE and ids is not None
            given = gradients.clone() if needs_copy else gradients
            backend.update_rows(table, state, ids, given, rule)

        run(self.backend, table, update_rows)

    def sample(
        self, model: Model, pairs: Pairs, positions: Tensor, negatives: int, seed: Tensor
    ) -> Batch:
        """`model` is not read: the back end that takes it draws its batches too."""
        checks.check_sampling(pairs, positions, seed)
        if positions.device != model.head.device:
            raise ValueError(f"the pairs must be on {model.head.device}, not {positions.device}")

        def sample(backend: Backend) -> Batch:
            return backend.sample(pairs, positions, negatives, seed)

        return run(self.backend, model, sample)

    def train_steps(
        self,
        learner: Learner | checks.CheckedLearner,
        examples: Draws | Batch,
        objective: Objective,
        batch_size: int,
    ) -> Tensor | None:
        if isinstance(learner, checks.CheckedLearner):
            checked = learner
            checked.check()
        else:
            checked = checks.CheckedLearner(learner)
        checks.check_examples(checked.model, examples, objective, batch_size)

        def train_steps(backend: Backend) -> Tensor | None:
            return backend.train_steps(checked.learner, examples, objective, batch_size)

        return run(self.backend, checked.model, train_steps)

    def prepared_step(
        self, learner: checks.CheckedLearner, mirror: Mirror, batch: Batch, objective: Objective
    ) -> PreparedStep | None:
        """The caller may refill the batch, and must see to it that no tensor moves."""
        prepare = getattr(choose(self.backend, learner.model), "prepare_step", None)
        checks.check_examples(learner.model, batch, objective, 1)
        return prepare(learner.learner, mirror, batch, objective) if prepare else None

    def prepared_updates(
        self, trained: Sequence[Trained], shapes: Sequence[torch.Size], rule: Rule
    ) -> Callable[[Sequence[Tensor], Rule], None] | None:
        """For rules of this kind, while the caller sees to it that no tensor moves.

        What it returns takes the `grad` of each table's parameter, which has one of `shapes`.
        """
        backend, *others = {choose(self.backend, each.table) for each in trained}
        prepare = getattr(backend, "prepare_updates", None)
        if others or prepare is None:
            return None
        for table, state, steps in trained:
            checks.check_trained(table, state, rule._replace(step=steps))
        prepared: PreparedUpdates = prepare(trained)
        tables = [each.table for each in trained]
        forms = list(map(GradientForm, tables, shapes))

        def update(gradients: Sequence[Tensor], rule: Rule) -> None:
            prepared(list(map(GradientForm.rows_of, forms, gradients)), rule)

        return update

    def chunk_factor(self, model: Model) -> int:
        return choose(self.backend, model).CHUNK_FACTOR

    def steps_per_call(self, learner: Learner, batch_size: int, columns: int) -> int:
        backend = choose(self.backend, learner.model)
        return backend.steps_per_call(learner, batch_size, columns)

    def has_pooled_steps(self, learner: Learner, shared: bool) -> bool:
        backend = choose(self.backend, learner.model)
        return hasattr(backend, "pooled_steps") and are_fusable(learner, shared)

    def pooled_steps(
        self, learner: Learner, bags: BothBags, draws: Draws, objective: Objective, batch_size: int
    ) -> Tensor | None:
        """Only where `has_pooled_steps`."""
        checks.check_learner(learner)
        check_bags(learner, bags)
        model = finished_model(learner, bags)
        checks.check_examples(model, draws, objective, batch_size)
        steps: PooledSteps = vars(choose(self.backend, model))["pooled_steps"]
        return steps(learner, bags, draws, objective, batch_size)
