"""What the first release wrote opens, serves, resumes and goes on learning.

The `format-1-release*` files, the pickles and the sharded checkpoint were written by commit
2a9c1af, from the pairs in `format-1-release.csv`. The JSON file holds that commit's results.
So were the `format-1-search` files, from generated pairs.

The `format-2` files come from the commit that added features: the same pairs, with `release_tags`.
"""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ncf_fast import Features, Interactions, Recommender, nn, split
from ncf_fast.cli import main
from ncf_fast.data import planted_interactions

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "format-1-release.json").read_text())


def unpickled(name):
    return pickle.loads((FIXTURES / f"format-1-{name}.pickle").read_bytes())


def opened(name):
    if name == "pickle":
        return unpickled("recommender")
    return Recommender.load(FIXTURES / f"format-1-{name}.safetensors", device="cpu")


def assert_learns_a_newcomer(model):
    model.partial_fit(Interactions(["new", "new"], [100, 999]))
    assert model.history_[-1]["phase"] == "partial"
    assert model.predict("new", [100, 999]).mean() > model.predict("new", model.item_ids_).mean()


@pytest.mark.parametrize("name", ["release", "release-checkpoint", "pickle"])
def test_a_recommender_serves_learns_and_saves_again(name, tmp_path):
    model = opened(name)
    items, scores = model.recommend("u3", k=5)
    assert items.tolist() == EXPECTED["items"]
    np.testing.assert_allclose(scores, EXPECTED["scores"], atol=1e-5)
    scores = model.recommend_from_history([100, 101], k=3)[1]
    np.testing.assert_allclose(scores, EXPECTED["history_scores"], atol=1e-3)
    assert_learns_a_newcomer(model)
    model.save(tmp_path / "again")
    again = Recommender.load(tmp_path / "again", device="cpu")
    assert again.recommend_many().equals(model.recommend_many())


def test_a_checkpoint_resumes_to_the_weights_that_the_release_reached(tmp_path):
    path = shutil.copy(FIXTURES / "format-1-release-checkpoint.safetensors", tmp_path)
    model = Recommender(**EXPECTED["options"], epochs=4, device="cpu")
    model.fit(unpickled("interactions"), checkpoint=path, resume=True)
    scores = model.predict("u3", model.item_ids_)
    np.testing.assert_allclose(scores, EXPECTED["scores_after_four_epochs"], atol=1e-3)


def test_a_checkpoint_that_was_still_searching_opens_and_resumes_as_a_new_fit(tmp_path, caplog):
    options = json.loads((FIXTURES / "format-1-search.json").read_text())["options"]
    path = shutil.copy(FIXTURES / "format-1-search.safetensors", tmp_path)
    saved, stored = Recommender.load(path, device="cpu"), load_file(path)
    assert {record["phase"] for record in saved.history_} == {"search"}
    for name, weight in saved.module_.state_dict().items():
        assert torch.equal(weight, stored[name])

    data = planted_interactions(48, 40, 8)
    resumed = Recommender(**options, device="cpu").fit(data, checkpoint=path, resume=True)
    assert "starting afresh" in caplog.text
    fresh = Recommender(**options, device="cpu").fit(data)
    assert resumed.recommend_many().equals(fresh.recommend_many())


def test_interactions_keep_their_pairs_weights_and_times():
    data, expected = unpickled("interactions"), Interactions.read(FIXTURES / "format-1-release.csv")
    assert data.to_frame().equals(expected.to_frame())
    assert len(split(data, method="last", test_size=1)[1]) == data.num_users


def test_a_module_and_its_optimizer_take_the_step_that_the_release_took():
    module, optimizer = unpickled("module")
    users, positives, negatives = torch.tensor([[0, 1, 4], [1, 2, 3], [6, 5, 0]])
    assert module(users, positives).tolist() == pytest.approx(EXPECTED["module_logits"], abs=1e-5)
    nn.BPRLoss(module)(users, positives, negatives).backward()
    optimizer.step()
    expected = EXPECTED["module_logits_after_a_step"]
    assert module(users, positives).tolist() == pytest.approx(expected, abs=1e-4)


def test_a_pickle_opens_in_a_process_that_has_imported_nothing():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    with open(FIXTURES / "format-1-recommender.pickle", "rb") as file:
        printed = subprocess.check_output([sys.executable, "-c", code], stdin=file, text=True)
    assert printed.startswith("Recommender('neumf', factors=4")


def test_a_sharded_checkpoint_becomes_a_model(tmp_path):
    assert main(["consolidate", str(FIXTURES / "format-1-sharded"), "-o", str(tmp_path / "m")]) == 0
    model = Recommender.load(tmp_path / "m", device="cpu")
    assert [record["epoch"] for record in model.history_] == [1, 2]
    assert_learns_a_newcomer(model)


def release_tags():
    """For the items of `format-1-release.csv` and some more, and for some of its users."""
    items, users = range(100, 130), range(6)
    return {
        "item_features": Features(items, [[f"a{item % 3}", f"b{item % 4}"] for item in items]),
        "user_features": Features([f"u{user}" for user in users], [user % 2 for user in users]),
    }


def test_a_model_with_features_serves_takes_new_items_and_learns():
    expected = json.loads((FIXTURES / "format-2.json").read_text())
    model = Recommender.load(FIXTURES / "format-2.safetensors", device="cpu")
    np.testing.assert_allclose(model.predict("u3", model.item_ids_), expected["scores"], atol=1e-5)
    model.add_items(Features([500], [["a0", "b1"]]))
    assert model.predict("u3", 500) == pytest.approx(expected["added_score"], abs=1e-3)
    assert_learns_a_newcomer(model)


def test_a_checkpoint_with_features_resumes_to_the_same_model(tmp_path):
    expected = json.loads((FIXTURES / "format-2.json").read_text())
    path = shutil.copy(FIXTURES / "format-2-checkpoint.safetensors", tmp_path)
    model = Recommender(**expected["options"], epochs=4, device="cpu")
    model.fit(unpickled("interactions"), checkpoint=path, resume=True, **release_tags())
    np.testing.assert_allclose(model.predict("u3", model.item_ids_), expected["scores"], atol=1e-3)
