"""The memory check knows the process's limits, and its estimate covers what a fit takes."""

import re
import subprocess
import sys
import tracemalloc

import pytest

from ncf_fast import Interactions, Recommender
from ncf_fast.data import planted_interactions
from ncf_fast.fitted.record import fitted_of
from ncf_fast.training import memory
from ncf_fast.training.settings import settings_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
CONTAINERS = {
    "version 2": ("0::/", "memory.max"),
    "a parent's": ("0::/slice/job", "slice/memory.max"),
    "version 1": ("5:cpu:/\n4:memory:/docker/unmounted", "memory/memory.limit_in_bytes"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limit_refuses_a_fit(name, halves, tmp_path, monkeypatch):
    groups, file = CONTAINERS[name]
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "statm").write_text("9 9 9 9 0 9 0\n")
    for folder in ("slice/job", "memory"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "slice/job/memory.max").write_text("max\n")
    (tmp_path / file).write_text("100000000\n")
    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    with pytest.raises(MemoryError, match=r"allows 0\.1 GB; try"):
        Recommender("mf", factors=16_384, batch_size=4096, device="cpu").fit(halves[0])


def test_a_ulimit_refuses_a_fit():
    program = """
import resource
import numpy as np
from ncf_fast import Interactions, Recommender
data = Interactions(np.arange(100_000), np.arange(100_000))
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 10**9, resource.RLIM_INFINITY))
Recommender("mf", factors=1024, device="cpu").fit(data)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.match(r"MemoryError: .* allows (0\.\d|1\.0) GB; try", done.stderr.splitlines()[-1])


def traced_peak(work):
    """Tables, their state and the kernels' scratch all come from NumPy, which is traced."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_estimate_covers_many_negatives_on_a_wide_tower():
    data = Interactions([0, 1], [0, 1])
    options = {"mlp_dim": 8, "hidden": (1024, 512), "negatives": 8192, "batch_size": 1}
    model = Recommender("mlp", **options, epochs=1, device="cpu")
    Recommender("mlp", epochs=1, device="cpu").fit(data)  # so that compiling is not counted
    peak = traced_peak(lambda: model.fit(data))
    estimate = sum(memory.estimate(settings_of(fitted_of(model)), 2, 2, 2).values())
    assert 10**8 < peak < estimate


def test_an_update_is_checked_for_the_old_model_too(monkeypatch):
    data = planted_interactions(2000, 1000, 3)
    model = Recommender("mf", factors=512, optimizer="sgd", epochs=0, device="cpu").fit(data)
    needs = memory.estimate(settings_of(fitted_of(model)), 2000, 1000, len(data))
    monkeypatch.setattr(memory, "available", lambda _: sum(needs.values()) + needs["tables"] // 2)
    model.fit(data)
    with pytest.raises(MemoryError, match="the model before"):
        model.partial_fit(data.to_frame()[["user", "item"]])
