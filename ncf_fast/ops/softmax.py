"""Softmax over more shared negatives than a back end should hold, a chunk of them at a time.

Let t_c be a user's term against chunk c alone. Each counts the positive once, so the whole term T
and its gradient are

    exp(T) - 1 = the sum of (exp(t_c) - 1)        d T = the sum of exp(t_c - T) d t_c

One sweep therefore takes every t_c, and a second the ordinary gradients under these weights.
"""

from collections.abc import Callable
from typing import Any

import torch

from ncf_fast_kernels.contract import Batch, Gradients, Model, Objective, Result

Loss = Callable[[Model, Batch, Objective, bool], Result]


def loss_in_chunks(
    loss: Loss, size: int, model: Model, batch: Batch, objective: Objective, gradients: bool
) -> Result:
    """What `loss` would give without l2, from calls of it on `size` shared negatives each."""
    assert batch.shared is not None
    chunks = [batch._replace(shared=some) for some in batch.shared.split(size)]
    head, users = model.head, len(batch.users)
    plain = objective._replace(weight=None, scale=1.0, is_summed=False)
    of_chunks = head.new_empty(len(chunks), users, dtype=torch.float64)
    for place, chunk in enumerate(chunks):
        of_chunks[place] = loss(model, chunk, plain, False).value
    terms = of_chunks.logsumexp(0)
    terms += torch.log1p((1 - len(chunks)) * torch.exp(-terms))
    weight = 1.0 if objective.weight is None else objective.weight[:, 0]
    value = objective.scale * weight * terms
    value = (value.sum() if objective.is_summed else value).to(head.dtype)
    if not gradients:
        return Result(value)

    item_rows = head.new_zeros(users + len(batch.shared), model.architecture.width)
    user_rows, of_head = torch.zeros_like(item_rows[:users]), torch.zeros_like(head)
    for chunk, of_chunk, rows in zip(chunks, of_chunks, item_rows[users:].split(size), strict=True):
        share = (weight * torch.exp(of_chunk - terms)).to(head.dtype)[:, None]
        found: Any = loss(model, chunk, objective._replace(weight=share), True).gradients
        user_rows += found.user_rows
        item_rows[:users] += found.item_rows[:users]
        rows.copy_(found.item_rows[users:])
        of_head += found.head
    return Result(value, gradients=Gradients(user_rows, item_rows, of_head))
