"""From what callers pass to the contract's forms, with errors in the callers' own terms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Batch, Objective, Seen, Table, check_indices
from ncf_fast_kernels.traits import loss_traits, terms_per_user

from .allocation import compute_dtype

TableLike = Tensor | Sequence[Tensor | None]


def _checked_part(name: str, part: Any, width: int) -> Tensor:
    is_dense = isinstance(part, Tensor) and part.layout == torch.strided
    if not is_dense or not part.dtype.is_floating_point:
        raise TypeError(f"{name} must be a dense floating-point tensor")
    if part.ndim != 2 or part.shape[1] != width:
        raise ValueError(f"{name} must be [rows, {width}], not {list(part.shape)}")
    return part


def table_parts(name: str, table: TableLike, shape: Architecture) -> list[Tensor]:
    """A list of one packed tensor, or of the MLP tensor and the GMF tensor."""
    if isinstance(table, Tensor):
        return [_checked_part(name, table, shape.width)]
    if not isinstance(table, (tuple, list)) or len(table) != 2:
        found = type(table).__name__
        raise TypeError(f"{name} must be a tensor or an (mlp, gmf) pair of tensors, not {found}")
    named = zip(("MLP", "GMF"), table, (shape.mlp_dim, shape.factors), strict=True)
    parts = [
        _checked_part(f"{name}'s {label} part", part, width)
        for label, part, width in named
        if width
    ]
    if parts[0].shape[0] != parts[-1].shape[0]:
        raise ValueError(f"the two parts of {name} differ in their number of rows")
    return parts


def table_of(first: Tensor, second: Tensor | None, shape: Architecture) -> Table:
    """What `table_parts` gave, for reading. It is copied only if its columns are not adjacent."""
    first = _with_adjacent_columns(first)
    if second is not None:
        return Table(first, _with_adjacent_columns(second))
    if shape.mlp_dim and shape.factors and first.shape[1] == shape.width:
        return Table(*first.split_with_sizes((shape.mlp_dim, shape.factors), 1))  # in one operation
    return Table.from_packed(first, shape)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _with_adjacent_columns(rows: Tensor) -> Tensor:
    return rows if rows.stride(1) == 1 else rows.contiguous()


def check_tensor(name: str, values: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")


def _check_integers(name: str, values: Tensor, dims: tuple[int, ...]) -> None:
    check_tensor(name, values)
    dtype = values.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        raise TypeError(f"{name} must hold integer indices, not {dtype}")
    if values.ndim not in dims:
        wanted = " or ".join(str(dim) for dim in dims)
        raise ValueError(f"{name} must have {wanted} dimensions, not shape {list(values.shape)}")


def indices(name: str, values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Return integers with one of these numbers of dimensions as int64."""
    if isinstance(values, Tensor) and values.dtype == torch.int64 and values.ndim in dims:
        return values
    _check_integers(name, values, dims)
    return values.long()


def per_user(name: str, values: Tensor, users: Tensor, dims: tuple[int, ...] = (1, 2)) -> Tensor:
    """Return [B] or [B, C] indices as int64."""
    values = indices(name, values, dims)
    if values.device != users.device:
        check_one_device([users, values])
    if values.shape[0] != users.shape[0]:
        raise ValueError(f"{name} has {values.shape[0]} rows, but users has {users.shape[0]}")
    return values


def per_term(name: str, values: Tensor, rows: int, terms: int) -> Tensor:
    """Return [B] or [B, terms] numbers as [B, terms]."""
    check_tensor(name, values)
    spread = values[:, None] if values.dim() == 1 else values
    if spread.dim() != 2 or spread.shape[0] != rows or spread.shape[1] not in (1, terms):
        raise ValueError(f"{name} must be [{rows}] or [{rows}, {terms}], not {list(values.shape)}")
    return spread.expand(rows, terms)


def check_one_device(tensors: Sequence[Tensor | None]) -> None:
    first, *others = [tensor.device for tensor in tensors if tensor is not None]
    for device in others:
        if device != first:
            raise ValueError(
                f"tables, head and batch must share a device, not {first} and {device}"
            )


def _index_vector(name: str, values: Any, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, device=device)
    tensor = tensor if tensor.numel() else tensor.long()  # [] would be floats
    _check_integers(name, tensor, (1,))
    return tensor


def rows_below(name: str, values: Any, limit: int, device: torch.device) -> Tensor:
    """A tensor or a sequence of row numbers, as int64. This waits for a GPU."""
    rows = _index_vector(name, values, device).long()
    check_indices(rows.cpu(), limit, name)
    return rows


def _as_int32(name: str, values: Tensor) -> Tensor:
    narrowed = values.int()
    if values.dtype != torch.int32 and not torch.equal(narrowed.long(), values.long()):
        raise IndexError(f"{name} are out of range: one of them does not fit in 32 bits")
    return narrowed.contiguous()


