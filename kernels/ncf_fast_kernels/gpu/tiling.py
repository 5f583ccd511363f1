"""Which design a model gets, and how its work is cut into tiles.

The tables here are set by counted instructions and bytes: see `ncf-bench cost`. Nothing is timed at
run time, but `tuning` may hold settings that the user has measured.
"""

from contextvars import ContextVar
from functools import cache, partial
from typing import Literal

import torch

from ..architecture import Architecture
from ..contract import Batch, Model, Precision
from .launch import INTERPRETED
from .plan import Dense, Plan, padded
from .tuning import Tiling, key_of, setting, tuned

Design = Literal["fused", "chained", "layered", "shared"]

# The interpreter pays by the operation and not by the element, so it gets huge tiles. Tests set
# this to run it on the tiles that a GPU gets.
REAL_TILES = not INTERPRETED
MAX_ELEMENTS = 1 << 20  # of a Triton tensor

FUSED_WIDTH = 128
FUSED_WEIGHTS = 10240  # whose gradient a program can hold in its registers
FUSED_UNITS = 256
STAGED_WEIGHTS = 4096  # that it can also hold, for both directions, in shared memory
WHOLE_ROW = 512  # the widest row that is updated in place
RANKED_WEIGHTS = 16384
RANK_CHUNK = 32
PERSISTENT_WARPS = 8  # that a multiprocessor holds, at up to 255 registers a thread

# The multiprocessors to plan for in place of a GPU's own, and an H100's where there is no GPU.
PROCESSORS: ContextVar[int | None] = ContextVar("processors", default=None)
H100_PROCESSORS = 132
# Plan for a tiny GPU, on which a small batch takes every loop round more than once.
on_one_processor = partial(setting, PROCESSORS, 1)


def processors(device: torch.device) -> int:
    if (count := PROCESSORS.get()) is not None:
        return count
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 1 if INTERPRETED else H100_PROCESSORS


def padded_weights(shape: Architecture) -> list[int]:
    blocks = [padded(width) for width in shape.hidden]
    inputs = [2 * padded(shape.mlp_dim), *blocks]
    return [rows * columns for rows, columns in zip(blocks, inputs, strict=False)]


def widest(shape: Architecture) -> int:
    return padded(max(shape.factors, shape.mlp_dim, *shape.hidden))


@cache
def design_of(shape: Architecture, shares_negatives: bool = False) -> Design:
    if shares_negatives:
        return "shared"
    if shape.batch_norm:
        return "layered"
    is_narrow = (
        widest(shape) <= FUSED_WIDTH
        and sum(padded_weights(shape)) <= FUSED_WEIGHTS
        and sum(map(padded, shape.hidden)) <= FUSED_UNITS
    )
    return "fused" if shape.hidden and is_narrow else "chained"


