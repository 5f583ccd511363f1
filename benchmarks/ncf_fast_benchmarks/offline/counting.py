"""Counts a launch's instructions and bytes, by running a sample of its programs' PTX."""

import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .driver import Binary, Launch
from .ptx.memory import GlobalMemory
from .ptx.parsing import Instruction
from .ptx.threads import Access, Observer
from .sass import Operation, disassemble

SECTOR = 32  # bytes: the least that moves between the L2 cache and memory
CACHED_BYTES = 25 << 20  # a tensor within half of an H100's L2 is fetched only once by a launch
NEIGHBOURS = 16  # programs in a row, which are taken to share what they fetch
SAMPLED_RUNS = 48  # of neighbours, evenly spread over the grid
# Machine instructions that ptxas neither moves out of a loop nor makes up.
ANCHORS = ("LDG", "STG", "RED", "ATOM", "STS", "LDSM", "BAR", "HMMA", "HGMMA", "SHFL", "MUFU")
SPILLS = ("LDL", "STL")
GATHERS = ("index", "index_select", "gather", "embedding")


class Cost(NamedTuple):
    kernel: str
    bytes: float
    instructions: float | None = None  # executed by warps; unknown for torch's own kernels
    loop_spills: float | None = None  # those of them that spill or reload inside a loop
    registers: int | None = None
    occupancy: float | None = None


class AccessCounter(Observer):
    """Counts how many warps reach each line of PTX, and the sectors moved for each tensor."""

    def __init__(self, memory: GlobalMemory) -> None:
        self.memory = memory
        self.warps = 0  # of the run in progress
        self.reached: Counter[int] = Counter()
        self.moved = np.zeros((2, len(memory.starts)))  # bytes read and written, by tensor
        self.accesses: list[tuple[bool, np.ndarray]] = []

    def instruction(self, instruction: Instruction, active: np.ndarray | None) -> None:
        warps = self.warps if active is None else int(active.reshape(-1, 32).any(1).sum())
        self.reached[instruction.line] += warps

    def access(self, access: Access) -> None:
        if access.memory is self.memory:
            sectors = access.addresses // SECTOR
            sectors = sectors[np.append(True, np.diff(sectors) != 0)]
            if access.kind != "write":
                self.accesses.append((False, sectors))
            if access.kind != "read":
                self.accesses.append((True, sectors))

    def end_run(self) -> None:
        """A sector is fetched if a run reads it before it writes it."""
        if not self.accesses:
            return
        sectors = np.concatenate([each for _, each in self.accesses])
        is_write = np.concatenate([np.full(len(each), flag) for flag, each in self.accesses])
        distinct, firsts = np.unique(sectors, return_index=True)
        fetched, stored = distinct[~is_write[firsts]], np.unique(sectors[is_write])
        for totals, some in zip(self.moved, (fetched, stored), strict=True):
            np.add.at(totals, self.memory.spans_at(some * SECTOR + SECTOR - 1), SECTOR)
        self.accesses = []

    def bytes(self, scale: float) -> float:
        sizes = self.memory.ends - self.memory.starts
        limits = np.where(sizes <= CACHED_BYTES, np.maximum(sizes, SECTOR), np.inf)
        return float(np.minimum(self.moved * scale, limits).sum())


def sampled_runs(launch: Launch) -> list[np.ndarray]:
    """Only indices steer a kernel, so one that makes indices runs whole, for those after it."""
    programs = np.arange(launch.programs)
    runs = np.split(programs, range(NEIGHBOURS, launch.programs, NEIGHBOURS))
    if not any("f32" in each.modifiers for each in launch.binary.kernel.code):
        return runs
    count = min(len(runs), SAMPLED_RUNS)
    return [runs[int((index + 0.5) * len(runs) / count)] for index in range(count)]


def basic_blocks(code: list[Operation]) -> Iterator[list[Operation]]:
    starts = {0, len(code)}
    for index, operation in enumerate(code):
        if operation.target is not None:
            starts |= {index + 1, operation.target}
        elif operation.opcode == "EXIT":
            starts.add(index + 1)
    for start, end in pairwise(sorted(starts)):
        yield [each for each in code[start:end] if each.opcode != "NOP" and each.guard != "!PT"]


def executions(binary: Binary, reached: Counter[int]) -> Iterator[tuple[list[Operation], float]]:
    """Give each block of machine code, and how often a warp runs it.

    Each machine instruction names its line of PTX. Where ptxas has unrolled a loop, the copies of
    an anchor share that line's count. A block with no anchor runs as often as its rarest line.
    """
    code = disassemble(binary)
    lines = {instruction.line for instruction in binary.kernel.code}
    copies = Counter((each.ptx_line, each.opcode) for each in code)
    for block in basic_blocks(code):
        known = [each for each in block if each.ptx_line in lines]
        anchors = [each for each in known if each.opcode.startswith(ANCHORS)]
        shares = [reached[each.ptx_line] / copies[each.ptx_line, each.opcode] for each in anchors]
        rarest = min((reached[each.ptx_line] for each in known), default=0)
        yield block, statistics.median(shares) if shares else rarest


def occupancy(binary: Binary) -> float:
    """The share of its 64 warps that an H100's multiprocessor can hold."""
    warp_registers = -(-binary.usage[0] // 8) * 256
    by_registers = 4 * (16384 // warp_registers) // binary.warps
    by_shared_memory = 228 * 1024 // (binary.shared_bytes + 1024)
    return min(32, 64 // binary.warps, by_registers, by_shared_memory) * binary.warps / 64


class Meter(TorchDispatchMode):
    """Lists the cost of each launch: Triton's through `launch`, and torch's as they happen."""

    def __init__(self) -> None:
        super().__init__()
        self.costs: list[Cost] = []

    def launch(self, launch: Launch) -> None:
        binary, memory = launch.binary, GlobalMemory(launch.tensors)
        counter, runs = AccessCounter(memory), sampled_runs(launch)
        for programs in runs:
            counter.warps = len(programs) * binary.warps
            launch.execute(memory, counter, programs)
            counter.end_run()
        sampled = sum(map(len, runs))
        scale, total, spills = launch.programs / sampled, 0.0, 0.0
        for block, count in executions(binary, counter.reached):
            total += scale * count * len(block)
            if count > sampled * binary.warps:
                spills += scale * count * sum(each.opcode.startswith(SPILLS) for each in block)
        self.costs.append(
            Cost(
                binary.name, counter.bytes(scale), total, spills, binary.usage[0], occupancy(binary)
            )
        )

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if "empty" in name:  # programs outside the sample leave their part of it unwritten
            return result if result.is_floating_point() else result.fill_(-1)
        if not function.is_view and name != "_unsafe_view":
            read = () if name.startswith("new_") else result if name in GATHERS else args
            tensors = [each for each in tree_leaves((read, result)) if isinstance(each, Tensor)]
            if size := sum(each.numel() * each.element_size() for each in tensors):
                self.costs.append(Cost(f"torch.{name}", size))
        return result
