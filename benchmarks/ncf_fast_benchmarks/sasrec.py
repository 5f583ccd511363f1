"""SASRec (Kang and McAuley 2018) in plain PyTorch. Only real positions are embedded and scored."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

MAX_LENGTH = 50


class Block(nn.Module):
    """Causal attention with one head, then a feed-forward layer, each after a layer norm."""

    def __init__(self, factors: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(factors), nn.Linear(factors, 3 * factors))
        self.output = nn.Sequential(nn.Linear(factors, factors), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(factors),
            nn.Linear(factors, factors),
            nn.ReLU(),
            nn.Linear(factors, factors),
            nn.Dropout(dropout),
        )

    def forward(self, states: Tensor, is_real: Tensor) -> Tensor:
        padded = states.new_zeros(*is_real.shape, 3 * states.shape[1])
        padded[is_real] = self.project(states)
        query, key, value = padded.chunk(3, -1)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.output(attended[is_real])
        return states + self.feed_forward(states)


class SASRec(nn.Module):
    """An item's score is a query's dot product with its row of `items`."""

    def __init__(self, num_items: int, dropout: float, factors: int = 64, blocks: int = 2) -> None:
        super().__init__()
        self.items = nn.Embedding(num_items, factors)
        self.positions = nn.Embedding(MAX_LENGTH, factors)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(factors, dropout) for _ in range(blocks))
        self.norm = nn.LayerNorm(factors)
        for module in self.modules():
            if isinstance(module, nn.Embedding | nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, sequences: Sequence[Tensor]) -> Tensor:
        """A query after each item of each sequence, as [items in all, factors]."""
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        ages = lengths[:, None] - 1 - torch.arange(int(lengths.max()))
        is_real = ages >= 0
        rows = self.items(torch.cat(list(sequences))) * self.items.embedding_dim**0.5
        states = self.dropout(rows + self.positions(ages[is_real]))
        for block in self.blocks:
            states = block(states, is_real)
        return self.norm(states)

    def last_queries(self, histories: Sequence[Tensor]) -> Tensor:
        """A query for each history's next item."""
        sequences = [history[-MAX_LENGTH:] for history in histories]
        ends = torch.tensor([len(sequence) for sequence in sequences]).cumsum(0)
        return self(sequences)[ends - 1]


def pieces_of(histories: Sequence[Tensor]) -> list[Tensor]:
    """Long histories are cut up, so that every item but a user's first is a target once."""
    return [
        history[max(0, end - MAX_LENGTH - 1) : end]
        for history in histories
        for end in range(len(history), 1, -MAX_LENGTH)
    ]
