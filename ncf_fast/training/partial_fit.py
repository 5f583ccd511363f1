"""`partial_fit`: new interactions, users and items.

An update can harm users who are not in it in three ways. Items lean towards the few users who
make up its epochs, so most of an epoch is old pairs. A new optimizer's steps are noisy, so the rate
falls as the call goes on. And every user shares the head, so its rate is scaled by the new
pairs' share of all. `placement` does what training on so few pairs cannot.
"""

from dataclasses import asdict, dataclass, replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.traits import optimizer_traits

from ..common.messages import warn_of
from ..data import Interactions
from ..data.interactions import of_pairs, pairs_of, rows_of, select_events
from ..data.lists import Lists
from ..data.pairs import Pairs
from ..data.values import check_weights
from ..fitted.record import KINDS, Fitted, PairValues
from ..nn import INITIAL_STD, NCF, module_holding
from ..ops import allocation
from ..options import SHAPE_OPTIONS, Options, check_has_gmf_part, checked_values
from . import memory, placement, retuning, tag_rows, tower
from .defaults import continuing_rate_share
from .device_lists import on_device
from .examples import Examples, examples_of
from .fit import Fit
from .loop import Position, Run
from .progress import Display
from .schedule import FitArguments, usual_boost
from .settings import Settings, seed_for, settings_of
from .smoothing import Smoother
from .tags import (
    NO_FEATURES,
    GivenFeatures,
    report_unused,
    with_added_ids,
    with_cold_ids,
    with_features,
    without_cold_ids,
)
from .terms import TermMaker, term_weights_of
from .timeline import Times, check_has_times, event_times, restart_for_each_user, timed, times_of
from .trainer import Trainer

EPOCHS = 10
PLACED_SHARE = 0.25  # of one pass over all pairs, for rows that begin where their neighbours are
MOST_GROWTH = 1.5  # of the pairs since the last fit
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

    def balanced(self, known_items: int) -> "WithReplay":
        """A new item meets only a share of its negatives, so its pairs count by that share."""
        items = self.pairs.items
        shares = torch.where(items < known_items, 1.0, min(1.0, self.replayed / len(items)))
        return replace(self, weights=shares if self.weights is None else shares * self.weights)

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
        boost = usual_boost(given["smoothing"], trained, fitted.item_move.damping)
        given.setdefault("popularity_boost", boost if given["smoothing"] else 0.0)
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
        grown = replace(fitted, module=module)
        Smoother(grown, fitted.seen, fitted.values.weights, len(fitted.item_ids)).undo()
    return module


def _weights(
    old: np.ndarray | None, new: np.ndarray | None, places: tuple[np.ndarray, np.ndarray], size: int
) -> np.ndarray:
    """Each pair's old weight, and its new. A side that has none counts with the other's mean."""
    given = [weights for weights in (old, new) if weights is not None]
    both = np.zeros((2, size))
    for row, weights, entries in zip(both, (old, new), places, strict=True):
        row[entries] = (given[0].mean() if given else 1) if weights is None else weights
    check_weights(both.sum(0))
    return both


def _starts_again(old_times: np.ndarray, times: np.ndarray, users: int) -> bool:
    return times.min() == old_times.min() and restart_for_each_user(times, users)


def _merged_times(
    old: PairValues, data: Interactions, places: tuple[np.ndarray, np.ndarray], size: int
) -> Times | None:
    """New pairs come last unless their times compare with the old ones'."""
    if old.times is None or old.ages is None:
        return None
    new, ties = times_of(data) or (np.full(len(data), old.times.max()), np.arange(len(data)))
    if _starts_again(old.times, new, data.num_users):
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


def _unlearned(fitted: Fitted, data: Interactions) -> Interactions | None:
    """Less the events that are no later than the latest that the model has of their pair."""
    times, events = fitted.values.times, event_times(data)
    if times is None or events is None or _starts_again(times, events, data.num_users):
        return data
    entries = fitted.seen.find(*rows_of(data, fitted.user_ids, fitted.item_ids))
    latest = np.where(entries < 0, -np.inf, times[entries])
    is_new = events > latest[pairs_of(data).events().pair_rows]
    warn_of("skipped %s that the model already has", np.sum(~is_new), "event")
    return select_events(data, is_new) if is_new.any() else None


def _has_outgrown(fitted: Fitted, pairs: int) -> bool:
    """Whether so many of this number of pairs came after the last fit that a new one gives more."""
    updates = takewhile(lambda record: record["phase"] == "partial", reversed(fitted.history))
    fitted_to = min((record.get("pairs_before", pairs) for record in updates), default=pairs)
    return pairs > MOST_GROWTH * min(fitted_to, len(fitted.seen.items))


