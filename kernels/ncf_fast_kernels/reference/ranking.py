"""Top-k by scoring every pair, a bounded block of users at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract import Halves, Model, Seen
from .formulas import linear, with_bias

BLOCK_ACTIVATIONS = 1 << 22


def all_scores(model: Model, users: Halves, items: Halves) -> Tensor:
    """[users, items] logits."""
    architecture, head = model.architecture, model.head
    scores = head.new_zeros(users.rows, items.rows)
    if users.gmf is not None and items.gmf is not None:
        scores += linear(users.gmf, items.gmf, model.precision)
    if users.mlp is not None and items.mlp is not None:
        x = F.relu(users.mlp[:, None] + items.mlp)
        for layer in architecture.layers[1:]:
            x = F.relu(linear(x, layer.weight_of(head), model.precision) + layer.bias_of(head))
        scores += x @ head[architecture.tower_output : architecture.gmf_output]
    return with_bias(model, scores)


def expand_lists(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """For every entry of the lists: which list it is in, and where it lies."""
    counts = ends - starts
    lists = torch.repeat_interleave(counts)
    skipped = starts - (counts.cumsum(0) - counts)
    return lists, torch.arange(len(lists), device=starts.device) + skipped[lists]


def best_first(scores: Tensor, positions: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k of each row, where equal scores stand in the order of their positions."""
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    scores, positions = scores[:, :k], positions.gather(1, order[:, :k])
    return scores.contiguous(), positions.masked_fill(scores == -torch.inf, -1)


def top_k(
    model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
) -> tuple[Tensor, Tensor]:
    step = max(1, BLOCK_ACTIVATIONS // (items.rows * max(model.architecture.hidden, default=1)))
    everything = torch.arange(items.rows, device=model.head.device)
    blocks = []
    for start in range(0, users.rows, step):
        block = slice(start, start + step)
        scores = all_scores(model, users.sliced(block), items)
        if seen is not None:
            rows, entries = expand_lists(seen.starts[block], seen.ends[block])
            columns = seen.indices[entries].long() - seen.first
            ranked = (columns >= 0) & (columns < items.rows)
            scores[rows[ranked], columns[ranked]] = -torch.inf
        blocks.append(best_first(scores, everything.expand_as(scores), k))
    best_scores, best_positions = zip(*blocks, strict=True)
    return torch.cat(best_scores), torch.cat(best_positions)
