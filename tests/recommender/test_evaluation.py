import logging
import math
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from ncf_fast import Interactions, Recommender, compare, evaluate
from ncf_fast.data.lists import Lists
from ncf_fast.fitted import evaluation
from ncf_fast.fitted.evaluation import draw_negatives


def scoring(item_scores, seen=None):
    """Users 0 and 1 give item i the score item_scores[i]. User 9 makes every item known."""
    count = len(item_scores)
    pairs = [(0, count), (1, count), *(seen or []), *((9, item) for item in range(count))]
    model = Recommender("mf", factors=1, epochs=0).fit(Interactions(*zip(*pairs, strict=True)))
    model.module_.user_embedding.weight.data.fill_(1)
    model.module_.item_embedding.weight.data[:count, 0] = torch.tensor(item_scores)
    return model


def test_metrics_equal_trec_evals(trained, halves):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    ours, test = evaluate(trained, halves[1], k=[1, 5, 20]), halves[1].to_frame()
    relevant = {user: dict.fromkeys(rows["item"], 1) for user, rows in test.groupby("user")}
    names = {
        "hr": "success_{}",
        "recall": "recall_{}",
        "precision": "P_{}",
        "ndcg": "ndcg_cut_{}",
        "map": "map_cut_{}",
        "mrr": "recip_rank",
    }
    for k in (1, 5, 20):
        lists = trained.recommend_many(k=k)
        run = {
            user: dict(zip(rows["item"], -1.0 * rows["rank"], strict=True))
            for user, rows in lists.groupby("user")
        }
        theirs = pytrec_eval.RelevanceEvaluator(
            relevant, {name.format(k) for name in names.values()}
        ).evaluate(run)
        for name, trec_name in names.items():
            expected = np.mean([values[trec_name.format(k)] for values in theirs.values()])
            assert ours[f"{name}@{k}"] == pytest.approx(expected)
        assert ours[f"coverage@{k}"] == lists["item"].nunique() / len(trained.item_ids_)


