"""Launch settings that `ncf-bench tune` has found faster than the fixed table's, on this GPU."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from ..architecture import Architecture
from ..contract import Precision


class Tiling(NamedTuple):
    rows: int  # that a program takes at a time
    warps: int
    block: int = 64  # columns of a product, in the designs that cut layers into blocks
    per_thread: int = 16  # elements, in the phases that stream rows

    def count(self, size: int) -> int:
        return -(-size // self.rows)

    def group(self, block: int) -> int:
        """How many rows of `block` columns to stream at a time."""
        return max(1, min(self.rows, 32 * self.warps * self.per_thread // block))


ON_TRIAL: ContextVar[Tiling | None] = ContextVar("on_trial", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


trying = partial(setting, ON_TRIAL)


def cache_file(device: torch.device) -> Path:
    """Each kind of GPU has a file for each version of Triton."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ncf_fast")
    label = re.sub(r"[^a-z0-9]+", "-", name.lower())
    return folder / f"tuning-{label}-triton-{triton.__version__}.json"


@cache
def key_of(operation: str, shape: Architecture, precision: Precision) -> str:
    return f"{operation} {shape.factors}/{shape.mlp_dim}/{list(shape.hidden)} {precision}"


@cache
def winners(device: torch.device) -> dict[str, Tiling]:
    path = cache_file(device)
    try:
        return {key: Tiling(**fields) for key, fields in json.loads(path.read_text()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        warnings.warn(f"ignoring the launch settings in {path}: {error}", stacklevel=2)
        return {}


def tuned(key: str, device: torch.device) -> Tiling | None:
    """Tiles set the order of sums, so deterministic mode keeps to the fixed table."""
    if (tiles := ON_TRIAL.get()) is not None:
        return tiles
    return None if torch.are_deterministic_algorithms_enabled() else winners(device).get(key)
