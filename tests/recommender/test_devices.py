"""A fit off the host: what crosses to the device, and what the host's settings may not change."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from ncf_fast import Features, Interactions, Recommender, evaluate
from ncf_fast.data.lists import Lists
from ncf_fast.options import checked_values
from ncf_fast.training import device_lists

pytestmark = [pytest.mark.usefixtures("repeatable"), pytest.mark.any_device]


@pytest.fixture(scope="module")
def report():
    script = Path(__file__).with_name("second_device.py")
    return json.loads(subprocess.check_output([sys.executable, script]))


def test_a_default_fit_moves_at_most_twice_its_pairs(report):
    small, *larger = report["fits"]  # the others have longer lists, and more of them
    assert report["phases"][-2:] == ["tower", "final"]
    assert small["moved"] < 5e6
    for fit in larger:
        assert 0 < fit["moved"] - small["moved"] <= 2 * (fit["pairs"] - small["pairs"])


def test_a_fit_on_a_device_is_as_good_as_the_cpus(report):
    there, on_cpu = report["recalls"]
    assert there == pytest.approx(on_cpu, rel=0.03)
    assert report["item_to_item"] > 0
    assert report["timed"] == report["after_tags_and_an_update"] == 10


def test_a_dense_request_ranks_as_mf_and_waits_only_for_its_items_and_scores(report):
    assert not report["ranks_through_a_tower"]
    assert report["waits_of_a_request"] == 2


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_lists_are_cut_and_transposed_as_their_matrix_is(monkeypatch, piece):
    monkeypatch.setattr(device_lists, "CPU_SORTED_ENTRIES", piece)
    matrix = np.random.default_rng(0).random((30, 20)) < 0.3
    matrix[[0, 9, 29]] = matrix[:, [0, 7, 19]] = False
    users, items = matrix.nonzero()
    lists = device_lists.on_device(Lists.of(users, items, 30), "cpu")
    entries = torch.tensor([0, 1, 50, len(users) - 1])
    matrix[users[entries], items[entries]] = False
    found = lists.without(entries).transposed(20)
    for part, expected in zip(found, Lists.of(*matrix.T.nonzero(), 20), strict=True):
        np.testing.assert_array_equal(part, expected, strict=True)


@pytest.mark.parametrize("device", [0, "0", np.int64(0)])
def test_a_bare_number_names_a_gpu(halves, device):
    model = Recommender(device=device, epochs=1)
    assert checked_values(model)["device"] == "cuda:0"
    if torch.cuda.is_available():
        assert model.fit(halves[0]).settings_["device"] == "cuda:0"
    else:
        with pytest.raises(ValueError, match="CUDA"):
            model.fit(halves[0])


@pytest.mark.parametrize("has_tags", [False, True])
def test_torchs_default_device_changes_nothing(halves, tmp_path, has_tags):
    items = halves[0].item_ids.values
    tags = Features([*items, "new"], [item[:3] for item in [*items, "jazz"]]) if has_tags else None

    def results():
        model = Recommender(device="cpu", random_state=0).fit(halves[0], item_features=tags)
        model.partial_fit(Interactions(["ann", "ann"], [items[0], "another"]))
        model.save(tmp_path / "model")
        model = Recommender.load(tmp_path / "model", device="cpu")
        lists = model.recommend("ann"), model.recommend_from_history(items[:2])
        return [scores.tolist() for _, scores in lists], evaluate(model, halves[1], baseline=True)

    expected = results()
    with torch.device("meta"):
        assert results() == expected


def test_fits_in_threads_agree_and_leave_torchs_generator_alone(halves, monkeypatch):
    def fit(_):
        return Recommender(factors=8, epochs=0, random_state=0).fit(halves[0]).module_.state_dict()

    state, expected, xavier = torch.get_rng_state(), fit(0), torch.nn.init.xavier_uniform_
    assert torch.equal(torch.get_rng_state(), state)

    def after_another_threads_draw(*arguments, **options):
        torch.rand(1)
        return xavier(*arguments, **options)

    monkeypatch.setattr(torch.nn.init, "xavier_uniform_", after_another_threads_draw)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(fit, range(4)):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
