"""Generated listeners and songs as tensors: the data of the examples that bring no loader."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ncf_fast.data import planted_interactions

PER_USER, HELD_OUT = 20, 4


class Planted:
    """A fifth of each user's items is held out. Iterating gives one epoch of BPR batches."""

    def __init__(self, num_users: int = 800, num_items: int = 320, batch_size: int = 512) -> None:
        data = planted_interactions(num_users, num_items, PER_USER)
        draws = torch.rand(num_users, PER_USER, generator=torch.Generator().manual_seed(0))
        held = draws.argsort(1).flatten() < HELD_OUT
        users, items = (torch.tensor(rows).long() for rows in (data.user_rows, data.item_rows))
        self.num_users, self.num_items = data.num_users, data.num_items
        self.users, self.items = users[~held], items[~held]
        self.test_users, self.test_items = users[held], items[held]
        # The pairs are sorted by user, so they are CSR lists already.
        self.seen = torch.searchsorted(self.users, torch.arange(self.num_users + 1)), self.items
        self.batch_size, self.generator = batch_size, torch.Generator().manual_seed(0)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        order = torch.randperm(len(self.users), generator=self.generator)
        for batch in order.split(self.batch_size):
            negatives = torch.randint(self.num_items, (len(batch), 4), generator=self.generator)
            yield self.users[batch], self.items[batch], negatives

    def recall(self, lists: Tensor) -> float:
        """The share of held-out items in their user's list, from [num_users, k] items."""
        found = (lists.cpu()[self.test_users] == self.test_items[:, None]).any(1)
        return found.float().mean().item()

    def recall_of_scores(self, scores: Tensor, k: int = 10) -> float:
        """The same from [num_users, num_items] scores, leaving out the training items."""
        unseen = scores.cpu().index_put((self.users, self.items), scores.new_tensor(-torch.inf))
        return self.recall(unseen.topk(k).indices)
