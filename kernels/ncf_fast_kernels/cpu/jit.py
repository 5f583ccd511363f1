"""The three ways in which a function here is compiled, and a quick way to call one."""

import warnings
import zlib
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm
from numba import config, njit, typeof
from numba.core import caching, event
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import register_jitable

from ..compiling import CLOCK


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


_HERE = Path(__file__).parent
_SOURCES = sorted([*_HERE.glob("*.py"), *_HERE.parent.glob("*.py")])
_VERSION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


class _HelperLibrary(JITCodeLibrary):
    """A helper's code, which is only ever linked into kernels and optimised there.

    Numba would also optimise each helper by itself, with all that it calls, and make machine code
    of it that never runs. That takes longer than all the rest.
    """

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module in (self._shared_module, self._final_module):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = "linkonce_odr"  # which may be dropped where it is unused
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(self._final_module, self._codegen._pass_builder())


class _HelperCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


# Both are for kernels to call.
helper = register_jitable(error_model="numpy", pipeline_class=_HelperCompiler)
inlined = register_jitable(error_model="numpy", pipeline_class=_HelperCompiler, forceinline=True)


class _Timer(event.Listener):
    """Numba holds its compiler's lock while it compiles, and while it loads from its cache."""

    def on_start(self, _: event.Event) -> None:
        CLOCK.__enter__()

    def on_end(self, _: event.Event) -> None:
        CLOCK.__exit__()


class _Announcer(event.Listener):
    def on_start(self, _: event.Event) -> None:
        CLOCK.announce()

    def on_end(self, _: event.Event) -> None:
        """Only the start is news."""


event.register("numba:compiler_lock", _Timer())
event.register("numba:compile", _Announcer())


def kernel(function: Callable[..., Any]) -> Any:
    """Called from Python, and cached on disk.

    Inside another kernel its source is pasted in, because LLVM would otherwise optimise all that
    lies below it once more for each level of calls.
    """
    # Numba files its cache under this name, and by itself would miss a change in another module.
    function.__qualname__ += f"_{_VERSION:08x}"
    options: Any = {"error_model": "numpy", "inline": "always", "no_cfunc_wrapper": True}
    compiled: Any = njit(nogil=True, **options)(function)
    compiled._cache = DiskCache(function)
    return compiled


_ENTRY_POINTS: dict[tuple[Any, Hashable], Any] = {}


def call(function: Any, variant: Hashable, *arguments: Any) -> Any:
    """Call a kernel whose arguments have the same types whenever `variant` is the same.

    Numba would work the types out from every field of every record, for longer than a small batch
    takes to score.
    """
    key = function, variant
    if key not in _ENTRY_POINTS:
        _ENTRY_POINTS[key] = function.compile(tuple(map(typeof, arguments)))
    return _ENTRY_POINTS[key](*arguments)
