"""Counter-based random bits, in PyTorch. Every back end computes these same bits.

A draw is a hash of (seed, row, column), so nothing is stored: backward recomputes a dropout mask,
and a resumed run repeats its negatives. All arithmetic is modulo 2^32.
"""

import torch
from torch import Tensor

# The multipliers of MurmurHash3's finaliser, and 2^32 over the golden ratio.
MIX_FIRST = 0x85EBCA6B
MIX_SECOND = 0xC2B2AE35
GOLDEN = 0x9E3779B9
LOW_32 = 0xFFFFFFFF


def mix(bits: Tensor) -> Tensor:
    bits = bits & LOW_32
    bits = ((bits ^ (bits >> 16)) * MIX_FIRST) & LOW_32
    bits = ((bits ^ (bits >> 13)) * MIX_SECOND) & LOW_32
    return bits ^ (bits >> 16)


def random_bits(seed: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[len(rows), len(columns)] uniform integers below 2^32, as int64."""
    return mix(mix(mix(seed) + rows)[:, None] + columns * GOLDEN)


def seed_from_row(seed: int, first: int) -> int:
    """The seed under which row 0 has the bits that row `first` has under this one."""
    bits = (int(mix(torch.tensor(seed, device="cpu"))) + first) & LOW_32
    # `mix`, backwards.
    bits = ((bits ^ (bits >> 16)) * pow(MIX_SECOND, -1, 1 << 32)) & LOW_32
    bits = ((bits ^ (bits >> 13) ^ (bits >> 26)) * pow(MIX_FIRST, -1, 1 << 32)) & LOW_32
    return bits ^ (bits >> 16)


def drop_threshold(dropout: float) -> int:
    return round(dropout * 2**24)


def keeps(seed: Tensor, pairs: Tensor, units: Tensor, dropout: float) -> Tensor:
    """The dropout mask, [len(pairs), len(units)]."""
    return random_bits(seed, pairs, units) >> 8 >= drop_threshold(dropout)


def round_to_bf16(values: Tensor, step: Tensor, rows: Tensor) -> Tensor:
    """Round fp32 [rows, width] at random, so that updates below bf16's spacing count on average."""
    noise = random_bits(step, rows, torch.arange(values.shape[1], device=values.device)) >> 16
    bits = (values.contiguous().view(torch.int32) + noise.int()) & -0x10000
    # Noise would carry a GPU's NaN, which is all ones, over into -0.
    return torch.where(values.isnan(), values, bits.view(torch.float32)).bfloat16()
