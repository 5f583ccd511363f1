"""LightGCN (He et al. 2020): embeddings propagated over the graph go into the fused BPR loss."""

import torch
from planted import Planted
from torch import Tensor

from ncf_fast import functional, nn


class LightGCN(torch.nn.Module):
    def __init__(self, data: Planted, factors: int = 16, layers: int = 2) -> None:
        super().__init__()
        self.sizes, self.layers = [data.num_users, data.num_items], layers
        nodes = sum(self.sizes)
        self.embeddings = torch.nn.Parameter(0.1 * torch.randn(nodes, factors))
        self.head = nn.Head("mf", factors=factors)  # a dot product, with no weights

        edges = torch.stack([data.users, data.num_users + data.items])
        edges = torch.cat([edges, edges.flip(0)], 1)
        weights = edges[0].bincount()[edges].prod(0).rsqrt()
        graph = torch.sparse_coo_tensor(edges, weights, (nodes, nodes), check_invariants=True)
        self.graph = torch.nn.Buffer(graph.coalesce(), persistent=False)

    def tables(self) -> tuple[Tensor, ...]:
        """The users' and the items' rows: the mean over all layers."""
        layers = [self.embeddings]
        for _ in range(self.layers):
            layers.append(self.graph @ layers[-1])
        return torch.stack(layers).mean(0).split(self.sizes)

    def forward(self, users: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        return functional.bpr_loss(*self.tables(), self.head, users, positives, negatives)


def train(model: LightGCN, data: Planted, epochs: int = 3) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=1e-5)
    for _ in range(epochs):
        for batch in data:
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()


@torch.no_grad()
def recall(model: LightGCN, data: Planted) -> float:
    users, items = model.tables()
    return data.recall_of_scores(users @ items.T)


if __name__ == "__main__":
    torch.manual_seed(0)
    data = Planted()
    model = LightGCN(data)
    train(model, data)
    print(f"recall@10 on generated data: {recall(model, data):.4f}")
