"""`update_rows` of every back end against PyTorch's optimizers."""

import mmap

import pytest
import torch

from ncf_fast_kernels import counter
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Batch, Model, Objective, RowState, Rule, Table

LR = 0.05
KINDS = ["sgd", "adam", "adagrad"]


def fresh_state(kind, table):
    def zeros(*shape):
        return torch.zeros(shape, device=table.device)

    if kind == "adam":
        return RowState(zeros(*table.shape), zeros(*table.shape))
    return RowState(square=zeros(len(table)) if kind == "adagrad" else None)


def rule_at(kind, step, device, lr=LR, **options):
    return Rule(kind, torch.tensor(step, device=device), torch.tensor(lr, device=device), **options)


class RowWiseAdagrad:
    def __init__(self, parameters, lr, eps):
        (self.table,), self.lr, self.eps, self.total = parameters, lr, eps, 0

    @torch.no_grad()
    def step(self):
        gradient = self.table.grad.to_dense().view(len(self.table), -1)
        self.total = self.total + gradient.square().mean(1, keepdim=True)
        self.table -= self.lr * (gradient / (self.total.sqrt() + self.eps)).view_as(self.table)


def follow_pytorch(backend, device, kind, shape, *, sparse, steps, decay=0.0, batch=40):
    generator = torch.Generator().manual_seed(0)
    expected = torch.randn(shape, generator=generator).double().requires_grad_()
    # Rows of a matrix lie inside wider ones, between canaries.
    padded = torch.full([size + 2 for size in shape], 7.0, device=device)
    inside = (slice(1, -1),) * len(shape)
    table = padded[inside].copy_(expected.detach())
    state = fresh_state(kind, table)
    eps = 1e-2  # large enough to tell SparseAdam from Adam
    if kind == "sgd":
        optimizer = torch.optim.SGD([expected], LR)
    else:
        adam = torch.optim.SparseAdam if sparse else torch.optim.Adam
        optimizer = (adam if kind == "adam" else RowWiseAdagrad)([expected], lr=LR, eps=eps)

    for step in range(1, steps + 1):
        hot = (torch.rand(batch, generator=generator) ** 3 * shape[0]).long()
        ids = hot if sparse else torch.arange(shape[0])
        gradients = torch.randn(len(ids), *shape[1:], generator=generator)
        dense = torch.zeros_like(expected).index_add_(0, ids, gradients.double())
        dense[ids] += decay * expected.detach()[ids]
        expected.grad = dense.to_sparse(1) if sparse else dense
        optimizer.step()
        rule = rule_at(kind, step, device, eps=eps, weight_decay=decay)
        given = gradients.to(device, copy=True)
        backend.update_rows(table, state, ids.to(device) if sparse else None, given, rule)
        assert sparse or torch.equal(given.cpu(), gradients)
    torch.testing.assert_close(table.cpu().double(), expected.detach(), rtol=1e-4, atol=1e-5)
    padded[inside] = 7.0
    assert (padded == 7).all()


@pytest.mark.parametrize("kind", KINDS)
def test_many_steps_with_hot_rows(backend, device, kind):
    follow_pytorch(backend, device, kind, (50, 7), sparse=True, steps=20)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sparse", [True, False], ids=["ids", "every_row"])
@pytest.mark.parametrize("shape", [(37, 33), (37,)], ids=["matrix", "vector"])
def test_weight_decay(backend, device, kind, sparse, shape):
    follow_pytorch(backend, device, kind, shape, sparse=sparse, steps=3, decay=0.1)


def test_a_batch_longer_than_the_table(backend, device):
    follow_pytorch(backend, device, "adam", (50, 7), sparse=True, steps=4, batch=60)


@pytest.mark.parametrize("width", [1, 100, 1025])
def test_odd_widths(backend, device, width):
    follow_pytorch(backend, device, "adagrad", (9, width), sparse=True, steps=2, batch=5)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("kind", "shape"), [("adam", (50, 7)), ("adagrad", (3,))])
def test_deterministic_mode_follows_pytorch_too(backend, device, kind, shape):
    follow_pytorch(backend, device, kind, shape, sparse=True, steps=2, batch=300)


