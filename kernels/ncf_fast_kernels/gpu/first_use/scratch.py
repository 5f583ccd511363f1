"""A trial's inputs: random, and laid out like the caller's.

Values are small multiples of a power of two, so a tower's forward sums are exact in any order.
A ReLU that is near zero then falls on the same side in the kernel as in the reference. Otherwise
it could move a gradient by far more than rounding does, and the tolerances would have to be loose.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.utils._pytree import tree_map_only

from ...contract import Batch, Model, Objective, SortedPairs, Table
from ...traits import terms_per_user

ROWS = 50  # of a table
USERS = 139  # several tiles, the last one ragged
COLUMNS = 3
SHARED = 71


def noise(generator: Generator, *shape: int, scale: float = 1.0) -> Tensor:
    """Draw normal values of about this scale, on a grid of a quarter of it."""
    step = 2.0 ** round(math.log2(scale)) / 4
    return (4 * torch.randn(shape, generator=generator)).round() * step


def placed(values: Any, like: Any) -> Any:
    """Give `values` the device, dtype and alignment of `like`, through named tuples."""
    if isinstance(like, Table):
        return Table(*map(placed_rows, values, like))
    if hasattr(like, "_fields"):
        return values._make(map(placed, values, like))
    if not isinstance(like, Tensor):
        return None if like is None else values
    skew = int(like.data_ptr() % 16 != 0)
    return like.new_empty(skew + values.numel())[skew:].view(values.shape).copy_(values)


def placed_rows(values: Any, like: Tensor | None) -> Any:
    """Like `placed`, and keep the stride between rows too."""
    if like is None or like.dim() < 2:
        return placed(values, like)
    rows, width = values.shape
    memory = placed(torch.zeros(rows * like.stride(0) + width), like)
    table = memory.as_strided((rows, width), (like.stride(0), 1))
    writable = rows if like.stride(0) else 1  # the rows of an expanded table are all one
    table[:writable] = values[:writable]
    return table


def on_host(arguments: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), arguments)


def head(generator: Generator, model: Model) -> Tensor:
    """Draw weights under which the tower and the GMF part each give logits of about one."""
    shape = model.architecture
    values = noise(generator, shape.head_size)
    for layer in shape.layers:
        scale = (2 / layer.inputs) ** 0.5
        layer.weight_of(values).copy_(noise(generator, layer.outputs, layer.inputs, scale=scale))
        layer.bias_of(values).abs_().div_(4)  # positive, so that a narrow layer is not dead
    if shape.hidden:
        values[shape.tower_output : shape.gmf_output] /= shape.hidden[-1] ** 0.5
    return placed(values, model.head)


def gmf_scale(factors: int) -> float:
    """The scale at which two rows have a product of about one."""
    return max(factors, 1) ** -0.25


def packed_rows(generator: Generator, model: Model, rows: int) -> Tensor:
    shape = model.architecture
    gmf = noise(generator, rows, shape.factors, scale=gmf_scale(shape.factors))
    if shape.cosine:  # a zero row's gradient is huge, and would hide all others
        gmf[:, 0] = gmf[:, 0].abs() + 0.25
    return torch.cat([noise(generator, rows, shape.mlp_dim), gmf], 1)


def model_like(generator: Generator, model: Model) -> Model:
    shape = model.architecture
    user, item = (Table.from_packed(packed_rows(generator, model, ROWS), shape) for _ in range(2))
    return model._replace(
        user=placed(user, model.user), item=placed(item, model.item), head=head(generator, model)
    )


def batch_like(generator: Generator, batch: Batch, rows: int = ROWS) -> Batch:
    columns = COLUMNS if batch.shared is None else 1
    indices = Batch(
        users=torch.randint(rows, (USERS,), generator=generator),
        # A negative that is also the positive would give a row that is all cancellation.
        items=torch.rand(USERS, rows, generator=generator).argsort(1)[:, :columns],
        shared=torch.randint(rows, (SHARED,), generator=generator),
        seed=torch.tensor(7),
    )
    return placed(indices, batch)


def objective_like(
    generator: Generator, objective: Objective, columns: int, rows: int
) -> Objective:
    target, weight = noise(generator, 2, USERS, terms_per_user(objective.kind, columns)).sigmoid()
    l2 = 0.01 if objective.l2 else 0.0
    drawn = objective._replace(target=target, weight=weight, l2=l2, temperature=2.0, scale=1.0)
    return placed(drawn._replace(log_probability=noise(generator, rows)), objective)


def pairs_like(generator: Generator, pairs: SortedPairs, seen: Tensor) -> SortedPairs:
    """Make the pairs of a boolean [users, items] matrix."""

    def running(values: Tensor) -> Tensor:
        return F.pad(values.cumsum(0), (1, 0))

    users, items = seen.nonzero().T
    mass = torch.randint(1, 1000, seen.shape[1:], generator=generator)
    offsets = running(seen.sum(1))
    return placed(
        SortedPairs(users, items, offsets, len(mass), running(mass), running(mass[items])), pairs
    )
