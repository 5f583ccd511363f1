"""The choices and sizes that options accept. Free of heavy imports, for the command line."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

MODELS = ("mf", "gmf", "mlp", "neumf")
INITIALIZATIONS = ("spectral", "random")
NEGATIVE_SAMPLING = ("uniform", "popularity")
PRECISIONS = ("fp32", "tf32", "bf16")
TABLE_DTYPES = ("fp32", "bf16")
DTYPE_SPELLINGS = {"float32": "fp32", "bfloat16": "bf16"}
REDUCTIONS = ("mean", "sum", "none")
BACKENDS = ("auto", "triton", "numba", "reference")

MAX_WIDTH = 16_384
MAX_LAYERS = 32
MAX_NEGATIVES = 65_536
MAX_K = 1_000_000
MAX_BATCH_SIZE = 1 << 24
MAX_EPOCHS = 1_000_000
MAX_LINE_CHARACTERS = 16_000_000
MAX_COLUMNS = 100_000
MAX_NESTING = 500
SMOOTHING_BELOW = 100
BOOST_BELOW = 2


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def checked_switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def checked_count(name: str, value: Any, most: int, least: int = 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def checked_number(
    name: str, value: Any, *, positive: bool = False, below: float = math.inf
) -> float:
    number = float(value) if isinstance(value, Real) else math.nan
    if not 0 <= number < below or (positive and number == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, not {value!r}")
    return number


def checked_widths(name: str, widths: Any) -> tuple[int, ...]:
    if not hasattr(widths, "__len__") or not 1 <= len(widths) <= MAX_LAYERS:
        raise ValueError(f"{name} must list from 1 to {MAX_LAYERS} widths, such as (64, 32)")
    return tuple(checked_count(f"a width in {name}", width, MAX_WIDTH) for width in widths)
