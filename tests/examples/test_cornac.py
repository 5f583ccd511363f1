"""The fused NeuMF in a Cornac Experiment, against Cornac's own."""

import numpy as np
import pytest

cornac = pytest.importorskip("cornac", reason="Cornac is absent; .ci/examples installs it")


def test_metrics_match_cornacs_neumf():
    from with_cornac import SETTINGS, FusedNeuMF, run

    own = cornac.models.NeuMF(backend="pytorch", verbose=False, **SETTINGS)
    results = run([cornac.models.MostPop(), own, FusedNeuMF(**SETTINGS)])
    for metric in ("Recall@10", "NDCG@10"):
        fused = results["FusedNeuMF"][metric]
        assert fused > 3 * results["MostPop"][metric]
        # Two standard errors of 3,200 held-out pairs.
        assert fused == pytest.approx(results["NeuMF"][metric], abs=0.02)


def test_cornac_can_clone_save_and_load_it():
    from with_cornac import SETTINGS, FusedNeuMF

    data = cornac.data.Dataset.from_uir([(user, user % 7, 1.0) for user in range(20)])
    model = FusedNeuMF(**SETTINGS).clone({"num_epochs": 1}).fit(data)
    loaded = FusedNeuMF.load(model.save("saved"))
    np.testing.assert_array_equal(loaded.score(3), model.score(3))
    assert loaded.score(3, 5) == pytest.approx(model.score(3)[5], abs=1e-6)
    with pytest.raises(cornac.exception.ScoreException):
        loaded.score(20)
