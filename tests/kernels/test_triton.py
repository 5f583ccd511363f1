"""What the Triton back end promises beyond the contract."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ncf_fast.ops.backends import why_not
from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels import reference
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Batch,
    Halves,
    KernelError,
    Model,
    Objective,
    RowState,
    Rule,
    Seen,
    SortedPairs,
    Table,
)
from oracle import Oracle

triton = pytest.importorskip("triton")

from ncf_fast_kernels import gpu  # noqa: E402
from ncf_fast_kernels.gpu import first_use, operations, ranking, tiling  # noqa: E402

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NORMALISED = Architecture(3, 16, (16,), cosine=True, batch_norm=True, dropout=0.1)
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def small_batch(device=DEVICE, columns=3):
    ids = torch.arange(5 * columns, device=device)
    return Batch(ids[:5].clone(), ids.view(5, columns), seed=ids.new_ones(()))


def whole_job(backend, shape, head, tables, precision="fp32", share=False):
    """Sample, take the loss, update every weight, score and rank, all on the tensors' device."""
    device = head.device
    model = Model(shape, *(Table.from_packed(table, shape) for table in tables), head, precision)
    ids, one = torch.arange(20, device=device), torch.ones((), dtype=torch.int64, device=device)
    pairs = SortedPairs((ids // 2).int(), ids.int(), ids[:11] * 2, len(tables[1]))
    batch = backend.sample(pairs, ids, 0 if share else 2, one)
    batch = batch._replace(shared=ids if share else None, seed=one)
    result = backend.loss(model, batch, Objective("softmax", l2=0.01), True)
    touched = batch.users, batch.item_ids, None
    for table, rows, gradients in zip((*tables, head), touched, result.gradients, strict=True):
        state = RowState(square=table.new_ones(len(table)))
        backend.update_rows(table, state, rows, gradients, Rule("adagrad", one, one / 10))
    scores = backend.score(model, batch._replace(shared=None)).value

    def halves(table):
        mlp = table[:, :1] * head[: shape.hidden[0]] if shape.hidden else None
        return Halves(mlp, table[:, shape.mlp_dim :].contiguous() if shape.factors else None)

    plain = replace(shape, batch_norm=False, dropout=0.0)
    model = model._replace(architecture=plain, head=head[: plain.head_size])
    seen = Seen(pairs.offsets[:-1], pairs.offsets[1:], pairs.items)
    best = backend.top_k(model, halves(tables[0][:10]), halves(tables[1]), seen, 3)
    return result.value, scores, best, head, tables


def weights(shape, device):
    generator = torch.Generator().manual_seed(0)
    head = torch.randn(shape.head_size, generator=generator) / 8
    tables = [torch.randn(rows, shape.width, generator=generator) for rows in (23, 300)]
    return head.to(device), [table.to(device) for table in tables]


@pytest.mark.parametrize(
    ("shape", "share"),
    [
        (SHAPES["paper"], False),
        (SHAPES["mf"], True),
        pytest.param(SHAPES["mlperf"], False, marks=pytest.mark.exhaustive),
    ],
)
def test_a_whole_job_on_the_default_tiles(shape, share, monkeypatch):
    monkeypatch.setattr(ranking, "BLOCK_SCORES", 4096)  # three blocks of users
    actual = whole_job(gpu, shape, *weights(shape, DEVICE), share=share)
    expected = whole_job(reference, shape, *weights(shape, "cpu"), share=share)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("mode", [nullcontext, FakeTensorMode], ids=["meta", "fake"])
@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize(
    "shape", [SHAPES["mf"], SHAPES["paper"], NORMALISED, Architecture(8, 8, (8, 300))]
)
def test_a_whole_job_reads_nothing_back_and_stays_on_its_device(
    request, shape, is_deterministic, mode
):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    with mode():
        head = torch.empty(shape.head_size, device="meta")
        tables = [head.new_empty(rows, shape.width) for rows in (23, 300)]
        assert gpu.unsupported_table(head) is None
        outputs = whole_job(gpu, shape, head, tables, "bf16", share=not shape.hidden)
    assert all(tensor.is_meta for tensor in tree_leaves(outputs))


def test_indices_on_another_device_are_noticed():
    with pytest.raises(RuntimeError, match="several devices"):
        gpu.score(Oracle(SHAPES["paper"]).as_model("meta"), small_batch("cpu"))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "shape",
    [
        SHAPES["mf"],
        SHAPES["paper"],
        SHAPES["mid"],
        Architecture(64, 32, (64, 32)),
        Architecture(0, 16, (16,)),
    ],
)
def test_loss_and_backward_are_one_launch(shape, monkeypatch):
    arguments = Oracle(shape).as_model(DEVICE), small_batch(columns=2), Objective("bpr"), True
    gpu.loss(*arguments)  # past the first-use check
    launched, interface = [], triton.runtime.KernelInterface
    with_grid = interface.__getitem__

    def counted(kernel, grid):
        launched.append(kernel)
        return with_grid(kernel, grid)

    monkeypatch.setattr(interface, "__getitem__", counted)
    with Recorder() as recorder:
        gpu.loss(*arguments)
    assert launched == [gpu.fused.fused_kernel if shape.hidden else gpu.chained.chained_kernel]
    interpreters_own = {"empty", "set_", "copy_"}
    assert recorder.names - interpreters_own <= {"new_empty", "new_zeros", "slice", "alias", "sum"}


@pytest.mark.usefixtures("guarded_allocations")
@pytest.mark.parametrize("design", ["fused", "chained", "shared"])
def test_bad_indices_give_nan_and_no_gradient(monkeypatch, design):
    monkeypatch.setattr(tiling, "design_of", lambda *_: design)
    model = Oracle(SHAPES["mf" if design == "shared" else "paper"]).as_model(DEVICE, "strided")
    batch = small_batch(columns=1 if design == "shared" else 3)
    batch.users[1], batch.items[3, -1] = -1, 31  # each just beside its table, where NaN lies
    if design == "shared":
        batch = batch._replace(shared=torch.tensor([4, 31], device=DEVICE))
    flag = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    result = operations.loss_and_gradients(model, batch, Objective("softmax", l2=0.1), flag)
    assert flag == 1
    assert result.value.isnan()
    assert all(gradient.isfinite().all() for gradient in result.gradients)
    bad = (batch.users[:, None] < 0) | (batch.items > 30)
    silent = bad.flatten().tolist() + ([False, True] if design == "shared" else [])
    assert (~result.gradients.item_rows.any(1)).tolist() == silent
    assert not result.gradients.user_rows[1].any()
    if design != "shared":
        scores = operations.run_pass(model, batch, flag).scores
        assert torch.equal(scores.isnan(), bad)


def test_a_flag_set_late_raises_once_from_the_next_call():
    model = Oracle(SHAPES["mf"]).as_model(DEVICE)
    gpu.score(model, small_batch())
    gpu.launch.FAULTS[model.head.device].flag.fill_(1)
    with pytest.raises(IndexError, match="earlier call"):
        gpu.score(model, small_batch())
    gpu.raise_pending_index_error(DEVICE)


def test_a_position_outside_the_pairs_is_an_error():
    ids = torch.arange(3, device=DEVICE)
    with pytest.raises(IndexError):  # noqa: PT012
        gpu.sample(SortedPairs(ids[:2].int(), ids[:2].int(), ids, 5), ids, 1, ids[0])
        gpu.raise_pending_index_error(DEVICE)


def test_a_nan_update_survives_rounding_to_bf16():
    table = torch.ones(1, 64, dtype=torch.bfloat16, device=DEVICE)
    nan = torch.full((1, 64), 0x7FFFFFFF, dtype=torch.int32, device=DEVICE).view(torch.float32)
    one = torch.ones((), dtype=torch.int64, device=DEVICE)
    gpu.update_rows(table, RowState(), None, nan, Rule("sgd", one, one.float()))
    assert table.isnan().all()


def test_fp16_tables_are_read():
    model = Oracle(SHAPES["mf"]).as_model(DEVICE, dtype=torch.float16)
    assert why_not("triton", model) is None
    torch.testing.assert_close(
        gpu.score(model, small_batch()), reference.score(model, small_batch())
    )


def test_reasons_for_declining(monkeypatch):
    assert "float64" in why_not("triton", Oracle(SHAPES["mf"]).as_model(dtype=torch.float64))
    reason = gpu.unsupported_device.__wrapped__
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    assert "TRITON_INTERPRET=1" in reason(torch.device("cpu"))
    assert "NVIDIA" in reason(torch.device("mps"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7 + device.index, 0))
    assert "is sm_70" in reason(torch.device("cuda", 0))
    assert reason(torch.device("cuda", 1)) is None


@pytest.fixture
def verdicts(monkeypatch):
    """First-use checks, switched on for this device, with nothing remembered."""
    monkeypatch.setattr(first_use, "CHECKED_DEVICES", {DEVICE.type})
    monkeypatch.setattr(first_use, "VERDICTS", {})
    return first_use.VERDICTS


@pytest.mark.parametrize(
    ("shape", "precision"),
    [
        (SHAPES["mf"], "fp32"),
        (SHAPES["paper"], "bf16"),
        (SHAPES["mid"], "tf32"),
        pytest.param(NORMALISED, "tf32", marks=pytest.mark.exhaustive),
    ],
)
def test_sound_kernels_pass_their_first_use(verdicts, shape, precision):
    state = torch.get_rng_state()
    whole_job(gpu, shape, *weights(shape, DEVICE), precision, share=not shape.hidden)
    assert {key[0] for key in verdicts} == {
        "sampling",
        "the loss",
        "row updates",
        "scores",
        "top-k",
    }
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("module", "kernel"),
    [
        ("chained", "chained_kernel"),
        ("sampling", "sample_kernel"),
        ("duplicates", "merge_kernel"),
        ("ranking", "mark_seen_kernel"),
    ],
)
def test_a_wrong_kernel_fails_its_first_use(verdicts, monkeypatch, module, kernel):
    module = getattr(gpu, module)
    launch = module.launch

    def faulty(function, grid, first, *arguments, **options):
        if function is not getattr(module, kernel):
            launch(function, grid, first, *arguments, **options)
        elif kernel not in ("merge_kernel", "mark_seen_kernel"):  # which are left out altogether
            launch(function, grid, first, *arguments, **options)
            spoilt = gpu.launch.first_tensor(first)
            spoilt[0] += spoilt.max()

    monkeypatch.setattr(module, "launch", faulty)
    with pytest.raises(KernelError, match="differs from the reference"):
        whole_job(gpu, SHAPES["mf"], *weights(SHAPES["mf"], DEVICE))


