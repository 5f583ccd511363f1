"""Which back end serves a call, and how little else runs beside it."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ncf_fast
import ncf_fast_kernels
from ncf_fast import nn, optim
from ncf_fast.ops import backends
from ncf_fast_kernels.contract import KernelError

IDS = torch.arange(4)


@pytest.fixture(autouse=True)
def forgotten_warnings():
    backends._warn_once.cache_clear()
    yield
    backends._warn_once.cache_clear()


def warnings_of_two_calls(module):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scores = module(IDS, IDS), module(IDS, IDS)
    module.backend = "reference"
    torch.testing.assert_close(scores, (module(IDS, IDS),) * 2)
    return [str(warning.message) for warning in caught]


def test_auto_takes_the_fused_back_end_in_silence():
    assert backends.choose("auto", torch.ones(1, 1)).NAME == "numba"
    assert warnings_of_two_calls(nn.NCF(4, 4, "mf", factors=5)) == []


def test_auto_warns_once_and_a_named_back_end_raises():
    (message,) = warnings_of_two_calls(nn.NCF(4, 4, dtype=torch.float64))
    assert "numba" in message
    assert "float64" in message
    with pytest.raises(ValueError, match=r"numba back end cannot run this.*float64"):
        nn.NCF(4, 4, dtype=torch.float64, backend="numba")(IDS, IDS)


def test_a_failed_kernel_gives_way_only_under_auto(monkeypatch):
    def fail(*arguments):
        raise KernelError("wrong sums")

    monkeypatch.setattr(backends.load("numba"), "score", fail)
    (message,) = warnings_of_two_calls(nn.NCF(4, 4))
    assert "wrong sums" in message
    with pytest.raises(KernelError):
        nn.NCF(4, 4, backend="numba")(IDS, IDS)


def test_compilers_load_on_first_use():
    code = (
        "import sys, ncf_fast; ncf_fast.nn.NCF(2, 2), ncf_fast.convert, ncf_fast.optim;"
        "ncf_fast.functional.check_indices();"
        "assert not {'numba', 'onnx', 'ncf_fast_kernels.gpu'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("loss", [nn.BPRLoss, nn.SoftmaxLoss, nn.BCEWithLogitsLoss])
def test_a_loss_and_its_backward_are_one_launch(build, draw, monkeypatch, loss):
    interface = pytest.importorskip("triton").runtime.jit.KernelInterface
    (module, _), (users, items) = build(sparse=True), draw()
    rest = (items, items > 9) if loss is nn.BCEWithLogitsLoss else (items[:, 0], items[:, 1:])
    loss(module, l2=0.1)(users, *rest)  # a GPU checks each kernel on first use
    launches, launcher = [], interface.__getitem__

    def counted(kernel, grid):
        launches.append(kernel)
        return launcher(kernel, grid)

    monkeypatch.setattr(interface, "__getitem__", counted)
    with Operators() as operators:
        loss(module, l2=0.1)(users, *rest).backward()
    assert len(launches) == 1
    assert "cat" in operators.names  # so the recorder was listening
    products = {"mm", "addmm", "bmm", "mv", "dot", "matmul", "linear"}
    lookups = {"embedding", "index", "index_select", "gather", "take"}
    assert not operators.names & (products | lookups)
    with torch.no_grad():
        module(users, items)
    assert len(launches) == 2


@pytest.mark.parametrize("rows", [8, 1000], ids=["summed by id", "by position"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_warm_step_enters_few_files(rows, sparse):
    module = nn.NCF(rows, rows, sparse=sparse)
    criterion, optimizer = nn.BPRLoss(module, l2=0.1), optim.LazyAdam(module.parameters())
    entered = set()

    def step():
        optimizer.zero_grad()
        criterion(IDS, IDS, IDS.flip(0)).backward()
        optimizer.step()

    for _ in range(3):
        step()
    sys.setprofile(lambda frame, *_: entered.add(Path(frame.f_code.co_filename)))
    try:
        step()
    finally:
        sys.setprofile(None)
    packages = [Path(package.__file__).parent for package in (ncf_fast, ncf_fast_kernels)]
    ours = [path for path in entered if any(map(path.is_relative_to, packages))]
    assert packages[1] / "cpu" / "operations.py" in ours
    assert len(ours) <= 16, sorted(path.name for path in ours)
