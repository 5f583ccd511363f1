"""Who is held out, and how a model is judged on them."""

import numpy as np
import pandas as pd
import pytest
import torch

from ncf_fast import Interactions, Recommender
from ncf_fast.data.lists import Lists
from ncf_fast.fitted.metrics import per_user
from ncf_fast.fitted.terms import ITEM_BITS, ITEM_MASK
from ncf_fast.training import selection, validation
from ncf_fast.training.device_lists import on_device
from ncf_fast.training.validation import Scores, Shortlist


@pytest.mark.parametrize(
    ("users", "per_user", "sampled"), [(1800, 50, 1800), (20_000, 40, 2000), (50_000, 2, 2000)]
)
def test_a_million_items_are_judged_on_two_thousand_users(users, per_user, sampled):
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(users), per_user)
    lists = Lists.of(rows, rng.integers(10**6, size=len(rows)), users)
    pairs = on_device(lists, "cpu")
    own, entries, *_ = validation.carved(pairs, 10**6, validation.FEWEST_USERS, rng)
    assert len(own.users) == len(own.totals) == sampled
    assert len(entries) == own.totals.sum() < 0.031 * len(rows)
    held = np.stack([own.relevant >> ITEM_BITS, own.relevant & ITEM_MASK])
    assert lists.find(*held).tolist() == entries.tolist()
    np.testing.assert_equal([part.numpy() for part in own.seen], lists.without(entries.numpy()))


def test_a_shortlist_is_judged_as_if_sorted_with_ties_against_the_hits():
    rng = np.random.default_rng(0)
    scores, hits = rng.integers(12, size=(200, 50)) / 2, rng.random((200, 50)) < 0.1
    totals = hits.sum(1) + 1
    found = Shortlist(None, None, None, torch.tensor(hits), totals).judge(torch.tensor(scores))
    ordered = np.take_along_axis(hits, np.lexsort((hits, -scores)), 1)
    expected = per_user(ordered[:, : validation.K], totals, validation.K)
    merit = (ordered[:, :40] * np.exp(-np.arange(40) / 12)).sum(1) / totals
    np.testing.assert_allclose(found, [expected["ndcg"], expected["recall"], merit])


@pytest.mark.parametrize(
    ("first_look", "everyone", "tried", "kept"),
    [(-1, 1, [(0, 4), (1, 1)], 1), (1, -1, [(0, 4), (1, 1), (0, 1)], 1), (1, 1, None, 0)],
)
def test_all_users_judge_unsmoothed_rows_that_lead_at_a_first_look(
    halves, monkeypatch, first_look, everyone, tried, kept
):
    calls = []

    def scripted(self, smoother, smoothing, boost, step=1):
        calls.append((smoothing, step))
        smoother.apply(smoothing, 0.0)
        merit = 0 if smoothing else first_look if step > 1 else everyone
        values = np.full(len(self.validation.users[::step]), float(merit))
        return selection.Candidate(smoothing, 0.0, Scores(values, values, values))

    monkeypatch.setattr(selection.Trials, "_try", scripted)
    monkeypatch.setattr(selection, "affordable_users", lambda *_: 0)
    monkeypatch.setattr(selection, "FEWEST_IN_A_FIRST_LOOK", 75)
    model = Recommender("mf", epochs=1).fit(halves[0], validation=halves[1])
    assert bool(model.settings_["smoothing"]) == kept
    assert tried is None or [(bool(smoothing), step) for smoothing, step in calls] == tried


def test_a_validation_set_that_cannot_judge_is_refused(halves):
    train, test = (half.to_frame() for half in halves)
    useless = {
        "also in the training data": train[:500],
        "503 pairs, only 3 are new": pd.concat([train[:500], test[:3]]),
        "100 pairs, only 0 are new": test[:100].assign(item=[f"new-{n}" for n in range(100)]),
    }
    for complaint, pairs in useless.items():
        with pytest.raises(ValueError, match=complaint):
            Recommender().fit(halves[0], validation=pairs, callback=pytest.fail)
    with_repeats = Interactions.from_frame(pd.concat([train, test]))
    model = Recommender(epochs=1).fit(halves[0], validation=with_repeats)
    assert model.history_[0]["validation_ndcg@20"] > 0
