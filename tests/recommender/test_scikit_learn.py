"""What scikit-learn's checks and searches need."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from ncf_fast import NotFittedError, Recommender, evaluate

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


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.FitFailedWarning", "ignore:One or more")
def test_a_bad_candidate_fails_alone_in_a_search(halves):
    folds = KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(Recommender("mf", epochs=1), {"factors": [-1, 8]}, cv=folds)
    search.fit(halves[0].to_frame())
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [True, False]
    assert search.best_params_ == {"factors": 8}


def test_a_bad_option_is_refused_before_any_data_is_read():
    model = Recommender().set_params(factors=-1)
    for train in (model.fit, model.partial_fit):
        with pytest.raises(ValueError, match="factors must be"):
            train("absent.csv")


def test_an_unfitted_model_raises_both_libraries_error():
    with pytest.raises(sklearn.exceptions.NotFittedError) as caught:
        Recommender().recommend(1)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, NotFittedError)
        assert isinstance(error, sklearn.exceptions.NotFittedError)
        assert "call fit" in str(error)


def test_that_error_does_not_import_scikit_learn():
    code = "import sys, ncf_fast.errors as e; e.not_fitted_error(''); print(*sys.modules)"
    assert b"sklearn" not in subprocess.check_output([sys.executable, "-c", code])


def test_partial_fit_takes_none_for_a_target(halves):
    model = Recommender("mf", epochs=1).partial_fit(halves[0].to_frame(), None)
    assert len(model.history_) == 1
    with pytest.raises(TypeError, match="y must be None"):
        model.partial_fit(halves[0], halves[1])