def test_a_compile_failure_is_remembered_for_its_variant_alone(verdicts, monkeypatch):
    def failing(*arguments, **options):
        raise triton.runtime.OutOfResources(2, 1, "shared memory")

    table, one = torch.ones(4, 3, device=DEVICE), torch.ones((), dtype=torch.int64, device=DEVICE)
    arguments = RowState(), None, torch.ones_like(table), Rule("sgd", one, one.float())
    with monkeypatch.context() as patch:
        patch.setattr(gpu.updates, "launch", failing)
        with pytest.raises(KernelError, match="shared memory"):
            gpu.update_rows(table, *arguments)
    with pytest.raises(KernelError, match="shared memory"):
        gpu.update_rows(table, *arguments)
    assert (table == 1).all()
    unaligned = torch.ones(4, 5, device=DEVICE)[:, 1:4]
    gpu.update_rows(unaligned, *arguments)
    assert not unaligned.any()


def test_named_shapes_get_their_designs():
    designs = [tiling.design_of(shape) for shape in (*SHAPES.values(), NORMALISED)]
    assert designs == ["chained", "fused", "fused", "chained", "layered"]


@needs_gpu
def test_a_cuda_graph_replays_the_loss_and_reports_a_bad_index():
    model, batch = Oracle(SHAPES["paper"]).as_model(DEVICE), small_batch()
    expected = gpu.loss(model, batch, Objective("bpr"), True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gpu.loss(model, batch, Objective("bpr"), True)
    graph.replay()
    torch.testing.assert_close(result, expected)
    batch.items[0, 0] = 31
    graph.replay()
    with pytest.raises(IndexError):
        gpu.raise_pending_index_error(DEVICE)
