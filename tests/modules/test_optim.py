"""The optimizers, against torch's and in torch's habits."""

import copy
import pickle

import pytest
import torch
from torch.nn import Parameter
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ncf_fast import nn
from ncf_fast.optim import LazyAdam, RowWiseAdagrad

both = pytest.mark.parametrize("optimizer", [LazyAdam, RowWiseAdagrad])


def gradient_of(parameter, sparse):
    if not sparse:
        return torch.randn_like(parameter)
    ids = torch.randint(len(parameter), (1, 6), device=parameter.device)
    values = parameter.new_empty(6, *parameter.shape[1:]).normal_()
    return torch.sparse_coo_tensor(ids, values, parameter.shape, check_invariants=True)


def step_together(optimizers, sparse, steps=3):
    """Equal gradients for each optimizer; their parameters must stay equal."""
    groups = [optimizer.param_groups[0]["params"] for optimizer in optimizers]
    for _ in range(steps):
        for twins in zip(*groups, strict=True):
            gradient = gradient_of(twins[0], sparse)
            for parameter in twins:
                parameter.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(groups[0], groups[1])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("named", [True, False])
def test_lazy_adam_is_torchs_adam(backend, device, sparse, named):
    shapes = [(7, 5), (7,), (4, 2, 3), *([] if sparse else [(), (0, 3)])]
    ours = [Parameter(torch.randn(shape, device=device)) for shape in shapes]
    ours.append(Parameter(torch.randn(5, 7, device=device).T))
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01}
    options |= {} if sparse else {"weight_decay": 0.2}
    stock = (torch.optim.SparseAdam if sparse else torch.optim.Adam)(copy.deepcopy(ours), **options)
    step_together([LazyAdam(ours, backend=backend if named else "auto", **options), stock], sparse)


@pytest.mark.parametrize("sparse", [False, True])
def test_lazy_adam_continues_from_torchs_state(backend, device, sparse):
    theirs = [Parameter(torch.randn(shape, device=device)) for shape in [(7, 5), (4, 2, 3)]]
    stock = (torch.optim.SparseAdam if sparse else torch.optim.Adam)(theirs, 0.1)
    for parameter in theirs:
        parameter.grad = gradient_of(parameter, sparse)
    stock.step()
    ours = LazyAdam(copy.deepcopy(theirs), backend=backend)
    ours.load_state_dict(stock.state_dict())
    step_together([ours, stock], sparse)


def test_row_wise_adagrad_decays_and_moves_only_touched_rows(backend, device):
    table = Parameter(torch.randn(20, 5, device=device))
    optimizer = RowWiseAdagrad([table], 0.1, weight_decay=0.2, backend=backend)
    expected, sums = table.detach().clone(), table.new_zeros(20, 1)
    for _ in range(3):
        table.grad = gradient_of(table, sparse=True)
        dense = table.grad.to_dense()
        optimizer.step()
        torch.testing.assert_close(table.grad.to_dense(), dense)
        decayed = dense + 0.2 * expected * dense.any(1, keepdim=True)
        sums += decayed.square().mean(1, keepdim=True)
        expected -= 0.1 * decayed / (sums.sqrt() + 1e-10)
    torch.testing.assert_close(table.data, expected)


