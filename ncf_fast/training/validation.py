"""The held-out pairs that steer a fit, on a sample of users whose cost is bounded.

They are cut out, ranked and matched on the fit's device. The host draws the sample, so that it is
the same on every device, and gets back the places of the hits.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Seen
from ncf_fast_kernels.reference.ranking import expand_lists

from ..data import Interactions
from ..data.lists import Lists, seen_in
from ..data.split import hold_out
from ..fitted.evaluation import held_out
from ..fitted.metrics import per_user
from ..fitted.scorer import NAN_SCORES, Scorer
from ..fitted.terms import keys_of, places_in
from ..ops import sharding
from .device_lists import DeviceLists, on_device
from .timeline import Timeline

K = 20
METRIC = f"ndcg@{K}"
SCORE = f"validation_{METRIC}"  # its key in an epoch's record
# What a hit is worth at each place, when choices are compared. A cut-off would add noise.
MERITS = np.exp(-np.arange(2 * K) / 12)
SHORTLIST = 100
SHARE = 0.03  # of the pairs
FEWEST_USERS = 2000
MOST_USERS = 10_000
MOST_OWN_USERS = 3000
RANKED_PAIRS = 2e8  # sampled users times items, within those bounds
RANKED_PER_TRAINED = 100  # for the fit's own hold-out: ranked pairs for each training pair
FEWEST_PAIRS = 50  # with fewer, the metric is noise
WINDOWS = (0.1, 0.05, SHARE)  # the latest shares of all pairs that a cut by time may hold out of
RETURNING_SHARE = 0.1  # of a period's users; with fewer, they are visitors, who never come back


class Scores(NamedTuple):
    """Of each validation user. The first two have the cut-off K."""

    ndcg: np.ndarray
    recall: np.ndarray
    merit: np.ndarray

    @property
    def means(self) -> dict[str, float]:
        """Under their keys in an epoch's record."""
        return {SCORE: float(self.ndcg.mean()), f"validation_recall@{K}": float(self.recall.mean())}

    def of_every(self, step: int) -> "Scores":
        return Scores(*(values[::step] for values in self))

    def beat(self, other: "Scores", standard_errors: float) -> bool:
        """Whether the same users' merit is higher here, by this many standard errors."""
        rises = self.merit - other.merit
        return bool(rises.mean() > standard_errors * rises.std() / np.sqrt(len(rises)))


class Shortlist(NamedTuple):
    """Each validation user's best items under one model, which another model may reorder."""

    users: Tensor
    items: Tensor  # [users, at most SHORTLIST], padded with -1
    scores: Tensor
    hits: Tensor  # which of the items are held out
    totals: np.ndarray

    def scored_by(self, scorer: Scorer) -> Tensor:
        parts, users = [], self.users.cpu().numpy()
        for block in scorer.blocks(len(users)):
            items = self.items[block].clamp(min=0)
            owners = torch.arange(len(items), device=items.device)
            parts.append(scorer.query(users[block]).scores(owners, items))
        scores = torch.cat(parts)
        return scores.masked_fill(self.items < 0, -torch.inf)

    def judge(self, scores: Tensor) -> Scores:
        """As if the items had these scores. A tie counts against the held-out item."""
        if scores.isnan().any():
            raise ValueError(NAN_SCORES)
        # Only the places of the few hits matter, so nothing is sorted.
        users, columns = self.hits.nonzero(as_tuple=True)
        own, rivals = scores[users, columns, None], scores[users]
        is_earlier = torch.arange(scores.shape[1], device=scores.device) < columns[:, None]
        is_ahead = (rivals > own) | (rivals == own) & (is_earlier | ~self.hits[users])
        first = np.zeros((len(scores), len(MERITS) + 1), bool)
        places = users * first.shape[1] + is_ahead.sum(1).clamp(max=len(MERITS))
        first.flat[places.int().cpu().numpy()] = True
        values = per_user(first[:, :K], self.totals, K)
        return Scores(values["ndcg"], values["recall"], first[:, :-1] @ MERITS / self.totals)


