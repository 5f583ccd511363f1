"""Finds accesses whose order a GPU does not promise.

Programs run one at a time. An epoch is the time between two of a program's barriers, and epochs are
numbered through the whole launch. Two accesses to a cell race if at least one writes, they are not
both atomic, and they come from different programs, or from different warps in one epoch. A write of
the value that is already there is no race with the write before it: Triton stores replicated values
from every warp that holds them.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from ncf_fast_benchmarks.offline.ptx.memory import GlobalMemory
from ncf_fast_benchmarks.offline.ptx.numbers import TYPES
from ncf_fast_benchmarks.offline.ptx.parsing import Instruction, Kernel, elements
from ncf_fast_benchmarks.offline.ptx.threads import Access, Observer

OVERWRITES = "global: a write over a different value from another warp or program"

# Races that are there by design: (kernel, kind) and why no order can change the result.
HARMLESS = {
    ("claim_kernel", OVERWRITES): "Any one of the positions that hold an id may own its row.",
    ("sample_kernel", OVERWRITES): "In a whole step it makes those same claims.",
}


class Race(NamedTuple):
    kernel: str
    kind: str
    source: str

    def __str__(self) -> str:
        return f"{self.kernel}: {self.kind}, at {self.source}"


class History:
    """Who last wrote each cell of a memory, and who has read it. Warps are bits of a mask."""

    def __init__(self, cells: int) -> None:
        self.write_epoch = np.zeros(cells, np.int32)
        self.writers = np.zeros(cells, np.uint32)
        self.is_atomic = np.zeros(cells, bool)
        self.first_read_epoch = np.zeros(cells, np.int32)
        self.read_epoch = np.zeros(cells, np.int32)
        self.readers = np.zeros(cells, np.uint32)

    def note_read(self, cells: np.ndarray, warps: np.ndarray, epoch: int) -> None:
        self.first_read_epoch[cells[self.first_read_epoch[cells] == 0]] = epoch
        self.readers[cells[self.read_epoch[cells] != epoch]] = 0
        self.read_epoch[cells] = epoch
        np.bitwise_or.at(self.readers, cells, warps)

    def note_write(self, cells: np.ndarray, warps: np.ndarray, epoch: int, atomic: bool) -> None:
        self.writers[cells[self.write_epoch[cells] != epoch]] = 0
        self.write_epoch[cells] = epoch
        self.is_atomic[cells] = atomic
        np.bitwise_or.at(self.writers, cells, warps)


class InFlight:
    """What asynchronous instructions still hold, in the groups in which they were committed."""

    def __init__(self, cells: int) -> None:
        self.holds = np.zeros(cells, np.int32)
        self.groups: deque[list] = deque([[]])  # the last one is still open

    def hold(self, cells: np.ndarray, warps: np.ndarray, registers: list[str]) -> None:
        self.holds[cells] += 1
        self.groups[-1].append((cells, warps, registers))

    def holds_register(self, name: str) -> bool:
        return any(name in registers for group in self.groups for *_, registers in group)

    def commit(self) -> None:
        self.groups.append([])

    def wait(self, pending: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Finish all but the newest committed groups, and give their cells and warps."""
        finished = []
        while len(self.groups) - 1 > pending:
            for cells, warps, _ in self.groups.popleft():
                self.holds[cells] -= 1
                finished.append((cells, warps))
        return finished


def narrowest_access(kernel: Kernel) -> int:
    """A cell is this many bytes, since no access divides one."""
    moves = (each for each in kernel.code if each.opcode in ("ld", "st", "atom", "red"))
    sizes = {TYPES[each.type].itemsize for each in moves}
    if any(each.opcode == "wgmma" and each.type == "bf16" for each in kernel.code):
        sizes.add(2)
    return min(4, *sizes)


def as_cells(data: np.ndarray, cell_bytes: int) -> np.ndarray:
    return np.ascontiguousarray(data).view(f"u{cell_bytes}").ravel()


def collides(access: Access, cells: np.ndarray, warps: np.ndarray, values: np.ndarray) -> bool:
    """Whether one store puts different values into a cell.

    After a sum by shuffles, the copies in a warp's lanes may differ in their last bit, and Triton
    stores them all to shared memory. So there a warp counts only with its last lane.
    """
    order = np.argsort(cells, kind="stable")
    cells, warps, values = cells[order], warps[order], values[order]
    if access.memory.name == "shared":
        is_last = np.append((np.diff(cells) != 0) | (np.diff(warps) != 0), True)
        cells, values = cells[is_last], values[is_last]
    return bool(((np.diff(cells) == 0) & (np.diff(values) != 0)).any())


