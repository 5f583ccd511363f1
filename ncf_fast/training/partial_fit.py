"""`partial_fit`: new interactions, users and items, at a cost that follows their number.

An update can harm users who are not in it in three ways. Items lean towards the few users who
make up its epochs, so most of an epoch is old pairs. A new optimizer's steps are noisy, so the rate
falls as the call goes on. And every user shares the head, so its rate is scaled by the new
pairs' share of all.
"""

from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.traits import optimizer_traits

from ..data import Interactions
from ..data.interactions import rows_of
from ..data.lists import Lists
from ..data.values import check_weights
from ..fitted.record import Fitted, PairValues
from ..nn import INITIAL_STD, NCF, module_holding
from ..ops import allocation
from ..options import SHAPE_OPTIONS, Options, check_has_gmf_part, checked_values
from . import memory, tag_rows, tower
from .defaults import continuing_rate_share
from .device_lists import on_device
from .examples import Examples, examples_of
from .loop import Position, Run
from .progress import Display
from .schedule import usual_boost
from .settings import Settings, seed_for, settings_of
from .smoothing import Smoother
from .tags import GivenFeatures, report_unused, with_cold_ids, with_features, without_cold_ids
from .terms import TermMaker, term_weights_of
from .timeline import Times, check_has_times, restart_for_each_user, timed, times_of
from .trainer import Trainer

EPOCHS = 10
LEAST_DECAYED_SHARE = 0.2  # new rows must still be able to move
LAST_RATE_SHARE = 0.06  # of a call's first rate
REPLAYED_PER_NEW = 8
FEWEST_REPLAYED = 64
FEWEST_STEPS = 64  # per epoch: a new row moves only about one learning rate per step
FIXED_BY_FIT = (*SHAPE_OPTIONS, "table_dtype", "loss", "shared_negatives", "optimizer")


@dataclass(frozen=True)
class WithReplay(Examples):
    """An epoch is the new pairs, and a fresh sample of all pairs so that none is forgotten."""

    new: Tensor  # positions
    replayed: int

    @property
    def count(self) -> int:
        return len(self.new) + self.replayed

    def shuffled(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)  # the CPU's, so the same for every GPU
        old = torch.randint(super().count, (self.replayed,), generator=generator, device="cpu")
        old = old.to(self.new)
        positions = torch.cat([self.new, old if self.usable is None else self.usable[old]])
        return positions[torch.randperm(self.count, generator=generator, device="cpu").to(self.new)]


def _settings_now(fitted: Fitted, options: Options) -> Settings:
    """As trained, but for the options that the user has set and that may still change."""
    given = {name: value for name, value in checked_values(options).items() if value is not None}
    trained = fitted.settings_as_options()
    for name in FIXED_BY_FIT:
        value, was = given.pop(name, None), trained[name]
        if value and was is not None and value != was:
            raise ValueError(f"partial_fit cannot change {name} from {was!r} to {value!r}")
    given.pop("initialization", None)  # the start is over
    if given.get("smoothing", trained["smoothing"]) != trained["smoothing"]:
        boost = usual_boost(given["smoothing"], trained) if given["smoothing"] else 0.0
        given.setdefault("popularity_boost", boost)
    settings = settings_of(fitted, **given)
    check_has_gmf_part(vars(settings))
    return settings


def _grown(fitted: Fitted, settings: Settings, num_users: int, num_items: int) -> NCF:
    """A copy of the module in its trained form, with random rows for new users and items."""
    state = fitted.module.state_dict()
    device = torch.device(settings.device)
    generator = torch.Generator().manual_seed(seed_for(settings.random_state, num_users, num_items))
    for name, rows in (("user_embedding.weight", num_users), ("item_embedding.weight", num_items)):
        old = state[name]
        known, width = old.shape
        table = allocation.zeros((rows, width), old.dtype, device)
        table[:known] = old
        noise = torch.randn(rows - known, width, generator=generator, device="cpu")
        table[known:] = INITIAL_STD * noise
        state[name] = table
    shape = settings_of(fitted).shape_options
    module = module_holding(
        state, **shape, device=device, copy_tables=False, backend=settings.backend
    ).eval()
    if fitted.settings["smoothing"] or fitted.settings["popularity_boost"]:
        Smoother(replace(fitted, module=module), fitted.seen, len(fitted.item_ids)).undo()
    return module


def _merged_weights(
    old: np.ndarray | None, new: np.ndarray | None, places: tuple[np.ndarray, np.ndarray], size: int
) -> np.ndarray | None:
    """A pair's weights add up. A side that has none counts with the other's mean."""
    given = [weights for weights in (old, new) if weights is not None]
    if not given:
        return None
    merged = np.zeros(size)
    for weights, entries in zip((old, new), places, strict=True):
        merged[entries] += given[0].mean() if weights is None else weights
    check_weights(merged)
    return merged.astype(np.float32)


