"""A model's first weights: seeded, spectral, pre-trained, or those of an imported module."""

from collections.abc import Mapping
from dataclasses import asdict
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.architecture import BATCH_NORM_EPS
from ncf_fast_kernels.counter import random_bits

from ..data import Interactions
from ..data.interactions import check_is_interactions
from ..data.lists import seen_in
from ..fitted.record import Fitted
from ..nn import INITIAL_STD, NCF, as_model, module_holding
from ..ops import allocation, sharding
from ..options import Options, checked_values, shape_options_of
from .defaults import resolve
from .neighbours import Side, gram, own_blocks
from .recipe import sizes_of
from .settings import INITIAL_HEAD, INITIAL_ROWS, Settings, seed_for
from .tags import without_cold_ids
from .terms import keep_pair_values

GENERATED_BLOCK = 1 << 18  # weights drawn from one seed
HASHED_BLOCK = 1 << 22  # weights hashed at a time, with about 130 MB of scratch
QUANTILE_BITS = 16

SPECTRAL_ITERATIONS = 2
# With both at -0.5, the graph's small islands would have high singular values and take up factors.
USER_POWER, ITEM_POWER = -0.5, -0.3
USER_PRIOR = 10  # added to a user's degree, since a short list says little about its items
RIDGE = 1e-5  # of the trace: a table may have more factors than the matrix has rank

FINE_TUNING_RATE = 1e-3  # the rate for new weights would undo the pre-training


