"""Work stealing inside one call, without Python.

Work is a sequence of phases, each cut into the same number of shares for each thread. A thread
takes its own shares and then any that nobody has taken. So a fast core relieves a slow one, and one
thread alone can finish. It waits only for work that is under way: a helper that starts late, or
never, delays nothing.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..pages import CACHE_LINE
from .jit import helper

_I64 = ir.IntType(64)
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


def new_counters(threads: int) -> np.ndarray:
    """A cache line that counts finished shares, and one for each thread that counts taken ones."""
    return np.zeros((1 + threads, CACHE_LINE // 8), np.int64)


@intrinsic
def _advance(typing_context: Any, address: Any, expected: Any) -> Any:
    """Add one to a counter if it holds `expected`, in one indivisible step. Say whether it did."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], _I64.as_pointer())
        following = builder.add(arguments[1], _I64(1))
        return builder.extract_value(
            builder.cmpxchg(counter, arguments[1], following, "seq_cst"), 1
        )

    return types.boolean(types.int64, types.int64), generate


@intrinsic
def _read(typing_context: Any, address: Any) -> Any:
    """A counter's value. All that its last writer wrote before it is then visible too."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], _I64.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), generate


@intrinsic
def _give_way(typing_context: Any) -> Any:
    """Let another thread have this core, if one wants it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, _YIELD), [])
        return context.get_dummy_value()

    return types.void(), generate


@helper
def claim(counters: int, worker: int, threads: int, phase: int, shares: int) -> int:
    """Take one of a phase's `shares`, or return -1. A worker's own start at its number."""
    each = shares // threads
    for turn in range(threads):
        owner = (worker + turn) % threads
        counter = counters + CACHE_LINE * (1 + owner)
        for taken in range(_read(counter), (phase + 1) * each):  # type: ignore[call-arg]
            if _advance(counter, taken):
                return (taken - phase * each) * threads + owner
    return -1


@helper
def report_done(counters: int) -> None:
    while not _advance(counters, _read(counters)):  # type: ignore[call-arg]
        pass


@helper
def wait_for(counters: int, shares: int) -> None:
    """Until this many shares are done, counted over all phases."""
    while _read(counters) < shares:  # type: ignore[call-arg]
        _give_way()
