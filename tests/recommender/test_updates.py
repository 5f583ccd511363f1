"""Many small calls to `partial_fit`, as a shop makes them."""

import numpy as np
import pytest
import torch

from ncf_fast import Interactions, Recommender, evaluate, split
from ncf_fast.data import planted_interactions
from ncf_fast.ops import allocation


def pairs(frame):
    return Interactions(frame["user"], frame["item"])


@pytest.mark.parametrize("options", [{}, {"model": "mf", "l2": 0.05}], ids=str)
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
    assert evaluate(model, pairs(test))["ndcg@10"] > 0.92 * evaluate(refit, pairs(test))["ndcg@10"]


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
    assert everyone > 0.92 * refit
