"""Instructions that move data: to and from memory, and between the threads of a warp."""

from typing import Any

import numpy as np

from .numbers import TYPES
from .parsing import Instruction, elements
from .threads import Threads, handles

SPACES = ["global", "shared", "shared::cta"]
VECTORS = ["v2", "v4"]
CACHE_HINTS = ["nc", "ca", "cg", "L1::evict_first", "L1::evict_last"]
REDUCTIONS: dict[str, Any] = {
    "add": np.add,
    "and": np.bitwise_and,
    "max": np.maximum,
    "min": np.minimum,
    "or": np.bitwise_or,
}
WHOLE_WARP = ("-1", "0xffffffff")


def space_of(instruction: Instruction) -> str:
    return "global" if "global" in instruction.modifiers else "shared"


def vector_of(threads: Threads, operand: str, kind: str, lanes: np.ndarray) -> np.ndarray:
    """Give [lanes, elements]."""
    columns = [threads.read_lanes(name, kind) for name in elements(operand)]
    return threads.pick(np.stack(columns, 1), lanes)


@handles(["ld"], ["param", "param::entry", *SPACES, *VECTORS, *CACHE_HINTS])
def load(threads: Threads, instruction: Instruction) -> None:
    names, dtype = elements(instruction.operands[0]), TYPES[instruction.type]
    if instruction.modifiers[0].startswith("param"):
        parameter = threads.parameters[instruction.operands[1].strip("[]")]
        threads.write(names[0], parameter.view(dtype)[:1])
        return
    space, lanes, width = space_of(instruction), threads.running(), dtype.itemsize * len(names)
    addresses = threads.addresses(instruction.operands[1], space, lanes)
    memory, addresses = threads.touch("read", space, addresses, width, lanes)
    values = memory.read(addresses, width).view(dtype)
    if len(lanes) < threads.count:
        loaded, values = values, np.zeros((threads.count, len(names)), dtype)
        values[lanes] = loaded
    for name, column in zip(names, np.ascontiguousarray(values.T), strict=True):
        threads.write(name, column)


@handles(["st"], [*SPACES, *VECTORS, *CACHE_HINTS])
def store(threads: Threads, instruction: Instruction) -> None:
    space, lanes = space_of(instruction), threads.running()
    addresses = threads.addresses(instruction.operands[0], space, lanes)
    data = vector_of(threads, instruction.operands[1], instruction.type, lanes).view(np.uint8)
    memory, addresses = threads.touch("write", space, addresses, data.shape[1], lanes, data)
    memory.write(addresses, data)


@handles(["atom", "red"], ["global", "gpu", "relaxed", *VECTORS, *REDUCTIONS])
def atomic(threads: Threads, instruction: Instruction) -> None:
    """No kernel of ours reads what an atomic returns, so its result is left undefined."""
    operation = next(REDUCTIONS[word] for word in instruction.modifiers if word in REDUCTIONS)
    lanes = threads.running()
    addresses = threads.addresses(instruction.operands[-2], "global", lanes)
    values = vector_of(threads, instruction.operands[-1], instruction.type, lanes)
    memory, addresses = threads.touch("atomic", "global", addresses, values[0].nbytes, lanes)
    distinct, which = np.unique(addresses, return_inverse=True)
    totals = memory.read(distinct, values[0].nbytes).view(values.dtype)
    operation.at(totals, which, values)
    memory.write(distinct, totals.view(np.uint8))
    for name in instruction.results:
        threads.registers.pop(name, None)


@handles(["shfl"], ["sync", "bfly", "idx", "up"])
def shuffle(threads: Threads, instruction: Instruction) -> None:
    target, source, selector, clamp, members = instruction.operands
    mode = instruction.modifiers[1]
    if int(clamp, 0) != (0 if mode == "up" else 31) or members not in WHOLE_WARP:
        raise instruction.unknown()
    lanes, chosen = threads.lanes, threads.read(selector, "u32") & 31
    if mode == "bfly":
        lanes = lanes ^ chosen
    elif mode == "idx":
        lanes = (lanes & ~31) + chosen
    else:
        lanes = np.where(lanes % 32 < chosen, lanes, lanes - chosen)
    threads.write(target, threads.read_lanes(source, "b32")[lanes])


@handles(["redux"], ["sync", *REDUCTIONS])
def reduce_warp(threads: Threads, instruction: Instruction) -> None:
    target, source, members = instruction.operands
    values = threads.read_lanes(source, instruction.type)
    masks, results = threads.read_lanes(members, "u32"), values
    for mask in np.unique(masks):
        group = values.reshape(-1, 32)[:, (mask >> np.arange(32)) & 1 == 1]
        reduced = REDUCTIONS[instruction.modifiers[1]].reduce(group, 1, dtype=values.dtype)
        results = np.where(masks == mask, reduced.repeat(32), results)
    threads.write(target, results)


@handles(["bar", "barrier", "bra", "ret"], ["sync", "warp", "aligned", "uni"])
@handles(["fence"], ["proxy", "async", "shared::cta"])
@handles(["prefetch"], ["global", "L2"])
def change_nothing(threads: Threads, instruction: Instruction) -> None:
    """Lanes run in step and memory is never stale, so ordering is the observer's concern."""