def for_interpreter(size: int, block: int) -> Tiling:
    """One tile for `size` rows of up to `block` elements, if Triton allows a tensor so large."""
    rows = min(padded(size), MAX_ELEMENTS // padded(block))
    return Tiling(rows, 4, block=256, per_thread=MAX_ELEMENTS)


def streaming(size: int, block: int) -> Tiling:
    """For kernels without products: eight elements a thread."""
    if not REAL_TILES:
        return for_interpreter(size, block)
    return Tiling(min(256, max(1, 1024 // block)), 4)


def scanning(size: int) -> Tiling:
    """For kernels that pick some of a batch's indices, and then stream their rows."""
    return Tiling(64, 2) if REAL_TILES else for_interpreter(size, WHOLE_ROW)


def head_block() -> int:
    """Weights of the head whose shares one program sums, and which it then updates."""
    return 32 if REAL_TILES else 8192


def fixed_pass(design: Design, shape: Architecture, precision: Precision) -> Tiling:
    """A warp takes 16 rows of a product on the tensor cores, so tiles have at least 16 a warp."""
    if not shape.hidden and design != "shared":
        return Tiling(32, 2, per_thread=8)
    if precision == "bf16" and design == "chained":
        return Tiling(128, 8, 128)
    if precision != "fp32":
        return Tiling(64, 4)
    # Without tensor cores, a thread holds whole rows of both operands.
    return Tiling(16, 4 if widest(shape) <= 32 else 8) if design == "fused" else Tiling(32, 4, 32)


def of_pass(model: Model, batch: Batch) -> Tiling:
    shape, design = model.architecture, design_of(model.architecture, batch.shared is not None)
    if not REAL_TILES:
        return for_interpreter(len(batch.users), 1024 if design == "shared" else WHOLE_ROW)
    key = key_of(design, shape, model.precision)
    return tuned(key, model.head.device) or fixed_pass(design, shape, model.precision)


def gmf_block(shape: Architecture) -> int:
    return 64 if shape.hidden and REAL_TILES else WHOLE_ROW


def stages_weights(model: Model) -> bool:
    """Without tensor cores the compiler would keep them in registers, which they would overflow."""
    return model.precision != "fp32" and sum(padded_weights(model.architecture)) <= STAGED_WEIGHTS


def persistent_programs(tiles: Tiling, size: int, device: torch.device) -> int:
    return min(tiles.count(size), processors(device) * max(1, PERSISTENT_WARPS // tiles.warps))


def users_per_program(tiles: Tiling, size: int, columns: int, device: torch.device) -> int:
    """A whole tile of users, unless that idles processors and fewer have a tile of pairs."""
    spread_out = -(-size // (2 * processors(device)))
    return tiles.rows if not REAL_TILES else min(tiles.rows, max(spread_out, tiles.rows // columns))


def of_weight_gradient(precision: Precision, count: int, layer: Dense) -> Tiling:
    if not REAL_TILES:
        return for_interpreter(count, 256)
    if precision == "fp32":
        return Tiling(32, 4)
    return Tiling(64, 8 if layer.inputs.block * layer.outputs.block > 64 * 64 else 4)


def weight_gradient_shares(pairs: int, plan: Plan, device: torch.device) -> int:
    """Shares of a batch whose weight gradients are summed apart: enough to fill the GPU."""
    if not plan.maps or not REAL_TILES:
        return 1
    blocks = max(each.inputs.chunks * each.outputs.chunks for each in plan.maps)
    filling = -(-4 * processors(device) // blocks)
    return max(1, min(filling, -(-pairs // 256), (1 << 23) // plan.layers_stride))


def copies_of_negatives(model: Model, batch: Batch) -> int:
    """Shares of the users for which the shared negatives' gradient is summed apart."""
    assert batch.shared is not None
    tiles = of_pass(model, batch)
    filling = -(-2 * processors(model.head.device) // tiles.count(len(batch.shared)))
    return min(filling, tiles.count(len(batch.users)))


def ranks_in_registers(shape: Architecture) -> bool:
    later = shape.hidden[1:]
    return max(later, default=0) <= FUSED_WIDTH and sum(padded_weights(shape)[2:]) <= RANKED_WEIGHTS


def fixed_ranking(shape: Architecture, precision: Precision) -> Tiling:
    """Here the rows are items, and the block is users."""
    hidden = shape.hidden if ranks_in_registers(shape) else ()
    is_narrow = max(hidden[1:], default=0) <= RANK_CHUNK
    if precision == "fp32":
        return Tiling(64 if is_narrow else 32, 8 if hidden else 4, 8 if hidden else 32)
    return Tiling(128 if is_narrow else 64, 4, 8 if hidden else 32)


def of_ranking(model: Model) -> Tiling:
    if not REAL_TILES:
        return Tiling(256, 4, 32)
    key = key_of("top_k", model.architecture, model.precision)
    return tuned(key, model.head.device) or fixed_ranking(model.architecture, model.precision)


def hoists_tower(model: Model) -> bool:
    """Whether top-k keeps a tile's halves and all weights from one user to the next."""
    shape, weights = model.architecture, padded_weights(model.architecture)
    is_small = max(shape.hidden, default=0) <= 64 and sum(weights[1:]) <= STAGED_WEIGHTS
    return bool(shape.hidden) and is_small and model.precision != "fp32"
