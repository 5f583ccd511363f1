"""NeuMF with the BPR loss, in a training loop of your own."""

import torch
from planted import Planted

from ncf_fast import nn, optim


def train(model: nn.NCF, data: Planted, epochs: int = 5) -> None:
    criterion = nn.BPRLoss(model, l2=1e-3)
    optimizer = optim.LazyAdam(model.parameters(), lr=0.01)
    step = optim.FusedStep(criterion, optimizer)  # zero_grad, backward and step in one call
    device = model.user_embedding.weight.device
    for _ in range(epochs):
        for batch in data:
            users, positives, negatives = (indices.to(device) for indices in batch)
            step(users, positives, negatives)


def recall(model: nn.NCF, data: Planted) -> float:
    _, lists = model.top_k(torch.arange(data.num_users), 10, seen=data.seen)
    return data.recall(lists)


def new_model(data: Planted) -> nn.NCF:
    torch.manual_seed(0)
    sizes = {"factors": 8, "mlp_dim": 8, "hidden": (16, 8)}
    return nn.NCF(data.num_users, data.num_items, "neumf", **sizes, sparse=True)


if __name__ == "__main__":
    data = Planted()
    model = new_model(data).to("cuda" if torch.cuda.is_available() else "cpu")
    train(model, data)
    print(f"recall@10 on generated data: {recall(model, data):.4f}")
