"""How functions here are compiled, kept on disk and called.

A first fit waits for the compiler, so the classes below spare Numba the work that it would repeat.
"""

import warnings
import zlib
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm
from numba import config, njit, typeof, types
from numba.core import caching, cgutils, event
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic, register_jitable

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

    def _optimize_functions(self, module: Any) -> None:
        """Only those that it defines. Without this pass, a narrow tower trains 3% slower."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module in (self._shared_module, self._final_module):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = "linkonce_odr"  # which may be dropped where it is unused
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(self._final_module, self._codegen._pass_builder())


_HELPERS: dict[Hashable, Any] = {}


class _HelperCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        """Numba would compile a helper anew for each set of options that its callers have."""
        state = self.state
        key = function, state.args, state.flags.forceinline
        if key not in _HELPERS:
            state.library = _HelperLibrary(state.targetctx.codegen(), function.__qualname__)
            _HELPERS[key] = super().compile_extra(function)
        return _HELPERS[key]._replace(metadata={"timers": {}})  # which each caller fills in


_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
INLINED: Any = {**_OPTIONS, "pipeline_class": _HelperCompiler, "forceinline": True}
# Both are for kernels to call.
helper = register_jitable(**_OPTIONS, pipeline_class=_HelperCompiler)
inlined = register_jitable(**INLINED)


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
    """Called from Python, and cached on disk. Inside another kernel its source is pasted in."""
    # Numba files its cache under this name, and by itself would miss a change in another module.
    function.__qualname__ += f"_{_VERSION:08x}"
    compiled: Any = njit(nogil=True, inline="always", **_OPTIONS)(function)
    compiled._cache = DiskCache(function)
    return compiled


_COMPILED: dict[tuple[Any, Hashable], Any] = {}


def _compile(function: Any, variant: Hashable, arguments: tuple[Any, ...]) -> Any:
    signature = tuple(map(typeof, arguments))
    function.compile(signature)
    return _COMPILED.setdefault((function, variant), function.overloads[signature])


def call(function: Any, variant: Hashable, *arguments: Any) -> Any:
    """Call a kernel whose arguments have the same types whenever `variant` is the same.

    Numba would work the types out from every field of every record, for longer than a small batch
    takes to score.
    """
    compiled = _COMPILED.get((function, variant)) or _compile(function, variant, arguments)
    return compiled.entry_point(*arguments)


def code_of(function: Any, variant: Hashable, *arguments: Any) -> int:
    """The address of the machine code that `call` would run."""
    compiled = _COMPILED.get((function, variant)) or _compile(function, variant, arguments)
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    assert address, "Numba has lost a kernel's symbol"
    return address


@intrinsic
def call_code(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the `code_of` a kernel that returns a float. Called by name, it would compile again."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention, kinds = context.call_conv, (types.float64, arguments.types)
        code = builder.inttoptr(values[0], convention.get_function_type(*kinds).as_pointer())
        unpacked = cgutils.unpack_tuple(builder, values[1])
        status, result = convention.call_function(builder, code, *kinds, unpacked)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    return types.float64(types.int64, arguments), generate
