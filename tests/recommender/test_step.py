"""The step as a GPU runs it: with no reads on the host, and replayed from a graph."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ncf_fast import Recommender, nn
from ncf_fast.data.lists import Lists
from ncf_fast.ops import backends
from ncf_fast.ops.graph import Graphed
from ncf_fast.training.defaults import resolve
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
def test_the_step_neither_reads_back_nor_mixes_devices(
    halves, meta_examples, monkeypatch, options, fake
):
    """A meta tensor has no values to read, and fake mode also refuses to mix it with a CPU one."""
    data = halves[0]
    settings = replace(resolve(Recommender(**options), sizes_of(data)), device="meta")
    seen = Lists.of_sorted(data.user_rows, data.item_rows, data.num_users)
    examples = meta_examples(seen, data.num_items, settings, data.item_rows.astype("float32"))
    module = nn.NCF(
        data.num_users,
        data.num_items,
        **settings.shape_options,
        device="meta",
        dtype=settings.dtype,
    )
    monkeypatch.setattr(backends, "choose", lambda *_: backends.load("triton"))
    trainer = Trainer(module, examples, settings)
    with FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext():
        positions = torch.arange(settings.batch_size, device="meta")
        trainer.step(positions)
        with pytest.raises(Exception, match=r"meta|_local_scalar_dense"):
            float(trainer.draw(positions).items[0, 0])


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
