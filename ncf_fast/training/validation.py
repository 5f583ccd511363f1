"""The held-out pairs that steer a fit, on a sample of users whose cost is bounded.

They are cut out, ranked and matched on the fit's device. The host draws the sample, so that it is
the same on every device, and gets back which of each user's first K items were hits.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Seen

from ..data import Interactions
from ..data.lists import Lists
from ..data.split import hold_out
from ..fitted.evaluation import held_out
from ..fitted.metrics import per_user
from ..fitted.scorer import NAN_SCORES, Scorer
from ..ops import ranking
from ..ops.backends import CheckedBackend
from .device_lists import DeviceLists, on_device

K = 20
METRIC = f"ndcg@{K}"
SCORE = f"validation_{METRIC}"  # its key in an epoch's record
SHORTLIST = 100
SHARE = 0.03  # of the pairs
FEWEST_USERS = 2000
MOST_USERS = 10_000
MOST_OWN_USERS = 3000
RANKED_PAIRS = 2e8  # sampled users times items, within those bounds
RANKED_PER_TRAINED = 100  # for the fit's own hold-out: ranked pairs for each training pair
FEWEST_PAIRS = 50  # with fewer, the metric is noise
SCORED_USERS = 2048  # whose shortlists are scored at a time


class Scores(NamedTuple):
    """Of each validation user, at the cut-off K."""

    ndcg: np.ndarray
    recall: np.ndarray

    @property
    def means(self) -> dict[str, float]:
        """Under their keys in an epoch's record."""
        return {f"validation_{name}@{K}": float(x.mean()) for name, x in self._asdict().items()}

    @property
    def merit(self) -> np.ndarray:
        return self.ndcg + self.recall

    def of_every(self, step: int) -> "Scores":
        return Scores(self.ndcg[::step], self.recall[::step])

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
        users, items = self.users.split(SCORED_USERS), self.items.clamp(min=0).split(SCORED_USERS)
        backend = CheckedBackend(scorer.backend)
        scores = torch.cat([backend.score(scorer.model, b).value for b in map(Batch, users, items)])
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
        first = self.hits.new_zeros(len(scores), K + 1)
        first[users, is_ahead.sum(1).clamp(max=K)] = True
        values = per_user(first[:, :K].cpu().numpy(), self.totals, K)
        return Scores(values["ndcg"], values["recall"])


def _keys(users: Tensor, items: Tensor) -> Tensor:
    return (users << 32) + items


class Validation(NamedTuple):
    users: Tensor  # rows, ascending
    relevant: Tensor  # the `_keys` of their held-out pairs, ascending
    totals: np.ndarray  # each user's number of those, with items that the model lacks
    seen: DeviceLists  # the pairs that training has, which a ranking leaves out

    def of_every(self, step: int) -> "Validation":
        """With one user in `step`."""
        return self._replace(users=self.users[::step].contiguous(), totals=self.totals[::step])

    def judge(self, scorer: Scorer) -> Scores:
        """Over the whole catalog. The items beyond K are the rivals in a tie."""
        shortlist = self.shortlist(scorer, 2 * K)
        return shortlist.judge(shortlist.scores)

    def shortlist(self, scorer: Scorer, length: int = SHORTLIST) -> Shortlist:
        users, offsets = self.users, self.seen.offsets
        seen = Seen(offsets[users], offsets[users + 1], self.seen.items)
        scores, items = ranking.top_k(scorer.model, users, length, scorer.backend, seen)
        keys = _keys(users[:, None], items)
        found = F.pad(self.relevant, (0, 1), value=-2)[torch.searchsorted(self.relevant, keys)]
        return Shortlist(users, items, scores, found == keys, self.totals)


class Carved(NamedTuple):
    """A validation set that was cut out of the training pairs."""

    validation: Validation
    entries: Tensor  # the places that its pairs had among them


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
) -> Validation:
    """The user's own validation set, for a model that trains on `data`, whose lists are `pairs`."""
    seen = Lists.of_sorted(data.user_rows, data.item_rows, data.num_users)
    held = held_out(validation, data.user_ids, data.item_ids, seen)
    if (new := len(held.relevant.items)) < min(FEWEST_PAIRS, len(validation) / 10):
        raise ValueError(
            f"the validation set cannot judge a model: of its {len(validation):,} pairs, only "
            f"{new} are new pairs of a user and an item that the training data has"
        )
    size = np.clip(RANKED_PAIRS / data.num_items, fewest_users, MOST_USERS)
    held = held.subset(_sample(len(held.users), size, rng))
    users = torch.as_tensor(held.users, dtype=torch.int64, device=pairs.items.device)
    relevant = on_device(held.relevant, users.device)
    return Validation(users, _keys(users[relevant.users], relevant.items), held.totals, pairs)


def _sampled_users(
    pairs: DeviceLists, num_items: int, size: float, rng: np.random.Generator
) -> tuple[Tensor, np.ndarray]:
    """Users who can spare a pair and have a negative, and their numbers of pairs."""
    counts = pairs.counts
    eligible = ((counts > 1) & (counts < num_items)).nonzero()[:, 0]
    users = eligible[torch.as_tensor(_sample(len(eligible), size, rng), device=counts.device)]
    return users, counts[users].cpu().numpy()


def _carve(pairs: DeviceLists, users: Tensor, counts: np.ndarray, chosen: np.ndarray) -> Carved:
    """`chosen` are places in these users' lists, laid end to end."""
    ends = counts.cumsum()
    owners = np.searchsorted(ends, chosen, "right")
    rows = users[torch.as_tensor(owners, device=users.device)]
    places = torch.as_tensor(chosen - (ends - counts)[owners], device=users.device)
    entries = pairs.offsets[rows] + places
    totals = np.unique(owners, return_counts=True)[1]
    relevant = _keys(rows, pairs.items[entries])
    validation = Validation(rows.unique_consecutive(), relevant, totals, pairs.without(entries))
    return Carved(validation, entries)


def carved(
    pairs: DeviceLists, num_items: int, fewest_users: int, rng: np.random.Generator
) -> Carved | None:
    """The fit's own hold-out, or None if there are too few pairs for one."""
    spare = SHARE * len(pairs.items)  # which more users than this could not share
    size = np.clip(affordable_users(pairs, num_items), min(fewest_users, spare), MOST_OWN_USERS)
    users, counts = _sampled_users(pairs, num_items, size, rng)
    # The fewer the users, the more each one can spare, up to a fifth.
    share = float(min(0.2, spare / max(1, counts.sum())))
    if counts.sum() * share < FEWEST_PAIRS:
        return None
    owners = np.repeat(np.arange(len(counts)), counts)
    chosen = np.flatnonzero(hold_out(owners, share, rng))
    if min(len(counts), spare) >= fewest_users:
        # A short list's share may round to nothing. Such users give a pair until there are enough.
        lacking = rng.permutation(np.setdiff1d(np.arange(len(counts)), owners[chosen]))
        lacking = lacking[: max(0, fewest_users - len(counts) + len(lacking))]
        chosen = np.union1d(chosen, counts.cumsum()[lacking] - 1 - rng.integers(counts[lacking]))
    return _carve(pairs, users, counts, chosen)
