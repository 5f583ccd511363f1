"""The training step on rows that have tags."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ncf_fast import Recommender, nn
from ncf_fast.data import planted_interactions
from ncf_fast.data.lists import Lists, seen_in
from ncf_fast.ops import backends
from ncf_fast.training import tag_rows
from ncf_fast.training.defaults import resolve
from ncf_fast.training.examples import examples_of
from ncf_fast.training.initial import new_module
from ncf_fast.training.recipe import sizes_of
from ncf_fast.training.trainer import Trainer
from ncf_fast_kernels import counter
from ncf_fast_kernels.contract import FIRST_TAG_UNIT
from ncf_fast_kernels.cpu.steps import Division
from ncf_fast_kernels.reference.steps import averaged, drawn_objective
from oracle import Oracle, assert_matches, moved

DATA = planted_interactions(24, 40, 5)
TAGS, DROPOUT = 50, 0.4
SHAPE = {"factors": 20, "mlp_dim": 6, "hidden": (8, 4), "batch_size": 24, "negatives": 3}
SHARED = {"shared_negatives": True, "negatives": 7, "negative_sampling": "popularity"}
CASES = {
    "neumf": {"loss": "bpr", "l2": 0.1},
    "mf": {"model": "mf", "cosine": True, "temperature": 0.5, **SHARED},
    "gmf": {"model": "gmf", "loss": "bce"},
    "mlp": {"model": "mlp", "loss": "softmax", "dropout": 0.25},
    "norms": {"loss": "bce", "batch_norm": True},
    "shared-tower": SHARED,
}


@pytest.fixture(autouse=True)
def frequent_dropout(monkeypatch):
    monkeypatch.setattr(tag_rows, "LEAST_DROPOUT", DROPOUT)


def random_tags(rows, width, generator):
    """Up to six for each row, and none for some."""
    has_tag = (
        torch.rand(rows, TAGS, generator=generator).argsort() < torch.arange(rows)[:, None] % 7
    )
    lists = Lists.of(*has_tag.nonzero().T.numpy(), rows)
    return tag_rows.TagRows(lists, 0.4 * torch.randn(TAGS, width, generator=generator))


def trainer_for(backend, tagged=(True, True), **options):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    fixed = {"backend": backend, "device": device, "precision": "fp32", "random_state": 0}
    settings = resolve(Recommender(**SHAPE | options, **fixed), sizes_of(DATA))
    module = new_module(settings, DATA.num_users, DATA.num_items)
    generator, tags = torch.Generator().manual_seed(0), []
    for embedding, is_tagged in zip(
        (module.user_embedding, module.item_embedding), tagged, strict=True
    ):
        table = embedding.weight.detach()
        table.copy_(0.4 * torch.randn(table.shape, generator=generator))
        tags.append(random_tags(*table.shape, generator) if is_tagged else None)
    weights = np.linspace(0.5, 2, len(DATA), dtype=np.float32)
    examples = examples_of(seen_in(DATA), DATA.num_items, settings, weights)
    return Trainer(module, examples, settings, tuple(tags))


def finished_rows(parts, tags, side, seed):
    """As `EmbeddingBag` pools them. The parts are the ids' rows, the tags' rows and a spare one."""
    if tags is None:
        return parts
    offsets, entries = (torch.from_numpy(array).long() for array in tags.lists)
    ids = len(offsets) - 1
    bag = torch.nn.EmbeddingBag(TAGS, parts.shape[1], mode="mean", include_last_offset=True)
    means = torch.func.functional_call(bag, {"weight": parts[ids:-1]}, (entries, offsets))
    unit = torch.tensor([FIRST_TAG_UNIT + side])
    is_kept = counter.keeps(seed, torch.arange(ids), unit, DROPOUT)
    assert 0.2 < is_kept.float().mean() < 0.8
    return parts[:ids] * (is_kept | (offsets.diff() == 0)[:, None]) + means


def float64_step(trainer, positions):
    """The next step's loss, and its gradient for each of the learner's parameters."""
    shape, seed = trainer.model.architecture, (trainer.seed + trainer.learner.rule.step).cpu()
    *tables, head = (parameter.cpu().double() for parameter in trainer.learner.parameters)
    oracle = Oracle(shape)
    of_head = list(oracle.head_parameters())
    torch.nn.utils.vector_to_parameters(head, of_head)
    for side, kind in enumerate(("user", "item")):
        rows = finished_rows(tables[side].requires_grad_(), trainer.tags[side], side, seed)
        for name, part in (("mlp", rows[:, : shape.mlp_dim]), ("gmf", rows[:, shape.mlp_dim :])):
            delattr(oracle, f"{kind}_{name}")
            setattr(oracle, f"{kind}_{name}", part.__getitem__)

    batch = moved(trainer.draw(positions), "cpu")
    items = batch.items
    if batch.shared is not None:
        items = torch.cat([items, batch.shared.expand(len(items), -1)], 1)
    objective = drawn_objective(trainer.learner, trainer.draws(positions), trainer.objective)
    units = torch.arange(sum(shape.hidden))
    keep = counter.keeps(seed, torch.arange(items.numel()), units, shape.dropout)
    assert objective.masks_columns == trainer.settings.shared_negatives
    loss = oracle.loss(batch.users, items, moved(averaged(objective, *items.shape), "cpu"), keep)
    user, item, *rest = torch.autograd.grad(loss, tables + of_head, materialize_grads=True)
    return loss.detach(), user, item, torch.cat([head[:0], *map(torch.flatten, rest)])


def assert_a_step_matches_float64(backend, options, tagged=(True, True)):
    rates = {"optimizer": "sgd", "learning_rate": 1.0, "head_learning_rate": 1.0}
    trainer = trainer_for(backend, tagged, **options, **rates)
    positions = trainer.examples.shuffled(0)[:24].long().clone()
    loss, *gradients = float64_step(trainer, positions)
    before = [parameter.clone() for parameter in trainer.learner.parameters]
    trainer.step(positions)
    assert_matches(trainer.learner.loss_sum / 24, loss, "loss")
    for old, new, expected in zip(before, trainer.learner.parameters, gradients, strict=True):
        assert_matches(old - new, expected, "gradient")
    assert gradients[1][-TAGS:].abs().max() > 1e-3


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", ["reference", "numba", "triton"])
def test_the_loss_and_all_gradients_match_float64(backend, case):
    assert_a_step_matches_float64(backend, CASES[case])


@pytest.mark.parametrize("tagged", [(False, True), (True, False)])
@pytest.mark.parametrize("threads", [1, 2])
def test_one_side_may_lack_tags_on_any_number_of_threads(request, monkeypatch, tagged, threads):
    if threads > 1:
        request.getfixturevalue("two_threads")
        division = Division(threads, shares=threads)
        monkeypatch.setattr("ncf_fast_kernels.cpu.steps.division_of", lambda *_: division)
    assert_a_step_matches_float64("numba", CASES["mf"], tagged)


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * (name != "mf")) for name in CASES]
)
def test_compiled_triton_matches_float64_too(case):
    simulator = pytest.importorskip("simulator")
    if torch.cuda.is_available():
        pytest.skip("the real GPU has run these")
    with simulator.simulated("sm_90") as run:
        assert_a_step_matches_float64("triton", CASES[case])
    assert run.launches
    assert not run.races


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "lazy_adam", "weight_decay": 0.01, "loss": "bce"},
        {"optimizer": "rowwise_adagrad", **CASES["mf"]},
        {"optimizer": "adam", "loss": "bce", "batch_norm": True},
        {"optimizer": "sgd", "table_dtype": "bf16", "model": "mf"},
    ],
    ids=lambda options: options["optimizer"],
)
def test_an_epoch_on_numba_is_the_references(options):
    fused, plain = (trainer_for(backend, **options) for backend in ("numba", "reference"))
    for trainer in (fused, plain):
        list(trainer.epoch(0))
        trainer.publish()
    tolerance = 0.02 if "table_dtype" in options else 1e-4
    weights = [(trainer.module.state_dict(), trainer.tags[1].weights) for trainer in (fused, plain)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_a_step_moves_only_the_rows_that_it_reads(backend):
    trainer = trainer_for(backend, weight_decay=0.1)
    list(trainer.epoch(0))  # so that every row has momentum
    positions = torch.tensor([3, 50])
    is_read = float64_step(trainer, positions)[2].any(1)
    before = trainer.learner.parameters[1].clone()
    trainer.step(positions)
    assert torch.equal((trainer.learner.parameters[1] != before).any(1), is_read)
    assert 0 < is_read[DATA.num_items :].sum() < TAGS


@pytest.mark.parametrize("fake", [False, True], ids=["bare", "fake"])
@pytest.mark.parametrize("options", [CASES["mf"], {"table_dtype": "bf16"}], ids=["mf", "bf16"])
def test_the_step_has_fixed_shapes_and_reads_nothing_back(
    meta_examples, monkeypatch, options, fake
):
    """So a CUDA graph can hold it. A meta tensor has no values that a shape could depend on."""
    settings = replace(resolve(Recommender(**SHAPE | options), sizes_of(DATA)), device="meta")
    rows = DATA.num_users, DATA.num_items
    module = nn.NCF(*rows, **settings.shape_options, device="meta", dtype=settings.dtype)
    tags = [random_tags(count, settings.architecture.width, torch.Generator()) for count in rows]
    monkeypatch.setattr(backends, "choose", lambda *_: backends.load("triton"))
    monkeypatch.setattr(tag_rows.TagRows, "means", lambda *_: ())  # only a start reads them
    trainer = Trainer(
        module, meta_examples(seen_in(DATA), rows[1], settings), settings, tuple(tags)
    )
    with FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext():
        trainer.step(torch.arange(24, device="meta"))
        with pytest.raises(Exception, match=r"meta|_local_scalar_dense"):
            float(trainer.learner.loss_sum)
