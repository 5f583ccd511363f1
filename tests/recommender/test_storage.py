import copy
import json
import os
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ncf_fast import Interactions, Recommender
from ncf_fast.fitted import container
from ncf_fast.fitted.record import fitted_of
from ncf_fast.fitted.saved_settings import WITHOUT_THE_OPTION
from ncf_fast.options import OPTION_NAMES

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(trained, tmp_path):
    trained.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    """Change a model and give it valid checksums again."""
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["ncf_fast"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(description, tensors)
    description["tensors"] = {name: container._checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description)
    save_file(tensors, path, {"ncf_fast": text, "checksum": str(zlib.crc32(text.encode()))})


def test_a_model_comes_back_whole(trained, path):
    loaded = Recommender.load(path)
    assert loaded.recommend_many().equals(trained.recommend_many())
    assert (loaded.get_params(), loaded.history_, loaded.settings_) == (
        trained.get_params(),
        trained.history_,
        trained.settings_,
    )
    mask = os.umask(0)
    os.umask(mask)
    assert path.stat().st_mode & 0o777 == 0o666 & ~mask
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "ids",
    [["007", "7", "NA", str(2**53 + 1), "ab" * 32, "é\n,"], [2**53, 2**53 + 1, -4]],
    ids=["text", "integers"],
)
def test_ids_stay_distinct_and_come_back_as_given(ids, tmp_path):
    Recommender("mf", epochs=1, table_dtype="bf16").fit(Interactions(ids, ids)).save(tmp_path / "m")
    model = Recommender.load(tmp_path / "m")
    for user in ids:
        assert set(model.recommend(user)[0].tolist()) == set(ids) - {user}


@pytest.mark.parametrize("name", ["format-1", "format-1-checkpoint"])
def test_files_of_format_1_still_open(name):
    expected = json.loads((FIXTURES / "format-1.json").read_text())
    model = Recommender.load(FIXTURES / f"{name}.safetensors", device="cpu")
    items, scores = model.recommend(expected["user"], k=5)
    assert items.tolist() == expected["items"]
    np.testing.assert_allclose(scores, expected["scores"], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:ncf_fast is using plain PyTorch")
def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    expected, path = json.loads((FIXTURES / "format-1.json").read_text()), tmp_path / "run"
    path.write_bytes((FIXTURES / "format-1-checkpoint.safetensors").read_bytes())
    model = Recommender.load(path, device="cpu").set_params(epochs=3)
    model.fit(Interactions(*expected["pairs"]), checkpoint=path, resume=True)
    assert [record["epoch"] for record in model.history_] == [1, 2, 3]
    assert model.history_[0]["loss"] == expected["first_loss"]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"user,item\n1,2\n", "not a safetensors file"),
        (lambda data: flip(data, len(data) // 2), "altered"),
        (lambda data: data.replace(b'cosine\\": false', b'cosine\\": true '), "altered"),
    ],
)
def test_a_damaged_file_is_refused_in_one_line(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=cause) as refusal:
        Recommender.load(path)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda about, tensors: about.update(version=2), "upgrade"),
        (lambda about, tensors: about["settings"].update(factors=9), "shape"),
        (lambda about, tensors: about.pop("history"), "damaged"),
        (lambda about, tensors: about.update(history=[{}]), "history"),
        (lambda about, tensors: about["settings"].pop("loss"), "lacks the setting loss"),
        (lambda about, tensors: about["options"].update(loss="given"), "loss must be"),
        (lambda about, tensors: about["options"].update(magic=1), "'magic'; upgrade"),
        (lambda about, tensors: tensors["seen.items"][-1:].fill_(10**6), "seen items"),
        (lambda about, tensors: tensors["seen.offsets"][3:4].fill_(10**9), "seen items"),
    ],
)
def test_a_consistent_but_impossible_file_is_refused(path, change, cause):
    rewrite(path, change)
    with pytest.raises(ValueError, match=cause):
        Recommender.load(path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"loss": "given"}, "loss must be"),
        ({"loss": "bpr", "shared_negatives": True}, "shared_negatives needs"),
        ({"optimizer": "lion"}, "optimizer must be"),
        ({"negatives": 0}, "negatives must be"),
        ({"negatives": None}, "negatives has no value"),
        ({"batch_size": -4}, "batch_size must be"),
        ({"temperature": 0}, "temperature must be"),
        ({"learning_rate": "fast"}, "learning_rate must be"),
        ({"factors": 0}, "factors must be"),
        ({"magic": 1}, "'magic'; upgrade"),
    ],
    ids=str,
)
def test_impossible_settings_are_refused_at_load(path, settings, cause):
    rewrite(path, lambda about, tensors: about["settings"].update(settings))
    with pytest.raises(ValueError, match=cause):
        Recommender.load(path)


def assert_goes_on_as(older, trained):
    assert older.settings_ == trained.settings_
    history = trained.item_ids_[:3]
    assert np.array_equal(*(model.recommend_from_history(history)[1] for model in (older, trained)))
    more = Interactions(["newcomer"] * 3, history)
    models = older.partial_fit(more), copy.deepcopy(trained).partial_fit(more)
    np.testing.assert_allclose(*(model.predict("newcomer", history) for model in models), atol=1e-4)


LATER = ("negative_sampling", "learning_rate_decay", "weight_decay", "shared_negatives")


def test_a_file_from_before_an_option_keeps_the_value_that_it_was_trained_with(trained, path):
    def forget(about, tensors):
        for name in LATER:
            del about["settings"][name], about["options"][name]
        del about["settings"]["learning_rate"]  # which the options still have

    rewrite(path, forget)
    assert_goes_on_as(Recommender.load(path), trained)


def test_so_does_a_pickle(trained):
    older = copy.deepcopy(trained)
    for name in LATER:
        del fitted_of(older).settings[name], vars(older)[name]
    assert_goes_on_as(pickle.loads(pickle.dumps(older)), trained)


def test_every_option_since_the_first_release_says_what_older_files_had():
    released = json.loads((FIXTURES / "released-surface.json").read_text())
    added = {name for name in OPTION_NAMES if f"ncf_fast.Recommender.{name}" not in released}
    assert added <= WITHOUT_THE_OPTION.keys() <= set(OPTION_NAMES)


def test_a_foreign_safetensors_file_is_refused(path):
    save_file({"weight": torch.zeros(2)}, path)
    with pytest.raises(ValueError, match="not an ncf_fast model"):
        Recommender.load(path)


def test_a_kill_while_saving_leaves_the_old_file_and_a_new_process_can_use_it(trained, path):
    script = """
import os, sys
from ncf_fast import Recommender
from ncf_fast.fitted import container
model = Recommender.load(sys.argv[1])
print(*model.recommend(model.user_ids_[0])[0], flush=True)

def write_half_and_die(tensors, name, metadata):
    with open(name, "wb") as file:
        file.write(b"half")
    os.kill(os.getpid(), 9)

container.save_file = write_half_and_die
model.save(sys.argv[1])
"""
    before = path.read_bytes()
    child = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert child.returncode == -9
    assert child.stdout.split() == trained.recommend(trained.user_ids_[0])[0].tolist()
    assert path.read_bytes() == before