@pytest.mark.parametrize("seed", range(20))
def test_ties_count_against_the_relevant_items(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(3, size=12).astype(float)
    relevant = rng.permutation(12)[: rng.integers(1, 9)]
    order = sorted(range(12), key=lambda item: (-scores[item], item in relevant))
    metrics = evaluate(scoring(scores), Interactions([0] * len(relevant), relevant), k=[2, 5])
    for k in (2, 5):
        hits = np.isin(order[:k], relevant)
        assert metrics[f"precision@{k}"] == pytest.approx(hits.mean())
        assert metrics[f"mrr@{k}"] == pytest.approx(max(hits / np.arange(1, k + 1)))


def test_equal_scores_never_favour_the_positive_and_lists_take_the_lower_index():
    model, test = scoring([1.0] * 30), Interactions([0], [0])
    assert (
        evaluate(model, test)["hr@10"] == evaluate(model, test, negatives=20)["sampled_hr@10"] == 0
    )
    assert model.recommend(0, k=3)[0].tolist() == [0, 1, 2]


def test_large_logits_rank_apart_and_nan_is_an_error():
    assert evaluate(scoring([20.0, 30.0]), Interactions([0], [1]), k=1)["hr@1"] == 1
    broken = scoring([1.0, math.nan, *[2.0] * 20])
    for options in ({}, {"negatives": 99}):
        with pytest.raises(ValueError, match="NaN"):
            evaluate(broken, Interactions([0], [0]), **options)
    with pytest.raises(ValueError, match="NaN"):
        broken.recommend(0)


def test_a_list_of_negatives_counts_each_once_and_never_the_test_item():
    negatives = Interactions([0] * 4, [7, 3, 3, 5])
    model = scoring([0, 0, 0, 2.0, 0, 1.0, 0, 3.0])
    assert evaluate(model, Interactions([0], [7]), negatives=negatives) == {
        "sampled_hr@10": 1,
        "sampled_ndcg@10": 1,
    }
    assert evaluate(model, Interactions([0], [5]), negatives=negatives)["sampled_ndcg@10"] == 0.5


def test_seen_items_are_left_out_of_both_kinds_of_ranking():
    model, test = scoring([9.0, 8.0, 1.0, 0.0], seen=[(0, 0), (0, 1)]), Interactions([0, 1], [2, 2])
    assert evaluate(model, test, k=1)["hr@1"] == 0.5
    # There are fewer unseen items than negatives asked for, so each user gets all of theirs.
    assert evaluate(model, test, negatives=99)["sampled_ndcg@10"] == pytest.approx((1 + 0.5) / 2)


def test_unknown_items_are_misses_and_unknown_users_are_skipped_aloud(caplog):
    model, test = scoring([2.0, 1.0]), Interactions([0, 0, 5], [0, 77, 0])
    with caplog.at_level(logging.WARNING):
        assert evaluate(model, test)["recall@10"] == 0.5
    assert "skipped 1 held-out user" in caplog.text
    assert "1 held-out pair with an item" in caplog.text
    assert evaluate(model, test, negatives=1)["sampled_hr@10"] == 0.5
    with pytest.raises(ValueError, match="none of the held-out users"):
        evaluate(model, Interactions([5], [0]))


def test_the_baseline_ranks_by_number_of_users():
    model = scoring([3.0, 2.0, 1.0], seen=[(1, 2)])
    metrics = evaluate(model, Interactions([0], [2]), k=1, baseline=True)
    assert (metrics["hr@1"], metrics["popularity_hr@1"]) == (0, 1)


def test_sampled_negatives_follow_the_seed(trained, halves):
    first, again, other = (
        evaluate(trained, halves[1], negatives=20, random_state=s) for s in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("count", [1, 3, 12, 50])
def test_drawn_negatives_are_distinct_unseen_and_equally_likely(count):
    users, seen = 4000, np.array([0, 1, 7, 19], np.int32)
    taken = Lists(4 * np.arange(users + 1), np.tile(seen, users))
    drawn = draw_negatives(taken, 20, count, np.random.default_rng(0))
    assert drawn.fits(users, 20)
    assert (drawn.counts == min(count, 16)).all()
    shares = np.bincount(drawn.items, minlength=20) / users
    assert not shares[seen].any()
    assert np.delete(shares, seen) == pytest.approx(min(count, 16) / 16, abs=0.025)


def test_sampling_every_item_is_full_ranking_in_blocks_of_any_size(monkeypatch):
    model = scoring([-2.0, -1.0, -0.0, 0.0, 1.0, -3.0], seen=[(0, 4)])
    test = Interactions([0, 1], [1, 2])
    expected = evaluate(model, test)["ndcg@10"]
    assert expected == pytest.approx(0.5)
    for block in (1, 100):
        monkeypatch.setattr(evaluation, "BLOCK_NEGATIVES", block)
        assert evaluate(model, test, negatives=99)["sampled_ndcg@10"] == pytest.approx(expected)


def test_many_negatives_are_never_all_held_at_once():
    users = np.arange(600)
    data = Interactions(np.repeat(users, 40), np.arange(24_000))
    model = Recommender("mf", factors=4, epochs=0).fit(data)
    test = Interactions(users, (40 * users + 40) % 24_000)
    evaluate(model, test, negatives=1)  # so that compiling is not counted
    tracemalloc.start()
    evaluate(model, test, negatives=5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 600 * 5000


def test_repeats_count_when_seen_items_stay_in(caplog):
    model, test = scoring([9.0, 8.0, 1.0], seen=[(0, 0)]), Interactions([0], [0])
    with caplog.at_level(logging.WARNING):
        assert evaluate(model, test, k=1, exclude_seen=False)["hr@1"] == 1
        assert not caplog.text
        assert evaluate(model, Interactions([0, 0], [0, 1]), k=2)["recall@2"] == 1
    assert "skipped 1 held-out pair also in the training data" in caplog.text
    with pytest.raises(ValueError, match="exclude_seen=False"):
        evaluate(model, test, k=1)
    sampled = evaluate(model, Interactions([0], [1]), k=1, negatives=9, exclude_seen=False)
    assert sampled["sampled_hr@1"] == 0


def test_ranking_among_given_items_counts_only_their_pairs():
    model, test = scoring([9.0, 8.0, 2.0, 1.0]), Interactions([0, 0, 0, 1], [0, 2, 77, 1])
    metrics = evaluate(model, test, k=1, items=[3, 2, 2])
    assert (metrics["recall@1"], metrics["coverage@1"]) == (1, 0.5)
    with pytest.raises(ValueError, match="one of the given items"):
        evaluate(model, test, items=[3])
    with pytest.raises(ValueError, match="only one"):
        evaluate(model, test, items=[2], negatives=5)


def test_a_module_is_not_taken_for_a_recommender(trained, halves):
    with pytest.raises(TypeError, match="fitted Recommender, not NCF"):
        evaluate(trained.module_, halves[1])


def lists_of(items_by_user):
    rows = [
        (user, item, rank)
        for user, items in items_by_user.items()
        for rank, item in enumerate(items, 1)
    ]
    return pd.DataFrame(rows, columns=["user", "item", "rank"])


def test_a_stock_list_may_name_items_that_training_never_saw(caplog):
    model, test = scoring([9.0, 8.0, 2.0, 1.0]), Interactions([0, 0, 0], [0, 2, 77])
    assert evaluate(model, test, items=[2, 3, "new"]) == evaluate(model, test, items=[2, 3])
    assert "cannot rank 1 item" in caplog.text
    assert evaluate(model, test, k=1, items=[2, 3, 77])["recall@1"] == 0.5
    with pytest.raises(ValueError, match="training saw none of the given items"):
        evaluate(model, test, items=[77])


@pytest.mark.parametrize("known", [0, 40])
@pytest.mark.parametrize("stocked", [False, True])
def test_unknown_users_are_measured_on_the_popular_items_they_get(trained, halves, known, stocked):
    pairs = halves[1].to_frame()
    is_known = pairs.user.isin(pairs.user.unique()[:known])
    test = Interactions(pairs.user.where(is_known, "guest " + pairs.user), pairs.item)
    items = trained.item_ids_[::2] if stocked else trained.item_ids_
    lists = trained.recommend_many(test.user_ids.values, k=5, unknown="popular", items=items)
    options = {"k": [2, 5], "items": items if stocked else None}
    metrics = evaluate(trained, test, unknown="popular", baseline=True, **options)
    expected = evaluate(lists, test, **options)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert expected["recall@5"] > 0
    if not known:
        assert metrics["coverage@5"] == 5 / len(items)
        assert metrics["recent_popularity_ndcg@5"] == metrics["ndcg@5"]


def test_a_models_lists_measure_as_the_model_does_in_any_order_and_table(trained, halves):
    expected = evaluate(trained, halves[1], k=[3, 10])
    del expected["coverage@3"], expected["coverage@10"]
    lists = trained.recommend_many(k=20).sample(frac=1, random_state=0)
    for table in (lists, pa.table(lists), lists.assign(rank=lists["rank"] - 1.0)):
        assert evaluate(table, halves[1], k=[3, 10]) == pytest.approx(expected)


def test_lists_may_be_short_absent_or_out_of_stock(caplog):
    lists = lists_of({"1": ["8", "5", "6"], "2": ["8"], "7": ["5"]})
    test = Interactions([1, 1, 2, 3], [5, 9, 5, 5])
    metrics = evaluate(lists, test, k=4)
    assert (metrics["recall@4"], metrics["precision@4"], metrics["mrr@4"]) == (1 / 4, 1 / 8, 1 / 4)
    assert metrics["ndcg@4"] == pytest.approx(1 / (1 + math.log2(3)) / 2)
    assert "skipped 1 held-out user with no list" in caplog.text
    assert evaluate(lists, test, k=1, items=[5, 6])["recall@1"] == 0.5
    assert evaluate(lists_of({1: [8]}), test)["ndcg@10"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item": [5, 5, 5]}, "user 1 has an item twice"),
        ({"rank": [1, 1, 1]}, "user 1 must be ranked 1, 2, 3"),
        ({"rank": [1, 2, 2]}, "user 2 must be ranked 1, 2, 3"),
        ({"rank": [0.9, 0.4, 0.7]}, "must be ranked 1, 2, 3"),
        ({"rank": [1, None, 1]}, "rank is missing in row 2"),
        ({"rank": ["1", "top", "1"]}, "ranks must be plain numbers"),
        ({"user": [1, 1, None]}, "user is missing in row 3"),
        ({"user": ["u1", "u1", "u2"]}, "no user of the lists .* like 'u1', and not 1"),
        ({"item": ["i5", "i6", "i5"]}, "no item of the lists .* like 'i5', and not 5"),
        ({"item": [[5], [6], [5]]}, "item ids must be numbers or text"),
    ],
)
def test_bad_lists_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        evaluate(lists_of({1: [5, 6], 2: [5]}).assign(**change), Interactions([1, 2], [5, 6]))


def test_what_cannot_be_measured_is_refused():
    lists, test = lists_of({0: [1]}), Interactions([0], [1])
    for side, options, message in (
        (lists.drop(columns="rank"), {}, "need the columns 'user', 'item', 'rank'"),
        (lists[:0], {}, "no rows"),
        (lists, {"baseline": True}, "need a model"),
        (lists, {"unknown": "raise"}, "unknown"),
        (scoring([1.0, 2.0]), {"unknown": "popular", "negatives": 5}, "takes no negatives"),
    ):
        with pytest.raises(ValueError, match=message):
            evaluate(side, test, **options)
    with pytest.raises(ValueError, match="two held-out users"):
        compare(lists, lists, test)


def test_a_comparison_is_paired_over_the_users_whom_the_old_side_serves(caplog):
    test = Interactions([1, 2, 3, 4, 5], [7] * 5)
    new = lists_of({1: [7], 2: [8, 7], 3: [7], 5: [7]})
    old = lists_of({1: [7], 2: [7], 3: [8, 7], 4: [7]})
    changes = compare(new, old, test, k=2)
    assert list(changes) == ["new", "old", "difference", "standard_error"]
    error = np.std([0, -0.5, 0.5, -1], ddof=1) / 2
    assert changes.loc["mrr@2"].tolist() == pytest.approx([2.5 / 4, 3.5 / 4, -1 / 4, error])
    assert "1 held-out user served only by the old side" in caplog.text
    assert "skipped 1 held-out user served only by the new side" in caplog.text


def test_a_model_does_not_differ_from_its_own_lists(trained, halves):
    changes = compare(trained, trained.recommend_many(), halves[1])
    assert changes.new["ndcg@10"] == pytest.approx(evaluate(trained, halves[1])["ndcg@10"])
    assert changes[["difference", "standard_error"]].to_numpy() == pytest.approx(0)


def test_neither_side_is_judged_on_a_pair_that_the_other_was_trained_on():
    new, old = scoring([3.0, 2.0, 1.0], seen=[(0, 2)]), scoring([3.0, 2.0, 1.0])
    test = Interactions([0, 0, 1], [0, 2, 0])
    assert compare(new, old, test, k=1).loc["recall@1"].tolist() == [1, 1, 0, 0]
    repeats = compare(new, old, test, k=1, exclude_seen=False)
    assert repeats.loc["recall@1"].tolist() == [0.75, 0.75, 0, 0]
