import copy
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ncf_fast import Interactions, Recommender
from ncf_fast.common.files import check_writable
from ncf_fast.data.write import check_table_output
from ncf_fast.fitted import storage
from ncf_fast.fitted.record import fitted_of
from ncf_fast.fitted.saved_settings import WITHOUT_THE_OPTION
from ncf_fast.fitted.storage import FORMAT_VERSION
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
    description["tensors"] = {name: storage._checksum(tensor) for name, tensor in tensors.items()}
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
        (lambda about, tensors: about.update(version=FORMAT_VERSION + 1), "upgrade"),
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


STOPPED_SAVE = """
import os, signal, sys
from ncf_fast import Recommender
from ncf_fast.fitted import storage
model = Recommender.load(sys.argv[1])
print(*model.recommend(model.user_ids_[0])[0], flush=True)

def write_half_and_die(tensors, path, metadata):
    path.with_name(".tmpOfItsOwn").write_bytes(b"half")
    signal.raise_signal(int(sys.argv[2]))

storage.save_file = write_half_and_die
model.save(sys.argv[1])
"""


@pytest.mark.parametrize(("number", "files"), [(signal.SIGKILL, 2), (signal.SIGTERM, 1)])
def test_a_signal_while_saving_leaves_the_old_file(trained, path, number, files):
    before = path.read_bytes()
    command = [sys.executable, "-c", STOPPED_SAVE, path, str(int(number))]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == -number
    assert child.stdout.split() == trained.recommend(trained.user_ids_[0])[0].tolist()
    assert path.read_bytes() == before
    assert len(list(path.parent.iterdir())) == files


def test_saving_keeps_the_mode_and_the_signal_handler_and_syncs_the_folder(
    trained, path, monkeypatch
):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    handler = signal.getsignal(signal.SIGTERM)
    path.chmod(0o600)
    trained.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert synced == [path.stat().st_ino, path.parent.stat().st_ino]
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("check", [check_writable, check_table_output])
def test_an_output_that_cannot_be_written_is_refused_beforehand(tmp_path, check):
    os.mkfifo(tmp_path / "pipe.csv")
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    (tmp_path / "folder.csv").mkdir()
    for name in ("pipe.csv", "loop.csv", "folder.csv", "absent/a.csv"):
        with pytest.raises((OSError, ValueError), match=f"cannot write .*{name}"):
            check(tmp_path / name)
    check(tmp_path / "a.csv.gz")
    assert len(list(tmp_path.iterdir())) == 3


def test_so_is_a_table_of_an_unknown_format(tmp_path):
    with pytest.raises(ValueError, match=r"b\.txt: the name must end in"):
        check_table_output(tmp_path / "b.txt")


def test_a_byte_stream_holds_what_a_file_does(trained, path):
    stream = io.BytesIO()
    trained.save(stream)
    stream.seek(0)
    streamed, saved = (storage.read(place) for place in (stream, path))
    assert streamed[0] == saved[0]  # which has each tensor's checksum
    stream.seek(0)
    assert Recommender.load(stream).recommend_many().equals(trained.recommend_many())
    with pytest.raises(ValueError, match="in the stream: it is truncated"):
        Recommender.load(stream)
    for call in (trained.save, Recommender.load):
        with pytest.raises(TypeError, match="binary stream, not StringIO"):
            call(io.StringIO())


@pytest.mark.parametrize("mmap", [True, False])
def test_a_load_beside_a_writer_gets_the_old_model_or_the_new(tmp_path, mmap):
    models = [Recommender("mf", epochs=0).fit(Interactions(range(n), range(n))) for n in (3, 40)]
    models[0].save(tmp_path / "model")
    sizes = set()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [model.save(tmp_path / "model") for model in models * 40])
        while not writer.done():
            sizes.add(len(Recommender.load(tmp_path / "model", mmap=mmap).item_ids_))
    assert len(writer.result()) == 80
    assert sizes == {3, 40}
