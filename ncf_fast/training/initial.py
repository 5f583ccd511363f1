"""A model's first weights, as a function of the seed alone."""

from typing import Any

import torch
from torch import Tensor

from ..nn import INITIAL_STD, NCF
from ..ops import allocation
from .seeds import seed_for
from .settings import Settings

_HEAD, _ROWS = 1 << 32, 1 << 34  # for `seed_for`, clear of epoch numbers
_BLOCK = 1 << 18  # weights drawn from one seed


def initialize_rows(rows: Tensor, random_state: int, table: int, first: int = 0) -> Tensor:
    """Fill the rows from `first` on of the user table (0) or the item table (1).

    Each block of rows has a seed of its own, so a shard needs nothing of the rest of its table.
    """
    block = rows.new_empty(max(1, _BLOCK // rows.shape[1]), rows.shape[1], dtype=torch.float32)
    size, end = len(block), first + len(rows)
    generator, seed = torch.Generator(rows.device), seed_for(random_state, _ROWS)
    for start in range(first - first % size, end, size):
        generator.manual_seed(seed + 2 * (start // size) + table)
        block.normal_(std=INITIAL_STD, generator=generator)
        low, high = max(start, first), min(start + size, end)
        rows[low - first : high - first] = block[low - start : high - start]
    return rows


def new_module(settings: Settings, num_users: int, num_items: int) -> NCF:
    """Seeded, and leaving torch's own generators as they were."""
    device = torch.device(settings.device)
    options: dict[str, Any] = {"backend": settings.backend, "dtype": settings.dtype}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed_for(settings.random_state, _HEAD))
        module = NCF(1, 1, device="cpu", **settings.shape_options, **options).to(device)

    def embedding(table: int, count: int) -> torch.nn.Embedding:
        rows = allocation.zeros((count, module.head.embedding_dim), settings.dtype, device)
        initialize_rows(rows, settings.random_state, table)
        return torch.nn.Embedding.from_pretrained(rows, freeze=False)

    module.user_embedding, module.item_embedding = embedding(0, num_users), embedding(1, num_items)
    return module.eval()
