"""Every test means the CPU, unless it says that it is for a GPU too: see `is_for_a_gpu`."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from ncf_fast import Recommender, split
from ncf_fast.data import planted_interactions
from ncf_fast.training.examples import Examples, examples_of


def pytest_addoption(parser):
    # `make gpu-check` runs where pytest-xdist may be missing.
    parser.addoption("--share", default="0/1", help="I/N: run only the I-th of N runs of tests")
    parser.addoption("--everything", action="store_true", help="also the tests marked slow")
    parser.addoption("--gpu", action="store_true", help="only the tests for a GPU, and on one")
    parser.addoption("--first-use", action="store_true", help="check kernels as on a GPU")
    parser.addoption(
        "--simulate", metavar="TARGET", help="run Triton's kernels as compiled for sm_90, say"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: compiles for long; runs only with --everything")
    config.addinivalue_line("markers", "exhaustive: many variants; a short GPU run skips it")
    config.addinivalue_line("markers", "sample: also run on the oldest and the newest Triton")
    config.addinivalue_line("markers", "any_device: also runs on a GPU, under --gpu")
    if not config.getoption("gpu"):
        # So `device=None` is the CPU, in subprocesses too. CUDA reads this at its first call.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Triton reads this on import. The interpreter starts at once, where a compile takes seconds.
    if not torch.cuda.is_available() and not config.getoption("simulate"):
        os.environ.setdefault("TRITON_INTERPRET", "1")


def is_for_a_gpu(item):
    """It is of the Triton back end, or is marked `any_device`, or is skipped for want of a GPU."""
    needs_one = any("GPU" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    return "triton" in item.nodeid or bool(item.get_closest_marker("any_device")) or needs_one


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def keep(is_wanted):
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)

    if not config.getoption("everything"):
        keep(lambda item: not item.get_closest_marker("slow"))
    if config.getoption("gpu"):
        keep(is_for_a_gpu)
    part, parts = map(int, config.getoption("share").split("/"))
    items[:] = items[len(items) * part // parts : len(items) * (part + 1) // parts]


@pytest.fixture(autouse=True)
def triton_mode(request, monkeypatch):
    """Applies --simulate and --first-use."""
    target, first_use = map(request.config.getoption, ("simulate", "first_use"))
    if target:
        from simulator import simulated

        with simulated(target, first_use=first_use) as run:
            yield
        assert not run.races
        return
    if first_use:
        monkeypatch.setattr("ncf_fast_kernels.gpu.first_use.CHECKED_DEVICES", {"cpu", "cuda"})
    yield


@pytest.fixture(autouse=True)
def denormals_survive():
    """Kernels flush them while they run. Left on, that would change the caller's arithmetic."""
    yield
    is_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    assert not is_flushing


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # which also fills torch.empty with NaN
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture
def repeatable(request):
    """For tests that want equal bits from two fits. A GPU gives them only when asked."""
    if torch.cuda.is_available():
        request.getfixturevalue("deterministic")


@pytest.fixture(scope="session")
def data_dir():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("NCF_FAST_DATA", default))
    if not folder.is_dir():
        pytest.skip("real data sets are absent: set NCF_FAST_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def halves():
    """Generated training and test interactions, with planted taste groups."""
    return split(planted_interactions(300, 160, 16), method="random", random_state=0)


@pytest.fixture(scope="session")
def trained(halves):
    """Shared between tests, so none may change it."""
    options = {"factors": 8, "mlp_dim": 8, "hidden": (16, 8), "learning_rate": 0.01}
    return Recommender(**options, epochs=8, random_state=0).fit(halves[0])


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def meta_examples():
    """`examples_of` reads values, so it runs on the CPU, and its result then loses them."""

    def meta_examples(seen, num_items, settings, weights=None):
        examples = examples_of(seen, num_items, replace(settings, device="cpu"), weights)
        return Examples(**tree_map_only(torch.Tensor, lambda x: x.to("meta"), vars(examples)))

    return meta_examples
