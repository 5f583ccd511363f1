import os
from pathlib import Path

import pytest
import torch

from ncf_fast import Recommender, split
from ncf_fast.data import planted_interactions

# Triton reads this on import. Without a GPU, its interpreter is the only way to run the kernels.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    # `make gpu-check` runs where pytest-xdist may be missing.
    parser.addoption("--share", default="0/1", help="I/N: run only the I-th of N runs of tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    part, parts = map(int, config.getoption("share").split("/"))
    items[:] = items[len(items) * part // parts : len(items) * (part + 1) // parts]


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
    return split(planted_interactions(300, 160, 16), random_state=0)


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
