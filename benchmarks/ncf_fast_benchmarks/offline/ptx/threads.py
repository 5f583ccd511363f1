"""The threads of several programs, as the lanes of NumPy arrays, with their registers."""

from collections.abc import Callable, Iterable
from functools import cache
from string import digits
from typing import Literal, NamedTuple

import numpy as np

from .memory import GlobalMemory, Memory, SharedMemory
from .numbers import TYPES, UNSIGNED
from .parsing import Instruction

REGISTER_BYTES = {"%rs": 2, "%r": 4, "%f": 4, "%rd": 8, "%fd": 8}
UNDEFINED = 0x7FF7F7F7  # NaN as a float, and far out of bounds as an offset
# "copy" is cp.async's write to shared memory, and "operand" is wgmma's read from it.
AccessKind = Literal["read", "write", "atomic", "copy", "operand"]


@cache
def constant(text: str, kind: str) -> np.ndarray:
    """Give an immediate operand, or a register that was never written, as one lane."""
    if text.startswith("%"):
        value = UNDEFINED
    elif text[:2].lower() in ("0f", "0d"):
        value = int(text[2:], 16)
    else:
        value = int(text.rstrip("U"), 0)
    if kind == "pred":
        return np.array([value != 0])
    size = TYPES[kind].itemsize
    return np.array([value % 256**size], UNSIGNED[size]).view(TYPES[kind])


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


class Threads:
    """A value that all lanes share may be held as a single lane, which NumPy broadcasts."""

    def __init__(
        self,
        programs: np.ndarray,  # [programs, 3]: each one's place in the grid
        grid: tuple[int, int, int],
        size: int,
        shared_bytes: int,
        parameters: dict[str, np.ndarray],
        memory: GlobalMemory,
        observer: Observer,
    ) -> None:
        self.count = len(programs) * size
        self.lanes = np.arange(self.count)
        self.mask: np.ndarray | None = None  # the lanes that run this instruction, or all
        self.parameters = parameters
        self.global_memory = memory
        self.shared_memory = SharedMemory(len(programs), shared_bytes)
        self.shared_starts = self.lanes // size * self.shared_memory.stride
        self.observer = observer
        self.registers = {
            "%tid.x": (self.lanes % size).astype(np.uint32),
            "%laneid": (self.lanes % 32).astype(np.uint32),
            "global_smem": constant("0", "u32"),
        }
        for axis, places, length in zip("xyz", programs.T, grid, strict=True):
            self.registers[f"%ctaid.{axis}"] = places.repeat(size).astype(np.uint32)
            self.registers[f"%nctaid.{axis}"] = constant(str(length), "u32")

    def read(self, operand: str, kind: str) -> np.ndarray:
        values = self.registers.get(operand)
        if values is None:
            return ~self.read(operand[1:], kind) if operand[0] == "!" else constant(operand, kind)
        dtype = TYPES[kind]
        if values.itemsize != dtype.itemsize:
            values = values.astype(UNSIGNED[dtype.itemsize])
        return values.view(dtype)

    def read_lanes(self, operand: str, kind: str) -> np.ndarray:
        """Like `read`, but always with a value for each lane."""
        values = self.read(operand, kind)
        return values if len(values) == self.count else values.repeat(self.count)

    def write(self, name: str, values: np.ndarray) -> None:
        """A value that is narrower than its register is extended according to its own sign."""
        if values.dtype != bool:
            if values.dtype.kind == "f":
                values = values.view(UNSIGNED[values.itemsize])
            bits = UNSIGNED[REGISTER_BYTES.get(name.rstrip(digits), values.itemsize)]
            values = values.view(bits) if values.itemsize == bits.itemsize else values.astype(bits)
        if self.mask is not None and name in self.registers:
            values = np.where(self.mask, values, self.registers[name])
        self.registers[name] = values

    def running(self) -> np.ndarray:
        return self.lanes if self.mask is None else np.flatnonzero(self.mask)

    def pick(self, values: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        return values if len(lanes) == self.count else values[lanes]

    def addresses(self, operand: str, space: str, lanes: np.ndarray) -> np.ndarray:
        """Evaluate `[base + offset]` for these lanes."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        values = self.pick(self.read_lanes(base, "s64" if space == "global" else "s32"), lanes)
        return (values + values.dtype.type(offset or 0)).astype(np.int64, copy=False)

    def touch(
        self,
        kind: AccessKind,
        space: str,
        addresses: np.ndarray,
        width: int,
        lanes: np.ndarray,
        data: np.ndarray | None = None,
    ) -> tuple[Memory, np.ndarray]:
        """Check and report an access, and give the memory with the addresses to use in it."""
        memory = self.global_memory if space == "global" else self.shared_memory
        memory.check_bounds(addresses, width)
        memory.check_alignment(addresses, width)
        if memory is self.shared_memory:
            addresses = addresses + self.shared_starts[lanes]
        self.observer.access(Access(kind, memory, addresses, width, lanes, data))
        return memory, addresses


Handler = Callable[[Threads, Instruction], None]
HANDLERS: dict[str, tuple[Handler, set[str]]] = {}


def handles(opcodes: Iterable[str], modifiers: Iterable[str]) -> Callable[[Handler], Handler]:
    """Register a handler, with every modifier but the plain types that it has accounted for."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(opcodes, (handler, {*modifiers, *TYPES})))
        return handler

    return register