def _merged_times(
    old: PairValues, data: Interactions, places: tuple[np.ndarray, np.ndarray], size: int
) -> Times | None:
    """New pairs come last unless their times compare with the old ones'."""
    if old.times is None or old.ages is None:
        return None
    new, ties = times_of(data) or (np.full(len(data), old.times.max()), np.arange(len(data)))
    if new.min() == old.times.min() and restart_for_each_user(new, data.num_users):
        new, ties = np.full(len(data), old.times.max()), np.lexsort((ties, new)).argsort()
    times, all_ties = np.full(size, -np.inf), np.empty(size, np.int64)
    times[places[0]], all_ties[places[0]] = old.times, -1 - old.ages
    is_later = new >= times[places[1]]
    times[places[1][is_later]], all_ties[places[1][is_later]] = new[is_later], ties[is_later]
    return times, all_ties


def _examples(
    seen: Lists, entries: np.ndarray, weights: np.ndarray | None, num_items: int, settings: Settings
) -> WithReplay:
    """The new pairs are at `entries` of `seen`."""
    everything = examples_of(seen, num_items, settings, weights)
    users = np.searchsorted(seen.offsets, entries, "right") - 1
    has_negatives = seen.counts[users] < num_items
    new = torch.from_numpy(entries[has_negatives]).to(settings.device)
    replayed = max(FEWEST_REPLAYED, min(REPLAYED_PER_NEW * len(new), everything.count))
    return WithReplay(**vars(everything), new=new, replayed=replayed)


def _rate_share(fitted: Fitted, settings: Settings, batch_size: int) -> float:
    """The share of the fit's first learning rates at which training goes on."""
    share = continuing_rate_share(settings)
    if not optimizer_traits(settings.optimizer).rescales_gradients:
        share *= batch_size / settings.batch_size
    # Going back to the top of a decayed schedule would shake the old rows loose.
    epochs = sum(record["phase"] == "train" for record in fitted.history)
    return share * max(LEAST_DECAYED_SHARE, (1 - settings.learning_rate_decay) ** epochs)


def continued(
    earlier: Fitted,
    options: Options,
    data: Interactions,
    epochs: int | None,
    show_progress: bool | None,
    features: GivenFeatures,
) -> Fitted:
    """A copy that has learned `data` too."""
    fitted = without_cold_ids(earlier)
    settings = _settings_now(fitted, options)
    user_ids = fitted.user_ids.extended(data.user_ids)
    item_ids = fitted.item_ids.extended(data.item_ids)
    features.check(user_ids, item_ids, fitted.tags)
    users, items = rows_of(data, user_ids, item_ids)
    seen = fitted.seen.union(Lists.of(users, items, len(user_ids)))
    rows = len(user_ids), len(item_ids)
    sizes = features.sizes(rows, fitted.tags)
    memory.check_fits(settings, *rows, len(seen.items), keeps_old_model=True, tags=sizes)

    places = seen.find(fitted.seen.users, fitted.seen.items), seen.find(users, items)
    weights = _merged_weights(fitted.values.weights, data.weights, places, len(seen.items))
    pairs = on_device(seen, settings.device)
    times = _merged_times(fitted.values, data, places, len(seen.items))
    timeline, values = timed(pairs, weights, times)
    check_has_times(vars(settings), timeline)

    examples = _examples(seen, places[1], weights, len(item_ids), settings)
    batch_size = min(settings.batch_size, examples.count // FEWEST_STEPS)
    share = _rate_share(fitted, settings, batch_size)
    epochs = EPOCHS if epochs is None else epochs
    decay = settings.learning_rate_decay
    if options.learning_rate_decay is None and epochs > 1:
        decay = max(decay, 1 - LAST_RATE_SHARE ** (1 / epochs))
    unsmoothed = replace(settings, smoothing=0.0, popularity_boost=0.0)
    of_this_call = replace(
        unsmoothed,
        batch_size=batch_size,
        # Each call gets a new stream of negatives.
        random_state=seed_for(settings.random_state, len(fitted.history), len(seen.items)),
        learning_rate=share * settings.learning_rate,
        head_learning_rate=share * settings.head_learning_rate * len(data) / len(seen.items),
        learning_rate_decay=decay,
    )

    module = _grown(fitted, settings, *rows)
    result = Fitted(module, user_ids, item_ids, seen, asdict(unsmoothed), list(fitted.history))
    result = replace(result, user_tags=fitted.user_tags, item_tags=fitted.item_tags, values=values)
    result = with_features(result, features)
    tag_rows.start_new_rows(result, fitted)
    tag_rows.start_tags(result)
    tags = tag_rows.tag_rows_of(result)
    if tower.was_trained_gmf_first(fitted):
        module, of_this_call, tags = tower.gmf_part(result, of_this_call)
    trainer = Trainer(module, examples, of_this_call, tags)
    position = Position("partial", epochs)
    with Display(show_progress) as display:
        Run(result, trainer, position, display).run()
    if settings.smoothing or settings.popularity_boost:
        Smoother(result, pairs).apply(settings.smoothing, settings.popularity_boost)
    TermMaker(result, pairs, timeline).add_terms(term_weights_of(fitted, settings))
    result = with_cold_ids(result, earlier)
    report_unused(result, features)
    return result
