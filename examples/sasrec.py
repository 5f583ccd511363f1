"""A SASRec in plain PyTorch, and its twin with our loss, optimizer and ranking.

Both predict each user's last item, and train on the batch's other positives as negatives.
"""

import argparse
import time
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast import Interactions, evaluate, functional, optim, split
from ncf_fast.data import planted_interactions
from ncf_fast_benchmarks.sasrec import SASRec, pieces_of

RATE, DROPOUT, SEQUENCES_PER_BATCH, USERS_PER_BLOCK = 0.002, 0.5, 128, 1024


class Plain(SASRec):
    def __init__(self, log_probability: Tensor) -> None:
        super().__init__(len(log_probability), DROPOUT)
        self.items.sparse, self.log_probability = True, log_probability

    def optimizers(self) -> list[torch.optim.Optimizer]:
        table, *dense = self.parameters()
        return [torch.optim.SparseAdam([table], RATE), torch.optim.Adam(dense, RATE, fused=True)]

    def loss(self, queries: Tensor, positives: Tensor) -> Tensor:
        logits = queries @ self.items(positives).T - self.log_probability[positives]
        is_repeat = (positives[:, None] == positives).fill_diagonal_(False)
        return F.cross_entropy(logits.masked_fill(is_repeat, -torch.inf), torch.arange(len(logits)))

    def top_k(self, queries: Tensor, k: int, seen: tuple[Tensor, Tensor]) -> Tensor:
        scores = queries @ self.items.weight.T
        scores[torch.repeat_interleave(seen[0].diff()), seen[1]] = -torch.inf
        return scores.topk(k).indices


class Fused(Plain):
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [optim.LazyAdam(self.parameters(), RATE)]

    def loss(self, queries: Tensor, positives: Tensor) -> Tensor:
        table, correction = self.items.weight, self.log_probability
        return functional.retrieval_loss(
            queries, table, positives, "batch", log_probability=correction, sparse=True
        )

    def top_k(self, queries: Tensor, k: int, seen: tuple[Tensor, Tensor]) -> Tensor:
        return functional.top_k(queries, self.items.weight, k, seen=seen)[1]


def step(model: Plain, optimizers: list[torch.optim.Optimizer], pieces: Sequence[Tensor]) -> None:
    queries = model([piece[:-1] for piece in pieces])
    model.loss(queries, torch.cat([piece[1:] for piece in pieces])).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def best_items(model: Plain, histories: Sequence[Tensor], k: int) -> Tensor:
    blocks = []
    for first in range(0, len(histories), USERS_PER_BLOCK):
        block = histories[first : first + USERS_PER_BLOCK]
        seen = torch.tensor([0, *map(len, block)]).cumsum(0), torch.cat(list(block))
        blocks.append(model.top_k(model.last_queries(block), k, seen))
    return torch.cat(blocks)


def ndcg(
    kind: type[Plain], train: Interactions, test: Interactions, epochs: int, seed: int
) -> float:
    """NDCG@10. A seed gives both twins the same initial weights, batches and dropout."""
    items = torch.tensor(train.item_rows[np.lexsort((train.timestamps, train.user_rows))]).long()
    histories = items.split(np.bincount(train.user_rows).tolist())
    torch.manual_seed(seed)
    model = kind((items.bincount() / len(items)).log())
    pieces, optimizers = pieces_of(histories), model.optimizers()
    for _ in range(epochs):
        for batch in torch.randperm(len(pieces)).split(SEQUENCES_PER_BATCH):
            step(model, optimizers, [pieces[index] for index in batch.tolist()])
    best = best_items(model.eval(), histories, 10).numpy()
    users, ranks = np.nonzero(best >= 0)
    lists = {"user": train.user_ids.take(users), "item": train.item_ids.take(best[users, ranks])}
    return evaluate(pd.DataFrame({**lists, "rank": ranks + 1}), test, k=10)["ndcg@10"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a file in time order; generated data without one")
    parser.add_argument("--epochs", type=int, default=18)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    path = options.data
    data = Interactions.read(path, ordered=True) if path else planted_interactions(800, 320, 10)
    sides = split(data, method="last", test_size=1)
    for twin in (Plain, Fused):
        start = time.process_time()
        value = ndcg(twin, *sides, options.epochs, options.seed)
        print(
            f"{twin.__name__}: NDCG@10 {value:.4f} in {time.process_time() - start:.0f} CPU seconds"
        )
