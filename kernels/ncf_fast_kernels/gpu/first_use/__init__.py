"""On a GPU, each kernel variant must match the reference before it sees real data.

No simulator shows a fault of ptxas, the driver or the hardware. A trial runs on scratch tensors
that are laid out like the caller's, so that it compiles the very variant that the caller is about
to launch. It runs twice, and the reference runs on the CPU.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ...compiling import CLOCK
from ...contract import (
    Batch,
    Draws,
    Halves,
    KernelError,
    Learner,
    Model,
    Objective,
    RowState,
    Rule,
    Seen,
    SortedPairs,
    Table,
    is_capturing,
)
from .. import tiling
from ..launch import INTERPRETED, is_abstract
from . import trials
from .comparison import Trial, fault_of

CHECKED_DEVICES = set() if INTERPRETED else {"cuda"}
VERDICTS: dict[Hashable, str | None] = {}  # for each variant, what is wrong with it
SEED = 0


def variant(argument: Any) -> Hashable:
    """Give as much of an argument as a kernel can be specialised on."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, Table):
        return tuple(part if part is None else (variant(part), part.stride(0)) for part in argument)
    if isinstance(argument, RowState):
        return variant((argument.mean, argument.square))
    if isinstance(argument, Objective):
        return variant(argument._replace(l2=bool(argument.l2), temperature=1.0, scale=1.0)[:])
    if isinstance(argument, Rule):
        return variant((argument.kind, argument.step, argument.lr, bool(argument.weight_decay)))
    if isinstance(argument, Draws):  # the kernel takes its positions at any alignment
        return variant((argument.pairs, argument.seed, argument.shared, argument.weights))
    if isinstance(argument, SortedPairs):
        return variant(argument._replace(num_items=0)[:])
    return tuple(map(variant, argument)) if isinstance(argument, tuple) else argument


def judge(prepare: Callable[..., Trial], arguments: tuple[Any, ...]) -> str | None:
    try:
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            tiling.on_one_processor(),
        ):
            return fault_of(prepare(torch.Generator().manual_seed(SEED), *arguments))
    except (torch.OutOfMemoryError, IndexError):
        raise  # neither says anything about this variant
    except Exception as error:
        return f"could not be compiled or run ({type(error).__name__}: {error})"


def is_checked(like: Tensor) -> bool:
    return like.device.type in CHECKED_DEVICES and not is_abstract(like)


def check(
    name: str,
    like: Tensor,
    prepare: Callable[..., Trial],
    *arguments: Any,
    detail: Hashable = None,
) -> None:
    """Raise KernelError if this variant, on the device of `like`, fails its trial."""
    if not is_checked(like):
        return
    key = name, like.device, variant(arguments), detail
    if key not in VERDICTS:
        if is_capturing(like):
            return  # a trial reads results back, which a graph cannot hold
        with CLOCK:
            CLOCK.announce()
            VERDICTS[key] = judge(prepare, arguments)
    if VERDICTS[key] is not None:
        raise KernelError(f"the Triton kernel for {name} on {like.device} {VERDICTS[key]}")


def tiles_of(model: Model, batch: Batch) -> Hashable:
    return tiling.of_pass(model, batch) if tiling.REAL_TILES else None


def check_score(model: Model, batch: Batch) -> None:
    check("scores", model.head, trials.score, model, batch, detail=tiles_of(model, batch))


def check_loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> None:
    arguments = model, batch, objective, gradients
    check("the loss", model.head, trials.loss, *arguments, detail=tiles_of(model, batch))


def check_top_k(model: Model, users: Halves, items: Halves, seen: Seen | None, k: int) -> None:
    cut = tiling.of_ranking(model)
    arguments = model, users, items, seen is not None, cut.count(items.rows) <= k
    check("top-k", model.head, trials.top_k, *arguments, detail=(cut, users.rows == 1))


def check_update(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    detail = table.shape[1:], table.stride(0), torch.are_deterministic_algorithms_enabled()
    check("row updates", table, trials.update, table, state, ids, gradients, rule, detail=detail)


def check_step(learner: Learner, examples: Draws | Batch, objective: Objective) -> None:
    model = learner.model
    if not is_checked(model.head):
        return
    if isinstance(examples, Draws):
        is_shared = examples.shared and model.architecture.shares_negatives
        ids = examples.positions
        batch = Batch(ids, ids, ids if is_shared else None)
    else:
        batch = examples
    detail = variant(model), tiles_of(model, batch)
    check("a step", model.head, trials.step, learner, examples, objective, detail=detail)


def check_sample(pairs: SortedPairs, positions: Tensor, negatives: int, seed: Tensor) -> None:
    check("sampling", positions, trials.sample, pairs, positions, seed)
