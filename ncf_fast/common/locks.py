"""A lock for any object, kept outside it, so that the object can still be pickled and copied."""

from __future__ import annotations

import os
import threading
from weakref import WeakValueDictionary

# A lock lives while a thread holds it or waits for it, and its owner, with its id, lives as long.
_LOCKS: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_guard = threading.Lock()


def lock_of(owner: object) -> threading.RLock:
    with _guard:
        return _LOCKS.setdefault(id(owner), threading.RLock())


def _after_fork() -> None:
    """The threads that held any of these are gone."""
    global _guard
    _guard = threading.Lock()
    _LOCKS.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
