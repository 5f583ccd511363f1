"""Capture and replay: on a GPU with CUDA's graphs, and elsewhere with a stand-in for them."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ncf_fast import Recommender, functional, nn
from ncf_fast.ops import graph
from ncf_fast.ops.graph import WARM_UP_STEPS, Graphed
from ncf_fast.optim import FusedStep, LazyAdam

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("backend", ["triton"])
HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


class RecordedGraph(TorchDispatchMode):
    """As CUDA does, it records launches without running them, and replays them on the same memory.

    A read breaks the capture, whose end then fails too.
    """

    def __init__(self):
        super().__init__()
        self.launches, self.is_broken = [], False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        launch = partial(function, *args, **(kwargs or {}))
        if function is torch.ops.aten._local_scalar_dense.default:
            self.is_broken = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if function._schema.is_mutable:
            self.launches.append(launch)
            return (kwargs or {}).get("out", args[0]) if function._schema.returns else None
        results = launch()
        targets = tree_leaves(results)
        if not function.is_view and isinstance(targets[0], torch.Tensor):
            self.launches.append(lambda: torch._foreach_copy_(targets, tree_leaves(launch())))
        return results

    def replay(self):
        for launch in self.launches:
            launch()


@pytest.fixture(autouse=True)
def captures(monkeypatch, backend):
    """Lists the graphs that are made. Without a GPU they are stand-ins, over the interpreter."""
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr(graph, "CAPTURE_FAILED", threading.Event())
    made, active, new_graph = [], {}, torch.cuda.CUDAGraph if HAS_GPU else RecordedGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(new_graph()) or made[-1])
    if HAS_GPU:
        yield made
        return
    run = InterpretedFunction.run

    def launch(*arguments, **options):
        if is_capturing():
            active[threading.get_ident()].launches.append(partial(run, *arguments, **options))
        else:
            run(*arguments, **options)

    def is_capturing(like=None):
        return threading.get_ident() in active

    @contextmanager
    def capture(recorded, *arguments, **options):
        assert not active, "one capture at a time"
        active[threading.get_ident()] = recorded
        try:
            with recorded:
                yield
        finally:
            active.clear()
            if recorded.is_broken:
                raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr("ncf_fast_kernels.gpu.launch.is_capturing", is_capturing)
    stand_ins = {
        "graph": capture,
        "is_current_stream_capturing": is_capturing,
        "graph_pool_handle": tuple,
        "Stream": lambda device=None: None,
        "stream": nullcontext,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        monkeypatch.setattr(torch._C, name, lambda *_: None, raising=False)
    graph.GRAPHED_DEVICES.add("cpu")
    yield made
    graph.GRAPHED_DEVICES.remove("cpu")


class Total:
    """The simplest step: it adds up its batches."""

    def __init__(self, device):
        self.value = torch.zeros((), dtype=torch.int64, device=device)
        self.graphed, self.python_calls, self.during_capture = Graphed(), 0, lambda: None

    def step(self, batch):
        self.python_calls += 1
        if torch.cuda.is_current_stream_capturing():
            self.during_capture()
        self.value.add_(batch.sum())

    def add(self, *numbers):
        self.graphed(self.step, torch.tensor(numbers, device=self.value.device))

    def warmed_up(self):
        for _ in range(WARM_UP_STEPS):
            self.add(0)
        return self


def test_each_batch_counts_once_whether_graphed_or_not(device):
    total = Total(device)
    with torch.inference_mode():
        total.add(1)
    for power in range(1, 8):
        total.add(10**power)
    total.add(1, 1)
    assert int(total.value) == 11_111_113
    assert total.python_calls == WARM_UP_STEPS + 2  # the capture, and the batch of another shape


def test_a_failed_capture_is_an_error_after_which_all_goes_on_without_graphs(device):
    total = Total(device).warmed_up()
    total.during_capture = total.value.item
    with pytest.raises(RuntimeError, match=r"could not be captured.*Call again"):
        total.add(5)
    total.add(7)
    other = Total(device).warmed_up()
    other.add(1)
    assert (int(total.value), int(other.value), other.graphed.graph) == (7, 1, None)
    assert 0 < float(torch.rand(100, device=device).sum()) < 100


def run_out_of_memory(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_a_capture_that_finds_the_device_full_says_so_and_takes_no_step(device):
    total = Total(device).warmed_up()
    total.during_capture = run_out_of_memory
    with pytest.raises(torch.OutOfMemoryError, match="no room for a training step"):
        total.add(5)
    total.add(7)
    assert int(total.value) == 7


def test_threads_capture_in_turn(device):
    first, second = Total(device).warmed_up(), Total(device).warmed_up()
    batch = torch.tensor([2], device=device)
    thread = threading.Thread(target=second.graphed, args=(second.step, batch))

    def let_the_other_try():
        thread.start()
        thread.join(0.2)
        assert thread.is_alive()

    first.during_capture = let_the_other_try
    first.add(1)
    thread.join()
    assert (int(first.value), int(second.value)) == (1, 2)


class Loop:
    """A `FusedStep`, beside ordinary steps of plain PyTorch from the same weights."""

    def __init__(self, module, loss=nn.BPRLoss):
        twin = copy.deepcopy(module)
        twin.backend = "reference"
        self.criteria = [loss(module), loss(twin)]
        self.optimizers = [
            LazyAdam(each.parameters(), 0.01, eps=1e-3, backend=each.backend)
            for each in (module, twin)
        ]
        self.fused = FusedStep(self.criteria[0], self.optimizers[0])

    def plain_step(self, *batch):
        self.optimizers[1].zero_grad()
        loss = self.criteria[1](*batch)
        loss.backward()
        self.optimizers[1].step()
        return loss.detach()

    def step(self, *batch):
        seed, losses = int(torch.randint(1000, ())), []
        for step in (self.fused, self.plain_step):
            torch.manual_seed(seed)
            losses.append(step(*batch))
        self.assert_alike(*losses)

    def assert_alike(self, ours=0, theirs=0):
        weights = [each.state_dict() for each in self.criteria]
        torch.testing.assert_close((ours, weights[0]), (theirs, weights[1]), rtol=1e-4, atol=1e-4)


@pytest.fixture
def triples(draw):
    def triples(rows=9):
        users, items = draw(rows, 2)
        return users, items[:, 0].clone(), items[:, 1].clone()

    return triples


@pytest.fixture
def loop(build, triples):
    """Its next step is the one that is captured."""
    loop = Loop(build("gmf", sparse=True)[0])
    for _ in range(WARM_UP_STEPS):
        loop.step(*triples())
    return loop


def test_replays_follow_the_rate_and_other_changes_start_a_new_graph(build, draw, captures):
    loop = Loop(build(sparse=True, dropout=0.3)[0], nn.BCEWithLogitsLoss)
    for l2 in (0.0, 0.1):
        for number in range(WARM_UP_STEPS + 2):
            for criterion, optimizer in zip(loop.criteria, loop.optimizers, strict=True):
                criterion.l2, optimizer.param_groups[0]["lr"] = l2, 0.01 / (1 + number)
            users, items = draw(5, 2)
            loop.step(users, items, items > 9)
    assert len(captures) == 2


def test_a_replay_writes_to_no_table_that_was_replaced(loop, triples):
    loop.step(*triples())
    table = loop.criteria[0].model.item_embedding.weight
    old, table.data = table.data, table.data.clone()
    before = old.clone()
    loop.step(*triples())
    assert torch.equal(old, before)


def test_deterministic_mode_starts_a_new_graph(loop, triples, captures, request):
    loop.step(*triples())
    request.getfixturevalue("deterministic")
    for _ in range(WARM_UP_STEPS + 1):
        assert len(captures) == 1
        loop.step(*triples())
    assert len(captures) == 2


@pytest.fixture
def late_index_errors(monkeypatch):
    """Under the interpreter too, a bad index is reported by a later call."""
    if not HAS_GPU:
        from ncf_fast_kernels.gpu import launch

        def keep_flagged(*arguments):
            launch.fault_on(torch.device("cpu")).word[0] = 1

        for module in ("steps", "operations"):
            monkeypatch.setattr(f"ncf_fast_kernels.gpu.{module}.check_batch", keep_flagged)


@pytest.mark.parametrize("good_steps", [WARM_UP_STEPS - 1, WARM_UP_STEPS + 1])
@pytest.mark.parametrize("model", ["mf", "neumf"])
def test_a_bad_index_in_or_before_a_graph_is_raised_and_spoils_nothing(
    build, triples, device, late_index_errors, model, good_steps
):
    module = build(model, sparse=True)[0]
    step = Loop(module).fused
    for _ in range(good_steps):
        step(*triples())
    batch = triples()
    batch[0][1], batch[1][2], batch[2][3] = module.num_users, -1, module.num_items
    assert step(*batch).isnan()  # reading it waits for the device
    with pytest.raises(IndexError, match="earlier call"):
        step(*triples())
    assert step(*triples()).isfinite()
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert not graph.CAPTURE_FAILED.is_set()


@pytest.mark.parametrize("bad", [31, -1, (1 << 32) + 1])
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_bad_index_reaches_neither_torch_nor_a_gradient(
    build, triples, device, late_index_errors, bad, reduction
):
    module, batch = build()[0], triples()
    batch[2][3] = bad
    loss = nn.BPRLoss(module, l2=0.01, reduction=reduction)(*batch).sum()
    with pytest.raises(IndexError):
        functional.check_indices(device)
    loss.backward()
    with suppress(IndexError):  # if the backward pass met it again
        functional.check_indices(device)
    assert loss.isnan()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


def test_a_step_that_finds_the_device_full_changes_nothing(loop, triples, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr("ncf_fast_kernels.gpu.steps.run_pass", run_out_of_memory)
        with pytest.raises(torch.OutOfMemoryError, match="smaller batches"):
            loop.fused(*triples(20))
    loop.step(*triples())


def test_a_fit_that_finds_the_device_full_keeps_the_last_model(halves, device, monkeypatch):
    model = Recommender("mf", factors=8, epochs=0, backend="triton", device=str(device))
    before = model.fit(halves[0]).item_vectors().copy()
    monkeypatch.setattr("ncf_fast_kernels.gpu.steps.run_pass", run_out_of_memory)
    for train in (model.set_params(epochs=1).fit, partial(model.partial_fit, epochs=1)):
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            train(halves[1])
        assert (model.item_vectors() == before).all()


def test_a_callers_own_graph_takes_the_step_in(loop, triples, captures):
    held = triples()
    with torch.cuda.graph(own := torch.cuda.CUDAGraph()):
        loop.fused(*held)
    for _ in range(2):
        torch._foreach_copy_(held, triples())
        own.replay()
        loop.plain_step(*held)
    loop.assert_alike()
    assert captures == [own]


@needs_gpu
def test_a_replay_keeps_to_the_current_stream_and_never_waits(loop, triples):
    batches, stream = [triples() for _ in range(3)], torch.cuda.Stream()
    loop.step(*triples())
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            for batch in batches:
                torch.cuda._sleep(10**7)  # any other stream would run ahead of the copies
                loop.fused(*map(torch.clone, batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    for batch in batches:
        loop.plain_step(*batch)
    loop.assert_alike()


@needs_gpu
def test_plain_pytorch_raises_for_a_bad_index_and_keeps_the_context(build, triples):
    step, batch = Loop(build(sparse=True, backend="reference")[0]).fused, triples()
    for _ in range(WARM_UP_STEPS + 2):
        step(*batch)
    with pytest.raises(IndexError, match="item index"):
        step(batch[0], batch[1], batch[2] + 31)
    assert step(*batch).isfinite()


@needs_gpu
@pytest.mark.parametrize("beside", ["recommend", "fit"])
def test_updates_capture_while_another_thread_works(halves, beside):
    def new_model():
        return Recommender("mf", epochs=1, batch_size=256, device="cuda").fit(halves[0])

    model = new_model()
    work = new_model if beside == "fit" else partial(model.recommend, model.user_ids_[0])
    with ThreadPoolExecutor(1) as pool:
        updates = pool.submit(lambda: [model.partial_fit(halves[0], epochs=1) for _ in range(4)])
        while not updates.done():
            work()
        updates.result()
    assert not graph.CAPTURE_FAILED.is_set()


@needs_gpu
def test_distributed_data_parallel_takes_dense_gradients_over_nccl(build, triples):
    module, batch = build()[0], triples()
    expected = torch.autograd.grad(nn.BPRLoss(module)(*batch), list(module.parameters()))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.nn.parallel.DistributedDataParallel(nn.BPRLoss(module))(*batch).backward()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(tuple(each.grad for each in module.parameters()), expected)
