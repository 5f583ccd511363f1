import logging
import math
import tracemalloc

import numpy as np
import pytest
import torch

from ncf_fast import Interactions, Recommender, evaluate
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