@pytest.mark.usefixtures("deterministic", "huge_tiles")
def test_4096_rows_on_one_id_give_equal_bits(backend, device):
    gradients = torch.randn(4100, 7, generator=torch.Generator().manual_seed(0))
    ids = torch.full((4100,), 2)
    ids[[0, 9, 2000, 4099]] = torch.tensor([3, 0, 3, 1])
    tables = [torch.zeros(5, 7, device=device) for _ in range(2)]
    for table in tables:
        given, rule = gradients.to(device, copy=True), rule_at("sgd", 1, device, lr=1.0)
        backend.update_rows(table, RowState(), ids.to(device), given, rule)
    assert torch.equal(*tables)
    expected = torch.zeros(5, 7).double().index_add_(0, ids, -gradients.double())
    torch.testing.assert_close(tables[0].cpu().double(), expected, rtol=1e-4, atol=1e-4)


def test_no_ids_change_nothing(backend, device):
    table = torch.ones(4, 3, device=device)
    ids, rule = torch.zeros(0, dtype=torch.int64, device=device), rule_at("adam", 1, device)
    backend.update_rows(table, fresh_state("adam", table), ids, table.new_zeros(0, 3), rule)
    assert (table == 1).all()


def test_adagrad_gives_a_bf16_table_the_rounded_step_of_an_fp32_one(backend, device):
    generator = torch.Generator().manual_seed(0)
    rounded = torch.randn(6, 33, generator=generator).to(device, torch.bfloat16)
    exact = rounded.float()
    ids, gradients = torch.tensor([4, 0, 5, 2]), torch.randn(4, 33, generator=generator)
    rule = rule_at("adagrad", 1, device, lr=1.0, weight_decay=0.5)
    states = [fresh_state("adagrad", exact) for _ in range(2)]
    for table, state in zip((rounded, exact), states, strict=True):
        backend.update_rows(table, state, ids.to(device), gradients.to(device, copy=True), rule)
    torch.testing.assert_close(states[0].square, states[1].square)
    torch.testing.assert_close(rounded.float(), exact, rtol=2.0**-7, atol=1e-6)


def test_bf16_rounding_keeps_small_updates_on_average(backend, device):
    table = torch.ones(64, 100, dtype=torch.bfloat16, device=device)
    ids, change = torch.arange(64).flip(0), 2.0**-11  # an eighth of bf16's spacing below one
    gradients, rule = torch.full((64, 100), change), rule_at("sgd", 5, device, lr=1.0)
    backend.update_rows(table, RowState(), ids.to(device), gradients.to(device, copy=True), rule)
    assert (1 - table.double().mean()).item() == pytest.approx(change, rel=0.1)
    expected = counter.round_to_bf16(1 - gradients, torch.tensor(5), torch.arange(64))
    assert torch.equal(table.cpu(), expected)


@pytest.mark.parametrize("index", [-1, 4, 2**40])
@pytest.mark.parametrize("mode", ["fast", "deterministic"])
def test_a_bad_id_is_an_error_and_writes_nothing_stray(
    backend, device, settle, request, mode, index
):
    if mode == "deterministic":
        request.getfixturevalue(mode)
    table, mean, square = padded = torch.ones(3, 6, 7, device=device)
    owners = torch.full((6,), 9, dtype=torch.int32, device=device)
    state = RowState(mean[1:5], square[1:5], owners[1:5])
    ids, rule = torch.tensor([1, index], device=device), rule_at("adam", 1, device)
    with pytest.raises(IndexError):  # noqa: PT012
        backend.update_rows(table[1:5], state, ids, table.new_full((2, 7), 3.0), rule)
        settle()
    assert (padded[:, [0, 1, 3, 4, 5]] == 1).all()
    assert owners[0] == owners[5] == 9


def test_the_last_row_of_a_table_of_over_2_to_the_31_elements(backend, device):
    rows, width = 2**24 + 3, 128
    if device.type == "cuda":
        table = torch.zeros(rows, width, dtype=torch.bfloat16, device=device)
    else:  # anonymous pages take no memory until they are touched
        pages = mmap.mmap(-1, rows * width * 2)
        table = torch.frombuffer(pages, dtype=torch.bfloat16).view(rows, width)
    table[-1] = 2
    last = torch.tensor([rows - 1], device=device)
    architecture = Architecture(width, 0, (), has_output=False)
    head = torch.zeros(0, device=device)
    model = Model(architecture, Table(None, table), Table(None, table), head)
    objective = Objective("given", torch.ones(1, 1, device=device))
    result = backend.loss(model, Batch(last, last[:, None]), objective, True)
    assert result.value == 4 * width

    rule = rule_at("sgd", 1, device, lr=0.25)
    backend.update_rows(table, RowState(), last, result.gradients.item_rows, rule)
    assert (table[-1] == 1.5).all()
    # An offset cut to 31 bits would land on row 2.
    assert not table[:1000].any()
    assert not table[-1000:-1].any()