def _trainer(
    fitted: Fitted, settings: Settings, options: Options, examples: WithReplay, epochs: int
) -> Trainer:
    batch_size = min(settings.batch_size, examples.count // FEWEST_STEPS)
    share, pairs = _rate_share(fitted, settings, batch_size), len(fitted.seen.items)
    decay = settings.learning_rate_decay
    if options.learning_rate_decay is None and epochs > 1:
        decay = max(decay, 1 - LAST_RATE_SHARE ** (1 / epochs))
    settings = replace(
        settings,
        batch_size=batch_size,
        # Each call gets a new stream of negatives.
        random_state=seed_for(settings.random_state, len(fitted.history), pairs),
        learning_rate=share * settings.learning_rate,
        head_learning_rate=share * settings.head_learning_rate * len(examples.new) / pairs,
        learning_rate_decay=decay,
    )
    module, tags = fitted.module, tag_rows.tag_rows_of(fitted)
    if tower.was_trained_gmf_first(fitted):
        module, settings, tags = tower.gmf_part(fitted, settings)
    return Trainer(module, examples, settings, tags)


def _refitted(
    merged: Fitted, options: Options, ties: np.ndarray | None, shown: bool | None
) -> Fitted:
    """A new fit of the same width to all the pairs, in which every id keeps its row."""
    seen, (weights, times, _) = merged.seen, merged.values
    ids = merged.user_ids, merged.item_ids
    data = of_pairs(
        Pairs(*ids, seen.users, seen.items, weights, times, None if times is None else ties)
    )
    options = replace(options, factors=merged.settings["factors"])
    result = Fit(options, FitArguments(data, show_progress=shown)).run()
    return replace(result, history=merged.history + result.history)


def continued(
    earlier: Fitted,
    options: Options,
    given: Interactions | None,
    epochs: int | None,
    show_progress: bool | None,
    features: GivenFeatures,
) -> Fitted:
    """A copy that has learned the `given` pairs too, or the same model if nothing is new."""
    if given is None:
        for kind, tags in zip(KINDS, features, strict=True):
            earlier = earlier if tags is None else with_added_ids(earlier, kind, tags)
        return earlier
    unlearned, settings = _unlearned(earlier, given), _settings_now(earlier, options)
    if unlearned is None and features == NO_FEATURES and settings == settings_of(earlier):
        return earlier
    fitted, data = without_cold_ids(earlier), unlearned or given
    user_ids = fitted.user_ids.extended(data.user_ids)
    item_ids = fitted.item_ids.extended(data.item_ids)
    features.check(user_ids, item_ids, fitted.tags)
    users, items = rows_of(data, user_ids, item_ids)
    seen = fitted.seen.union(Lists.of(users, items, len(user_ids)))
    rows, size = (len(user_ids), len(item_ids)), len(seen.items)
    sizes = features.sizes(rows, fitted.tags)
    memory.check_fits(settings, *rows, size, keeps_old_model=True, tags=sizes)

    places = seen.find(fitted.seen.users, fitted.seen.items), seen.find(users, items)
    old, new = _weights(fitted.values.weights, data.weights, places, size)
    has_weights = fitted.values.weights is not None or data.weights is not None
    if unlearned is None or not has_weights:  # a pair gains nothing by being given again
        new[places[0]] = 0
    weights = (old + new).astype(np.float32) if has_weights else None
    pairs = on_device(seen, settings.device)
    times = _merged_times(fitted.values, data, places, size)
    timeline, values = timed(pairs, weights, times)
    check_has_times(vars(settings), timeline)
    unsmoothed = replace(settings, smoothing=0.0, popularity_boost=0.0)
    result = Fitted(fitted.module, user_ids, item_ids, seen, asdict(unsmoothed), [*fitted.history])
    result = replace(result, user_tags=fitted.user_tags, item_tags=fitted.item_tags, values=values)
    result.item_move = result.item_move._replace(damping=fitted.item_move.damping)
    # Only the GMF part learns, unless the tower was trained with it.
    is_mf = not settings.hidden or tower.was_trained_gmf_first(fitted)
    is_placed = is_mf and settings.cosine
    can_refit = is_placed and settings.initialization == "spectral" and not sizes
    term_weights = term_weights_of(fitted, settings)
    if epochs is None and can_refit:
        if _has_outgrown(fitted, size):
            return _refitted(result, options, None if times is None else times[1], show_progress)
        if retuning.is_due(fitted, options, size):
            settings, term_weights = retuning.retuned(fitted, options, settings, users, items)

    result = with_features(replace(result, module=_grown(fitted, settings, *rows)), features)
    added = placement.NewPairs.among(pairs, old, new, len(item_ids))
    if is_placed or (settings.factors and not result.tags):
        with torch.autocast(pairs.items.device.type, enabled=False):
            placement.place(result, added)
    if not is_placed:
        tag_rows.start_new_rows(result, fitted)
    tag_rows.start_tags(result)
    examples = _examples(seen, places[1], weights, len(item_ids), settings)
    examples = examples.balanced(len(fitted.item_ids))
    if epochs is None:
        affordable = max(1, int(PLACED_SHARE * size / examples.count))
        epochs = min(EPOCHS, affordable) if is_placed else EPOCHS
    trainer = _trainer(result, unsmoothed, options, examples, epochs)
    with Display(show_progress) as display:
        Run(result, trainer, Position("partial", epochs), display).run()
    del trainer
    for record in result.history[len(fitted.history) :]:
        record["pairs_before"] = len(fitted.seen.items)
    is_served_form = fitted.settings["smoothing"] or fitted.settings["popularity_boost"]
    if not (is_placed or is_served_form or result.tags):
        placement.hold_back(result, fitted, added)
    if settings.smoothing or settings.popularity_boost:
        Smoother(result, pairs, weights).apply(settings.smoothing, settings.popularity_boost)
    TermMaker(result, pairs, timeline).add_terms(term_weights)
    result = with_cold_ids(result, earlier)
    report_unused(result, features)
    return result
