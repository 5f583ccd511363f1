"""The loss and the top-k of query vectors, against float64."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ncf_fast import functional, optim
from ncf_fast.ops import backends
from oracle import NEGATIVES, assert_matches, check_retrieval, retrieval_batch, retrieval_terms

on_the_cpu = pytest.mark.parametrize("backend", ["numba"])


@pytest.fixture
def in_chunks(backend, monkeypatch):
    monkeypatch.setattr(backends.load(backend), "MOST_SHARED", 16)


@pytest.mark.parametrize(("reduction", "sparse"), [("mean", False), ("sum", True), ("none", False)])
@pytest.mark.parametrize("kind", NEGATIVES)
def test_loss_and_gradients(backend, device, kind, reduction, sparse):
    check_retrieval(kind, backend, device=device, reduction=reduction, sparse=sparse)


@pytest.mark.usefixtures("in_chunks")
@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize(("reduction", "sparse"), [("mean", False), ("sum", True), ("none", False)])
@pytest.mark.parametrize("kind", ["catalog", "batch", "shared"])
def test_negatives_in_chunks(backend, kind, reduction, sparse):
    check_retrieval(kind, backend, 17, 33, reduction=reduction, sparse=sparse)


@on_the_cpu
@pytest.mark.usefixtures("in_chunks")
def test_hundreds_of_chunks_keep_a_small_loss(backend):
    """Each chunk holds less of the softmax than float32 could add to the positive's 1."""
    queries, items = torch.ones(1, 1, requires_grad=True), torch.zeros(600, 1)
    items[7] = 20
    loss = functional.retrieval_loss(queries, items, torch.tensor([7]))
    expected = retrieval_terms(queries, items, torch.tensor([7]), None)[0]
    torch.testing.assert_close(loss, expected.float(), rtol=1e-4, atol=0)
    gradients = (torch.autograd.grad(each, queries) for each in (loss, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


@on_the_cpu
@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("kind", ["catalog", "batch"])
def test_on_two_threads(backend, monkeypatch, kind):
    monkeypatch.setattr("ncf_fast_kernels.tasks.LEAST_FLOPS", 1)
    check_retrieval(kind, backend, 150, 40, reduction="none", sparse=kind == "batch")


def test_rows_wider_than_a_tile(backend, device):
    check_retrieval("catalog", backend, 5, 9, 600, device=device)


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_tensor_holds_the_logits_or_a_second_gradient(backend, monkeypatch, reduction):
    class Storages(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for each in filter(torch.is_tensor, tree_leaves(result)):
                if each.untyped_storage().nbytes() >= items.nbytes:
                    large[each.untyped_storage().data_ptr()] = each  # so that none is used again
            return result

    monkeypatch.setattr(backends.load(backend), "MOST_SHARED", 1024)
    large, (queries, items, positives, _) = {}, retrieval_batch("catalog", 40, 2000, 16)
    loss = partial(functional.retrieval_loss, reduction=reduction, backend=backend)
    with Storages():
        (gradient,) = torch.autograd.grad(loss(queries, items, positives).sum(), items)
    assert set(large) - {items.data_ptr()} == {gradient.untyped_storage().data_ptr()}
    assert gradient.untyped_storage().nbytes() < 1.1 * items.nbytes


def test_a_batch_of_one_positive_has_no_negatives(backend, device):
    for rows in (1, 4):
        queries, items, positives, _ = retrieval_batch("batch", rows, device=device)
        loss = functional.retrieval_loss(queries, items, positives * 0, "batch", backend=backend)
        loss.backward()
        assert (loss.item(), queries.grad.any(), items.grad.any()) == (0, False, False)


@pytest.mark.parametrize("kind", NEGATIVES)
def test_an_empty_batch(backend, device, kind):
    queries, items, positives, negatives = retrieval_batch(kind, device=device)
    batch = queries[:0], items, positives[:0], negatives[:0] if kind == "own" else negatives
    loss = functional.retrieval_loss(*batch, backend=backend)
    terms = functional.retrieval_loss(*batch, reduction="none", backend=backend)
    (loss + terms.sum()).backward()
    assert (loss.item(), terms.shape, items.grad.any()) == (0, (0,), False)


@pytest.mark.parametrize("kind", ["catalog", "shared"])
def test_strided_narrow_and_computed_arguments(backend, device, kind):
    def loss(queries, items, positives, negatives, log_probability, **options):
        def strided(values):
            return torch.stack([values, values], -1)[..., 0]

        negatives = None if negatives is None else strided(negatives.int())
        batch = *map(strided, (queries, items, positives.short())), negatives
        options |= {"log_probability": strided(log_probability.double()), "sparse": True}
        return functional.retrieval_loss(*batch, **options)

    check_retrieval(kind, backend, loss=loss, device=device)  # whose gradients must be dense


@on_the_cpu
@pytest.mark.parametrize("kind", ["batch", "own"])
def test_a_learned_weight_gets_its_gradient(backend, kind):
    batch, weight = retrieval_batch(kind), torch.rand(9, requires_grad=True)
    functional.retrieval_loss(*batch, weight=weight, reduction="sum").backward()
    assert_matches(weight.grad, retrieval_terms(*batch).detach())


@on_the_cpu
def test_a_second_backward_adds_the_same_gradient(backend):
    batch = retrieval_batch("catalog", 3, 100)
    loss = functional.retrieval_loss(*batch)
    loss.backward(retain_graph=True)
    first = batch[1].grad.clone()
    loss.backward()
    torch.testing.assert_close(batch[1].grad, 2 * first)


def test_float64_stays_float64():
    queries, items, *rest = retrieval_batch("catalog")
    loss = functional.retrieval_loss(queries, items.double(), *rest, backend="reference")
    torch.testing.assert_close(loss, retrieval_terms(queries, items, *rest).mean())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(backend, device, dtype):
    inputs, items, *rest = retrieval_batch("shared", device=device)
    with torch.autocast(device.type, dtype):
        queries = inputs @ torch.eye(7, device=device)
        loss = functional.retrieval_loss(queries, items, *rest, sparse=True, backend=backend)
        scores, _ = functional.top_k(queries, items, 1, backend=backend)
    assert (queries.dtype, loss.dtype, scores.dtype) == (dtype, torch.float32, torch.float32)
    expected = retrieval_terms(*(each.cpu() for each in (inputs, items, *rest))).mean()
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    gradients = (torch.autograd.grad(each, (inputs, items)) for each in (loss, expected))
    for ours, exact in zip(*gradients, strict=True):
        assert (ours.to_dense() - exact).norm() < 0.02 * exact.norm()


@on_the_cpu
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("catalog", {}),
        ("batch", {"sparse": True}),
        ("shared", {"reduction": "none"}),
        ("own", {"sparse": True}),
    ],
)
def test_compiles_whole_for_changing_batch_sizes(backend, kind, options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    loss = torch.compile(functional.retrieval_loss, fullgraph=True, backend=counter)
    for rows in (9, 12, 17):
        check_retrieval(kind, backend, rows, loss=loss, **options)
    assert counter.frame_count == 2


@on_the_cpu
@pytest.mark.parametrize("kind", ["catalog", "batch"])
@pytest.mark.parametrize(
    "optimizer", [optim.LazyAdam, torch.optim.SparseAdam, torch.optim.SGD, optim.RowWiseAdagrad]
)
def test_sparse_steps_of_a_table_that_also_feeds_the_encoder(backend, optimizer, kind):
    _, start, positives, negatives = retrieval_batch(kind)
    histories = torch.randint(20, (9, 2))

    def trained(loss):
        table = torch.nn.Embedding.from_pretrained(start.detach().clone(), False, sparse=True)
        stepper = optimizer(table.parameters(), lr=0.05)
        for _ in range(3):
            stepper.zero_grad()
            loss(table(histories).mean(1), table.weight, positives, negatives).backward()
            if loss is not fused:
                table.weight.grad = table.weight.grad.to_sparse(1)
            stepper.step()
        return table.weight

    fused = partial(functional.retrieval_loss, sparse=True)
    ours, plain = trained(fused), trained(lambda *batch: retrieval_terms(*batch).mean())
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4)
    assert not torch.equal(ours, start)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"queries": torch.ones(9, 6)}, ValueError, r"queries must be \[rows, 7\]"),
        ({"queries": torch.ones(3, 3, 7)}, ValueError, r"queries must be \[rows, 7\]"),
        ({"queries": torch.ones(9, 7).long()}, TypeError, "queries .* floating-point"),
        ({"queries": torch.ones(9, 7, device="meta")}, ValueError, "share a device"),
        ({"items": torch.nn.Embedding(31, 7)}, TypeError, "items must be a tensor"),
        ({"items": torch.ones(31)}, ValueError, "items must be"),
        ({"items": torch.ones(31, 7).to_sparse()}, TypeError, "items must be a dense"),
        ({"items": torch.ones(0, 7)}, ValueError, "at least one item"),
        ({"positives": torch.arange(8)}, ValueError, "positives has 8 rows, but queries has 9"),
        ({"positives": torch.ones(9)}, TypeError, "positives must hold integer"),
        ({"positives": torch.arange(9) - 1}, IndexError, "index -1"),
        ({"negatives": "all"}, ValueError, 'None, "batch" or a tensor'),
        ({"negatives": torch.arange(9)}, ValueError, r"\[1, K\] or \[9, K\]"),
        ({"negatives": torch.ones(2, 4).long()}, ValueError, r"\[1, K\] or \[9, K\]"),
        ({"negatives": torch.ones(1, 0).long()}, ValueError, "at least one item"),
        ({"negatives": torch.tensor([[31]])}, IndexError, "index 31"),
        ({"negatives": torch.full((9, 2), 31), "reduction": "none"}, IndexError, "index 31"),
        ({"temperature": float("nan")}, ValueError, "temperature must be"),
        ({"temperature": float("inf")}, ValueError, "temperature must be"),
        ({"temperature": torch.ones((), requires_grad=True)}, ValueError, "temperature gets no"),
        ({"log_probability": torch.zeros(9)}, ValueError, r"log_probability must be \[31\]"),
        ({"log_probability": torch.zeros(31, requires_grad=True)}, ValueError, "no gradient"),
        ({"weight": torch.ones(8)}, ValueError, "weight must be"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    batch = dict(zip(("queries", "items", "positives"), retrieval_batch("catalog"), strict=False))
    with pytest.raises(error, match=message):
        functional.retrieval_loss(**batch | changes)


@pytest.mark.parametrize("k", [4, 40])
def test_top_k_leaves_out_what_was_seen_and_pads(backend, device, k):
    queries, items, positives, _ = retrieval_batch("catalog", device=device)
    seen, exact = (torch.arange(10), positives), (queries.double() @ items.double().T).detach()
    exact = torch.nn.functional.pad(exact, (0, 9), value=-torch.inf)
    expected = exact.scatter(1, positives[:, None], -torch.inf).cpu().topk(k)
    scores, rows = functional.top_k(queries, items.T.contiguous().T, k, seen=seen, backend=backend)
    assert_matches(scores, expected.values)
    assert torch.equal(rows.cpu(), expected.indices.masked_fill(expected.values.isinf(), -1))
    assert not scores.requires_grad


@pytest.mark.filterwarnings("error:Dynamo")
def test_top_k_runs_outside_a_compiled_graph():
    queries, items, *_ = retrieval_batch("catalog")
    found = torch.compile(functional.top_k, backend="eager")(queries, items, 3)
    torch.testing.assert_close(found, functional.top_k(queries, items, 3))


def test_top_k_of_nothing_and_of_bad_arguments():
    queries, items, *_ = retrieval_batch("catalog")
    assert functional.top_k(queries[:0], items, 3)[1].shape == (0, 3)
    assert functional.top_k(queries, items[:0], 1)[1].tolist() == [[-1]] * 9
    with pytest.raises(ValueError, match="k must be"):
        functional.top_k(queries, items, 0)
    with pytest.raises(ValueError, match="offsets must be 10"):
        functional.top_k(queries, items, 1, seen=([0, 1], [2]))
