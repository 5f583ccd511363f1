"""The search for one user's best items, and the int8 copy of the items that speeds it up.

One user reads each item once, so the time is that of fetching the table. The screen is a quarter
of its size. It only rules items out: the rest are scored from their own rows, and lists stay exact.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 64  # items, whose codes for one factor fill a cache line
LARGEST_CODE = 127
# Between these sizes no product overflows or vanishes, so its rounding error is relative.
SMALLEST, LARGEST = 1e-12, 1e12
BLOCK_FLOATS = 1 << 18  # rounded at a time


class Screen(NamedTuple):
    """Each weight of an item's GMF part is within half a scale of its code times that scale.

    The scale is NaN for an item that cannot be bounded, which is then never ruled out.
    """

    codes: Tensor  # [tiles, factors, TILE] int8
    scales: Tensor  # [2, tiles * TILE] fp32: of the rows as they are, and scaled to unit length


class Request(NamedTuple):
    """For one user. The arrays are contiguous int64 item rows.

    A back end may add `search(model, request)` to the contract's operations. It gives arrays of at
    most k scores and their item rows, in the order of `top_k` and without padding.
    """

    user: int
    k: int
    denied: np.ndarray  # ascending; may repeat
    candidates: np.ndarray | None = None  # distinct; None is every item
    screen: Screen | None = None  # of the model's items; only without candidates and a tower
    item_bias: Tensor | None = None  # [items] fp32, added to the scores


def shapes_for(items: int, factors: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    tiles = -(-items // TILE)
    return (tiles, factors, TILE), (2, tiles * TILE)


def screen_of(rows: Tensor) -> Screen:
    """The screen of the items' GMF parts, on the CPU wherever those are."""
    items, factors = rows.shape
    codes_shape, scales_shape = shapes_for(items, factors)
    codes = torch.from_numpy(np.empty(codes_shape, np.int8))  # NumPy asks for huge pages
    scales = torch.from_numpy(np.empty(scales_shape, np.float32))
    step = max(1, BLOCK_FLOATS // (factors * TILE))
    for tile in range(0, len(codes), step):
        span = slice(tile * TILE, (tile + step) * TILE)
        block = rows[span].float()
        block = F.pad(block, (0, 0, 0, -len(block) % TILE))
        largest = block.abs().amax(1)
        is_bounded = (largest == 0) | ((largest >= SMALLEST) & (largest <= LARGEST))
        scale = torch.where(is_bounded, largest / LARGEST_CODE, torch.nan)
        rounded = (block / scale[:, None]).round_().nan_to_num_(0).to(torch.int8)
        codes[tile : tile + step] = rounded.view(-1, TILE, factors).transpose(1, 2)
        scales[0, span] = scale
        scales[1, span] = scale / block.norm(dim=1).clamp(min=SMALLEST)
    return Screen(codes, scales)
