"""Which design a model gets, and how its work is cut into tiles.

These are tables and not run-time autotuning, which would repeat in-place updates. They are set by
the compiler's register and shared-memory figures: see `ncf-bench kernels`.
"""

from functools import cache
from typing import NamedTuple

import torch

from ..architecture import Architecture
from ..contract import Precision
from .launch import INTERPRETED
from .plan import padded

# The interpreter pays by the operation and not by the element, so it gets huge tiles. Tests set
# this to run it on the tiles that a GPU gets.
REAL_TILES = not INTERPRETED
MAX_ELEMENTS = 1 << 20  # of a Triton tensor

FUSED_WIDTH = 128
FUSED_WEIGHTS = 16384
FUSED_UNITS = 256
TOWERLESS_WIDTH = 256
RANK_CHUNK = 32
REPLICAS = 32


class Tiling(NamedTuple):
    rows: int
    warps: int

    def programs(self, size: int) -> int:
        return -(-size // self.rows)


def tiled(rows: int, warps: int, size: int, widest: int) -> Tiling:
    """A GPU's tiling, or else the interpreter's for `size` rows of up to `widest` elements."""
    if REAL_TILES:
        return Tiling(rows, warps)
    return Tiling(min(padded(size), MAX_ELEMENTS // padded(widest)), warps)


def streaming(size: int, block: int) -> Tiling:
    """For kernels without dots: eight elements a thread."""
    return tiled(min(256, max(1, 1024 // block)), 4, size, block)


def padded_weights(shape: Architecture) -> list[int]:
    blocks = [padded(width) for width in shape.hidden]
    inputs = [2 * padded(shape.mlp_dim), *blocks]
    return [rows * columns for rows, columns in zip(blocks, inputs, strict=False)]


def widest(shape: Architecture) -> int:
    return padded(max(shape.factors, shape.mlp_dim, *shape.hidden))


@cache
def is_fused(shape: Architecture) -> bool:
    """Whether a tile's activations fit in registers, and the weights in shared memory."""
    if not shape.hidden:
        return shape.factors <= TOWERLESS_WIDTH
    return (
        not shape.batch_norm
        and widest(shape) <= FUSED_WIDTH
        and sum(padded_weights(shape)) <= FUSED_WEIGHTS
        and sum(map(padded, shape.hidden)) <= FUSED_UNITS
    )


def fused(shape: Architecture, precision: Precision, size: int) -> Tiling:
    block = widest(shape)
    if not shape.hidden:
        return streaming(size, block)
    if block <= 32:  # in a chain of tensor-core dots, a warp takes 16 rows
        rows, warps = (16, 4) if precision == "fp32" else (32, 2)
    else:
        rows, warps = 16 if precision == "fp32" or block > 64 else 32, 8
    return tiled(rows, warps, size, block)


def replicas(programs: int) -> int:
    """Copies of the head's gradient. With one for each program, no two programs' atomics meet."""
    return programs if torch.are_deterministic_algorithms_enabled() else min(programs, REPLICAS)


def layered_block() -> int:
    return 64 if REAL_TILES else 256


def layered(precision: Precision, size: int, block: int) -> Tiling:
    return tiled(64, 8 if precision == "fp32" else 4, size, block)


def stages(precision: Precision) -> int:
    """Of a matmul loop's pipeline. Three with four-byte inputs would fill sm_89's shared memory."""
    return 3 if precision == "bf16" else 2


def shared(precision: Precision, size: int, block: int) -> Tiling:
    """For users and for shared negatives alike."""
    rows = 16 if precision == "fp32" or block > 64 else 32
    return tiled(rows, 4 if block <= 32 or rows == 32 else 8, size, 1024)


def splits(pairs: int, head_size: int) -> int:
    """Shares of a batch whose weight gradients are computed apart: enough to fill a GPU."""
    if not REAL_TILES:
        return 1
    return max(1, min(-(-pairs // 256), 128, (1 << 23) // head_size))


class RankTiling(NamedTuple):
    users: int
    items: int
    rounds: int
    warps: int


def ranks_in_registers(shape: Architecture) -> bool:
    later = shape.hidden[1:]
    return max(later, default=0) <= FUSED_WIDTH and sum(padded_weights(shape)[2:]) <= FUSED_WEIGHTS


def ranking(hidden: tuple[int, ...], precision: Precision, users: int) -> RankTiling:
    block = padded(max([RANK_CHUNK, *hidden[1:]]))
    if not REAL_TILES:
        return RankTiling(min(padded(users, least=1), MAX_ELEMENTS // (256 * block)), 256, 1, 4)
    if not hidden:
        return RankTiling(8, 128, 2, 4)
    if precision == "fp32":  # without tensor cores, a thread holds whole rows of both operands
        return RankTiling(1, 64 if block <= 32 else 32, 16, 8)
    return RankTiling(1, 128 if block <= 32 else 64, 16, 4)
