"""What is kept of a model between requests, outside its record and so outside its pickles.

The library never changes a fitted model's weights: training makes a new module. A user who has the
module can, in ways that nothing could notice, so nothing is kept of one that has been handed out.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Model, Table
from ncf_fast_kernels.screen import Screen, screen_of

from ..nn import NCF, as_model
from ..ops import backends, checks, ranking
from .record import Fitted

# Of the items' weights: from how many a screen saves time, and from how many it is worth sharing.
MIN_SCREENED = 1 << 18
MIN_SAVED = 1 << 22
MIN_FACTORS = 16


def _compared_rows(module: NCF) -> Tensor:
    """The items' GMF parts, or an MLP's whole rows."""
    shape = module.head.architecture
    return module.item_embedding.weight.detach()[:, shape.mlp_dim if shape.factors else 0 :]


def _is_worth_a_screen(rows: Tensor, least: int) -> bool:
    has_kernel = rows.dtype in (torch.float32, torch.bfloat16)
    return has_kernel and rows.numel() >= least and rows.shape[1] >= MIN_FACTORS


class ModelCache:
    """The forms of a model that requests rank by. It must not refer to the module, its key."""

    def __init__(self, model: Model, *, may_screen: bool) -> None:
        self.model = model
        self.may_screen = may_screen

    @cached_property
    def similarity(self) -> Model:
        """Items as their own users, scored by cosine."""
        rows = self.model.item.parts[-1]
        table = Table(mlp=None, gmf=rows)
        shape = Architecture(rows.shape[1], 0, (), has_output=False, cosine=True)
        return Model(shape, table, table, self.model.head.new_empty(0))

    @cached_property
    def gmf_part(self) -> Model:
        if not self.model.architecture.factors:
            raise ValueError('an "mlp" has no GMF part, which vectors and shortlists come from')
        return ranking.gmf_part(self.model)

    @cached_property
    def screen(self) -> Screen | None:
        """It serves every model that has these items and no tower."""
        rows = self.model.item.parts[-1]
        is_wanted = self.may_screen and _is_worth_a_screen(rows, MIN_SCREENED)
        return screen_of(rows) if is_wanted else None


class Popularity(NamedTuple):
    users: np.ndarray  # float32: each item's number, of whom with times the recent count most
    order: np.ndarray  # item rows, the most popular first


_CACHES: WeakKeyDictionary[NCF, ModelCache] = WeakKeyDictionary()
_POPULARITY: WeakKeyDictionary[NCF, Popularity] = WeakKeyDictionary()
_UNCACHED: WeakSet[NCF] = WeakSet()


def stop_caching(module: NCF) -> NCF:
    """Returns the module, whose weights every later request will read anew."""
    _UNCACHED.add(module)
    _CACHES.pop(module, None)
    return module


def _takes_a_screen(module: NCF) -> bool:
    return module.backend != "reference" and module.item_embedding.weight.is_cpu


def cache_of(module: NCF) -> ModelCache:
    """Only a module's first request waits for the device to say whether its tower is in use."""
    if (cache := _CACHES.get(module)) is None:
        model = ranking.without_unused_tower(as_model(module))
        if module in _UNCACHED:
            return ModelCache(model, may_screen=False)
        cache = _CACHES.setdefault(module, ModelCache(model, may_screen=_takes_a_screen(module)))
    if cache.may_screen:
        return cache
    # The other back ends follow torch's precision at the time of a call.
    head = cache.model.head
    precision = backends.autocast_precision(head) or backends.matmul_precision(head)
    return ModelCache(cache.model._replace(precision=precision), may_screen=False)


def popularity_of(fitted: Fitted) -> Popularity:
    if fitted.module not in _POPULARITY:
        users = fitted.seen.item_counts(len(fitted.item_ids))
        if fitted.terms.popularity is not None:
            users = fitted.terms.popularity.cpu().numpy()
        order = np.argsort(-users, kind="stable").astype(np.int32)
        _POPULARITY[fitted.module] = Popularity(users.astype(np.float32), order)
    return _POPULARITY[fitted.module]


def screen_to_save(module: NCF) -> dict[str, Tensor]:
    """A large catalog's screen goes into its file, through which all processes share one."""
    rows = _compared_rows(module)
    return screen_of(rows)._asdict() if _is_worth_a_screen(rows, MIN_SAVED) else {}


def keep_saved_screen(module: NCF, tensors: Mapping[str, Tensor]) -> None:
    """Take what `screen_to_save` gave, for a module that has just been loaded."""
    if tensors and _takes_a_screen(module):
        screen = Screen(**tensors)
        checks.check_screen(screen, *_compared_rows(module).shape)
        cache_of(module).screen = screen
