"""From what callers pass to the contract's forms, with errors in the callers' own terms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Seen, Table, check_indices

TableLike = Tensor | Sequence[Tensor | None]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def table_parts(name: str, table: TableLike, shape: Architecture) -> list[Tensor]:
    """A list of one packed tensor, or of the MLP tensor and the GMF tensor."""
    given: list[tuple[str, Any, int]]
    if isinstance(table, Tensor):
        given = [(name, table, shape.width)]
    elif isinstance(table, (tuple, list)) and len(table) == 2:
        named = zip(("MLP", "GMF"), table, (shape.mlp_dim, shape.factors), strict=True)
        given = [(f"{name}'s {label} part", part, width) for label, part, width in named if width]
    else:
        found = type(table).__name__
        raise TypeError(f"{name} must be a tensor or an (mlp, gmf) pair of tensors, not {found}")
    for label, part, width in given:
        if not isinstance(part, Tensor) or not part.is_floating_point() or not _is_dense(part):
            raise TypeError(f"{label} must be a dense floating-point tensor")
        if part.dim() != 2 or part.shape[1] != width:
            raise ValueError(f"{label} must be [rows, {width}], not {list(part.shape)}")
        if part.shape[0] != given[0][1].shape[0]:
            raise ValueError(f"the two parts of {name} differ in their number of rows")
    return [part for _, part, _ in given]


def table_of(first: Tensor, second: Tensor | None, shape: Architecture) -> Table:
    """What `table_parts` gave, for reading. It is copied only if its columns are not adjacent."""
    if second is None:
        return Table.from_packed(_with_adjacent_columns(first), shape)
    return Table(_with_adjacent_columns(first), _with_adjacent_columns(second))


def _with_adjacent_columns(rows: Tensor) -> Tensor:
    return rows if rows.stride(1) == 1 else rows.contiguous()


def check_tensor(name: str, values: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")


def indices(name: str, values: Tensor, dims: tuple[int, ...]) -> Tensor:
    check_tensor(name, values)
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise TypeError(f"{name} must hold integer indices, not {values.dtype}")
    if values.dim() not in dims:
        wanted = " or ".join(str(dim) for dim in dims)
        raise ValueError(f"{name} must have {wanted} dimensions, not shape {list(values.shape)}")
    return values


def columns(name: str, values: Tensor, users: Tensor, dims: tuple[int, ...] = (1, 2)) -> Tensor:
    """Return [B] or [B, C] indices as int64 [B, C]."""
    values = indices(name, values, dims).long()
    check_one_device([users, values])
    if values.shape[0] != users.shape[0]:
        raise ValueError(f"{name} has {values.shape[0]} rows, but users has {users.shape[0]}")
    return values if values.dim() == 2 else values[:, None]


def per_term(name: str, values: Tensor, rows: int, terms: int) -> Tensor:
    """Return [B] or [B, terms] numbers as [B, terms]."""
    check_tensor(name, values)
    spread = values[:, None] if values.dim() == 1 else values
    if spread.dim() != 2 or spread.shape[0] != rows or spread.shape[1] not in (1, terms):
        raise ValueError(f"{name} must be [{rows}] or [{rows}, {terms}], not {list(values.shape)}")
    return spread.expand(rows, terms)


def check_one_device(tensors: Sequence[Tensor | None]) -> None:
    first, *others = (tensor.device for tensor in tensors if tensor is not None)
    for device in others:
        if device != first:
            raise ValueError(
                f"tables, head and batch must share a device, not {first} and {device}"
            )


def _index_vector(name: str, values: Any, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, device=device)
    return indices(name, tensor if tensor.numel() else tensor.long(), (1,))  # [] would be floats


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
