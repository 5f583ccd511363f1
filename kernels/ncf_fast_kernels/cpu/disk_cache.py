"""Numba's cache of compiled kernels, for installs that are read-only and files that are damaged.

By itself Numba ignores a cache that it cannot write to, such as one that came with a container's
image, and raises if it can write nowhere or cannot read an entry.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from numba import config
from numba.core import caching


@cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"ncf_fast {problem}", RuntimeWarning, stacklevel=2)


class _KeyedFile(caching.IndexDataCacheFile):
    """Each kernel's file also holds its key: its signature, and the processor that it is for.

    Numba lists a file in the index before it writes it. If that write fails, or two processes take
    one name, the index points to another key's code.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None


def _cache_at(place: Any) -> Any:
    """The class of Numba's cache in one of its places, whether or not that can be written."""

    class Locator(place):
        @classmethod
        def from_function(cls, function: Callable[..., Any], file: str) -> "Locator":
            return cls(function, file)

        def get_source_stamp(self) -> int:
            return 0  # a kernel's name holds its sources' checksum, and an image changes times

    class Implementation(caching.CompileResultCacheImpl):
        _locator_classes = (Locator,)  # type: ignore[assignment]

    class Cache(caching.FunctionCache):
        _impl_class = Implementation

        def __init__(self, function: Callable[..., Any]) -> None:
            super().__init__(function)
            self._cache_file = _KeyedFile(self.cache_path, self._impl.filename_base, 0)

    return Cache


_CHOSEN = _cache_at(caching.UserProvidedCacheLocator)
_USUAL = _cache_at(caching.InTreeCacheLocator), _cache_at(caching.UserWideCacheLocator)


class DiskCache(caching.NullCache):
    """Reads from the first place that has a kernel, and writes to the first that takes it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        kinds = (_CHOSEN,) if config.CACHE_DIR else _USUAL  # type: ignore[attr-defined]
        self.places = [kind(function) for kind in kinds]
        self.damaged: list[Any] = []

    def load_overload(self, signature: Any, context: Any) -> Any:
        for place in self.places:
            try:
                if compiled := place.load_overload(signature, context):
                    return compiled
            except OSError:
                continue
            except Exception:  # unpickling damaged bytes can raise anything
                self.damaged.append(place)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for place in self.places:
            with suppress(OSError):
                if place in self.damaged:
                    place.flush()
                place.save_overload(signature, compiled)
                if self.damaged:
                    _warn_once(f"compiled anew what was damaged in {self.damaged[0].cache_path}")
                self.damaged.clear()
                return
        _warn_once(
            "has nowhere to keep its compiled kernels, so each process compiles them. Run "
            "`ncf-fast warm-up` when installing, or set NUMBA_CACHE_DIR to a writable folder"
        )