class RaceDetector(Observer):
    """Watches one launch. Call `start_program` before each of its programs."""

    def __init__(self, kernel: Kernel, memory: GlobalMemory, shared_bytes: int) -> None:
        self.kernel = kernel
        self.memory = memory
        self.races: dict[Race, None] = {}  # a set that keeps its order
        self.epoch = 0
        self.cell_bytes = narrowest_access(kernel)
        self.shared_cells = -(-shared_bytes // self.cell_bytes)
        # The cells of the launch's tensors are numbered end to end.
        firsts, lasts = memory.starts // self.cell_bytes, memory.ends // self.cell_bytes
        counts = np.cumsum(lasts - firsts + 1)
        self.cell_shifts = counts - 1 - lasts
        self.global_history = History(counts[-1])

    def start_program(self) -> None:
        self.epoch += 1
        self.first_epoch = self.epoch
        self.shared_history = History(self.shared_cells)
        self.copies = InFlight(self.shared_cells)
        self.products = InFlight(self.shared_cells)
        self.is_unfenced = np.zeros(self.shared_cells, bool)

    def report(self, kind: str, where: np.ndarray | bool) -> None:
        if np.count_nonzero(where):
            self.races[Race(self.kernel.name, kind, self.current.source)] = None

    def instruction(self, instruction: Instruction, active: np.ndarray | None) -> None:
        self.current = instruction
        opcode, modifiers = instruction.opcode, instruction.modifiers
        if opcode in ("bar", "barrier") and "warp" not in modifiers:
            self.report("a barrier that only some threads reach", active is not None)
            self.epoch += 1
        elif opcode == "fence":
            self.is_unfenced[:] = False
        elif "commit_group" in modifiers:
            (self.copies if opcode == "cp" else self.products).commit()
        elif opcode == "cp" and "wait_group" in modifiers:
            for cells, warps in self.copies.wait(int(instruction.operands[0])):
                self.shared_history.note_write(cells, warps, self.epoch, atomic=False)
                self.is_unfenced[cells] = True
        elif "wait_group" in modifiers:  # other warps of the group may still be reading
            for cells, warps in self.products.wait(int(instruction.operands[0])):
                self.shared_history.note_read(cells, warps, self.epoch)
        elif any(self.products.groups):
            is_held = any(map(self.products.holds_register, instruction.results))
            self.report("a register is written under a wgmma in flight", is_held)

    def access(self, access: Access) -> None:
        is_global = access.memory is self.memory
        first = access.addresses // self.cell_bytes
        if is_global:
            first = first + self.cell_shifts[self.memory.spans_at(access.addresses)]
        per_lane = access.width // self.cell_bytes
        cells = (first[:, None] + np.arange(per_lane)).ravel()
        warp_bits = 0b1111 if access.kind == "operand" else 0b1  # a wgmma takes four warps
        warps = (warp_bits << (access.lanes // 32)).astype(np.uint32).repeat(per_lane)
        history = self.global_history if is_global else self.shared_history
        if access.kind in ("read", "operand"):
            self.check_read(access, history, cells, warps)
        else:
            self.check_write(access, history, cells, warps)
        if not is_global:
            self.check_asynchronous(access, cells, warps)

    def is_foreign(self, epochs: np.ndarray) -> np.ndarray:
        return (epochs > 0) & (epochs < self.first_epoch)

    def check_read(
        self, access: Access, history: History, cells: np.ndarray, warps: np.ndarray
    ) -> None:
        space, written = access.memory.name, history.write_epoch[cells]
        by_others = (written == self.epoch) & (warps & ~history.writers[cells] != 0)
        self.report(f"{space}: a read after another warp's write, with no barrier", by_others)
        self.report(f"{space}: a read of what another program writes", self.is_foreign(written))
        history.note_read(cells, warps, self.epoch)

    def check_write(
        self, access: Access, history: History, cells: np.ndarray, warps: np.ndarray
    ) -> None:
        space, written = access.memory.name, history.write_epoch[cells]
        by_others = (history.read_epoch[cells] == self.epoch) & (
            history.readers[cells] & ~warps != 0
        )
        self.report(f"{space}: a write after another warp's read, with no barrier", by_others)
        foreign = self.is_foreign(history.first_read_epoch[cells])
        self.report(f"{space}: a write to what another program reads", foreign)

        unordered = (written == self.epoch) & (history.writers[cells] & ~warps != 0)
        unordered |= self.is_foreign(written)
        if access.data is None:
            mixed = unordered & ~history.is_atomic[cells]
            self.report(f"{space}: an atomic on what another warp or program writes", mixed)
        else:
            new = as_cells(access.data, self.cell_bytes)
            old = as_cells(access.memory.read(access.addresses, access.width), self.cell_bytes)
            differs = (new != old) | history.is_atomic[cells]
            overwrites = (unordered & differs).any() or collides(access, cells, warps, new)
            self.report(OVERWRITES.replace("global", space), overwrites)
        history.note_write(cells, warps, self.epoch, atomic=access.data is None)

    def check_asynchronous(self, access: Access, cells: np.ndarray, warps: np.ndarray) -> None:
        if access.kind in ("read", "operand"):
            self.report("shared: a read under a cp.async in flight", self.copies.holds[cells])
        else:
            self.report("shared: a write under a wgmma in flight", self.products.holds[cells])
        if access.kind == "write":
            self.report("shared: a write under a cp.async in flight", self.copies.holds[cells])
            self.is_unfenced[cells] = True
        elif access.kind == "copy":
            self.copies.hold(cells, warps, [])
        elif access.kind == "operand":
            self.report("shared: a wgmma reads a write with no fence", self.is_unfenced[cells])
            left = self.current.operands[1]
            self.products.hold(cells, warps, elements(left) if left.startswith("{") else [])
