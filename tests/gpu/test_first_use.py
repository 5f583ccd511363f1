"""The first-use check refuses wrong kernels, and passes sound ones."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels.contract import Batch, Halves, KernelError, Objective
from ncf_fast_kernels.gpu import first_use, operations, ranking
from oracle import Oracle
from simulator import simulated

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOWERS = ["paper", "mid", "mlperf"]


@pytest.fixture(autouse=True)
def checks_on(monkeypatch):
    monkeypatch.setattr(first_use, "CHECKED_DEVICES", {DEVICE.type})
    monkeypatch.setattr(first_use, "VERDICTS", {})


def loss_arguments(name, precision="tf32", device=DEVICE):
    ids = torch.zeros(2, 2, dtype=torch.int64, device=device)
    model = Oracle(SHAPES[name]).as_model(device, precision=precision)
    return model, Batch(ids[0], ids), Objective("bpr"), True


def top_k_arguments(name, precision="tf32", device=DEVICE):
    shape = SHAPES[name]
    halves = Halves(*(torch.ones(600, n, device=device) for n in (shape.hidden[0], shape.factors)))
    return Oracle(shape).as_model(device, precision=precision), halves, halves, None, 1


def faults(shape):
    """What the error must name, and how to spoil the gradients."""
    for number, layer in enumerate(shape.layers, 1):
        yield f"layer {number}'s bias", lambda g, layer=layer: layer.bias_of(g.head).zero_()
        yield f"layer {number}'s weights", lambda g, layer=layer: layer.weight_of(g.head).zero_()
    yield "layer 1's weights", lambda g: g.head.mul_(1.05)
    yield "users' gradient", lambda g: g.user_rows.mul_(1.05)
    yield "items' gradient", lambda g: g.item_rows.mul_(1.05)
    yield "GMF part of the items'", lambda g: g.item_rows[:, shape.mlp_dim :].mul_(1.05)
    for row in (0, 1, 64, -1):
        yield "users' gradient", lambda g, row=row: g.user_rows[row].zero_()
        yield "items' gradient", lambda g, row=row: g.item_rows[row].zero_()
    yield "users' gradient", lambda g: g.user_rows[5, 0].fill_(torch.nan)


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.any_device
def test_wrong_gradients_are_refused(monkeypatch, name):
    results, loss = [], operations.loss

    def recording(*arguments):
        results.append(loss(*arguments))
        return results[-1]

    monkeypatch.setattr(operations, "loss", recording)
    first_use.check_loss(*loss_arguments(name))
    for named, spoil in faults(SHAPES[name]):
        spoilt = tree_map_only(torch.Tensor, torch.clone, results[0])
        spoil(spoilt.gradients)
        monkeypatch.setattr(operations, "loss", lambda *_, spoilt=spoilt: spoilt)
        first_use.VERDICTS.clear()
        with pytest.raises(KernelError, match=f"differs from the reference in .*{named}"):
            first_use.check_loss(*loss_arguments(name))


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.any_device
def test_a_top_k_that_ignores_the_tower_is_refused(monkeypatch, name):
    top_k, shape = ranking.top_k, SHAPES[name]

    def without_the_tower(model, users, items, *rest):
        gmf = replace(shape, mlp_dim=0, hidden=())
        model = model._replace(architecture=gmf, head=model.head[shape.gmf_output :].clone())
        return top_k(model, users._replace(mlp=None), items._replace(mlp=None), *rest)

    monkeypatch.setattr(ranking, "top_k", without_the_tower)
    with pytest.raises(KernelError, match="differs from the reference in the scores"):
        first_use.check_top_k(*top_k_arguments(name))


@pytest.mark.any_device
def test_a_result_that_changes_from_run_to_run_is_refused(monkeypatch):
    loss, factors = operations.loss, iter([1.0, 1.002])

    def wavering(*arguments):
        result = loss(*arguments)
        result.gradients.head.mul_(next(factors))
        return result

    monkeypatch.setattr(operations, "loss", wavering)
    with pytest.raises(KernelError, match="between two runs"):
        first_use.check_loss(*loss_arguments("paper"))


@pytest.mark.any_device
def test_scratch_tables_lie_inside_their_own_allocation(monkeypatch):
    """An allocator may hand out part of a larger block, as the kernels' tests do."""
    block = torch.full((1000,), 77.0)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda _, size: block[64 : 64 + size])
    table = first_use.scratch.placed_rows(torch.ones(4, 3), torch.ones(4, 5)[:, 1:4])
    assert table.stride() == (5, 1)
    assert table.sum() == 12
    assert (block[:64] == 77).all()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize("name", TOWERS)
def test_no_false_alarm_on_the_simulator(monkeypatch, name, precision):
    with simulated("sm_90", check_races=False, first_use=True) as run:
        checks = import_module(first_use.__name__)
        for seed in range(20 if precision == "tf32" else 5):
            monkeypatch.setattr(checks, "SEED", seed)
            checks.VERDICTS.clear()
            checks.check_loss(*loss_arguments(name, precision, "cpu"))
            checks.check_top_k(*top_k_arguments(name, precision, "cpu"))
            assert list(checks.VERDICTS.values()) == [None, None]
    assert run.launches


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.any_device
def test_a_full_batch_again_and_again(monkeypatch, name, precision):
    """A race shows only on a busy GPU, and not every time. The interpreter only rehearses it."""
    users, items, repeats = (65_536, 20_000, 10) if DEVICE.type == "cuda" else (150, 300, 1)
    monkeypatch.setattr(first_use.scratch, "USERS", users)
    monkeypatch.setattr(first_use.trials, "RANKED_ITEMS", items)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for trial in (
            first_use.trials.loss(generator, *loss_arguments(name, precision)),
            first_use.trials.top_k(generator, *top_k_arguments(name, precision)[:3], True, False),
        ):
            assert [first_use.fault_of(trial) for _ in range(repeats)] == [None] * repeats


def test_the_users_matmul_precision_does_not_reach_the_reference():
    """Under "medium", oneDNN rounds an fp32 product's inputs to bf16 if the host has that type."""

    class RoundingHost(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            is_product = function.overloadpacket.__name__ in ("mm", "addmm", "mv", "bmm")
            if is_product and args[0].is_cpu and args[0].dtype == torch.float32:
                args = [factor.bfloat16().float() for factor in args]
            return function(*args, **(kwargs or {}))

    with RoundingHost():
        first_use.check_loss(*loss_arguments("paper", "fp32"))
        first_use.check_top_k(*top_k_arguments("paper", "fp32"))
    assert list(first_use.VERDICTS.values()) == [None, None]
