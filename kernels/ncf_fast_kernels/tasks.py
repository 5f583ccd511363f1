"""Coarse tasks over a plain thread pool.

The kernels are serial and release the GIL. Nothing spins or waits at a barrier, so a busy machine
slows them only in proportion, and no second OpenMP runtime is loaded.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, lru_cache
from typing import TypeVar

import torch

T = TypeVar("T")
# About 0.3 ms. Handing a thread less costs more than it saves.
LEAST_FLOPS = 15e6
MOST_TASKS = 8  # for each thread


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="ncf_fast")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_tasks(task: Callable[[int], None], count: int) -> None:
    """Call `task` on 0 .. count - 1. The caller works too, and sees Ctrl-C between its tasks."""
    if count == 1:
        return task(0)
    waiting = deque(range(count))

    def work() -> None:
        while True:
            try:
                index = waiting.popleft()
            except IndexError:
                return
            task(index)

    helpers = []
    try:
        with suppress(RuntimeError):  # a pool takes no work once the main thread has returned
            for _ in range(min(count, torch.get_num_threads()) - 1):
                helpers.append(_pool().submit(work))
        work()
    finally:
        waiting.clear()
        running = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(running)
        finally:  # even after Ctrl-C: they write to memory that the caller is about to free
            wait(running)
    for helper in running:
        helper.result()


def threads_for(flops: float) -> int:
    worth_using = int(flops / LEAST_FLOPS)
    return min(torch.get_num_threads(), worth_using) if worth_using > 1 else 1


def tasks_for(flops: float) -> int:
    """For work that may be cut anywhere: several for each thread, so that a fast one takes more."""
    threads = threads_for(flops)
    return 1 if threads == 1 else threads * min(MOST_TASKS, int(flops / threads / LEAST_FLOPS))


def share(count: int, task: int, tasks: int) -> slice:
    """The rows, out of `count`, that fall to one of the tasks."""
    return slice(count * task // tasks, count * (task + 1) // tasks)


def per_thread(build: Callable[..., tuple[T, object]]) -> Callable[..., T]:
    """Each thread keeps the last few things that it built, valid until it asks for others.

    `build` returns the thing, and whatever keeps its memory alive.
    """
    mine = threading.local()

    def get(*sizes: Hashable) -> T:
        if not hasattr(mine, "build"):
            mine.build = lru_cache(maxsize=2)(build)
        return mine.build(*sizes)[0]

    return get
