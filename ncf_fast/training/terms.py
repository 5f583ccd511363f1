"""Make the terms of `fitted.terms` from the pairs, on the fit's device. None needs training."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Table

from ..data import Interactions
from ..fitted.record import Fitted
from ..fitted.scorer import Query
from ..fitted.terms import MOST_ROWS, NO_TERMS, Histories, SparseRows, Terms, directions
from ..ops import sharding
from ..options import TERMS
from .device_lists import DeviceLists, on_device
from .settings import Settings
from .smoothing import whitening
from .timeline import Timeline, timed, times_of

DECAY = 0.65
RIDGE = 3.0  # as a share of the mean eigenvalue: one user's few items need more than smoothing has
NEIGHBOURS = 64  # kept for each item
WINDOW = 8  # places before and after an item, where there is an order
BACKWARD_SHARE = 0.5
PARTNER_BITS = 5  # where there is none, an item has 32 partners; a shift is faster than a division
MOST_OCCURRENCES = 256  # of one item, evenly spaced among its users
CPU_OCCURRENCES, GPU_OCCURRENCES = 1 << 13, 1 << 18  # summed at a time
FADING = 1.5  # a power of age: an exponential forgets rare items too soon, or sees new ones late
DRIFT_ERRORS = 3.5
SAMPLED_USERS, SAMPLED_ITEMS = 128, 512


class Scaling(NamedTuple):
    """An affinity is the two items' count and their degrees, each to a power."""

    power: float  # of the count
    own: float
    neighbour: float
    prior: int  # added to each degree


IN_ORDER = Scaling(power=1.0, own=-0.6, neighbour=-0.3, prior=0)
# Two items may well share one user by chance, so small counts are discounted.
WITHOUT_ORDER = Scaling(power=1.5, own=-1.1, neighbour=-0.35, prior=10)


class TermWeights(NamedTuple):
    recency: float = 0.0
    item_to_item: float = 0.0
    trend: float = 0.0
    is_sequential: bool = False  # whether the item-to-item term reads the order
    half_life: float = NO_TERMS.half_life


def term_weights_of(fitted: Fitted, settings: Settings) -> TermWeights:
    """Those of the settings, for terms of the kinds that the model has."""
    weights = settings.recency, settings.item_to_item, settings.trend
    return TermWeights(*weights, fitted.terms.decay < 1, fitted.terms.half_life)


def _partners(places: Tensor, counts: Tensor, is_sequential: bool) -> tuple[Tensor, Tensor]:
    """For [n, 1] places in lists of these lengths, the other places that count, and how much."""
    if is_sequential:
        steps = torch.arange(1, WINDOW + 1, device=places.device)
        others = torch.cat([places + steps, places - steps], 1)
        weights = torch.cat([1 / steps, BACKWARD_SHARE / steps])
        return others, weights * ((others >= 0) & (others < counts))
    steps = torch.arange(1 << PARTNER_BITS, device=places.device)
    others = places + 1 + (steps * (counts - 1).clamp(min=len(steps)) >> PARTNER_BITS)
    return others - counts * (others >= counts), counts**-0.35 * (steps < counts - 1)


