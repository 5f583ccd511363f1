"""`Recommender.from_module`: a module that was trained elsewhere, with the ids of its data."""

from dataclasses import asdict
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ncf_fast_kernels.architecture import BATCH_NORM_EPS

from ..data import Interactions
from ..data.interactions import check_is_interactions
from ..data.lists import seen_in
from ..fitted.record import Fitted
from ..nn import NCF, as_model
from ..options import Options
from .defaults import resolve
from .initial import module_with
from .recipe import sizes_of
from .settings import Settings


def _check(module: NCF, data: Interactions) -> None:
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
    _check(module, data)
    options = _options_of(module)
    settings = resolve(Options(**options, initialization="random"), sizes_of(data))
    copy = module_with(_weights_of(module, settings), settings)
    return Fitted(copy, data.user_ids, data.item_ids, seen_in(data), asdict(settings)), options
