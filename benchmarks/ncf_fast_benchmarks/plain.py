"""The models as a careful PyTorch user writes them, with one lookup for each table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast.nn import Head
from ncf_fast_kernels.contract import Batch, Objective


def logits(head: Head, p: Tensor, q: Tensor) -> Tensor:
    """Of packed user rows [B, width] and item rows [B, C, width]."""
    split = head.architecture.mlp_dim
    p = p[:, None].expand_as(q)
    product = p[..., split:] * q[..., split:] if split else p * q
    if head.output is None:
        return product.sum(-1)
    x = torch.cat([p[..., :split], q[..., :split]], -1)
    for index, layer in enumerate(head.layers):
        x = F.relu(layer(x), inplace=True)
        if head.architecture.batch_norm:
            x = head.norms[index](x.flatten(0, 1)).view_as(x)
    return head.output(torch.cat([x, product], -1))[..., 0]


def loss_of_scores(objective: Objective, scores: Tensor) -> Tensor:
    """The mean loss of [B, C] scores, whose first column is the positive's."""
    scores = scores.float()
    if objective.kind == "bpr":
        return F.softplus(scores[:, 1:] - scores[:, :1]).mean()
    if objective.kind == "softmax":
        return -F.log_softmax(scores / objective.temperature, 1)[:, 0].mean()
    labels = torch.zeros_like(scores)
    labels[:, 0] = 1
    return F.binary_cross_entropy_with_logits(scores, labels)


def bpr(head: Head, p: Tensor, q: Tensor) -> Tensor:
    return loss_of_scores(Objective("bpr"), logits(head, p, q))


def item_ids(batch: Batch) -> Tensor:
    """Those whose rows `loss` takes: [B, C], or the B positives and then the shared negatives."""
    return batch.items if batch.shared is None else batch.item_ids


def loss(head: Head, objective: Objective, batch: Batch, p: Tensor, q: Tensor) -> Tensor:
    """Of the rows of the batch's users and of its `item_ids`. Only MF has cosine or shares."""
    if head.architecture.cosine:
        p, q = F.normalize(p, dim=-1), F.normalize(q, dim=-1)
    offsets = objective.log_probability
    if batch.shared is None:
        scores = logits(head, p, q)
        if offsets is not None:
            scores = scores - objective.temperature * offsets[batch.items]
        return loss_of_scores(objective, scores)
    positives, negatives = q.split([len(p), len(batch.shared)])
    own, shared = (p * positives).sum(1, keepdim=True), p @ negatives.T
    if offsets is not None:
        own = own - objective.temperature * offsets[batch.items]
        shared = shared - objective.temperature * offsets[batch.shared]
    shared = shared.masked_fill(batch.items == batch.shared, -torch.inf)
    return loss_of_scores(objective, torch.cat([own, shared], 1))


def loss_of_tables(
    head: Head, objective: Objective, batch: Batch, user_table: Tensor, item_table: Tensor
) -> Tensor:
    p, q = F.embedding(batch.users, user_table), F.embedding(item_ids(batch), item_table)
    return loss(head, objective, batch, p, q)
