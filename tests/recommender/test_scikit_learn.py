"""What scikit-learn's checks and searches need."""

import pytest

from ncf_fast import Recommender, evaluate

sklearn = pytest.importorskip("sklearn")
from sklearn.base import clone  # noqa: E402
from sklearn.model_selection import GridSearchCV, KFold  # noqa: E402
from sklearn.utils.validation import check_is_fitted  # noqa: E402


def test_it_says_whether_it_is_fitted(trained):
    check_is_fitted(trained)
    with pytest.raises(sklearn.exceptions.NotFittedError):
        check_is_fitted(clone(trained))


def test_a_grid_search_over_a_frame_prefers_the_trained_model(halves):
    untrained = Recommender("mf", factors=8, learning_rate=0.05, random_state=0)
    folds = KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(untrained, {"epochs": [0, 5]}, cv=folds, error_score="raise")
    search.fit(halves[0].to_frame())
    assert search.best_params_ == {"epochs": 5}
    metrics = evaluate(search.best_estimator_, halves[1])
    assert search.score(halves[1].to_frame()) == metrics["ndcg@10"]


def test_fit_reads_a_path_and_refuses_a_target(halves, tmp_path):
    halves[0].to_frame().to_csv(tmp_path / "pairs.csv", index=False)
    model = Recommender("mf", epochs=0)
    assert set(model.fit(tmp_path / "pairs.csv").user_ids_) == set(halves[0].to_frame()["user"])
    with pytest.raises(TypeError, match="validation"):
        model.fit(halves[0], halves[1])
