"""Handlers that counting a launch can do without: products' values, and the instructions that
no counted kernel has.

Fragments are laid out as in the PTX ISA's chapters on mma and wgmma.
"""

import numpy as np

from ncf_fast_benchmarks.offline.ptx.movement import CACHE_HINTS, SPACES
from ncf_fast_benchmarks.offline.ptx.numbers import UNSIGNED, from_bf16, join
from ncf_fast_benchmarks.offline.ptx.parsing import Instruction, elements
from ncf_fast_benchmarks.offline.ptx.tensor_cores import MMA_MODIFIERS, WGMMA_MODIFIERS
from ncf_fast_benchmarks.offline.ptx.threads import Threads, handles

SWIZZLE_BYTES = (16, 128, 64, 32)  # by a descriptor's top two bits; 16 means no swizzle
WARP_GROUP = 128


def from_tf32(bits: np.ndarray) -> np.ndarray:
    """A tensor core ignores the low 13 bits of a float."""
    return (bits & 0xFFFFE000).view(np.float32)


def as_floats(words: np.ndarray, instruction: Instruction) -> np.ndarray:
    """Unpack 32-bit words along the last axis, as the instruction's input type."""
    if instruction.modifiers[-2] == "tf32":
        return from_tf32(words)
    if instruction.modifiers[-2] == "bf16":
        return from_bf16(np.ascontiguousarray(words).view(np.uint16))
    raise instruction.unknown()


