"""The protocols by time leak nothing, and their rivals are the models that they are named for."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from ncf_fast import Interactions
from ncf_fast_benchmarks import corpora, rivals, sasrec, timed_rivals
from ncf_fast_benchmarks.cli import main
from ncf_fast_benchmarks.timed_rivals import TIMED_RIVALS, WINDOW_RIVALS


@pytest.fixture
def ratings(tmp_path):
    """A thousand pairs at the times 0 to 999, in no order, where ml-latest-small would be."""
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.permutation(40 * 60)[:1000], 60)
    frame = pd.DataFrame({"userId": users, "movieId": items, "timestamp": rng.permutation(1000)})
    (tmp_path / "ml-latest-small").mkdir()
    frame.to_csv(tmp_path / "ml-latest-small" / "ratings.csv", index=False)
    return tmp_path


def test_each_window_follows_all_that_it_is_trained_and_tuned_on(ratings):
    corpus = corpora.load("ml-latest-small-windows", ratings)
    for start, (train, test) in zip((600, 700, 800, 900), corpus.folds(), strict=True):
        assert sorted(train.timestamps) == list(range(start))
        assert sorted(test.timestamps) == list(range(start, start + 100))
        assert sorted(corpus.cut(train)[1].timestamps) == list(range(start - 100, start))


def test_the_last_new_item_is_tested_and_the_one_before_is_tuned_on(tmp_path):
    (tmp_path / "yelp").mkdir()
    pd.Series(["1 9 5 7 6 5", "2 5 6 9 8"]).to_csv(
        tmp_path / "yelp" / "sequences.txt.gz", index=False, header=False
    )
    corpus = corpora.load("yelp-last", tmp_path)
    assert corpus.test.to_frame()["item"].tolist() == [5, 6, 8]  # 5 is a repeat, which is skipped
    assert corpus.cut(corpus.train)[1].to_frame()["item"].tolist() == [7, 9]


def test_recent_popularity_halves_a_count_with_each_half_life():
    data = Interactions([0, 1, 2], [0, 0, 1], timestamps=[10, 20, 30])
    scores = TIMED_RIVALS["recent-popularity"].scores(data, 0, half_life=0.5)
    assert scores(np.arange(2)).tolist() == [[0.25 + 0.5, 1]] * 2


@pytest.mark.parametrize("shape", [(30, 50), (50, 30)])
def test_decayed_ease_weighs_each_item_by_the_number_after_it(shape):
    rng = np.random.default_rng(0)
    sequences = np.stack([rng.permutation(shape[1])[:12] for _ in range(shape[0])])
    data = Interactions(np.repeat(np.arange(shape[0]), 12), sequences.ravel(), ordered=True)
    histories = np.zeros(shape)
    np.put_along_axis(histories, sequences, 0.7 ** np.arange(12)[::-1], 1)
    matrix = np.sign(histories)
    inverse = np.linalg.inv(matrix.T @ matrix + 3 * np.eye(shape[1]))
    expected = histories @ (np.eye(shape[1]) - inverse / inverse.diagonal())
    scores = TIMED_RIVALS["decayed-ease"].scores(data, 0, regularization=3, decay=0.7)
    np.testing.assert_allclose(
        scores(np.arange(shape[0]))[matrix == 0], expected[matrix == 0], atol=1e-4
    )


def test_a_sasrec_query_sees_no_later_item_and_no_other_sequence():
    model = sasrec.SASRec(10, dropout=0.5).eval()
    queries = model([torch.tensor([1, 2, 3]), torch.tensor([4, 5, 6, 7, 8])])
    changed = model([torch.tensor([1, 2, 9])])
    torch.testing.assert_close(changed[:2], queries[:2])
    assert not torch.allclose(changed[2], queries[2], atol=0.01)


def test_every_item_of_a_long_history_but_the_first_is_a_target_once():
    pieces = sasrec.pieces_of([torch.arange(120), torch.arange(1)])
    assert sorted(torch.cat([piece[1:] for piece in pieces]).tolist()) == list(range(1, 120))
    assert max(map(len, pieces)) == sasrec.MAX_LENGTH + 1


def test_the_softmax_has_autograds_gradients():
    torch.manual_seed(0)
    leaves = torch.randn(300, 8, requires_grad=True), torch.randn(20, 8, requires_grad=True)
    targets = torch.randint(20, (300,))
    timed_rivals.softmax_backward(*leaves, targets)
    loss = torch.nn.functional.cross_entropy(leaves[0] @ leaves[1].T, targets)
    torch.testing.assert_close([leaf.grad for leaf in leaves], torch.autograd.grad(loss, leaves))


def test_sasrec_learns_which_item_follows_which():
    users = np.arange(600)
    walks = (users[:, None] - np.arange(6)) % 30
    train = Interactions(np.repeat(users, 5), walks[:, :5].ravel(), ordered=True)
    scores = TIMED_RIVALS["sasrec"].scores(train, 0, dropout=0.2, learning_rate=0.01, epochs=4)
    assert rivals.metrics_of(scores, train, Interactions(users, walks[:, 5]), 1)["hr@1"] > 0.9


def test_a_sweep_keeps_its_best_value_and_stops_when_patience_ends(monkeypatch):
    curves, tried = {1: [1, 3, 2, 2, 9], 2: [2, 1, 1, 9, 9]}, []

    def fit(data, seed, size):
        return lambda step: tried.append((size, step)) or curves[size][step]

    monkeypatch.setattr(rivals, "metrics_of", lambda score, *_: {"ndcg": score})
    rival = rivals.Rival(fit, "", {"size": (1, 2)}, sweep=("step", range(5)), patience=2)
    assert rivals.tuned(rival, None, None, "ndcg", 10) == {"size": 1, "step": 1}
    assert tried == [(2, 0), (2, 1), (2, 2), (1, 0), (1, 1), (1, 2), (1, 3)]


def test_rivals_measured_once_serve_later_runs(ratings, monkeypatch):
    monkeypatch.chdir(ratings)
    monkeypatch.delitem(WINDOW_RIVALS, "sasrec")

    def rows_of(flags, name):
        line = f"accuracy --seeds 1 --data-dir . --only windows/ml-latest {flags} --json {name}"
        assert main(line.split()) == 0
        return json.loads((ratings / name).read_text())["results"]

    recent, ease = rows_of("--rivals-only", "rivals.json")
    assert len(recent["settings"]) == 4
    monkeypatch.setattr(rivals, "tuned", pytest.fail)
    again = rows_of("--rivals-only --tuned rivals.json", "again.json")
    assert [row["value"] for row in again] == [recent["value"], ease["value"]]
    monkeypatch.setattr(rivals, "metrics_of", pytest.fail)
    ours, *theirs, over_best, over_recent = rows_of("--rivals rivals.json", "all.json")
    assert theirs == [recent, ease]
    assert over_best["value"] == ours["value"] / max(recent["value"], ease["value"])
    assert over_recent["value"] == ours["value"] / recent["value"]
