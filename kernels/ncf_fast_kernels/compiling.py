"""How a back end tells whoever shows progress that it is making kernels, and not running them."""

import gc
import threading
import time
from collections.abc import Callable


class Clock:
    """Counts the seconds that this process has spent compiling kernels or loading them.

    A back end wraps that work in `with CLOCK:`, which may nest. It calls `announce` if it has to
    compile, which takes long enough for a user to wonder. The garbage collector rests meanwhile,
    since a compiler makes millions of objects and it would look at each many times.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.listeners: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self._depth = 0
        self._started = 0.0
        self._was_collecting = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._started, self._was_collecting = time.perf_counter(), gc.isenabled()
                gc.disable()
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self.seconds += time.perf_counter() - self._started
                if self._was_collecting:
                    gc.enable()

    def announce(self) -> None:
        for listener in self.listeners:
            listener()


CLOCK = Clock()


def working_time() -> float:
    """`time.perf_counter`, but standing still while kernels are made."""
    return time.perf_counter() - CLOCK.seconds
