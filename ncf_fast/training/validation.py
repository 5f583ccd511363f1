"""The held-out pairs that steer a fit, on a sample of users whose cost is bounded."""

from typing import NamedTuple

import numpy as np

from ..data import Interactions
from ..data.lists import Lists
from ..data.split import hold_out
from ..fitted.evaluation import HeldOut, held_out
from ..fitted.metrics import hits_of, per_user, ranked_lists
from ..fitted.scorer import Scorer

K = 20
METRIC = f"ndcg@{K}"
SCORE = f"validation_{METRIC}"  # its key in an epoch's record
SHORTLIST = 100
SHARE = 0.03  # of the pairs, at most
SEARCH_SHARE = 0.15  # of a sampled user's pairs, in a run that the first release began
FEWEST_USERS = 100
MOST_USERS = 10_000
MOST_OWN_USERS = 3000
RANKED_PAIRS = 2e8  # sampled users times items, within those bounds
RANKED_PER_TRAINED = 100  # for the fit's own hold-out: ranked pairs for each training pair
FEWEST_PAIRS = 50  # with fewer, the metric is noise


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

    def beat(self, other: "Scores", standard_errors: float) -> bool:
        """Whether the same users' merit is higher here, by this many standard errors."""
        rises = self.merit - other.merit
        return bool(rises.mean() > standard_errors * rises.std() / np.sqrt(len(rises)))


class Shortlist(NamedTuple):
    """Each validation user's best items under one model, which another model may reorder."""

    held: HeldOut
    items: np.ndarray  # [users, at most SHORTLIST], padded with -1
    scores: np.ndarray
    hits: np.ndarray  # which of the items are held out

    def scored_by(self, scorer: Scorer) -> np.ndarray:
        users = np.repeat(self.held.users, self.items.shape[1])
        scores = scorer.scores(users, np.maximum(self.items, 0).ravel()).reshape(self.items.shape)
        return np.where(self.items < 0, -np.inf, scores)

    def judge(self, scores: np.ndarray) -> Scores:
        """As if the items had these scores."""
        hits = np.take_along_axis(self.hits, np.argsort(-scores, 1, kind="stable")[:, :K], 1)
        values = per_user(hits, self.held.totals, K)
        return Scores(values["ndcg"], values["recall"])


class Validation(NamedTuple):
    held: HeldOut
    seen: Lists  # the pairs that training has, which a ranking leaves out

    def judge(self, scorer: Scorer) -> Scores:
        """Over the whole catalog."""
        held = self.held
        _, hits = ranked_lists(scorer, held.users, self.seen.of_users(held.users), held.relevant, K)
        values = per_user(hits, held.totals, K)
        return Scores(values["ndcg"], values["recall"])

    def shortlist(self, scorer: Scorer) -> Shortlist:
        users = self.held.users
        scores, items = scorer.top_k(users, SHORTLIST, self.seen.of_users(users))
        return Shortlist(self.held, items, scores, hits_of(self.held.relevant, items))


class Carved(NamedTuple):
    """A validation set that was cut out of the training pairs."""

    validation: Validation
    entries: np.ndarray  # the places that its pairs had among them


def _sample(count: int, wanted: float, most: int, rng: np.random.Generator) -> np.ndarray:
    size = min(count, int(np.clip(wanted, FEWEST_USERS, most)))
    return np.sort(rng.choice(count, size, replace=False))


def given(
    validation: Interactions, data: Interactions, seen: Lists, rng: np.random.Generator
) -> Validation:
    """The user's own validation set, for a model that trains on `data`, whose lists are `seen`."""
    held = held_out(validation, data.user_ids, data.item_ids, seen)
    sample = _sample(len(held.users), RANKED_PAIRS / data.num_items, MOST_USERS, rng)
    return Validation(held.subset(sample), seen)


def _eligible(seen: Lists, num_items: int) -> np.ndarray:
    return np.flatnonzero((seen.counts > 1) & (seen.counts < num_items))


def _carve(seen: Lists, users: np.ndarray, share: float, rng: np.random.Generator) -> Carved | None:
    theirs = seen.of_users(users)
    if len(theirs.items) * share < FEWEST_PAIRS:
        return None
    chosen = np.flatnonzero(hold_out(theirs.users, share, rng))
    owners = theirs.users[chosen]
    relevant = Lists.of_sorted(owners, theirs.items[chosen], len(users))
    held = HeldOut(users, relevant, relevant.counts).subset(np.flatnonzero(relevant.counts))
    entries = chosen + (seen.offsets[users] - theirs.offsets[:-1])[owners]
    return Carved(Validation(held, seen.without(entries)), entries)


def carved(seen: Lists, num_items: int, rng: np.random.Generator) -> Carved | None:
    """The fit's own hold-out, or None if there are too few pairs for one."""
    eligible = _eligible(seen, num_items)
    wanted = min(RANKED_PAIRS, RANKED_PER_TRAINED * len(seen.items)) / num_items
    users = eligible[_sample(len(eligible), wanted, MOST_OWN_USERS, rng)]
    # The fewer the users, the more each one can spare, up to a fifth.
    share = min(0.2, SHARE * len(seen.items) / max(1, seen.counts[users].sum()))
    return _carve(seen, users, float(share), rng)


def carved_for_search(seen: Lists, num_items: int, rng: np.random.Generator) -> Carved | None:
    """The hold-out on which a run of the first release was finding its number of epochs."""
    eligible = _eligible(seen, num_items)
    users = eligible[_sample(len(eligible), RANKED_PAIRS / num_items, MOST_USERS, rng)]
    return _carve(seen, users, SEARCH_SHARE, rng)
