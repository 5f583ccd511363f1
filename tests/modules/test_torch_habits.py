"""What training code expects of any PyTorch module."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from ncf_fast import functional, nn, optim
from ncf_fast.ops import backends
from ncf_fast_kernels.contract import Objective
from oracle import assert_matches


def bpr(module, users, items):
    return nn.BPRLoss(module)(users, items[:, 0], items[:, 1:])


def expected_bpr(oracle, users, items):
    return oracle.loss(users.cpu(), items.cpu(), Objective("bpr", scale=1 / items[:, 1:].numel()))


@pytest.mark.parametrize(
    ("make", "sparse"),
    [
        (lambda parameters: torch.optim.SGD(parameters, 0.1), True),
        (lambda parameters: torch.optim.Adagrad(parameters, 0.1, eps=1e-3), True),
        (lambda parameters: torch.optim.AdamW(parameters, 0.1, eps=1e-3, fused=True), False),
    ],
    ids=["sgd", "adagrad", "adamw"],
)
def test_stock_optimizers_and_schedulers(build, draw, make, sparse):
    (module, oracle), batches = build(sparse=sparse), [draw() for _ in range(3)]
    for model, loss in ((module, bpr), (oracle, expected_bpr)):
        optimizer = make(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for batch in batches:
            optimizer.zero_grad()
            loss(model, *batch).backward()
            optimizer.step()
            scheduler.step()
    expected = torch.cat([oracle.item_mlp.weight, oracle.item_gmf.weight], 1)
    assert_matches(module.item_embedding.weight, expected)
    assert_matches(module.head.layers[1].weight, oracle.layers[1].weight)


@pytest.mark.parametrize("sparse", [False, True])
def test_gradient_accumulation(build, draw, assert_gradients, sparse):
    (module, oracle), (users, items) = build(sparse=sparse), draw(12)
    bpr(module, *draw()).backward()
    module.zero_grad(set_to_none=False)
    (bpr(module, users[:4], items[:4]) / 3).backward()
    pending = [bpr(module, users[at : at + 4], items[at : at + 4]) / 3 for at in (4, 8)]
    for loss in pending:
        loss.backward()
    assert_gradients(module, oracle, expected_bpr(oracle, users, items))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_grad_scaler(build, draw, backend, device, dtype):
    (module, oracle), (users, items) = build(sparse=True), draw(32)
    optimizer = optim.LazyAdam(module.parameters(), backend=backend)
    scaler, table = torch.amp.GradScaler(device.type), module.item_embedding.weight
    expected, before = expected_bpr(oracle, users, items), table.detach().clone()
    gradient = oracle.gradients(expected)[1]
    for overflow in (torch.inf, 1.0):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            loss = bpr(module, users, items)
        scaler.scale(overflow * loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(table, before) == (overflow != 1)
    assert loss.dtype == torch.float32
    # Matmul inputs keep 8 bits, which leaves row gradients a few percent off.
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    assert (table.grad.to_dense().cpu() - gradient).norm() < 0.05 * gradient.norm()


@pytest.mark.parametrize("frozen", ["user_embedding", "head", "head.layers.0"])
def test_frozen_parameters(build, draw, frozen):
    (module, _), (twin, _), batch = build(), build(), draw()
    module.get_submodule(frozen).requires_grad_(False)
    (bpr(module, *batch) + bpr(twin, *batch)).backward()
    for name, parameter in module.named_parameters():
        expected = None if name.startswith(frozen) else twin.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, expected)


@pytest.mark.parametrize(
    "derive",
    [
        lambda table: (table * 4).tanh(),
        lambda table: table.T.contiguous().T,
        lambda table: table.repeat(2, 3)[1::2, 3:11],
        lambda table: table.repeat(1, 2)[:, ::2],
        lambda table: table[:1].expand(31, -1),
    ],
    ids=["computed", "column-major", "window", "every-other-column", "broadcast"],
)
def test_non_leaf_and_strided_tables(build, draw, backend, device, derive):
    (module, oracle), (users, items) = build(), draw()
    source = torch.randn(31, 8).requires_grad_()
    table = derive(source.to(device))
    first = (table, table, module.head, users)
    loss = functional.bpr_loss(*first, items[:, 0], items[:, 1:], backend=backend)
    parts = derive(source.double()).split([3, 5], 1) * 2
    names = ("user_mlp.weight", "user_gmf.weight", "item_mlp.weight", "item_gmf.weight")
    weights = dict(zip(names, parts, strict=True))
    scores = torch.func.functional_call(oracle, weights, (users.cpu(), items.cpu()))
    expected = torch.nn.functional.softplus(scores[:, 1:] - scores[:, :1]).mean()
    assert_matches(loss, expected)
    ours, theirs = (torch.autograd.grad(x, source)[0] for x in (loss, expected))
    assert_matches(ours, theirs.double())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, "frozen"])
def test_no_gradients_are_computed_unless_wanted(build, draw, backend, monkeypatch, mode):
    (module, oracle), (users, items) = build(), draw()
    kernels, asked = backends.load(backend), []
    fused = kernels.loss
    monkeypatch.setattr(kernels, "loss", lambda *given: asked.append(given[3]) or fused(*given))
    module.requires_grad_(mode != "frozen")
    with torch.enable_grad() if mode == "frozen" else mode():
        loss, scores = bpr(module, users, items), module(users.clone(), items.clone())
        module.top_k(users, 2)
    assert (asked, loss.requires_grad, scores.requires_grad) == ([False], False, False)
    assert_matches(loss, expected_bpr(oracle, users, items))
    bpr(module.requires_grad_(), users, items).backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(build, draw, assert_gradients, monkeypatch, duplicate):
    monkeypatch.setattr("ncf_fast.ops.allocation.WORTH_A_HUGE_PAGE", 1)  # tables in NumPy's memory
    (module, oracle), batch = build(sparse=True), draw()
    bpr(module, *batch)
    twin = duplicate(nn.BPRLoss(module)).model
    module.reset_parameters()
    bpr(twin, *batch).backward()
    assert_gradients(twin, oracle, expected_bpr(oracle, *batch))
    assert twin.user_embedding.weight.grad.is_sparse


def test_construction_on_meta(backend, device, draw):
    options = {"factors": 5, "mlp_dim": 3, "hidden": (6, 4)}
    assert nn.NCF(2**31 - 1, 10**9, device="meta").num_items == 10**9
    with torch.device("meta"):
        module = nn.NCF(23, 31, batch_norm=True, **options).eval()
        ids = torch.zeros(4, dtype=torch.int64)
    assert all(value.is_meta for value in module.state_dict().values())
    assert module(ids, ids).shape == (4,)
    module.backend = backend
    for value in module.to_empty(device=device).state_dict().values():
        value.fill_(1e9)
    module.reset_parameters()
    assert all(value.abs().max() <= 2 for value in module.state_dict().values())
    assert bpr(module, *draw()).item() == pytest.approx(0.693, abs=0.05)


@pytest.mark.parametrize("call", [bpr, lambda module, *batch: module(*batch).sum()])
def test_double_backward_says_it_is_unsupported(build, draw, call):
    module, _ = build()
    table = module.user_embedding.weight
    loss = call(module, *draw())
    (gradient,) = torch.autograd.grad(loss, table, create_graph=True)
    with pytest.raises(RuntimeError, match="does not support double backward"):
        (loss + gradient.square().sum()).backward()


def test_activation_checkpointing(build, draw, assert_gradients):
    (module, oracle), batch = build(), draw()
    checkpoint(bpr, module, *batch, use_reentrant=False).backward()
    assert_gradients(module, oracle, expected_bpr(oracle, *batch))


@pytest.mark.parametrize("sparse", [False, True])
def test_distributed_data_parallel_finds_every_gradient(build, draw, assert_gradients, sparse):
    module, oracle = build(sparse=sparse)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        loss = torch.nn.parallel.DistributedDataParallel(nn.BPRLoss(module))
        for users, items in (draw(), draw()):  # a missing gradient fails the second step
            module.zero_grad()
            loss(users, items[:, 0], items[:, 1:]).backward()
        # If it outlived the group, it would join gloo's threads with the GIL held, and could hang.
        del loss
    finally:
        dist.destroy_process_group()
    assert_gradients(module, oracle, expected_bpr(oracle, users, items))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("rows", [1, 40], ids=["by_index", "summed"])
def test_a_second_backward_is_not_misled_by_what_became_of_the_first(
    build, draw, assert_gradients, sparse, rows
):
    (module, oracle), batch = build(sparse=sparse), draw(rows, 2)
    loss = bpr(module, *batch)
    (3 * loss).backward(retain_graph=True)
    for parameter in module.parameters():
        parameter.grad.mul_(-1 / 6)
    (1.5 * loss).backward()
    assert_gradients(module, oracle, expected_bpr(oracle, *batch))


@pytest.mark.parametrize("layer", ["item_embedding", "head.layers.1"])
def test_a_weight_that_a_hook_computes_is_refused(build, draw, layer):
    module, (users, items) = build()[0], draw()
    bpr(module, users, items)
    prune.l1_unstructured(module.get_submodule(layer), "weight", 0.5)
    for call in (lambda: bpr(module, users, items), lambda: module.top_k(users, 1)):
        with pytest.raises(ValueError, match="computed by a hook"):
            call()
