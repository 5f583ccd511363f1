"""The held-out pairs that decide when to stop, on a sample of users whose cost is bounded."""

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
MOST_USERS, FEWEST_USERS = 10_000, 100
RANKED_PAIRS = 2e8
FEWEST_PAIRS = 50  # with fewer, the metric is noise


def _sample(count: int, num_items: int, rng: np.random.Generator) -> np.ndarray:
    wanted = int(np.clip(RANKED_PAIRS / num_items, FEWEST_USERS, MOST_USERS))
    return np.sort(rng.choice(count, min(count, wanted), replace=False))


def given(validation: Interactions, fitted: Fitted, rng: np.random.Generator) -> HeldOut:
    held = held_out(validation, fitted.user_ids, fitted.item_ids, fitted.seen)
    return held.subset(_sample(len(held.users), len(fitted.item_ids), rng))


def carved(
    seen: Lists, num_items: int, rng: np.random.Generator
) -> tuple[HeldOut, np.ndarray] | None:
    """Pairs held out of `seen`, and their entries in it. None if there are too few."""
    eligible = np.flatnonzero((seen.counts > 1) & (seen.counts < num_items))
    users = eligible[_sample(len(eligible), num_items, rng)]
    theirs = seen.of_users(users)
    if len(theirs.items) < FEWEST_PAIRS / SHARE:
        return None
    held = np.flatnonzero(hold_out(theirs.users, SHARE, rng))
    owners = theirs.users[held]
    entries = held + (seen.offsets[users] - theirs.offsets[:-1])[owners]
    relevant = Lists.of_sorted(owners, theirs.items[held], len(users))
    return HeldOut(users, relevant, relevant.counts).subset(
        np.flatnonzero(relevant.counts)
    ), entries


def measure(fitted: Fitted, seen: Lists, held: HeldOut) -> dict[str, float]:
    metrics = full_ranking(fitted.scorer(), held.users, seen, held.relevant, held.totals, [K])
    return {f"validation_{name}": metrics[name] for name in (METRIC, f"recall@{K}")}