def fragments(threads: Threads, instruction: Instruction, operand: str, rows: int) -> np.ndarray:
    """Assemble [warps, rows, k] from registers, which run down the rows first and then along k."""
    words = np.stack([threads.read_lanes(name, "b32") for name in elements(operand)])
    pieces = words.reshape(-1, rows // 8, threads.count // 32, 8, 4).transpose(2, 1, 3, 0, 4)
    return as_floats(pieces.reshape(threads.count // 32, rows, -1), instruction)


def accumulate(
    threads: Threads, targets: str, addends: str, product: np.ndarray, keep: np.ndarray | bool
) -> None:
    """Add [warps, 16, n]. Each 8 columns take four registers: two columns of two rows a lane."""
    names = elements(targets)
    pieces = product.reshape(-1, 2, 8, len(names) // 4, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    before = np.stack([threads.read_lanes(name, "f32") for name in elements(addends)])
    sums = pieces.reshape(len(names), -1) + np.where(keep, before, np.float32(0))
    for name, values in zip(names, sums, strict=True):
        threads.write(name, values)


@handles(["mma"], MMA_MODIFIERS)
def multiply_in_warp(threads: Threads, instruction: Instruction) -> None:
    targets, a, b, addends = instruction.operands
    left = fragments(threads, instruction, a, 16)
    right = fragments(threads, instruction, b, 8)
    accumulate(threads, targets, addends, left @ right.swapaxes(1, 2), True)


def described_addresses(descriptor: int, rows: int, size: int, transposed: bool) -> np.ndarray:
    """Where the [rows, k] elements of `size` bytes lie, by a shared-memory matrix descriptor."""
    start, leading, stride = (((descriptor >> bit) & 0x3FFF) << 4 for bit in (0, 16, 32))
    swizzle = SWIZZLE_BYTES[descriptor >> 62]
    row, k = np.arange(rows)[:, None], np.arange(32 // size)
    # Elements are adjacent along one axis, and the other comes in groups of 8.
    adjacent, grouped = (row * size, k) if transposed else (k * size, row)
    if transposed and swizzle == 16:
        leading, stride = stride, leading
    addresses = start + adjacent % swizzle + adjacent // swizzle * leading
    addresses = addresses + grouped % 8 * swizzle + grouped // 8 * stride
    return addresses ^ (((addresses >> 7) & (swizzle // 16 - 1)) << 4)


def described(
    threads: Threads, instruction: Instruction, operand: str, rows: int, transposed: bool
) -> np.ndarray:
    """Read [warp groups, rows, k] from shared memory."""
    leaders = threads.running()[::WARP_GROUP]
    descriptors = threads.read_lanes(operand, "b64")[leaders]
    if ((descriptors >> 49) & 7).any():  # a base offset
        raise instruction.unknown()
    size = 4 if instruction.type == "tf32" else 2
    distinct, which = np.unique(descriptors, return_inverse=True)
    layouts = np.stack([described_addresses(int(x), rows, size, transposed) for x in distinct])
    lanes = leaders.repeat(layouts[0].size)
    memory, addresses = threads.touch("operand", "shared", layouts[which].ravel(), size, lanes)
    words = np.zeros((threads.count // WARP_GROUP, rows, 8), np.uint32)
    words[leaders // WARP_GROUP] = (
        memory.read(addresses, size).reshape(-1, rows, 32).view(np.uint32)
    )
    return as_floats(words, instruction)


@handles(["wgmma"], WGMMA_MODIFIERS)
def multiply_in_warp_group(threads: Threads, instruction: Instruction) -> None:
    """The product is done at once. Only an observer cares how long its inputs must stay."""
    if instruction.modifiers[0] != "mma_async":
        return
    targets, a, b, keep, scale_a, scale_b, *flags = instruction.operands
    if (scale_a, scale_b) != ("1", "1"):
        raise instruction.unknown()
    transposed = [False, False, *(flag == "1" for flag in flags)]
    if a.startswith("{"):
        left = fragments(threads, instruction, a, 16).reshape(threads.count // WARP_GROUP, 64, -1)
    else:
        left = described(threads, instruction, a, 64, transposed[-2])
    right = described(threads, instruction, b, 2 * len(elements(targets)), transposed[-1])
    accumulate(threads, targets, targets, left @ right.swapaxes(1, 2), threads.read(keep, "pred"))


@handles(["cp"], ["async", "commit_group", "wait_group", *SPACES, *CACHE_HINTS])
def copy_to_shared(threads: Threads, instruction: Instruction) -> None:
    """The copy lands at once. Only an observer cares when it may be read."""
    if "global" not in instruction.modifiers:
        return
    target, source, size, *source_size = instruction.operands
    lanes, width = threads.running(), int(size, 0)
    sizes = threads.read_lanes(source_size[0] if source_size else size, "u32")[lanes]
    if not np.isin(sizes, (0, width)).all():
        raise instruction.unknown()
    data, readers = np.zeros((len(lanes), width), np.uint8), lanes[sizes > 0]
    if len(readers):
        addresses = threads.addresses(source, "global", readers)
        memory, addresses = threads.touch("read", "global", addresses, width, readers)
        data[sizes > 0] = memory.read(addresses, width)
    addresses = threads.addresses(target, "shared", lanes)
    memory, addresses = threads.touch("copy", "shared", addresses, width, lanes, data)
    memory.write(addresses, data)


@handles(["shf"], ["l", "r", "wrap"])
def funnel_shift(threads: Threads, instruction: Instruction) -> None:
    low, high, amount = (threads.read(name, "u32") for name in instruction.operands[1:])
    both, places = join([low, high]), amount & 31
    shifted = both << places >> 32 if "l" in instruction.modifiers else both >> places
    threads.write(instruction.operands[0], shifted.astype(np.uint32))


@handles(["bfi"], [])
def insert_bits(threads: Threads, instruction: Instruction) -> None:
    target, *sources, start, length = instruction.operands
    bits, values = (threads.read(name, instruction.type) for name in sources)
    field = values.dtype.type((2 ** int(length) - 1) << int(start))
    threads.write(target, values & ~field | (bits << int(start)) & field)


@handles(["popc"], [])
def count_bits(threads: Threads, instruction: Instruction) -> None:
    target, source = instruction.operands
    counts = np.bitwise_count(threads.read(source, instruction.type))
    threads.write(target, counts.astype(UNSIGNED[4]))
