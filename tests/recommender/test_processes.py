"""Serving from fresh processes: forked, read-only, after the main thread, and warmed up."""

import errno
import os
import subprocess
import sys

import pytest

from ncf_fast import Recommender
from ncf_fast.data import planted_interactions


def run(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "2"} | environment
    child = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert child.returncode == 0, child.stderr
    return child


LOAD_FORK_AND_OUTLIVE = """
import os, signal, sys, threading, torch
from ncf_fast import Interactions, Recommender

torch.set_num_threads(2)
model = Recommender.load(sys.argv[1], device="cpu")
print("torch._dynamo" in sys.modules, flush=True)
torch.ones(1 << 20).sum()  # starts the threads that a child will lack

if not os.fork():
    signal.alarm(300)
    print(len(model.recommend(model.user_ids_[0])[0]), len(model.recommend_many()), flush=True)
    os._exit(0)
os.wait()

def later():
    threading.main_thread().join()
    print(len(model.recommend_many()), len(Interactions.read(sys.argv[2])), flush=True)

threading.Thread(target=later).start()
"""


def test_a_light_load_a_forked_worker_and_a_thread_that_outlives_the_main_one(tmp_path):
    data = planted_interactions(500, 2000, 30)
    Recommender("mf", factors=256, epochs=0, initialization="random").fit(data).save(tmp_path / "m")
    data.write(tmp_path / "pairs.csv")
    child = run(LOAD_FORK_AND_OUTLIVE, tmp_path / "m", tmp_path / "pairs.csv")
    assert child.stdout.split() == ["False", "10", "5000", "5000", str(len(data))], child.stderr


WARM_UP_AND_CALL = """
import gc, numba, numpy as np, torch
from ncf_fast import Features, Recommender, cli, evaluate, nn, optim, split
from ncf_fast.data import planted_interactions

def compiled():
    kernels = [x for x in gc.get_objects() if type(x) is numba.core.registry.CPUDispatcher]
    ours = [x for x in kernels if type(x._cache).__name__ == "DiskCache"]
    pasted = [x.py_func.__globals__.get(name) for x in ours for name in x.__code__.co_names]
    called = [x for x in ours if x.signatures or not any(x is other for other in pasted)]
    return {f"{x.__module__}.{x.__name__}": len(x.signatures) for x in called}

assert cli.main(["warm-up"]) == 0
warmed = compiled()
assert warmed and all(warmed.values()), warmed

train, test = split(planted_interactions(200, 100, 12), method="random", random_state=0)
for options in (
    {},
    {"model": "mlp", "loss": "bce", "batch_norm": True, "dropout": 0.1, "optimizer": "adam"},
    {"model": "gmf", "loss": "bpr", "table_dtype": "bf16", "negative_sampling": "popularity"},
):
    model = Recommender(**options, epochs=1, device="cpu").fit(train, validation=test)
    evaluate(model, test, negatives=5, baseline=True)
    model.partial_fit(test, epochs=1)
    model.recommend(model.user_ids_[0], np.int32(3), items=model.item_ids_)
    model.similar_items(model.item_ids_[0])
    rows, module = torch.arange(8), model.module_
    module(rows, rows).sum().backward()
    module.top_k(rows[:1], 1, exclude=[0])
    optim.FusedStep(nn.BPRLoss(module), optim.RowWiseAdagrad(module.parameters()))(rows, rows, rows)
tags = Features(train.user_ids.values, np.arange(train.num_users) % 3)
Recommender("mf", epochs=1, device="cpu").fit(train, user_features=tags).add_users(tags)
assert compiled() == warmed, compiled()
"""


def test_after_the_warm_up_no_call_compiles():
    assert "compiling" in run(WARM_UP_AND_CALL).stderr


KERNELS = """
from ncf_fast_kernels.cpu.jit import kernel

@kernel
def double(x):
    return 2 * x

@kernel
def triple(x):
    return 3 * x
"""


@pytest.fixture
def call_kernels(tmp_path, monkeypatch):
    """Runs two kernels as a new process would, and says how many came from the disk."""
    from numba import config

    from ncf_fast_kernels.cpu import jit

    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "cached_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)

    def call():
        jit._warn_once.cache_clear()
        sys.modules.pop("cached_kernels", None)
        from cached_kernels import double, triple

        assert (double(2), triple(2)) == (4, 6)
        return len(double.stats.cache_hits) + len(triple.stats.cache_hits)

    return call


def test_with_nowhere_to_write_kernels_compile_with_one_warning(call_kernels, tmp_path):
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()  # which stops even root from making the folder
    with pytest.warns(RuntimeWarning, match="warm-up") as warned:
        assert call_kernels() == 0
    assert len(warned) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_cache_that_has_become_read_only_is_still_read(call_kernels, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    assert call_kernels() == 0
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # Numba's test of a folder
    assert call_kernels() == 2


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_mended_with_one_warning(call_kernels, tmp_path, pattern):
    call_kernels()
    for path in tmp_path.rglob(pattern):
        path.write_bytes(b"")
    with pytest.warns(RuntimeWarning, match="damaged") as warned:
        assert call_kernels() == 0
    assert len(warned) == 1
    assert call_kernels() == 2


def test_a_full_disk_never_leaves_the_index_pointing_at_other_code(
    call_kernels, tmp_path, monkeypatch
):
    def fresh_double():
        del sys.modules["cached_kernels"]
        from cached_kernels import double

        return double

    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    call_kernels()  # the first file of `double` is for integers
    for path in tmp_path.rglob("*.nbi"):
        path.write_bytes(b"")
    with monkeypatch.context() as full_disk:  # the small index still fits, and names that file
        full_disk.setattr("numba.core.caching.IndexDataCacheFile._save_data", no_room)
        with pytest.warns(RuntimeWarning, match="nowhere"):
            assert fresh_double()(1.25) == 2.5
    for hits in (0, 1):
        double = fresh_double()
        assert double(1.25) == 2.5
        assert len(double.stats.cache_hits) == hits
