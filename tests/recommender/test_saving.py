"""No way of saving, loading or replacing a model's file loses the model."""

import io
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from ncf_fast import Features, Interactions, Recommender, nn
from ncf_fast.common.files import replacing

MAPS = Path("/proc/self/maps")
needs_maps = pytest.mark.skipif(not MAPS.exists(), reason="reads /proc")


def model_of(items, seed=0):
    torch.manual_seed(seed)
    data = Interactions(np.arange(items) % 10, np.arange(items))
    return Recommender.from_module(nn.NCF(10, items, "mf", factors=64, backend="reference"), data)


def top(model):
    return model.recommend(7, k=5)[0].tolist()


def is_mapped(path):
    return str(path) in MAPS.read_text()


@needs_maps
def test_a_loaded_model_outlives_any_write_to_its_file(tmp_path):
    path, model = tmp_path / "model", model_of(70_000)  # over 16 MB
    model.save(path)
    model_of(100, seed=1).save(tmp_path / "other")
    loaded = Recommender.load(path, device="cpu")
    assert not is_mapped(path)  # or what follows would end the process
    shutil.copyfile(tmp_path / "other", path)
    assert top(loaded) == top(model)
    with open(path, "wb") as file:
        loaded.save(file)
    mapped = Recommender.load(path, device="cpu", mmap=True)
    assert is_mapped(path)
    assert top(mapped) == top(model)


@needs_maps
def test_a_resumed_run_keeps_nothing_of_its_checkpoint_mapped(tmp_path):
    data = Interactions(np.arange(40) % 5, np.arange(40))
    run = {"item_features": Features(range(40), np.arange(40) % 3), "checkpoint": tmp_path / "run"}
    for epochs in (1, 2):
        model = Recommender("mf", factors=4, epochs=epochs, backend="reference", device="cpu")
        model.fit(data, resume=True, **run)
    assert len(model.history_) == 2
    assert not is_mapped(tmp_path / "run")


class Trickle(io.RawIOBase):
    """Takes 1,000 bytes a call, and answers `when_full` once it has `room`."""

    def __init__(self, room=sys.maxsize, when_full=None):
        self.taken, self.room, self.when_full = bytearray(), room, when_full

    def write(self, data):
        if len(self.taken) >= self.room:
            return self.when_full
        self.taken += data[:1000]
        return len(data[:1000])


class Uncounting:
    def __init__(self):
        self.taken = bytearray()

    def write(self, data):
        self.taken += data


@pytest.mark.parametrize("kind", [Trickle, Uncounting])
def test_a_stream_gets_the_whole_model(kind):
    model, stream = model_of(100), kind()
    model.save(stream)
    assert top(Recommender.load(io.BytesIO(stream.taken))) == top(model)


@pytest.mark.parametrize("when_full", [0, None])
def test_a_stream_that_takes_no_more_is_an_error(when_full):
    with pytest.raises(OSError, match="took only 3,000 of"):
        model_of(100).save(Trickle(3000, when_full))


def test_a_model_loads_from_a_pipe(tmp_path):
    model, stream = model_of(1000), io.BytesIO()
    model.save(stream)
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        pool.submit((tmp_path / "pipe").write_bytes, stream.getvalue())
        assert top(Recommender.load(tmp_path / "pipe")) == top(model)


def test_only_a_file_can_be_mapped():
    with pytest.raises(ValueError, match="mmap needs the path of a regular file"):
        Recommender.load(io.BytesIO(), mmap=True)


KILLED_WRITER = """
import os, sys, threading, time
from pathlib import Path
from ncf_fast.common.files import replacing

def write():
    with replacing(Path(sys.argv[1])) as file:
        file.write(b"half")
        os.kill(os.getpid(), int(sys.argv[2]))
        time.sleep(60)

threading.Thread(target=write).start()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, number):
    command = [sys.executable, "-c", KILLED_WRITER, tmp_path / "killed", str(int(number))]
    assert subprocess.run(command).returncode == -number
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    model_of(100).save(tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]


def test_a_save_leaves_a_running_one_alone(tmp_path):
    with replacing(tmp_path / "slow") as file:
        file.write(b"first ")
        model_of(100).save(tmp_path / "model")
        file.write(b"second")
    assert (tmp_path / "slow").read_bytes() == b"first second"
    assert sorted(os.listdir(tmp_path)) == ["model", "slow"]
