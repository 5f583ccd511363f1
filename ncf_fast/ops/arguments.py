"""Checks on the tensors that callers pass, made before any kernel sees an address."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ncf_fast_kernels.architecture import Architecture

TableLike = Tensor | Sequence[Tensor | None]


def table_parts(name: str, table: TableLike, shape: Architecture) -> list[Tensor]:
    """One packed tensor, or the MLP one and the GMF one."""
    if isinstance(table, Tensor):
        given = [(name, table, shape.width)]
    elif isinstance(table, (tuple, list)) and len(table) == 2:
        named = zip(("MLP", "GMF"), table, (shape.mlp_dim, shape.factors), strict=True)
        given = [(f"{name}'s {label} part", part, width) for label, part, width in named if width]  # type: ignore[misc]
    else:
        found = type(table).__name__
        raise TypeError(f"{name} must be a tensor or an (mlp, gmf) pair of tensors, not {found}")
    for label, part, width in given:
        if not isinstance(part, Tensor) or not part.is_floating_point() or part.is_sparse:
            raise TypeError(f"{label} must be a dense floating-point tensor")
        if part.dim() != 2 or part.shape[1] != width:
            raise ValueError(f"{label} must be [rows, {width}], not {list(part.shape)}")
        if part.shape[0] != given[0][1].shape[0]:
            raise ValueError(f"the two parts of {name} differ in their number of rows")
    return [part for _, part, _ in given]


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
    """[B] or [B, C] indices, as [B, C]."""
    values = indices(name, values, dims).long()
    check_one_device([users, values])
    if values.shape[0] != users.shape[0]:
        raise ValueError(f"{name} has {values.shape[0]} rows, but users has {users.shape[0]}")
    return values if values.dim() == 2 else values[:, None]


def per_term(name: str, values: Tensor, rows: int, terms: int) -> Tensor:
    """[B] or [B, terms] numbers, as [B, terms]."""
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
