"""A model's first weights, as a function of the seed alone."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ncf_fast_kernels.counter import random_bits

from ..nn import INITIAL_STD, NCF, module_holding
from ..ops import allocation
from .seeds import INITIAL_HEAD, INITIAL_ROWS, seed_for
from .settings import Settings

GENERATED_BLOCK = 1 << 18  # weights drawn from one seed
HASHED_BLOCK = 1 << 22  # weights hashed at a time, with about 130 MB of scratch
QUANTILE_BITS = 16


def _fill_by_generator(rows: Tensor, seed: int, table: int, first: int) -> None:
    """Each block of rows has a seed of its own, so a shard needs nothing of the other blocks."""
    width = rows.shape[1]
    size = max(1, GENERATED_BLOCK // width)
    block = rows.new_empty(size, width, dtype=torch.float32)
    end = first + len(rows)
    generator = torch.Generator(rows.device)
    for start in range(first - first % size, end, size):
        generator.manual_seed(seed + 2 * (start // size) + table)
        block.normal_(std=INITIAL_STD, generator=generator)
        low, high = max(start, first), min(start + size, end)
        rows[low - first : high - first] = block[low - start : high - start]


def fill_by_hash(rows: Tensor, seed: int, table: int, first: int) -> None:
    """A hash of a weight's place picks one of the normal distribution's quantiles.

    CUDA's generator depends on the GPU's number of multiprocessors, so ranks on different models
    would start from different tables. Integer arithmetic is the same on all of them.
    """
    device, width = rows.device, rows.shape[1]
    levels = 1 << QUANTILE_BITS
    shares = (torch.arange(levels, dtype=torch.float64, device="cpu") + 0.5) / levels
    quantiles = (INITIAL_STD * torch.special.ndtri(shares)).to(rows.dtype).to(device)
    key = torch.full((), seed, device=device)
    columns = torch.arange(width, device=device)
    size = max(1, HASHED_BLOCK // width)
    for start in range(0, len(rows), size):
        block = rows[start : start + size]
        numbers = first + start + torch.arange(len(block), device=device)
        bits = random_bits(key, 2 * numbers + table, columns)
        block.copy_(quantiles[bits >> (32 - QUANTILE_BITS)])


def initialize_rows(rows: Tensor, random_state: int, table: int, first: int = 0) -> Tensor:
    """Fill `rows` as those from `first` on of the user table (0) or the item table (1)."""
    fill = _fill_by_generator if rows.is_cpu else fill_by_hash
    fill(rows, seed_for(random_state, INITIAL_ROWS), table, first)
    return rows


def new_module(settings: Settings, num_users: int, num_items: int) -> NCF:
    """A module with seeded weights. torch's own generators, which threads share, are not used."""
    device = torch.device(settings.device)
    shape = settings.shape_options
    module = NCF(1, 1, **shape, backend=settings.backend, device="meta", dtype=settings.dtype)
    generator = torch.Generator().manual_seed(seed_for(settings.random_state, INITIAL_HEAD))
    # `to_empty` would import sympy, which takes a third of a second.
    blanks = module.head.state_dict().items()
    zeros = {
        name: torch.zeros(blank.shape, dtype=blank.dtype, device="cpu") for name, blank in blanks
    }
    module.head.load_state_dict(zeros, assign=True)
    module.head.reset_parameters(generator)
    module.head.to(device)

    def embedding(table: int, count: int) -> torch.nn.Embedding:
        rows = allocation.zeros((count, module.head.embedding_dim), settings.dtype, device)
        initialize_rows(rows, settings.random_state, table)
        return torch.nn.Embedding.from_pretrained(rows, freeze=False)

    module.user_embedding = embedding(0, num_users)
    module.item_embedding = embedding(1, num_items)
    return module.eval()


def module_with(state: Mapping[str, Tensor], settings: Settings) -> NCF:
    """A module that starts from a copy of these weights."""
    device = torch.device(settings.device)
    module = module_holding(
        state, **settings.shape_options, device=device, backend=settings.backend
    )
    return module.eval()
