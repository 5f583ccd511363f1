"""An update chooses the popularity boost and the terms' weights again as the data grows.

Before the model learns them, the new pairs are the best validation set that there is.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from ..fitted.record import Fitted
from ..fitted.terms import Terms, keys_of
from ..options import TERMS, Options, checked_values
from . import memory
from .device_lists import on_device
from .processes import OneProcess
from .progress import Display
from .recipe import DataSizes
from .selection import BOOSTS, SMALL_PERIOD_USERS, Trials
from .settings import Settings
from .terms import TermMaker, TermWeights, term_weights_of
from .timeline import timed
from .validation import FEWEST_USERS, Validation

GROWTH = 1.1  # of the pairs, from one choice to the next


def is_due(fitted: Fitted, options: Options, pairs: int) -> bool:
    """For a model that is about to have this many pairs. Whoever asks for cosines gets them."""
    before, after = (int(math.log(count, GROWTH)) for count in (len(fitted.seen.items), pairs))
    return after > before and options.cosine is None


def retuned(
    fitted: Fitted, options: Options, settings: Settings, users: np.ndarray, items: np.ndarray
) -> tuple[Settings, TermWeights]:
    """What `options` leave open, for the new pairs of these rows. Too few change nothing."""
    sizes = DataSizes(len(fitted.user_ids), len(fitted.item_ids), len(fitted.seen.items))
    is_judged = (users < sizes.users) & (items < sizes.items)
    is_judged[is_judged] = fitted.seen.find(users[is_judged], items[is_judged]) < 0
    rows = torch.as_tensor(np.stack([users, items])[:, is_judged], device=settings.device).long()
    judges, totals = rows[0].unique(return_counts=True)
    if len(judges) < SMALL_PERIOD_USERS:
        return settings, term_weights_of(fitted, settings)

    pairs, (_, times, ages) = on_device(fitted.seen, settings.device), fitted.values
    validation = Validation(judges, keys_of(*rows).sort().values, totals.cpu().numpy(), pairs)
    validation = validation.of_every(-(-len(judges) // FEWEST_USERS))
    timeline, _ = timed(pairs, None, None if times is None or ages is None else (times, -1 - ages))
    given = {name: checked_values(options)[name] for name in TERMS}
    if timeline is None or timeline.follows_ids(pairs, sizes.items):
        given |= {name: getattr(settings, name) for name in ("recency", "trend")}
    if not memory.has_room_for_neighbours(settings, sizes):
        given["item_to_item"] = settings.item_to_item
    plain = replace(fitted, terms=Terms(half_life=fitted.terms.half_life))
    is_period = timeline is not None and timeline.is_clock
    trials = Trials(plain, validation, OneProcess(), Display(False), is_period)
    is_boost_open = options.popularity_boost is None and options.smoothing != 0  # as in a fit
    if is_boost_open and not plain.scorer().has_tower:
        settings = replace(settings, popularity_boost=trials.best_boost(validation, BOOSTS).boost)
    return settings, trials.choose_terms(TermMaker(plain, pairs, timeline), given)
