"""Matrix instructions, with the fragment layouts of the PTX ISA's chapter on them.

A register holds a piece of an 8-row matrix: lanes 4r to 4r + 3 of a warp hold row r, in order.
"""

import numpy as np

from .parsing import Instruction, elements
from .threads import Threads, handles

MATRIX_MOVES = ["sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared", "shared::cta"]
MMA_MODIFIERS = ["sync", "aligned", "row", "col", "tf32", "m16n8k4", "m16n8k8", "m16n8k16"]
WGMMA_MODIFIERS = ["mma_async", "fence", "commit_group", "wait_group", "sync", "aligned", "tf32"]
WGMMA_MODIFIERS += [f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16)]


def running_warps(threads: Threads) -> np.ndarray:
    return threads.running()[::32] // 32


def row_addresses(threads: Threads, operand: str, matrices: int) -> tuple[np.ndarray, np.ndarray]:
    """Each of a warp's first 8 lanes per matrix gives the address of a 16-byte row."""
    lanes = (32 * running_warps(threads)[:, None] + np.arange(8 * matrices)).ravel()
    return threads.addresses(operand, "shared", lanes), lanes


@handles(["ldmatrix"], MATRIX_MOVES)
def load_matrices(threads: Threads, instruction: Instruction) -> None:
    names = elements(instruction.operands[0])
    addresses, lanes = row_addresses(threads, instruction.operands[1], len(names))
    memory, addresses = threads.touch("read", "shared", addresses, 16, lanes)
    matrices = memory.read(addresses, 16).view(np.uint16).reshape(-1, len(names), 8, 8)
    if "trans" in instruction.modifiers:
        matrices = np.ascontiguousarray(matrices.swapaxes(2, 3))
    words = np.zeros((len(names), threads.count // 32, 8, 4), np.uint32)
    words[:, running_warps(threads)] = matrices.view(np.uint32).swapaxes(0, 1)
    for name, values in zip(names, words, strict=True):
        threads.write(name, values.ravel())


@handles(["stmatrix"], MATRIX_MOVES)
def store_matrices(threads: Threads, instruction: Instruction) -> None:
    names = elements(instruction.operands[1])
    addresses, lanes = row_addresses(threads, instruction.operands[0], len(names))
    words = np.stack([threads.read_lanes(name, "b32").reshape(-1, 8, 4) for name in names], 1)
    matrices = words[running_warps(threads)].view(np.uint16)
    if "trans" in instruction.modifiers:
        matrices = np.ascontiguousarray(matrices.swapaxes(2, 3))
    data = matrices.view(np.uint8).reshape(-1, 16)
    memory, addresses = threads.touch("write", "shared", addresses, 16, lanes, data)
    memory.write(addresses, data)


@handles(["mma"], MMA_MODIFIERS)
@handles(["wgmma"], WGMMA_MODIFIERS)
def pass_over_product(threads: Threads, instruction: Instruction) -> None:
    """No count depends on a product's value. The tests' simulator has handlers that compute it."""