@both
def test_closures_groups_and_schedulers(build, draw, backend, optimizer):
    (module, _), (users, items) = build(sparse=True), draw()
    tables = [module.user_embedding.weight, module.item_embedding.weight]
    groups = [{"params": tables[:1]}, {"params": tables[1:], "lr": 0.0}]
    optimizer = optimizer(groups, 0.01, backend=backend)
    optimizer.add_param_group({"params": module.head.parameters()})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step < 2)
    before, losses = copy.deepcopy(tables), []

    def closure():
        optimizer.zero_grad()
        loss = nn.BPRLoss(module)(users, items[:, 0], items[:, 1:])
        loss.backward()
        return loss

    for _ in range(4):
        losses.append(optimizer.step(closure).item())
        scheduler.step()
    assert losses[0] > losses[1] > losses[2] == pytest.approx(losses[3], rel=1e-6)
    assert not torch.equal(tables[0], before[0])
    assert torch.equal(tables[1], before[1])


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_a_restored_optimizer_continues(backend, device, tmp_path, optimizer, dtype, how):
    table = Parameter(torch.randn(7, 5).to(device, dtype))
    first = optimizer([table], torch.tensor(0.1), backend=backend)
    table.grad = gradient_of(table, sparse=True)
    first.step()
    first.zero_grad()
    if how == "state_dict":
        torch.save(first.state_dict(), tmp_path / "state.pt")
        second = optimizer([copy.deepcopy(table)], backend=backend)
        second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    else:
        second = copy.deepcopy(first) if how == "deepcopy" else pickle.loads(pickle.dumps(first))
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"])
    step_together([first, second], sparse=True, steps=2)


@pytest.mark.parametrize(("other", "rows"), [(LazyAdam, 8), (RowWiseAdagrad, 7)])
def test_state_that_does_not_fit_is_refused_whole(other, rows):
    table = Parameter(torch.ones(7, 5))
    saved, table.grad = LazyAdam([table], backend="reference"), torch.ones(7, 5)
    saved.step()
    optimizer = other([Parameter(torch.ones(rows, 5))])
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.load_state_dict(saved.state_dict())
    assert not optimizer.state


def test_the_back_end_does_not_travel_with_the_state():
    table = Parameter(torch.ones(7, 5))
    optimizer = LazyAdam([table], backend="reference")
    optimizer.load_state_dict(LazyAdam([table], backend="triton").state_dict())
    assert optimizer.param_groups[0]["backend"] == "reference"


def test_an_empty_sparse_gradient_moves_nothing(build, draw, backend):
    module, _ = build(sparse=True)
    before = copy.deepcopy(module.state_dict())
    module(*draw(0)).sum().backward()
    LazyAdam(module.parameters(), backend=backend).step()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_autograd_notices_a_step_before_backward(backend, device):
    table = Parameter(torch.ones(7, 5, device=device))
    loss, table.grad = table.square().sum(), gradient_of(table, sparse=True)
    LazyAdam([table], backend=backend).step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@both
def test_a_step_leaves_the_gradient_as_it_was(backend, device, optimizer):
    table = Parameter(torch.randn(3, 5, device=device))
    table.grad = gradient_of(table, sparse=True)  # six rows, so ids repeat
    before = table.grad.to_dense()
    optimizer([table], backend=backend).step()
    torch.testing.assert_close(table.grad.to_dense(), before)


MISFITS = {
    "row index 3 is out of range": lambda grad: grad._indices().fill_(3),
    "row index -1 is out of range": lambda grad: grad._indices().fill_(-1),
    r"does not fit its parameter: it is \[4, 5\]": lambda grad: grad.sparse_resize_((4, 5), 1, 1),
}


@pytest.mark.parametrize("cause", MISFITS)
def test_one_bad_gradient_leaves_its_whole_group_unchanged(cause):
    tables = [Parameter(torch.ones(rows, 5)) for rows in (9, 3)]
    for table in tables:
        table.grad = gradient_of(table, sparse=True)
    MISFITS[cause](tables[1].grad)
    optimizer = LazyAdam(tables, backend="numba")
    with pytest.raises((IndexError, ValueError), match=cause):
        optimizer.step()
    assert all(table.eq(1).all() and optimizer.state[table]["step"] == 0 for table in tables)


def test_step_hooks_and_the_profiler_see_a_step():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer, seen = LazyAdam([weight]), []
    registers = (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    )
    for count, register in enumerate(registers, 1):
        with register(lambda *_: seen.append(True)):
            optimizer.step()
        assert len(seen) == count
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#LazyAdam.step" in {event.name for event in profile.events()}
