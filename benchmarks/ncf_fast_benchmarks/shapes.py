"""The model shapes that benchmarks and tests name."""

from typing import Any

from ncf_fast.ops.head import architecture_of
from ncf_fast_kernels.architecture import Architecture

SHAPES = {
    "mf": Architecture(factors=64, mlp_dim=0, hidden=(), has_output=False),
    "paper": Architecture(factors=8, mlp_dim=32, hidden=(32, 16, 8)),
    "mid": Architecture(factors=32, mlp_dim=64, hidden=(64, 32)),
    "mlperf": Architecture(factors=64, mlp_dim=128, hidden=(256, 128, 64)),
}

TABLES = {"ml-1m": (6040, 3706), "1m": (10**6, 10**6), "10m": (10**7, 10**7)}


def shape_named(name: str) -> Architecture:
    """One of SHAPES, or FACTORS/MLP_DIM/HIDDEN,HIDDEN such as 16/32/64,32; FACTORS alone is MF."""
    if name in SHAPES:
        return SHAPES[name]
    try:
        factors, *tower = name.split("/")
        if not tower:
            return architecture_of("mf", int(factors), None, None, False, 0.0, False)
        mlp_dim, hidden = tower
        widths = [int(width) for width in hidden.split(",")]
        model = "neumf" if int(factors) else "mlp"
        return architecture_of(model, int(factors), int(mlp_dim), widths, False, 0.0, False)
    except ValueError as error:
        choices = f"{', '.join(SHAPES)}, or widths such as 16/32/64,32"
        raise ValueError(f"a shape is {choices}, not {name!r} ({error})") from None


def tables_named(name: str) -> tuple[int, int]:
    """One of TABLES, or USERSxITEMS."""
    users, _, items = name.partition("x")
    if name not in TABLES and not (
        users.isdigit() and items.isdigit() and int(users) and int(items)
    ):
        raise ValueError(
            f"tables are {', '.join(TABLES)}, or sizes such as 5000x2000, not {name!r}"
        )
    return TABLES.get(name) or (int(users), int(items))


def options_of(shape: Architecture) -> dict[str, Any]:
    """For `NCF` or `Recommender`."""
    if not shape.hidden:
        return {"model": "mf", "factors": shape.factors}
    tower = {"mlp_dim": shape.mlp_dim, "hidden": shape.hidden}
    return tower | (
        {"model": "neumf", "factors": shape.factors} if shape.factors else {"model": "mlp"}
    )
