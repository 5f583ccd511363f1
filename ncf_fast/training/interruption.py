"""Hold Ctrl-C and SIGTERM until a step has ended, so that a checkpoint is never torn."""

import signal
import threading
from typing import Any


class Interruption:
    """While active, notes a signal and lets the work go on. A second one is not held."""

    def __init__(self, active: bool) -> None:
        self.active = active and threading.current_thread() is threading.main_thread()
        self.received: int | None = None
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> "Interruption":
        if self.active:
            for number in (signal.SIGINT, signal.SIGTERM):
                self.previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._release()
        if kind is None:
            self.stop_if_asked()

    def _note(self, number: int, frame: object) -> None:
        self.received = number
        self._release()

    def _release(self) -> None:
        while self.previous:
            number, handler = self.previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def stop_if_asked(self) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)