class Validation(NamedTuple):
    users: Tensor  # rows, ascending
    relevant: Tensor  # the `keys_of` of their held-out pairs, ascending
    totals: np.ndarray  # each user's number of those, with items that the model lacks
    seen: DeviceLists  # the pairs that training has, which a ranking leaves out

    def of_every(self, step: int) -> "Validation":
        """With one user in `step`."""
        return self._replace(users=self.users[::step].contiguous(), totals=self.totals[::step])

    def judge(self, scorer: Scorer) -> Scores:
        """Over the whole catalog. The items beyond K are also the rivals in a tie."""
        shortlist = self.shortlist(scorer, len(MERITS))
        return shortlist.judge(shortlist.scores)

    def _hits(self, items: Tensor) -> Tensor:
        relevant = F.pad(self.relevant, (1, 0), value=-2)
        return places_in(relevant, keys_of(self.users[:, None], items))[1]

    def shortlist(self, scorer: Scorer, length: int = SHORTLIST) -> Shortlist:
        """By all but an item-to-item term."""
        users, offsets = self.users, self.seen.offsets
        seen = Seen(offsets[users], offsets[users + 1], self.seen.items)
        scores, items = scorer.query(users.cpu().numpy()).dense_top_k(length, seen)
        return Shortlist(users, items, scores, self._hits(items), self.totals)

    def shortlist_of(self, items: Tensor, scorer: Scorer) -> Shortlist:
        """Of a row of items for each user, in which those seen or repeated become padding."""
        users, offsets = self.users, self.seen.offsets
        owners, entries = expand_lists(offsets[users], offsets[users + 1])
        seen = F.pad(keys_of(users[owners], self.seen.items[entries]), (1, 0), value=-2)
        in_order, columns = items.sort(1)
        is_out = places_in(seen, keys_of(users[:, None], in_order))[1]
        is_out[:, 1:] |= in_order[:, 1:] == in_order[:, :-1]
        items = items.scatter(1, columns, in_order.masked_fill(is_out, -1))
        shortlist = Shortlist(users, items, items, self._hits(items), self.totals)
        return shortlist._replace(scores=shortlist.scored_by(scorer))


class Carved(NamedTuple):
    """A validation set that was cut out of the training pairs."""

    validation: Validation
    entries: Tensor  # the places that its pairs had among them
    timeline: Timeline | None = None  # of the others, if they are their users' latest
    is_period: bool = False  # whether all of them follow one moment


def affordable_users(pairs: DeviceLists, num_items: int) -> float:
    """For how many a ranking is a small part of the cost of training."""
    return min(RANKED_PAIRS, RANKED_PER_TRAINED * len(pairs.items)) / num_items


def _sample(count: int, size: float, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(count, min(count, int(size)), replace=False))


def given(
    validation: Interactions,
    data: Interactions,
    pairs: DeviceLists,
    rng: np.random.Generator,
    fewest_users: int = FEWEST_USERS,
    seen: Lists | None = None,
) -> Validation:
    """The user's own validation set, for a model that trains on `data`, whose lists are `pairs`."""
    held = held_out(validation, data.user_ids, data.item_ids, seen or seen_in(data))
    if (new := len(held.relevant.items)) < min(FEWEST_PAIRS, len(validation) / 10):
        raise ValueError(
            f"the validation set cannot judge a model: of its {len(validation):,} pairs, only "
            f"{new} are new pairs of a user and an item that the training data has"
        )
    size = np.clip(RANKED_PAIRS / data.num_items, fewest_users, MOST_USERS)
    held = held.subset(_sample(len(held.users), size, rng))
    users = torch.as_tensor(held.users, dtype=torch.int64, device=pairs.items.device)
    relevant = on_device(held.relevant, users.device)
    return Validation(users, keys_of(users[relevant.users], relevant.items), held.totals, pairs)


