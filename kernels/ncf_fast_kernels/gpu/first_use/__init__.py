"""On a GPU, each kernel variant must match the reference before it sees real data.

No simulator shows a fault of ptxas, the driver or the hardware. A trial runs on scratch tensors
that are laid out like the caller's, so that it compiles the very variant that the caller is about
to launch. It runs twice, and the reference runs on the CPU.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ...contract import (
    Batch,
    Halves,
    KernelError,
    Model,
    Objective,
    Pairs,
    RowState,
    Rule,
    Table,
)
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
        return variant((argument.kind, argument.step, argument.lr))
    if isinstance(argument, Pairs):
        return variant(argument._replace(num_items=0)[:])
    return tuple(map(variant, argument)) if isinstance(argument, tuple) else argument


def judge(prepare: Callable[..., Trial], arguments: tuple[Any, ...]) -> str | None:
    try:
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            return fault_of(prepare(torch.Generator().manual_seed(SEED), *arguments))
    except (torch.OutOfMemoryError, IndexError):
        raise  # neither says anything about this variant
    except Exception as error:
        return f"could not be compiled or run ({type(error).__name__}: {error})"


def check(
    name: str,
    like: Tensor,
    prepare: Callable[..., Trial],
    *arguments: Any,
    detail: Hashable = None,
) -> None:
    """Raise KernelError if this variant, on the device of `like`, fails its trial."""
    if like.device.type not in CHECKED_DEVICES or is_abstract(like):
        return
    key = name, like.device, variant(arguments), detail
    if key not in VERDICTS:
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            return  # a trial reads results back, which a graph cannot hold
        VERDICTS[key] = judge(prepare, arguments)
    if VERDICTS[key] is not None:
        raise KernelError(f"the Triton kernel for {name} on {like.device} {VERDICTS[key]}")


def check_score(model: Model, batch: Batch) -> None:
    check("scores", model.head, trials.score, model, batch)


def check_loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> None:
    check("the loss", model.head, trials.loss, model, batch, objective, gradients)


def check_top_k(model: Model, users: Halves, items: Halves) -> None:
    check("top-k", model.head, trials.top_k, model, users, items)


def check_update(
    table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
) -> None:
    detail = table.shape[1:], table.stride(0), torch.are_deterministic_algorithms_enabled()
    check("row updates", table, trials.update, table, state, ids, gradients, rule, detail=detail)


def check_sample(pairs: Pairs, positions: Tensor, seed: Tensor) -> None:
    check("sampling", positions, trials.sample, pairs, positions, seed)
