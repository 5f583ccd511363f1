"""A loss's arguments as a `Batch` and an `Objective`, alike for `functional` and `FusedStep`."""

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Objective
from ncf_fast_kernels.traits import terms_per_user

from . import arguments


def is_fusable(objective: Objective, reduction: str) -> bool:
    """The kernels give a total, and gradients for the model alone."""
    for tensor in (objective.target, objective.weight):
        if tensor is not None and tensor.requires_grad:
            return False
    return reduction != "none"


def _checked(objective: Objective, items: Tensor) -> Objective:
    """With a weight for each term, if it has weights."""
    if not objective.l2 >= 0:
        raise ValueError(f"l2 must be at least 0, not {objective.l2}")
    if not objective.temperature > 0:
        raise ValueError(f"temperature must be above 0, not {objective.temperature}")
    if objective.weight is None:
        return objective
    count = terms_per_user(objective.kind, items.shape[1])
    weight = arguments.per_term("weight", objective.weight, items.shape[0], count)
    return objective._replace(weight=weight)


def paired(users: Tensor, items: Tensor) -> Batch:
    """Of [B] users and [B] or [B, C] items."""
    users = arguments.indices("users", users, (1,))
    items = arguments.per_user("items", items, users)
    return Batch(users, items if items.ndim == 2 else items.unsqueeze(1))


def labelled(
    objective: Objective, users: Tensor, items: Tensor, labels: Tensor
) -> tuple[Batch, Objective]:
    """For a loss with a target for each pair."""
    batch = paired(users, items)
    arguments.check_tensor("labels", labels)
    if labels.shape != items.shape:
        raise ValueError(f"labels is {list(labels.shape)}, but items is {list(items.shape)}")
    objective = objective._replace(target=labels.reshape(batch.items.shape))
    return batch, _checked(objective, batch.items)


def ranked(
    objective: Objective, users: Tensor, positives: Tensor, negatives: Tensor, *, may_share: bool
) -> tuple[Batch, Objective]:
    """For a ranking loss. Unless it `may_share` [1, K] negatives, they are repeated."""
    users = arguments.indices("users", users, (1,))
    negatives = arguments.indices("negatives", negatives, (1, 2))
    shape = negatives.shape
    if len(shape) == 2 and shape[1] == 0:
        raise ValueError("negatives must hold at least one item for each user")
    positives = arguments.per_user("positives", positives, users, (1,))
    if len(shape) == 2 and shape[0] == 1 and users.shape[0] != 1:
        if may_share:
            items = positives.unsqueeze(1)
            return Batch(users, items, negatives[0]), _checked(objective, items)
        negatives = negatives.expand(users.shape[0], -1)
    negatives = arguments.per_user("negatives", negatives, users)
    items = torch.column_stack([positives, negatives])
    return Batch(users, items), _checked(objective, items)
