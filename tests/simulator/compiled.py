"""Makes Triton compile, in a process where it interprets.

Triton and our kernels both decide which to do as they are imported, and most tests want the
interpreter, which starts at once. So a second copy of their modules is imported, and takes the
place of the first for a while.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from unittest.mock import patch

KERNELS = "ncf_fast_kernels.gpu"
COMPILING: dict[str, ModuleType] = {}  # the second copy, while it is not in place


def swap_in(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Give back the modules that were there. Triton's C extension can be loaded only once."""
    names = [name for name in sys.modules if f"{name}.".startswith(("triton.", f"{KERNELS}."))]
    before = {name: sys.modules.pop(name) for name in names if not name.startswith("triton._C")}
    sys.modules.update(modules)
    return before


@contextmanager
def compiling() -> Iterator[None]:
    first = import_module(KERNELS)
    if not first.INTERPRETED:
        yield
        return
    interpreting = swap_in(COMPILING)
    try:
        with patch.dict(os.environ, TRITON_INTERPRET="0"):
            second = import_module(KERNELS)
            # Whoever holds the first copy's package, as the dispatcher does, gets the second's.
            with patch.dict(vars(first), vars(second)):
                yield
    finally:
        COMPILING.update(swap_in(interpreting))
        sys.modules["ncf_fast_kernels"].gpu = first