def item_neighbours(
    pairs: DeviceLists, num_items: int, ages: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each item's nearest neighbours and its affinities to them: in order if there are `ages`.

    A pair has a fixed number of partners, so the cost follows the pairs and not their square.
    """
    whole, pairs = pairs.items, pairs.own
    device, users, items = pairs.items.device, pairs.users, pairs.items
    if ages is not None:
        items = torch.empty_like(items)
        items[pairs.offsets[1:][users] - 1 - sharding.own(ages)] = pairs.items
    entries = torch.arange(len(items), dtype=torch.int32, device=device)
    by_item = DeviceLists(pairs.offsets, items).transposed(num_items, entries)
    here, span = by_item.counts, sharding.share(whole, num_items)
    degrees, by_rank = sharding.total(whole, here.clone()), sharding.like(whole, here[None])
    lower = (x[0] for rank, x in sharding.blocks(by_rank) if rank < sharding.span(by_rank).start)
    before = sum(lower, torch.zeros_like(here))
    taken = degrees.clamp(max=MOST_OCCURRENCES)
    scaling = WITHOUT_ORDER if ages is None else IN_ORDER
    sizes = degrees.clamp(min=1) + scaling.prior
    own_scales, scales = sizes**scaling.own * degrees / taken.clamp(min=1), sizes**scaling.neighbour
    firsts, counts = F.pad(taken.cumsum(0), (1, 0)), pairs.counts

    width = min(NEIGHBOURS, num_items)
    neighbours = torch.zeros(span.stop - span.start, width, dtype=torch.int32, device=device)
    affinities = torch.zeros_like(neighbours, dtype=torch.bfloat16)
    size, start = CPU_OCCURRENCES if items.is_cpu else GPU_OCCURRENCES, 0
    while start < num_items:
        stop = int(torch.searchsorted(firsts, firsts[start] + size))
        block = slice(start, min(stop, start + MOST_ROWS, num_items))
        rows = torch.repeat_interleave(taken[block])
        own = rows + start
        nth = torch.arange(len(own), device=device) + firsts[start] - firsts[own]
        nth = nth * degrees[own] // taken[own] - before[own]  # among this rank's users of the item
        found = ((nth >= 0) & (nth < here[own])).nonzero()[:, 0]
        entry = by_item.items[(by_item.offsets[own] + nth)[found]]
        first, count = pairs.offsets[users[entry], None], counts[users[entry], None]
        others, weights = _partners(entry[:, None] - first, count, ages is not None)
        partners = items.index_select(0, (first + others * (weights > 0)).ravel()).view_as(others)
        addends = [sharding.joined(whole, x) for x in (rows[found, None], partners, weights)]
        kept, in_block = sharding.overlap(span, block)
        if len(rows) and kept.start < kept.stop:
            sums = SparseRows.summing(*addends)
            values = sums.values**scaling.power * own_scales[block].index_select(0, sums.rows)
            values *= scales.index_select(0, sums.items)  # twice as fast as indexing
            best = SparseRows(sums.keys, values).largest(block.stop - start, width)
            neighbours[kept], affinities[kept] = (part[in_block] for part in best)
        start = block.stop
    return sharding.like(whole, neighbours), sharding.like(whole, affinities)


class Trend(NamedTuple):
    recent: Tensor  # each item's users, of whom an earlier or a busier one counts for less
    lifts: Tensor  # of mean 0, which an item with no pairs can then be given


def trend_of(pairs: DeviceLists, num_items: int, timeline: Timeline, half_life: float) -> Trend:
    """Time is counted in pairs, so no odd date can skew it. docs/models.md has the formula."""
    whole, own, users = pairs.items, pairs.own, pairs.own.users
    later = timeline.now - 1 - sharding.own(timeline.ranks)
    rate = (2 ** (1 / FADING) - 1) / (half_life * timeline.now)
    weights = (later.clamp(min=0) * rate).add_(1).pow_(-FADING).mul_(later >= 0)
    mass = sharding.total(whole, weights.sum())
    activity = weights.new_zeros(len(own.counts)).index_add_(0, users, weights)
    weights *= (activity + 10).rsqrt()[users]  # one user's spree is no fashion
    votes = sharding.total(whole, weights.new_zeros(num_items).index_add_(0, own.items, weights))
    counts = sharding.total(whole, torch.bincount(own.items[later >= 0], minlength=num_items))
    recent, expected = (each * (mass / each.sum()) for each in (votes, counts))
    oldest = later.new_zeros(num_items).scatter_reduce_(0, own.items.long(), later, "amax")
    oldest = sharding.total(whole, oldest, torch.distributed.ReduceOp.MAX)
    ages = (oldest / timeline.now).where(counts > 0, 1)  # that an item will come is not yet known
    lifts = ((recent + 0.5) ** 1.4 / (expected + 0.5) / (ages + 0.05) ** 0.6).log()
    return Trend(recent, lifts - lifts.mean())


def drifts(pairs: DeviceLists, timeline: Timeline | None) -> bool:
    """Whether the items' mean places in time differ by more than a shuffle's would."""
    assert timeline is not None
    items = timeline.in_order(pairs.items)
    own, span = sharding.own(items), sharding.span(items)
    first, last = (place / max(1, len(items) - 1) - 0.5 for place in (span.start, span.stop - 1))
    places = torch.linspace(first, last, len(own), device=items.device)  # of variance 1 / 12
    size = max(sharding.each(items, len(counts := torch.bincount(own))))
    counts = sharding.total(items, F.pad(counts, (0, size - len(counts))))
    sums = sharding.total(items, places.new_zeros(size).index_add_(0, own, places))
    chi_squares = (12 * sums.square() / counts)[counts > 0]
    return bool(chi_squares.mean() > 1 + DRIFT_ERRORS * (2 / len(chi_squares)) ** 0.5)


class TermMaker:
    """For a model in its served form, whose `seen` and ages are those of `pairs` and `timeline`.

    A weight of 1 is one standard deviation of a user's scores, whatever the model's scale.
    """

    def __init__(self, fitted: Fitted, pairs: DeviceLists, timeline: Timeline | None) -> None:
        self.fitted, self.pairs, self.timeline = fitted, pairs, timeline
        self.scorer = replace(fitted, terms=NO_TERMS).scorer()
        self.num_items = len(fitted.item_ids)
        users = len(fitted.user_ids)
        self.sample = np.arange(0, users, -(-users // SAMPLED_USERS))

    def _spread_of(self, query: Query) -> float:
        owners = torch.arange(len(query.users), device=query.users.device)
        step = -(-self.num_items // SAMPLED_ITEMS)
        items = torch.arange(0, self.num_items, step, device=owners.device).repeat(len(owners), 1)
        return float(query.scores(owners, items).std(1, correction=0).mean())

    @cached_property
    def spread(self) -> float:
        return self._spread_of(self.scorer.query(self.sample))

    def trend(self, half_life: float) -> Trend:
        assert self.timeline is not None
        return trend_of(self.pairs, self.num_items, self.timeline, half_life)

    @cached_property
    def whitening(self) -> Tensor:
        assert self.scorer.model.item.gmf is not None
        with torch.autocast(self.pairs.items.device.type, enabled=False):
            return whitening(self.scorer.model.item.gmf, RIDGE, of_unit_rows=True)

    def _with_neighbours(self, terms: Terms, weight: float, is_sequential: bool) -> Terms:
        """The weight is that of a typical user's largest entry."""
        ages = self.timeline.ages if self.timeline is not None and is_sequential else None
        neighbours, affinities = item_neighbours(self.pairs, self.num_items, ages)
        alone = Terms(decay=terms.decay, neighbours=neighbours, affinities=affinities)
        sparse = self.scorer._replace(terms=alone).query(self.sample).sparse
        largest = 0.0 if sparse is None else float(sparse.largest(len(self.sample), 1)[1].mean())
        sharding.own(affinities).mul_(weight * self.spread / (largest or 1.0))
        return terms._replace(neighbours=neighbours, affinities=affinities)

    def terms(self, weights: TermWeights) -> Terms:
        is_sequential = weights.is_sequential or weights.recency > 0
        terms = Terms(weights.recency, DECAY if is_sequential else 1.0, weights.half_life)
        if weights.recency:
            terms = terms._replace(whitening=self.whitening)
        if weights.trend:
            lifts = self.trend(weights.half_life).lifts
            terms = terms._replace(trend=weights.trend * self.spread * lifts)
        if weights.item_to_item:
            terms = self._with_neighbours(terms, weights.item_to_item, is_sequential)
        return terms

    def add_terms(self, weights: TermWeights) -> None:
        """Give the model these terms, and what its visitors and unknown users need."""
        fitted, terms, users = self.fitted, self.terms(weights), self.scorer.model.user.gmf
        # Rows that were trained by cosine point at their items, so a history says where one goes.
        if fitted.settings["cosine"] and users is not None and not self.scorer.has_tower:
            terms = terms._replace(whitening=self.whitening)
            history = Histories(fitted.seen).weighted(self.sample, 1.0, users.device)
            units = Table(None, directions(self.scorer.model, terms, history))
            visitors = self.scorer._replace(model=self.scorer.model._replace(user=units))
            spread = self._spread_of(visitors.query(np.arange(units.rows)))
            terms = terms._replace(user_length=self.spread / spread if spread else 0.0)
        if self.timeline is not None and self.timeline.is_clock:
            terms = terms._replace(popularity=self.trend(weights.half_life).recent)
        fitted.terms = terms
        fitted.settings = fitted.settings | {name: getattr(weights, name) for name in TERMS}


def keep_pair_values(fitted: Fitted, data: Interactions) -> None:
    """Give a model that has no terms its pairs' weights and times, and recent popularity."""
    pairs = on_device(fitted.seen, "cpu")
    weights = None if data.weights is None else data.weights.copy()
    timeline, fitted.values = timed(pairs, weights, times_of(data))
    if timeline is not None and timeline.is_clock:
        trend = trend_of(pairs, data.num_items, timeline, NO_TERMS.half_life)
        fitted.terms = Terms(popularity=trend.recent)
