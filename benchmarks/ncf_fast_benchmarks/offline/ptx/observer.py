"""What a running kernel tells whoever watches it."""

from typing import Literal, NamedTuple

import numpy as np

from .memory import Memory
from .parsing import Instruction

# "copy" is cp.async's write to shared memory, and "operand" is wgmma's read from it.
AccessKind = Literal["read", "write", "atomic", "copy", "operand"]


class Access(NamedTuple):
    kind: AccessKind
    memory: Memory
    addresses: np.ndarray
    width: int  # bytes at each address
    lanes: np.ndarray  # the lane behind each address
    data: np.ndarray | None = None  # [addresses, width]: what a write or a copy is about to store


class Observer:
    """Sees nothing. A subclass overrides what it wants to see."""

    def instruction(self, instruction: Instruction, active: np.ndarray | None) -> None:
        """The lanes that are `active`, or all for None, have reached this instruction."""

    def access(self, access: Access) -> None:
        """The instruction that was last reached is about to touch memory."""
