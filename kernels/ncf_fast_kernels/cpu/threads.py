"""Work stealing inside one call, without Python.

Work is a sequence of phases, each cut into the same number of shares for each thread. A thread
takes its own shares and then any that nobody has taken. So a fast core relieves a slow one, and one
thread alone can finish. It waits only for work that is under way: a helper that starts late, or
never, delays nothing.
"""

import numpy as np

from ..pages import CACHE_LINE
from . import simd
from .jit import helper


def new_counters(threads: int) -> np.ndarray:
    """A cache line that counts finished shares, and one for each thread that counts taken ones."""
    return np.zeros((1 + threads, CACHE_LINE // 8), np.int64)


@helper
def claim(counters: int, worker: int, threads: int, phase: int, shares: int) -> int:
    """Take one of a phase's `shares`, or return -1. A worker's own start at its number."""
    each = shares // threads
    for turn in range(threads):
        owner = (worker + turn) % threads
        counter = counters + CACHE_LINE * (1 + owner)
        for taken in range(simd.read_counter(counter), (phase + 1) * each):
            if simd.advance_counter(counter, taken):
                return (taken - phase * each) * threads + owner
    return -1


@helper
def report_done(counters: int) -> None:
    while not simd.advance_counter(counters, simd.read_counter(counters)):
        pass


@helper
def wait_for(counters: int, shares: int) -> None:
    """Until this many shares are done, counted over all phases."""
    while simd.read_counter(counters) < shares:
        simd.give_way()
