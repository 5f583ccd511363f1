"""Which back end serves a call. Only `door` runs an operation on the answer."""

import os
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import TypeVar, cast

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Backend, KernelError, Model, Precision

from ..common.limits import BACKENDS, check_choice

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
