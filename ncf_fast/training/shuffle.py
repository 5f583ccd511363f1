"""A random order that is the same on every GPU.

CUDA's `randperm` depends on the GPU's number of multiprocessors, so the ranks of a job could
disagree about a batch, and its sort takes 32 to 48 bytes per pair. A Feistel network needs only
the 8 of its result.
"""

import math

import torch
from torch import Tensor

from ncf_fast_kernels.counter import random_bits

ROUNDS = 6
BLOCK = 1 << 22  # numbers permuted at a time


def scratch_bytes(count: int) -> int:
    """What `permutation` needs beside its result: up to eight int64 tensors of a block's size."""
    return 64 * min(BLOCK, (math.isqrt(count) + 1) ** 2)


def permutation(count: int, seed: int, device: torch.device) -> Tensor:
    """The numbers below `count`, in an order that depends on `seed` alone.

    They are laid out in the smallest square that holds them. A round moves every row along by a
    random amount and transposes the square, which permutes it. The spare numbers are then dropped.
    """
    side = math.isqrt(count) + 1
    rounds = torch.arange(ROUNDS, device=device)
    shifts = random_bits(rounds.new_full((), seed), rounds, torch.arange(side, device=device))
    order = torch.empty(count, dtype=torch.int64, device=device)
    filled = 0
    for start in range(0, side * side, BLOCK):
        numbers = torch.arange(start, min(start + BLOCK, side * side), device=device)
        row, column = numbers // side, numbers % side
        for shift in shifts:
            row, column = (column + shift[row]) % side, row
        numbers = row * side + column
        numbers = numbers[numbers < count]
        order[filled : filled + len(numbers)] = numbers
        filled += len(numbers)
    return order
