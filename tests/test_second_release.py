"""What the second release wrote opens whole, and ranks, resumes and learns as it did there.

Commit 5448725 wrote `format-2-release` from the CSV files in it, and `expected.json` holds that
commit's results. It wrote `format-2-hold-out` from generated pairs.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from ncf_fast import Features, Interactions, Recommender, split
from ncf_fast.cli import main
from ncf_fast.data import planted_interactions
from ncf_fast.fitted.record import fitted_of
from ncf_fast.training import fit
from ncf_fast.training.smoothing import Smoother
from ncf_fast.training.timeline import times_of

FILES = Path(__file__).parent / "fixtures" / "format-2-release"
EXPECTED = json.loads((FILES / "expected.json").read_text())
MODELS = ["smoothed", "tagged", "updated"]


def opened(name):
    if name.endswith(".pickle"):
        return pickle.loads((FILES / name).read_bytes())
    return Recommender.load(FILES / name, device="cpu")


def assert_serves_as_it_did(model, name):
    expected = EXPECTED[name]
    items, scores = model.recommend("u3", k=5)
    assert items.tolist() == expected["items"]
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    assert model.similar_items(104, k=3)[0].tolist() == expected["similar"]
    scores = model.recommend_from_history({100: 2, 101: 1}, k=3)[1]
    np.testing.assert_allclose(scores, expected["history_scores"], atol=1e-3)
    assert [record["phase"] for record in model.history_] == expected["phases"]


def tag_pairs(features):
    ids, tags = features.ids.values[features.id_rows], features.tags.values[features.tag_rows]
    return set(zip(ids.tolist(), tags.tolist(), strict=True))


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_serves_saves_again_and_learns(name, suffix, tmp_path):
    model = opened(f"{name}.{suffix}")
    assert_serves_as_it_did(model, name)
    model.save(tmp_path / "again")
    assert_serves_as_it_did(Recommender.load(tmp_path / "again", device="cpu"), name)
    model.partial_fit(Interactions(["new", "new"], [100, 999]))
    assert model.history_[-1]["phase"] == "partial"
    assert 999 in model.item_ids_


@pytest.mark.parametrize("name", ["smoothed.safetensors", "smoothed.pickle", None])
def test_smoothing_is_undone_by_the_move_that_made_it(name, tmp_path):
    events = Interactions.read(FILES / "events.csv")
    model = opened(name) if name else Recommender(smoothing=1.0, random_state=0).fit(events)
    model.save(tmp_path / "again")
    for each in (model, Recommender.load(tmp_path / "again"), pickle.loads(pickle.dumps(model))):
        fitted = fitted_of(each)
        assert fitted.settings["smoothing"]
        Smoother(fitted, fitted.seen, fitted.values.weights).undo()
        for rows in (fitted.scorer().model.user.gmf, fitted.scorer().model.item.gmf):
            np.testing.assert_allclose(rows.detach().norm(dim=1), 1, atol=1e-4)  # as under cosine


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_a_models_tags_place_new_items_and_users(suffix):
    model = opened(f"tagged.{suffix}")
    item = pd.DataFrame({"item": [500], "genre": ["g0"], "brand": ["b1"]})
    model.add_items(Features.from_frame(item, allow_distinct=True))
    user = pd.DataFrame({"user": ["new"], "age": ["a1"]})
    model.add_users(Features.from_frame(user, allow_distinct=True))
    assert model.predict("new", 500).item() == pytest.approx(EXPECTED["added_score"], abs=1e-4)


def test_an_unfitted_recommender_keeps_its_options_and_fits():
    model = opened("unfitted.pickle")
    assert model.get_params() == Recommender("mf", factors=4, epochs=2).get_params()
    model.set_params(backend="reference").fit(opened("bare-interactions.pickle"))
    assert len(model.history_) == 2


def test_interactions_keep_their_pairs_weights_and_times(tmp_path):
    data = opened("interactions.pickle")
    assert data.to_frame().astype({"timestamp": str}).values.tolist() == EXPECTED["pairs"]
    test = split(data, method="last", test_size=1)[1]
    assert test.to_frame()["item"].tolist() == EXPECTED["last_items"]
    data.write(tmp_path / "again.csv")
    assert Interactions.read(tmp_path / "again.csv").to_frame().equals(data.to_frame())


def test_interactions_without_weights_or_times_keep_their_pairs():
    data = opened("bare-interactions.pickle")
    assert data.to_frame().values.tolist() == [pair[:2] for pair in EXPECTED["pairs"]]
    assert sum(map(len, split(data, random_state=0))) == len(data)


def test_features_keep_their_tags_and_match_their_model():
    features = opened("features.pickle")
    assert tag_pairs(features["user_features"]) == {(f"u{u}", f"a{u % 3}") for u in range(18)}
    items = range(100, 128)
    genres = {(item, f"genre=g{item % 3}") for item in items}
    brands = {(item, f"brand=b{item % 4}") for item in items}
    assert tag_pairs(features["item_features"]) == genres | brands
    model = opened("tagged.safetensors")
    model.add_items(features["item_features"]).add_users(features["user_features"])
    assert_serves_as_it_did(model, "tagged")


@pytest.mark.parametrize("name", EXPECTED["checkpoints"])
def test_an_unfinished_checkpoint_serves_and_resumes(name, tmp_path, monkeypatch):
    # That release's smoothing, which follows the resumed epochs, ignored the pairs' weights.
    monkeypatch.setattr(fit, "Smoother", lambda fitted, seen, _: Smoother(fitted, seen, None))
    assert_serves_as_it_did(opened(f"{name}.safetensors"), name)
    expected = EXPECTED["checkpoints"][name]
    path = shutil.copy(FILES / f"{name}.safetensors", tmp_path)
    model = Recommender(**expected["options"], device="cpu")
    model.fit(Interactions.read(FILES / "events.csv"), checkpoint=path, resume=True)
    errors = model.predict("u3", model.item_ids_) - expected["scores"]
    if name == "tower-checkpoint":
        # A bias that shifts all of a user's scores has a gradient of pure rounding, which Adam
        # scales up. So the release itself ends at another shift on another processor.
        errors -= errors.mean()
    np.testing.assert_allclose(errors, 0, atol=1e-3)


@pytest.mark.parametrize("name", ["planned", "stopping-early"])
def test_a_fit_that_had_its_own_hold_out_resumes_with_it(name, tmp_path):
    folder = FILES.with_name("format-2-hold-out")
    expected = json.loads((folder / "expected.json").read_text())[name]
    path = shutil.copy(folder / f"{name}.safetensors", tmp_path)
    model = Recommender(**expected["options"], device="cpu")
    model.fit(planted_interactions(120, 80, 16), checkpoint=path, resume=True)
    assert [record["phase"] for record in model.history_] == expected["phases"]
    scores = model.predict(model.user_ids_[0], model.item_ids_[:12])
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-3)


@pytest.mark.parametrize("optimizer", EXPECTED["modules"])
def test_a_fused_step_with_its_module_and_optimizer_takes_the_next_step(optimizer):
    step = opened(f"fused-step-{optimizer}.pickle")
    module, (before, after) = step.criterion.model, EXPECTED["modules"][optimizer]
    users, positives, negatives = torch.tensor([[0, 1, 4], [1, 2, 3], [6, 5, 0]])
    assert module(users, positives).tolist() == pytest.approx(before, abs=1e-5)
    step(users, positives, negatives)
    assert module(users, positives).tolist() == pytest.approx(after, abs=1e-4)


def test_a_sharded_checkpoint_becomes_the_same_model(tmp_path):
    assert main(["consolidate", str(FILES / "sharded"), "-o", str(tmp_path / "model")]) == 0
    assert_serves_as_it_did(Recommender.load(tmp_path / "model", device="cpu"), "sharded")


@pytest.mark.parametrize("name", ["model.safetensors", "model.pickle"])
def test_format_3_keeps_its_terms_weights_and_times(name):
    """It was fitted to this release's events, by the commit that added the terms."""
    model = opened(f"../format-3/{name}")
    answers = {
        "known": model.recommend("u3", 5),
        "recent": model.recommend("u3", 5, recent=[101, 120]),
        "visitor": model.recommend_from_history([100, 101], 5),
        "unknown": model.recommend("guest", 5, unknown="popular"),
    }
    for case, expected in json.loads((FILES / "../format-3/expected.json").read_text()).items():
        assert answers[case][0].tolist() == expected["items"]
        np.testing.assert_allclose(answers[case][1], expected["scores"], atol=1e-4)
    values, data = fitted_of(model).values, Interactions.read(FILES / "events.csv")
    np.testing.assert_array_equal(values.weights, data.weights)
    np.testing.assert_array_equal(values.times, times_of(data)[0])
