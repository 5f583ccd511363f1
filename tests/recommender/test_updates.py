"""Many small calls to `partial_fit`, as a shop makes them."""

import numpy as np
import pandas as pd
import pytest
import torch

from ncf_fast import Interactions, Recommender, evaluate, split
from ncf_fast.data import planted_interactions
from ncf_fast.ops import allocation

OPTIONS = [{}, {"model": "mf", "l2": 0.05}, {"model": "mf", "cosine": False}]


def pairs(frame):
    return Interactions(frame["user"], frame["item"], weights=frame.get("weight"))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_small_updates_do_not_harm_those_who_are_not_in_them(options):
    halves = split(planted_interactions(600, 500, 30), method="random", random_state=0)
    train, test = (half.to_frame() for half in halves)
    late = np.random.default_rng(0).permutation(train["user"].unique())[:180]
    model = Recommender(**options, random_state=0).fit(pairs(train[~train["user"].isin(late)]))
    earlier = pairs(test[~test["user"].isin(late)])
    before = evaluate(model, earlier)["ndcg@10"]
    for users in np.array_split(late, 30):
        model.partial_fit(pairs(train[train["user"].isin(users)]))
    assert evaluate(model, earlier)["ndcg@10"] > 0.98 * before  # 420 users are a small sample
    refit = Recommender(**options, random_state=0).fit(pairs(train))
    assert evaluate(model, pairs(test))["ndcg@10"] > 0.95 * evaluate(refit, pairs(test))["ndcg@10"]


def test_an_update_copies_each_table_once(monkeypatch):
    model = Recommender("mf", factors=4, optimizer="sgd", epochs=0).fit(
        planted_interactions(60, 50, 5)
    )
    tables = [table.shape for table in model.module_.parameters()]
    shapes = []

    def counted(shape, *arguments, zeros=allocation.zeros):
        table = zeros(shape, *arguments)
        shapes.extend([] if table.is_meta else [torch.Size(shape)])
        return table

    monkeypatch.setattr(allocation, "zeros", counted)
    model.partial_fit(Interactions(model.user_ids_[:1], model.item_ids_[:1]))
    assert shapes == tables


def test_thirty_updates_on_ml_100k_keep_up_with_a_refit(data_dir):
    """A random fifth is held out. Of the rest, the last 30% by time arrives in thirty calls."""
    data = Interactions.read(data_dir / "ml-100k" / "u.data")
    train, test = (half.to_frame() for half in split(data, method="random", random_state=0))
    train = train.sort_values("timestamp", kind="stable")
    cut = int(0.7 * len(train))
    model = Recommender(random_state=0).fit(pairs(train[:cut]))
    earlier = pairs(test[test["user"].isin(model.user_ids_)])
    before = model.score(earlier)
    for rows in np.array_split(np.arange(cut, len(train)), 30):
        model.partial_fit(pairs(train.iloc[rows]))
    after, everyone = model.score(earlier), model.score(pairs(test))
    refit = Recommender(random_state=0).fit(pairs(train)).score(pairs(test))
    print(f"earlier users {before:.3f} to {after:.3f}; everyone {everyone:.3f}; refit {refit:.3f}")
    assert after >= before
    assert everyone > 0.95 * refit


