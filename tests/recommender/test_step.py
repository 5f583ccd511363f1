"""The step as a GPU runs it: with no reads on the host, and replayed from a graph."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ncf_fast import Recommender, nn
from ncf_fast.data.lists import Lists
from ncf_fast.ops import dispatch
from ncf_fast.ops.graph import WARM_UP_STEPS, Graphed
from ncf_fast.training.defaults import resolve
from ncf_fast.training.examples import examples_of
from ncf_fast.training.recipe import sizes_of
from ncf_fast.training.trainer import Trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
VARIANTS = [
    {"dropout": 0.1, "negative_sampling": "popularity"},
    {"loss": "bce", "batch_norm": True, "optimizer": "rowwise_adagrad"},
    {"hidden": (256, 128), "mlp_dim": 128, "optimizer": "adam", "precision": "bf16"},
    {"model": "mf", "shared_negatives": True, "negative_sampling": "popularity"},
    {"model": "gmf", "table_dtype": "bf16", "optimizer": "sgd", "loss": "softmax"},
]


@pytest.mark.parametrize("fake", [False, True], ids=["bare", "fake"])
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_the_step_neither_reads_back_nor_mixes_devices(halves, monkeypatch, options, fake):
    """A meta tensor has no values to read, and fake mode also refuses to mix it with a CPU one."""
    data = halves[0]
    settings = replace(resolve(Recommender(**options), sizes_of(data)), device="meta")
    seen = Lists.of_sorted(data.user_rows, data.item_rows, data.num_users)
    examples = examples_of(seen, data.num_items, settings, data.item_rows.astype("float32"))
    module = nn.NCF(
        data.num_users,
        data.num_items,
        **settings.shape_options,
        device="meta",
        dtype=settings.dtype,
    )
    monkeypatch.setattr(dispatch, "choose", lambda *_: dispatch.load("triton"))
    trainer = Trainer(module, examples, settings)
    with FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext():
        positions = torch.arange(settings.batch_size, device="meta")
        trainer.step(positions)
        with pytest.raises(Exception, match=r"meta|_local_scalar_dense"):
            float(trainer.draw(positions).items[0, 0])


class Recording:
    """Stands in for CUDA's graphs on the CPU: capture notes the calls, and replay makes them."""

    def __init__(self, monkeypatch, fails=False):
        self.capturing, self.fails, self.recorded, self.ran = False, fails, [], []
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: self)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: self)

    def __enter__(self):
        self.capturing = True

    def __exit__(self, *exception):
        self.capturing = False
        if self.fails:
            raise RuntimeError("operation not permitted when stream is capturing")

    def step(self, positions):
        if self.capturing:
            self.recorded.append(positions)
        else:
            self.ran.append(("plain", positions.tolist()))

    def replay(self):
        self.ran += [("graph", positions.tolist()) for positions in self.recorded]


def test_each_batch_runs_once_whether_graphed_or_not(monkeypatch):
    cuda, graphed, batches = Recording(monkeypatch), Graphed(), torch.arange(13).split(2)
    for batch in batches:
        graphed(cuda.step, batch)
    ways = ["plain"] * WARM_UP_STEPS + ["graph"] * (6 - WARM_UP_STEPS) + ["plain"]
    assert cuda.ran == [(way, batch.tolist()) for way, batch in zip(ways, batches, strict=True)]


def test_a_failed_capture_warns_and_runs_ungraphed(monkeypatch):
    cuda = Recording(monkeypatch, fails=True)
    graphed = Graphed()
    batches = torch.arange(12).split(2)
    with pytest.warns(RuntimeWarning, match="ungraphed") as caught:
        [graphed(cuda.step, batch) for batch in batches]
    assert len(caught) == 1
    assert cuda.ran == [("plain", batch.tolist()) for batch in batches]


@needs_gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_a_real_graph_trains_as_plain_launches_do(halves, monkeypatch, options):
    def losses():
        model = Recommender(**options, epochs=2, backend="triton", random_state=0).fit(halves[0])
        return [record["loss"] for record in model.history_]

    graphed = losses()
    monkeypatch.setattr(Graphed, "__call__", lambda self, step, *inputs: step(*inputs))
    assert graphed == pytest.approx(losses(), rel=1e-2)
