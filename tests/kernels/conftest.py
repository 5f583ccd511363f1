import importlib

import pytest
import torch

MODULES = {"reference": "reference", "triton": "gpu", "numba": "cpu"}


@pytest.fixture(params=MODULES)
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        monkeypatch.setattr("ncf_fast_kernels.gpu.tiling.REAL_TILES", True)
    return importlib.import_module(f"ncf_fast_kernels.{MODULES[request.param]}")


@pytest.fixture
def device(backend):
    on_gpu = backend.NAME == "triton" and torch.cuda.is_available()
    return torch.device("cuda" if on_gpu else "cpu")


@pytest.fixture
def settle(backend, device):
    """Raises the IndexError that a GPU would keep for a later call."""
    return lambda: backend.raise_pending_index_error(device) if device.type == "cuda" else None


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # which also fills torch.empty with NaN
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture(autouse=True)
def poisoned_allocations(monkeypatch):
    """An output that a kernel forgets to write is NaN, not whatever was there before."""

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return wrapper

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