def test_updates_keep_what_the_weights_taught():
    """Each user buys in one group of items, and only views as many of another."""
    rng, rows = np.random.default_rng(0), []
    for user in range(400):
        for group, weight in zip(rng.choice(12, 2, replace=False), (20.0, 1.0), strict=True):
            rows += [
                (user, 25 * group + item, weight) for item in rng.choice(25, 11, replace=False)
            ]
    log = pd.DataFrame(rows, columns=["user", "item", "weight"])
    is_held, is_late = np.arange(len(log)) % 22 < 3, log.user >= 300
    model = Recommender(random_state=0).fit(pairs(log[~is_held & ~is_late]))

    def recall(users):
        """A list of 17 has room for just the rest of the group that its user buys in."""
        return evaluate(model, pairs(log[is_held & users]), k=17)["recall@17"]

    assert recall(~is_late) > 0.95
    for _, day in log[~is_held & is_late].groupby(log.user // 10):
        model.partial_fit(pairs(day))
    assert min(recall(~is_late), recall(is_late)) > 0.95


@pytest.mark.parametrize("options", [*OPTIONS, {"factors": 8}], ids=str)
def test_new_items_enter_about_as_many_lists_as_after_a_refit(options):
    log = planted_interactions(800, 400, 24).to_frame()
    new = np.random.default_rng(0).choice(log.item.unique(), 20, replace=False)
    is_new = log.item.isin(new)
    updated = Recommender(**options, random_state=0).fit(pairs(log[~is_new]))
    updated.partial_fit(pairs(log[is_new]))
    refit = Recommender(**options, random_state=0).fit(pairs(log))
    places = [model.recommend_many().item.isin(new).sum() for model in (updated, refit)]
    assert places[1] / 2 < places[0] < 2 * places[1]


def test_an_empty_day_and_events_that_the_model_has_change_nothing(tmp_path):
    log = planted_interactions(100, 80, 10).to_frame().sample(frac=1, random_state=0)
    log["timestamp"] = pd.date_range("2024", periods=len(log), freq="h")
    model = Recommender(epochs=2).fit(log[:900]).partial_fit(log[900:])
    before, history = model.recommend_many(), list(model.history_)
    log[:0].to_csv(tmp_path / "empty.csv", index=False)
    for day in (log[:0], tmp_path / "empty.csv", log[900:], log):
        assert model.partial_fit(day).recommend_many().equals(before)
    assert model.history_ == history
    again = log[:1].assign(timestamp=log.timestamp.max())
    model.partial_fit(pd.concat([log, again]))
    assert model.history(again.user.item())[-1] == again.item.item()
    with pytest.raises(ValueError, match="no interactions"):
        Recommender().partial_fit(log[:0])


def test_a_model_that_its_pairs_have_outgrown_is_fitted_anew_with_its_rows_in_place(halves):
    log = halves[0].to_frame()[::-1]
    first, second, third = log[:2000], log[2000:2600], log[2600:]
    model = Recommender(random_state=0).fit(pairs(first)).partial_fit(pairs(second))
    users, factors = model.user_ids_, model.settings_["factors"]
    assert model.history_[-1]["phase"] == "partial"
    model.partial_fit(pairs(third[:500]))
    assert model.history_[-1]["phase"] == "final"
    assert model.user_ids_[: len(users)].tolist() == users.tolist()
    assert model.settings_["factors"] == factors
    refit = Recommender(random_state=0, factors=factors).fit(pairs(log[:3100]))
    assert model.score(halves[1]) > 0.9 * refit.score(halves[1])


@pytest.fixture(scope="module")
def craze():
    """Steady tastes, until everybody takes to five items that few had. Then the day after."""
    log = planted_interactions(800, 300, 12).to_frame().sample(frac=1, random_state=0)
    rng, items = np.random.default_rng(0), log.item.value_counts().index[100:105]
    days = [pd.DataFrame({"user": log.user.unique(), "item": rng.choice(items, 800)}) for _ in "ab"]
    log = pd.concat([log, days[0][:100], days[1]], ignore_index=True)
    return log.assign(timestamp=log.index)[:-800], log.assign(timestamp=log.index)[-800:]


def test_an_update_chooses_the_weights_again_by_the_pairs_that_it_has_yet_to_learn(craze):
    before, day = craze
    model = Recommender(random_state=0, trend=0, item_to_item=0).fit(before)
    model.set_params(trend=None).partial_fit(day[:300])
    assert model.settings_["trend"] == 0  # too few users to judge by
    model = Recommender(random_state=0, trend=0, item_to_item=0).fit(before)
    boost = model.settings_["popularity_boost"]
    model.set_params(trend=None, popularity_boost=boost).partial_fit(day)
    assert model.history_[-1]["phase"] == "partial"
    assert model.settings_["trend"] > 0
    assert (model.settings_["item_to_item"], model.settings_["popularity_boost"]) == (0, boost)
    unsmoothed = Recommender(random_state=0, smoothing=0).fit(before).partial_fit(day)
    assert unsmoothed.settings_["popularity_boost"] == 0


def test_an_update_undoes_the_smoothing_with_the_ridge_and_the_weights_that_made_it(halves):
    log = halves[0].to_frame()
    log["weight"] = 1.0 + log.index % 7

    def updated(ridge):
        model = Recommender(random_state=0, smoothing=1.0, smoothing_ridge=ridge, epochs=1)
        served = model.fit(pairs(log)).user_vectors()
        model.set_params(smoothing_ridge=1.0).partial_fit(pairs(log[:50]))
        return served, model.user_vectors()

    (first, first_after), (second, second_after) = updated(0.1), updated(3.0)
    assert not np.allclose(first, second, atol=0.01)
    np.testing.assert_allclose(first_after, second_after, atol=1e-3)
