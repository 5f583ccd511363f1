"""The held-out pairs that decide when to stop, on a sample of users whose cost is bounded."""

from typing import NamedTuple

import numpy as np

from ..data import Interactions
from ..data.lists import Lists
from ..data.split import hold_out
from ..fitted.evaluation import HeldOut, held_out
from ..fitted.metrics import full_ranking
from ..fitted.record import Fitted

K = 20
METRIC = f"ndcg@{K}"
SHARE = 0.15  # of a sampled user's pairs
MOST_USERS = 10_000
FEWEST_USERS = 100
RANKED_PAIRS = 2e8  # sampled users times items, within those two bounds
FEWEST_PAIRS = 50  # with fewer, the metric is noise


class Validation(NamedTuple):
    held: HeldOut
    seen: Lists  # the pairs that training has, which a ranking leaves out

    def measure(self, fitted: Fitted) -> dict[str, float]:
        held = self.held
        scorer = fitted.scorer()
        metrics = full_ranking(scorer, held.users, self.seen, held.relevant, held.totals, [K])
        return {f"validation_{name}": metrics[name] for name in (METRIC, f"recall@{K}")}


def _sampled_users(count: int, num_items: int, rng: np.random.Generator) -> np.ndarray:
    wanted = int(np.clip(RANKED_PAIRS / num_items, FEWEST_USERS, MOST_USERS))
    return np.sort(rng.choice(count, min(count, wanted), replace=False))


def given(
    validation: Interactions, data: Interactions, seen: Lists, rng: np.random.Generator
) -> Validation:
    """The user's own validation set, for a model that trains on `data`, whose lists are `seen`."""
    held = held_out(validation, data.user_ids, data.item_ids, seen)
    return Validation(held.subset(_sampled_users(len(held.users), data.num_items, rng)), seen)


def carved(
    seen: Lists, num_items: int, rng: np.random.Generator
) -> tuple[Validation, np.ndarray] | None:
    """A validation set cut out of `seen`, and its entries in it. None if there are too few."""
    eligible = np.flatnonzero((seen.counts > 1) & (seen.counts < num_items))
    users = eligible[_sampled_users(len(eligible), num_items, rng)]
    theirs = seen.of_users(users)
    if len(theirs.items) < FEWEST_PAIRS / SHARE:
        return None
    chosen = np.flatnonzero(hold_out(theirs.users, SHARE, rng))
    owners = theirs.users[chosen]
    relevant = Lists.of_sorted(owners, theirs.items[chosen], len(users))
    held = HeldOut(users, relevant, relevant.counts).subset(np.flatnonzero(relevant.counts))
    entries = chosen + (seen.offsets[users] - theirs.offsets[:-1])[owners]
    return Validation(held, seen.without(entries)), entries