def seen_lists(seen: tuple[Any, Any], users: Tensor, num_users: int) -> Seen:
    """The lists of `users`, from CSR with a row for every user or else for each of `users`."""
    offsets = _index_vector("seen's offsets", seen[0], users.device)
    items = _as_int32("seen's indices", _index_vector("seen's indices", seen[1], users.device))
    if len(offsets) - 1 == num_users:
        rows = users
    elif len(offsets) - 1 == len(users):
        rows = torch.arange(len(users), device=users.device)
    else:
        raise ValueError(f"seen's offsets must be {num_users + 1} ascending numbers")
    # Only these users' offsets are checked, so that a call costs nothing for each of the others.
    starts, ends = offsets[rows].long(), offsets[rows + 1].long()
    check_indices(torch.cat([starts, ends]).cpu(), len(items) + 1, "seen's offsets")
    if (starts > ends).any():
        raise ValueError("seen's offsets must be ascending numbers")
    return Seen(starts, ends, items)


def is_fusable(objective: Objective, reduction: str) -> bool:
    """The kernels give a total, and gradients for the model alone."""
    for tensor in (objective.target, objective.weight):
        if tensor is not None and tensor.requires_grad:
            return False
    return reduction in ("mean", "sum")


def _checked(objective: Objective, items: Tensor) -> Objective:
    """With a weight for each term, if it has weights."""
    if not objective.l2 >= 0:
        raise ValueError(f"l2 must be at least 0, not {objective.l2}")
    if not 0 < objective.temperature < math.inf:
        raise ValueError(f"temperature must be above 0 and finite, not {objective.temperature}")
    if objective.weight is None:
        return objective
    count = terms_per_user(objective.kind, items.shape[1])
    weight = per_term("weight", objective.weight, items.shape[0], count)
    return objective._replace(weight=weight)


def dot_products(queries: Tensor, items: Tensor) -> tuple[Tensor, Architecture]:
    """The queries as the user table of an MF on these items, and that model's shape."""
    check_tensor("items", items)
    if items.ndim != 2 or not items.shape[1]:
        raise ValueError(f"items must be [rows, at least one factor], not {list(items.shape)}")
    factors = _checked_part("items", items, items.shape[1]).shape[1]
    _checked_part("queries", queries, factors)
    return queries.to(compute_dtype(items)), Architecture(factors, 0, (), has_output=False)


def check_constant(name: str, values: Any, shape: tuple[int, ...]) -> None:
    if shape or isinstance(values, Tensor):
        check_tensor(name, values)
        if values.shape != shape:
            raise ValueError(f"{name} must be {list(shape)}, not {list(values.shape)}")
        if values.requires_grad:
            raise ValueError(f"{name} gets no gradient here, so it must not require one")


def negatives_of(negatives: Tensor | str | None, positives: Tensor, num_items: int) -> Tensor:
    """Return `retrieval_loss`'s negatives as [1, K] or [B, K] indices."""
    rows = positives.shape[0]
    if negatives is None:
        return torch.arange(num_items, device=positives.device)[None]
    if isinstance(negatives, str):
        if negatives != "batch":
            raise ValueError(f'negatives must be None, "batch" or a tensor, not {negatives!r}')
        return positives[None] if rows else positives[:, None]
    negatives = indices("negatives", negatives, (1, 2))
    if negatives.ndim != 2 or negatives.shape[0] not in (1, rows):
        raise ValueError(f"negatives must be [1, K] or [{rows}, K], not {list(negatives.shape)}")
    return negatives


def paired(users: Tensor, items: Tensor) -> Batch:
    """Of [B] users and [B] or [B, C] items."""
    users = indices("users", users, (1,))
    items = per_user("items", items, users)
    return Batch(users, items if items.ndim == 2 else items.unsqueeze(1))


def labelled(
    objective: Objective, users: Tensor, items: Tensor, labels: Tensor
) -> tuple[Batch, Objective]:
    """For a loss with a target for each pair."""
    batch = paired(users, items)
    check_tensor("labels", labels)
    if labels.shape != items.shape:
        raise ValueError(f"labels is {list(labels.shape)}, but items is {list(items.shape)}")
    objective = objective._replace(target=labels.reshape(batch.items.shape))
    return batch, _checked(objective, batch.items)


def ranked(
    objective: Objective, users: Tensor, positives: Tensor, negatives: Tensor, *, may_share: bool
) -> tuple[Batch, Objective]:
    """For a ranking loss. Unless it `may_share` [1, K] negatives, they are repeated."""
    users = indices("users", users, (1,))
    negatives = indices("negatives", negatives, (1, 2))
    shape = negatives.shape
    if len(shape) == 2 and shape[1] == 0:
        raise ValueError("negatives must hold at least one item for each user")
    positives = per_user("positives", positives, users, (1,))
    if len(shape) == 2 and shape[0] == 1:
        if loss_traits(objective.kind).takes_shared_negatives:
            objective = objective._replace(masks_columns=True)
        if may_share:
            items = positives.unsqueeze(1)
            return Batch(users, items, negatives[0]), _checked(objective, items)
        negatives = negatives.expand(users.shape[0], -1)
    negatives = per_user("negatives", negatives, users)
    items = torch.column_stack([positives, negatives])
    return Batch(users, items), _checked(objective, items)
