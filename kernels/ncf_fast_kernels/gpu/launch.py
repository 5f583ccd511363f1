"""Every Triton launch, and the flag that kernels set on a bad index."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, fields, is_dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from ..contract import KernelError, is_capturing
from .plan import Span

INTERPRETED: bool = triton.knobs.runtime.interpret


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """`triton.jit` for a helper that kernels call.

    The interpreter runs a plain function just as well, and spends a millisecond on every call of a
    decorated one.
    """
    return function if INTERPRETED else triton.jit(function)


def count_up(start: Any, end: Any, step: Any = 1, **hints: Any) -> Iterator[Any]:
    """`tl.range` for Triton 3.6's interpreter, whose own takes no run-time bound."""
    index = tl.full((), 0, tl.int32) + start
    while index < end:
        yield index
        index += step


sweep = count_up if INTERPRETED else tl.range


def is_abstract(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


class ConstantSpan(Span):
    """A span whose derived spans are constexpr too."""

    @property
    def scratch(self) -> Span:
        return as_constant(super().scratch)

    @property
    def element(self) -> Span:
        return as_constant(super().element)


@lru_cache(maxsize=None, typed=True)
def as_constant(value: Any) -> Any:
    """A plan whose parts are constexpr too, or Triton 3.6 could not pass them on to a helper."""
    if isinstance(value, tuple):
        return tuple(map(as_constant, value))
    if isinstance(value, Span):
        return tl.constexpr(ConstantSpan(*astuple(value)))
    if is_dataclass(value) and not isinstance(value, type):
        parts = {part.name: as_constant(getattr(value, part.name)) for part in fields(value)}
        return tl.constexpr(replace(value, **parts))
    return tl.constexpr(value) if isinstance(value, str) else value


@cache
def refuse_pipelined_wgmma(compiled: Any) -> None:
    """A newer Triton might pipeline unasked. It shows as a wait that leaves products in flight.

    A variant's first launch is its first-use trial, so no caller's tensor has been touched yet.
    """
    if re.search(r"wgmma\.wait_group\.sync\.aligned\s+[1-9]", compiled.asm["ptx"]):
        raise KernelError(
            f"Triton {triton.__version__} pipelines a wgmma in {compiled.name}, which can race"
        )


def first_tensor(argument: Any) -> Tensor:
    return argument if isinstance(argument, Tensor) else first_tensor(argument[0])


def launch(kernel: Any, grid: int | tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument, which is a tensor or begins with one.

    The option `tiles` gives both its `TILE` and its warps.
    """
    grid = (grid,) if isinstance(grid, int) else grid
    if tiles := options.pop("tiles", None):
        options |= {"TILE": tiles.rows, "num_warps": tiles.warps}
    like = first_tensor(arguments)
    if is_abstract(like):
        devices = {leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)}
        if devices != {like.device}:
            raise RuntimeError(f"a kernel was given tensors on several devices: {devices}")
    elif not all(grid):
        return
    elif INTERPRETED:
        with np.errstate(all="ignore"):  # masked lanes are computed too, from whatever lies there
            kernel[grid](*arguments, **options)
    else:
        plans = {
            key: as_constant(options[key]).value for key, x in options.items() if is_dataclass(x)
        }
        with torch.cuda.device_of(like):
            # In a pipelined loop, Triton refills a wgmma's inputs while it still reads them.
            refuse_pipelined_wgmma(kernel[grid](*arguments, **options | plans, num_stages=1))


class Fault:
    """A word of host memory. It is pinned for a GPU, whose kernels then store straight into it.

    So a good batch costs no copy, reading needs no synchronisation, and a CUDA graph can hold it.
    """

    def __init__(self, device: torch.device) -> None:
        pinned = device.type == "cuda"
        self.flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self.word = self.flag.numpy()

    def take(self) -> bool:
        if not self.word[0]:
            return False
        self.word[0] = 0
        return True


FAULTS: dict[torch.device, Fault] = {}


def fault_on(device: torch.device) -> Fault:
    if device not in FAULTS:
        FAULTS[device] = Fault(device)
    return FAULTS[device]


def raise_pending_index_error(device: torch.device | str) -> None:
    """Wait for the device, and raise IndexError if a kernel there has met a bad index."""
    device = torch.device(device)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
    if device in FAULTS and FAULTS[device].take():
        raise IndexError(f"an index in an earlier call on {device} was out of range for its table")


def raise_flagged_index_error(device: torch.device) -> None:
    """Raise for a bad index that is known by now. It waits only then, to report a batch once."""
    if device in FAULTS and FAULTS[device].word[0]:
        raise_pending_index_error(device)


@contextmanager
def watching_indices(like: Tensor, explain: Callable[[], None]) -> Iterator[Tensor]:
    """The flag for kernels on this tensor's device. `explain` raises for indices on the host."""
    if is_abstract(like):
        yield like.new_empty(1, dtype=torch.int32)
        return
    fault = fault_on(like.device)
    if not is_capturing(like):  # a wait would break the capture
        raise_flagged_index_error(like.device)
    yield fault.flag
    if like.is_cpu and fault.take():
        explain()
