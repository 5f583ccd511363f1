"""The three ways in which a function here is compiled, and a quick way to call one."""

import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm
from numba import njit, typeof
from numba.core import event
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import register_jitable

from ..compiling import CLOCK
from .disk_cache import DiskCache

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