def _carve(pairs: DeviceLists, users: Tensor, entries: Tensor) -> Carved:
    """Cut out these ascending entries, which are of these users."""
    distinct, totals = users.unique_consecutive(return_counts=True)
    relevant = keys_of(users, pairs.items[entries])
    validation = Validation(distinct, relevant, totals.cpu().numpy(), pairs.without(entries))
    return Carved(validation, entries)


def _sampled_users(
    pairs: DeviceLists, num_items: int, fewest: int, rng: np.random.Generator, among: Tensor
) -> Tensor:
    """Of the users for whom `among` is true, some who have a negative."""
    spare = SHARE * len(pairs.items)  # which more users than this could not share
    size = np.clip(affordable_users(pairs, num_items), min(fewest, spare), MOST_OWN_USERS)
    eligible = (among & (pairs.counts < num_items)).nonzero()[:, 0]
    return eligible[torch.as_tensor(_sample(len(eligible), size, rng), device=among.device)]


def carved(
    pairs: DeviceLists, num_items: int, fewest_users: int, rng: np.random.Generator
) -> Carved | None:
    """The fit's own hold-out, at random, or None if there are too few pairs for one."""
    spare = SHARE * len(pairs.items)
    users = _sampled_users(pairs, num_items, fewest_users, rng, pairs.counts > 1)
    counts = pairs.counts[users].cpu().numpy()
    # The fewer the users, the more each one can spare, up to a fifth.
    share = float(min(0.2, spare / max(1, counts.sum())))
    if counts.sum() * share < FEWEST_PAIRS:
        return None
    owners, ends = np.repeat(np.arange(len(counts)), counts), counts.cumsum()
    chosen = np.flatnonzero(hold_out(owners, share, rng))
    if min(len(counts), spare) >= fewest_users:
        # A short list's share may round to nothing. Such users give a pair until there are enough.
        lacking = rng.permutation(np.setdiff1d(np.arange(len(counts)), owners[chosen]))
        lacking = lacking[: max(0, fewest_users - len(counts) + len(lacking))]
        chosen = np.union1d(chosen, ends[lacking] - 1 - rng.integers(counts[lacking]))
    rows = users[torch.as_tensor(owners[chosen], device=users.device)]
    places = torch.as_tensor(chosen - (ends - counts)[owners[chosen]], device=users.device)
    return _carve(pairs, rows, pairs.offsets[rows] + places)


def _latest_period(pairs: DeviceLists, timeline: Timeline) -> tuple[Tensor, int] | None:
    """Each user's number of pairs since a moment, if they have earlier ones, and its rank."""
    own, ranks, counts = pairs.own, sharding.own(timeline.ranks), pairs.counts
    users = own.users
    for window in WINDOWS:
        now = int((1 - window) * len(pairs.items))
        late = torch.bincount(users[ranks >= now], minlength=len(own.offsets) - 1)
        late = sharding.joined(pairs.items, late)
        active = late.count_nonzero()
        late *= late < counts
        if late.sum() <= SHARE * len(pairs.items) + 1:
            break
    returning = late.count_nonzero()
    return (late, now) if returning > 1 and returning >= RETURNING_SHARE * active else None


def carved_in_time(
    pairs: DeviceLists,
    num_items: int,
    timeline: Timeline,
    by_period: bool,
    rng: np.random.Generator,
) -> Carved | None:
    """What returning users did in the latest period, or else each user's last pairs."""
    period = _latest_period(pairs, timeline) if by_period else None
    counts = pairs.counts
    late, now = period or ((SHARE * counts).long().clamp(min=1) * (counts > 1), timeline.now)
    users = _sampled_users(pairs, num_items, FEWEST_USERS, rng, late > 0)
    owners, entries = expand_lists(pairs.offsets[users], pairs.offsets[users + 1])
    is_held = timeline.ages[entries] < late[users][owners]
    if is_held.sum() < FEWEST_PAIRS:
        return None
    entries = entries[is_held]
    earlier = timeline.without_latest(pairs, entries, now)
    cut = _carve(pairs, users[owners[is_held]], entries)
    return cut._replace(timeline=earlier, is_period=period is not None)