def _fill_by_generator(rows: Tensor, seed: int, table: int, first: int) -> None:
    """Each block of rows has a seed of its own, so a shard needs nothing of the other blocks."""
    width = rows.shape[1]
    size = max(1, GENERATED_BLOCK // width)
    block = rows.new_empty(size, width, dtype=torch.float32)
    end = first + len(rows)
    generator = torch.Generator(rows.device)
    for start in range(first - first % size, end, size):
        generator.manual_seed(seed + 2 * (start // size) + table)
        block.normal_(std=INITIAL_STD, generator=generator)
        low, high = max(start, first), min(start + size, end)
        rows[low - first : high - first] = block[low - start : high - start]


def fill_by_hash(rows: Tensor, seed: int, table: int, first: int) -> None:
    """A hash of a weight's place picks one of the normal distribution's quantiles.

    CUDA's generator depends on the GPU's number of multiprocessors, so ranks on different models
    would start from different tables. Integer arithmetic is the same on all of them.
    """
    device, width = rows.device, rows.shape[1]
    levels = 1 << QUANTILE_BITS
    shares = (torch.arange(levels, dtype=torch.float64, device="cpu") + 0.5) / levels
    quantiles = (INITIAL_STD * torch.special.ndtri(shares)).to(rows.dtype).to(device)
    key = torch.full((), seed, device=device)
    columns = torch.arange(width, device=device)
    size = max(1, HASHED_BLOCK // width)
    for start in range(0, len(rows), size):
        block = rows[start : start + size]
        numbers = first + start + torch.arange(len(block), device=device)
        bits = random_bits(key, 2 * numbers + table, columns)
        block.copy_(quantiles[bits >> (32 - QUANTILE_BITS)])


def initialize_rows(rows: Tensor, random_state: int, table: int, first: int = 0) -> Tensor:
    """Fill `rows` as those from `first` on of the user table (0) or the item table (1)."""
    fill = _fill_by_generator if rows.is_cpu else fill_by_hash
    fill(rows, seed_for(random_state, INITIAL_ROWS), table, first)
    return rows


def new_module(
    settings: Settings, users: int, items: int | Tensor, firsts: tuple[int, int] = (0, 0)
) -> NCF:
    """A module with seeded weights. torch's own generators, which threads share, are not used.

    It has so many rows, or fills in the ones given, as those from `firsts` on of whole tables.
    """
    device = torch.device(settings.device)
    shape = settings.shape_options
    module = NCF(1, 1, **shape, backend=settings.backend, device="meta", dtype=settings.dtype)
    generator = torch.Generator().manual_seed(seed_for(settings.random_state, INITIAL_HEAD))
    # `to_empty` would import sympy, which takes a third of a second.
    blanks = module.head.state_dict().items()
    zeros = {
        name: torch.zeros(blank.shape, dtype=blank.dtype, device="cpu") for name, blank in blanks
    }
    module.head.load_state_dict(zeros, assign=True)
    module.head.reset_parameters(generator)
    module.head.to(device)

    def embedding(table: int, rows: int | Tensor) -> torch.nn.Embedding:
        if not isinstance(rows, Tensor):
            rows = allocation.zeros((rows, module.head.embedding_dim), settings.dtype, device)
        initialize_rows(rows, settings.random_state, table, firsts[table])
        return torch.nn.Embedding.from_pretrained(rows, freeze=False)

    module.user_embedding, module.item_embedding = embedding(0, users), embedding(1, items)
    return module.eval()


def module_with(state: Mapping[str, Tensor], settings: Settings) -> NCF:
    """A module that starts from a copy of these weights."""
    device = torch.device(settings.device)
    module = module_holding(
        state, **settings.shape_options, device=device, backend=settings.backend
    )
    return module.eval()


def _orthonormalize(table: torch.Tensor) -> None:
    """Cholesky QR, in place."""
    products = gram(table)
    products.diagonal().add_(RIDGE * products.trace())
    inverse = torch.linalg.cholesky(products, upper=True).inverse().float().to(table.device)
    for rows in own_blocks(table):
        rows.copy_(rows.float() @ inverse)


def _multiply(target: Side, target_scales: Tensor, source: Side, source_scales: Tensor) -> None:
    """Overwrite the target's table with N, or its transpose, times the source's."""
    for rows, sums in target.sums(source.table, source_scales):
        sharding.own(target.table)[rows] = sums.mul_(target_scales[rows, None])


def start_spectrally(users: Side, items: Side) -> None:
    """Replace both tables' random rows by unit rows that lie close if they share neighbours.

    With A the matrix of pairs and D the degrees, N = (D_users + 10)^-0.5 A D_items^-0.3. Subspace
    iteration turns the rows towards N's leading subspace. It does not go on to the singular vectors
    themselves: a rotation changes no score, and would make the rows depend on how rounding splits
    near-equal singular values.
    """
    scales = (users.degree_to(1) + USER_PRIOR) ** USER_POWER, items.degree_to(ITEM_POWER)
    # Only the shorter table is orthonormalized, which is most of the arithmetic.
    short, long = sorted(zip((users, items), scales, strict=True), key=lambda s: len(s[0].table))
    with torch.autocast(users.table.device.type, enabled=False):
        for iteration in range(SPECTRAL_ITERATIONS + 1):
            _multiply(*long, *short)
            _multiply(*short, *long)
            if iteration < SPECTRAL_ITERATIONS:
                _orthonormalize(short[0].table)
    for rows in own_blocks(users.table) + own_blocks(items.table):
        # A row without pairs has come out as zero, where cosine has no gradient.
        rows.copy_(F.normalize(rows.float() + (rows == 0).all(1, keepdim=True)))


def joined_options(options: Options, init: tuple[Fitted, Fitted], data: Interactions) -> Options:
    """`options`, with the shapes of the two models."""
    gmf, mlp = init
    if options.model != "neumf":
        raise ValueError('init= joins a GMF and an MLP, so it needs model="neumf"')
    if gmf.settings["model"] not in ("gmf", "mf") or mlp.settings["model"] != "mlp":
        raise ValueError("init must be a fitted GMF and a fitted MLP, in that order")
    if options.initialization is not None:
        raise ValueError("init= gives the first weights, so it cannot go with initialization")
    for part in map(without_cold_ids, init):
        if part.user_ids != data.user_ids or part.item_ids != data.item_ids:
            raise ValueError("the models in init must have been fitted on these users and items")

    shape = {name: shape_options_of(gmf.settings)[name] for name in ("factors", "cosine")}
    shape |= {name: mlp.settings[name] for name in ("mlp_dim", "hidden", "batch_norm")}
    values = checked_values(options)
    for name, value in shape.items():
        if values[name] and values[name] != value:
            raise ValueError(f"{name}={values[name]!r}, but the model in init has {value!r}")
    values |= shape
    values["dropout"] = values["dropout"] or mlp.settings["dropout"]
    if values["learning_rate"] is None and values["optimizer"] in (None, "lazy_adam"):
        values["learning_rate"] = FINE_TUNING_RATE
    return Options(**values)


def joined_module(init: tuple[Fitted, Fitted], settings: Settings) -> NCF:
    gmf, mlp = map(without_cold_ids, init)
    state = NCF.from_pretrained(gmf.module, mlp.module).state_dict()
    for name in ("user_embedding.weight", "item_embedding.weight"):
        state[name] = state[name].to(settings.dtype)
    return module_with(state, settings)


def _check_can_adopt(module: NCF, data: Interactions) -> None:
    if not isinstance(module, NCF):
        raise TypeError(f"module must be an ncf_fast.nn.NCF, not {type(module).__name__}")
    check_is_interactions(data)
    if (module.num_users, module.num_items) != (data.num_users, data.num_items):
        raise ValueError(
            f"the module has {module.num_users:,} users and {module.num_items:,} items, but the "
            f"data has {data.num_users:,} and {data.num_items:,}"
        )
    as_model(module)  # which refuses what the kernels would misread
    if any(norm.eps != BATCH_NORM_EPS for norm in module.head.norms):
        raise ValueError(f"a Recommender's BatchNorm has eps={BATCH_NORM_EPS}")


def _options_of(module: NCF) -> dict[str, Any]:
    shape, table = module.head.architecture, module.user_embedding.weight
    return {
        "model": module.head.model,
        "factors": shape.factors or None,
        "mlp_dim": shape.mlp_dim or None,
        "hidden": shape.hidden or None,
        "batch_norm": shape.batch_norm,
        "dropout": shape.dropout,
        "cosine": shape.cosine,
        "table_dtype": "bf16" if table.dtype == torch.bfloat16 else "fp32",
        "device": str(table.device),
        "backend": module.backend,
    }


def _weights_of(module: NCF, settings: Settings) -> dict[str, Tensor]:
    """In the types of a fitted model. A parametrized weight is taken at its present value."""
    blank = NCF(1, 1, **settings.shape_options, device="meta", dtype=settings.dtype)
    state = {}
    for name, wanted in blank.state_dict().items():
        state[name] = attrgetter(name)(module).detach().to(wanted.dtype)
        if not torch.stack(state[name].aminmax()).isfinite().all():
            raise ValueError(f"the module's {name} is not finite")
    return state


def adopted(module: NCF, data: Interactions) -> tuple[Fitted, dict[str, Any]]:
    """A record that holds a copy of the module, and the options that describe it."""
    _check_can_adopt(module, data)
    options = _options_of(module)
    settings = resolve(Options(**options, initialization="random"), sizes_of(data))
    copy = module_with(_weights_of(module, settings), settings)
    fitted = Fitted(copy, data.user_ids, data.item_ids, seen_in(data), asdict(settings))
    keep_pair_values(fitted, data)
    return fitted, options
