"""The models as a careful PyTorch user writes them: packed rows, and one lookup for each table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast.nn import Head


def logits(head: Head, p: Tensor, q: Tensor) -> Tensor:
    """Of user rows [B, width] and item rows [B, C, width]."""
    split, p = head.architecture.mlp_dim, p[:, None].expand_as(q)
    product = p[..., split:] * q[..., split:] if split else p * q
    if head.output is None:
        return product.sum(-1)
    x = torch.cat([p[..., :split], q[..., :split]], -1)
    for layer in head.layers:
        x = F.relu(layer(x), inplace=True)
    return head.output(torch.cat([x, product], -1))[..., 0]


def bpr(head: Head, p: Tensor, q: Tensor) -> Tensor:
    scores = logits(head, p, q).float()
    return F.softplus(scores[:, 1:] - scores[:, :1]).mean()


def bpr_of_ids(
    head: Head, user_table: Tensor, item_table: Tensor, users: Tensor, items: Tensor
) -> Tensor:
    return bpr(head, F.embedding(users, user_table), F.embedding(items, item_table))
