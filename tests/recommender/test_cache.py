"""What is kept between requests, and shared through the file, never outlives the weights."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ncf_fast import Features, Interactions, Recommender, nn, optim, recommender
from ncf_fast.fitted import cache, storage
from ncf_fast.fitted.record import fitted_of


@pytest.fixture
def screens(monkeypatch):
    """Treats a small model as a large one, and lists the screens that are made."""
    for name in ("MIN_SCREENED", "MIN_SAVED"):
        monkeypatch.setattr(cache, name, 1)
    made, screen_of = [], cache.screen_of
    monkeypatch.setattr(cache, "screen_of", lambda rows: made.append(1) or screen_of(rows))
    return made


@pytest.fixture
def model(screens):
    torch.manual_seed(0)
    data = Interactions(np.arange(900) % 5, np.arange(900))
    return Recommender.from_module(nn.NCF(5, 900, factors=32), data)


def answers(model):
    return model.recommend(0, shortlist=10), model.recommend(0), model.similar_items(3)


def test_one_screen_serves_all_requests_and_goes_with_its_model(model, screens):
    size = len(pickle.dumps(model))
    answers(model)
    answers(model)
    assert len(screens) == 1
    assert len(pickle.dumps(model)) < size + 900 * 8
    kept = weakref.ref(cache.cache_of(fitted_of(model).module))
    model.partial_fit(Interactions([0], [1000]), epochs=1)
    gc.collect()
    assert kept() is None
    assert model.similar_items(3, k=900)[0].max() == 1000


def test_an_item_that_is_added_by_its_tags_is_served_at_once(halves, screens):
    ids = halves[0].item_ids.values
    model = Recommender("mf", epochs=1)
    model.fit(halves[0], item_features=Features(ids, [item[:4] for item in ids]))
    for is_added in (False, True):
        for user in (model.user_ids_[0], "guest"):
            assert ("new" in model.recommend(user, 999, unknown="popular")[0]) == is_added
        model.add_items(Features(["new"], ["jazz"]))


def step(module):
    rows = torch.arange(1, 50)
    train = optim.FusedStep(nn.BPRLoss(module), optim.LazyAdam(module.parameters(), lr=0.1))
    train(torch.zeros_like(rows), rows, rows + 50)


CHANGES = {
    "through data": lambda module: module.item_embedding.weight.data.neg_()[3].neg_(),
    "through numpy": lambda module: module.item_embedding.weight.detach().numpy()[7:9].fill(9),
    "a swap": lambda module: setattr(module.item_embedding.weight, "data", torch.randn(900, 64)),
    "the head": lambda module: module.head.output.weight.data.neg_(),
    "a step": step,
    "another type": lambda module: module.bfloat16(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_every_change_through_the_module_shows(model, name):
    answers(model)
    module = model.module_
    before = answers(model)
    CHANGES[name](module)
    after = answers(model)
    np.testing.assert_equal(after, answers(copy.deepcopy(model)))
    assert not np.array_equal(after, before)


def test_a_mapped_model_shares_its_screen_outlives_its_file_and_trains(model, screens, tmp_path):
    path = tmp_path / "model"
    expected = answers(model)
    model.save(path)
    saved = path.read_bytes()
    screens.clear()
    served, trained = (Recommender.load(path, device="cpu", mmap=True) for _ in range(2))
    fitted = fitted_of(served)
    if (maps := Path("/proc/self/maps")).exists():
        spans = [line.split()[0] for line in maps.read_text().splitlines() if str(path) in line]
        spans = [range(*(int(end, 16) for end in span.split("-"))) for span in spans]
        for address in (
            fitted.module.item_embedding.weight.data_ptr(),
            cache.cache_of(fitted.module).screen.codes.data_ptr(),
            fitted.seen.items.ctypes.data,
            served.item_ids_.ctypes.data,
        ):
            assert any(address in span for span in spans)
    step(trained.module_)
    assert path.read_bytes() == saved
    assert not screens
    trained.save(path)
    np.testing.assert_equal(answers(served), expected)
    np.testing.assert_equal(answers(Recommender.load(path, device="cpu")), answers(trained))


def test_a_file_without_a_screen_gets_one_before_any_request(model, screens, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_SAVED", 1 << 40)
    model.save(tmp_path / "model")
    loaded = Recommender.load(tmp_path / "model", device="cpu")
    assert len(screens) == 1
    answers(loaded)
    assert len(screens) == 1


def test_a_screen_that_is_damaged_or_of_another_shape_is_refused(model, tmp_path):
    path = tmp_path / "model"
    model.save(path)
    saved = path.read_bytes()
    codes = load_file(path)["screen.codes"].numpy().tobytes()
    path.write_bytes(saved.replace(codes, codes[::-1]))
    with pytest.raises(ValueError, match=r"screen\.codes fails its checksum"):
        Recommender.load(path)
    model.save(path)
    description, _ = storage.read(path)
    tensors = load_file(path)
    storage.write(path, description, tensors | {"screen.codes": tensors["screen.codes"][1:]})
    with pytest.raises(ValueError, match="codes must be"):
        Recommender.load(path, device="cpu")


def test_a_request_reads_the_fitted_model_once(model, monkeypatch):
    fitted = fitted_of(model)

    def then_swap(recommender):
        found, recommender._fitted = fitted_of(recommender), None
        return found

    monkeypatch.setattr(recommender, "fitted_of", then_swap)
    for call in (model.recommend, model.recommend_many, model.recommend_from_history):
        model._fitted = fitted
        assert len(call(1)) > 1
    for call in (model.similar_items, lambda user: model.predict(user, [1, 2])):
        model._fitted = fitted
        assert len(call(1)) == 2
