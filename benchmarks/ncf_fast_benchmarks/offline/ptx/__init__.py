"""Runs the PTX that Triton's compiler emits, on host memory, with a NumPy lane for each thread.

It checks bounds and alignment itself. An `Observer` adds the rest: the tests' simulator looks for
races, and `ncf-bench cost` counts instructions and bytes.
"""

from .execution import execute
from .memory import AccessError, GlobalMemory, Memory
from .parsing import Instruction, Kernel, UnknownInstructionError, parse
from .threads import Access, Observer

__all__ = [
    "Access",
    "AccessError",
    "GlobalMemory",
    "Instruction",
    "Kernel",
    "Memory",
    "Observer",
    "UnknownInstructionError",
    "execute",
    "parse",
]
