import importlib

import pytest
import torch

MODULES = {"reference": "reference", "triton": "gpu", "numba": "cpu"}


@pytest.fixture(params=MODULES)
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        monkeypatch.setattr("ncf_fast_kernels.gpu.tiling.REAL_TILES", True)
        request.getfixturevalue("guarded_allocations")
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
def huge_tiles(backend, device, monkeypatch):
    """The tiles that the interpreter's users get."""
    if backend.NAME == "triton" and backend.INTERPRETED:
        monkeypatch.setattr("ncf_fast_kernels.gpu.tiling.REAL_TILES", False)


@pytest.fixture
def guarded_allocations(monkeypatch):
    """What a kernel forgets to write is NaN, and what it writes out of bounds hits a canary."""
    canaries = []

    def guarded(allocate, poison):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is not torch.Tensor or tensor.is_meta or not tensor.numel():
                return tensor
            if poison and tensor.is_floating_point():
                tensor.fill_(torch.nan)
            memory = torch.nn.functional.pad(tensor.flatten(), (64, 64), value=77)
            canaries.extend([memory[:64], memory[-64:]])
            return memory[64:-64].view(tensor.shape)

        return wrapper

    monkeypatch.setattr(torch.Tensor, "new_empty", guarded(torch.Tensor.new_empty, True))
    monkeypatch.setattr(torch.Tensor, "new_zeros", guarded(torch.Tensor.new_zeros, False))
    yield
    assert all((canary == 77).all() for canary in canaries)
