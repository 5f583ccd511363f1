"""Scores, losses and gradients of every back end against the float64 model."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ncf_fast.ops.backends import why_not
from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels import counter, reference
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Batch, Objective, terms_per_user
from oracle import Oracle, assert_matches, moved

KINDS = ["bpr", "bce", "softmax", "given"]
MODELS = {
    "mf": Architecture(7, 0, (), has_output=False),
    "gmf": Architecture(33, 0, ()),
    "mlp": Architecture(0, 16, (16,)),
    "neumf": Architecture(5, 7, (33, 9)),
    "wide": Architecture(70, 9, (130, 7)),
}


def exhaustive_but(values, *kept):
    marked = pytest.mark.exhaustive
    return [each if each in kept else pytest.param(each, marks=marked) for each in values]


def draw_batch(users, columns, shared=0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return Batch(
        torch.randint(23, (users,), generator=generator),
        torch.randint(31, (users, columns), generator=generator),
        torch.randint(31, (shared,), generator=generator) if shared else None,
        torch.tensor(2**40 + 2**31 + seed),
    )


def draw_objective(kind, batch, plain=False):
    generator = torch.Generator().manual_seed(1)
    shape = len(batch.users), terms_per_user(kind, batch.items.shape[1])
    target, weight = torch.rand(2, *shape, generator=generator)
    target = {"bce": target.round(), "given": target - 0.5}.get(kind)
    scale = 1 / max(shape[0] * shape[1], 8)
    if plain:
        return Objective(kind, target, scale=scale)
    return Objective(kind, target, weight + 0.5, l2=0.01, temperature=0.7, scale=scale)


def dropout_mask(architecture, batch):
    pairs, units = torch.arange(batch.items.numel()), torch.arange(sum(architecture.hidden))
    return counter.keeps(batch.seed, pairs, units, architecture.dropout)


def tf32(values):
    """Cut to ten bits of mantissa, as a tensor core reads fp32. Gradients pass straight through."""
    mantissa, exponent = values.detach().frexp()
    return values + (torch.ldexp((mantissa * 2048).trunc() / 2048, exponent) - values.detach())


def expected_of(oracle, batch, objective):
    items = batch.items
    if batch.shared is not None:
        items = torch.cat([items, batch.shared.expand(len(items), -1)], 1)
        objective = objective._replace(masks_columns=True)
    loss = oracle.loss(batch.users, items, objective, dropout_mask(oracle.architecture, batch))
    return loss.detach(), *oracle.gradients(loss)


def densified(result, model, batch):
    def summed(table, ids, rows):
        dense = torch.zeros(table.rows, model.architecture.width, dtype=torch.float64)
        return dense.index_add_(0, ids, rows.cpu().double())

    user_rows, item_rows, head = result.gradients
    users = summed(model.user, batch.users, user_rows)
    return result.value.cpu(), users, summed(model.item, batch.item_ids, item_rows), head.cpu()


@pytest.fixture
def check(backend, device):
    def check(oracle, batch, objective, *, forward=False, **options):
        model = oracle.as_model(device, **options)
        assert why_not(backend.NAME, model) is None
        arguments = model, moved(batch, device), moved(objective, device)
        result = backend.loss(*arguments, True)
        expected = expected_of(oracle, batch, objective)
        names = "loss", "user rows", "item rows", "head"
        for pair in zip(densified(result, model, batch), expected, names, strict=True):
            assert_matches(*pair)
        assert all(x.is_contiguous() and x.dtype == torch.float32 for x in result.gradients)
        if objective.kind in ("bpr", "softmax") and model.architecture.has_output:
            assert result.gradients.head[-1] == 0
        results = [result]
        if forward:
            results.append(backend.loss(*arguments, False))
            assert results[-1].gradients is None
            assert_matches(results[-1].value, expected[0], "loss without gradients")
        if forward and batch.shared is None:
            results.append(backend.score(*arguments[:2]))
            scores = oracle(batch.users, batch.items, dropout_mask(model.architecture, batch))
            assert_matches(results[-1].value, scores.detach(), "scores")
        for each in results if model.architecture.batch_norm else ():
            assert_matches(each.statistics, oracle.statistics(batch.items.numel()), "statistics")

    return check


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", exhaustive_but(MODELS, "neumf", "wide"))
def test_every_model_under_every_loss(check, name, kind):
    batch = draw_batch(19, 3)
    forward = name == "neumf" or kind == "bpr"
    check(Oracle(MODELS[name]), batch, draw_objective(kind, batch), forward=forward)


@pytest.mark.parametrize("name", SHAPES)
def test_named_shapes_without_weights_or_l2(check, name):
    batch = draw_batch(21, 2)
    check(Oracle(SHAPES[name]), batch, draw_objective("bpr", batch, plain=True))


@pytest.mark.parametrize("users", [0, 1, 65])
@pytest.mark.parametrize("name", ["neumf", "wide"])
def test_ragged_batches(check, name, users):
    batch = draw_batch(users, 2)
    check(Oracle(MODELS[name]), batch, draw_objective("bpr", batch), forward=users < 2)


def test_one_column_and_one_id_throughout(check):
    batch = draw_batch(40, 1)
    batch = batch._replace(users=batch.users * 0 + 3, items=batch.items * 0 + 30)
    check(Oracle(MODELS["neumf"]), batch, draw_objective("bce", batch))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "architecture",
    [
        Architecture(1, 1, (1,)),
        Architecture(100, 33, (7, 1, 33, 7)),
        Architecture(64, 32, (64, 32)),
        Architecture(1025, 0, (), has_output=False, cosine=True),
        Architecture(1, 1025, (7,)),
        Architecture(0, 1, (1025, 1)),
    ],
    ids=lambda shape: f"{shape.factors}-{shape.mlp_dim}-{shape.hidden}",
)
def test_odd_widths(check, architecture):
    batch = draw_batch(5, 2)
    check(Oracle(architecture, seed=3), batch, draw_objective("bpr", batch))


@pytest.mark.usefixtures("huge_tiles")
@pytest.mark.parametrize(("name", "kind"), [("mf", "softmax"), ("wide", "bpr")])
def test_hundreds_of_negatives(check, name, kind):
    batch = draw_batch(1, 201)
    check(Oracle(MODELS[name]), batch, draw_objective(kind, batch))


@pytest.mark.parametrize("name", exhaustive_but(["neumf", "wide"], "neumf"))
@pytest.mark.parametrize(
    "options", [{"layout": "separate"}, {"layout": "strided"}, {"dtype": torch.bfloat16}], ids=str
)
def test_table_layouts(check, name, options):
    batch = draw_batch(9, 2)
    check(Oracle(MODELS[name]), batch, draw_objective("bpr", batch), **options)


@pytest.mark.parametrize("name", exhaustive_but(["mf", "neumf", "wide"], "neumf"))
def test_cosine(check, name):
    batch = draw_batch(9, 3)
    oracle = Oracle(replace(MODELS[name], cosine=True))
    check(oracle, batch, draw_objective("softmax", batch), forward=True)


def test_cosine_of_a_zero_row_is_zero(backend, device):
    oracle = Oracle(replace(MODELS["mf"], cosine=True))
    oracle.user_gmf.weight.data.zero_()
    scores = backend.score(oracle.as_model(device), moved(draw_batch(4, 2), device)).value
    assert not scores.any()


@pytest.mark.parametrize(("name", "kind"), [("mlp", "bce"), ("neumf", "bpr"), ("wide", "softmax")])
def test_dropout_given_its_mask(check, name, kind):
    batch = draw_batch(9, 3)
    oracle = Oracle(replace(MODELS[name], dropout=0.3))
    check(oracle, batch, draw_objective(kind, batch), forward=True)


@pytest.mark.parametrize(("name", "kind", "dropout"), [("mlp", "bce", 0.0), ("neumf", "bpr", 0.25)])
def test_batch_norm(check, name, kind, dropout):
    batch = draw_batch(35, 3)
    oracle = Oracle(replace(MODELS[name], batch_norm=True, dropout=dropout))
    check(oracle, batch, draw_objective(kind, batch), forward=True)


@pytest.mark.parametrize(
    ("architecture", "users", "shared"),
    [
        (MODELS["mf"], 70, 201),
        (MODELS["mf"], 50, 513),
        (MODELS["mf"], 1, 1),
        (MODELS["mf"], 0, 3),
        (replace(MODELS["gmf"], cosine=True), 19, 37),
        (Architecture(256, 0, ()), 5, 17),
    ],
)
def test_shared_negatives(check, architecture, users, shared):
    batch = draw_batch(users, 1, shared)
    objective = draw_objective("softmax", batch, plain=shared == 17)
    check(Oracle(architecture), batch, objective, forward=shared == 37)


@pytest.mark.parametrize(("name", "columns"), [("neumf", 3), ("wide", 3), ("mf", 20)])
def test_masked_columns_leave_out_the_positive(check, name, columns):
    batch = draw_batch(9, columns)
    batch.items[::2, 1], batch.items[0] = batch.items[::2, 0], 5
    objective = draw_objective("softmax", batch)._replace(masks_columns=True)
    check(Oracle(MODELS[name]), batch, objective)


@pytest.mark.parametrize(
    ("architecture", "columns", "shared"),
    [
        (MODELS["neumf"], 3, 0),
        (MODELS["wide"], 3, 0),
        (replace(MODELS["gmf"], cosine=True), 1, 37),
        (Architecture(512, 0, (), has_output=False, cosine=True), 1, 64),
    ],
    ids=["neumf", "wide", "shared", "widest shared"],
)
def test_log_probabilities_lower_every_logit(check, architecture, columns, shared):
    batch = draw_batch(19, columns, shared)
    objective = draw_objective("softmax", batch)
    check(Oracle(architecture), batch, objective._replace(log_probability=-torch.arange(31) / 7))
    check(Oracle(architecture), batch, objective)  # nothing of the correction is left behind


@pytest.mark.parametrize("kind", ["bpr", "bce", "softmax"])
def test_logits_of_a_hundred(check, kind):
    oracle = Oracle(MODELS["mf"])
    oracle.user_gmf.weight.data.zero_()[:, 0] = 10
    oracle.item_gmf.weight.data.zero_()[:, 0] = torch.arange(31) % 2 * 20 - 10
    batch = draw_batch(16, 2)
    check(oracle, batch, draw_objective(kind, batch))


@pytest.mark.exhaustive
@settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
@given(
    factors=st.integers(0, 40),
    mlp_dim=st.integers(1, 40),
    hidden=st.lists(st.integers(1, 48), max_size=3).map(tuple),
    cosine=st.booleans(),
    dropout=st.sampled_from([0.0, 0.2]),
    kind=st.sampled_from(KINDS),
    users=st.integers(1, 36),
    columns=st.integers(2, 4),
    seed=st.integers(0, 1000),
)
def test_random_models(
    check, factors, mlp_dim, hidden, cosine, dropout, kind, users, columns, seed
):
    if hidden:
        architecture = Architecture(factors, mlp_dim, hidden, True, cosine and factors > 1)
        architecture = replace(architecture, dropout=dropout)
    else:
        architecture = Architecture(factors + 2, 0, (), cosine=cosine)
    batch = draw_batch(users, columns, seed=seed)
    check(Oracle(architecture, seed=seed), batch, draw_objective(kind, batch))


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize("name", exhaustive_but(["paper", "wide", "mf"], "paper", "mf"))
def test_low_precision_is_about_as_close_as_pytorch(backend, device, monkeypatch, name, precision):
    oracle = Oracle((MODELS | SHAPES)[name])
    batch = draw_batch(32, 1, 40) if name == "mf" else draw_batch(32, 2)
    objective = draw_objective("softmax", batch, plain=True)
    expected = expected_of(oracle, batch, objective)[1:]

    def errors(module, device):
        model = oracle.as_model(device, precision=precision)
        result = module.loss(model, moved(batch, device), moved(objective, device), True)
        actual = densified(result, model, batch)[1:]
        return torch.stack([(x - y).norm() for x, y in zip(actual, expected, strict=True)])

    ours = errors(backend, device)
    if precision == "tf32":  # which a CPU lacks
        monkeypatch.setattr(reference.formulas, "linear", lambda x, w, _: tf32(x) @ tf32(w).T)
    assert (ours <= 3 * errors(reference, "cpu")).all()


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("name", "shared"), [("neumf", 0), ("wide", 0), ("gmf", 37)])
def test_deterministic_mode_repeats_its_bits(backend, device, check, name, shared):
    users = 5000 if device.type == "cuda" else 33
    batch = draw_batch(users, 1 if shared else 2, shared)
    oracle, objective = Oracle(MODELS[name]), draw_objective("softmax", batch)
    check(oracle, batch, objective)
    arguments = oracle.as_model(device), moved(batch, device), moved(objective, device), True
    first, second = backend.loss(*arguments), backend.loss(*arguments)
    assert torch.equal(first.value, second.value)
    assert all(map(torch.equal, first.gradients, second.gradients))


@pytest.mark.usefixtures("huge_tiles")
@pytest.mark.parametrize("index", [-1, 31, 2**40])
@pytest.mark.parametrize(
    ("name", "field"), [("neumf", "users"), ("neumf", "items"), ("wide", "items"), ("mf", "shared")]
)
def test_an_index_outside_its_table_is_an_error(backend, device, settle, name, field, index):
    model = Oracle(MODELS[name]).as_model(device)
    good = draw_batch(3, 1, 4) if field == "shared" else draw_batch(3, 2)
    objective = moved(draw_objective("softmax", good), device)
    bad = good._replace(**{field: getattr(good, field).clone()})
    getattr(bad, field).view(-1)[-1] = index
    with pytest.raises(IndexError):  # noqa: PT012
        backend.loss(model, moved(bad, device), objective, True)
        settle()
    if field != "shared":
        with pytest.raises(IndexError):  # noqa: PT012
            backend.score(model, moved(bad, device))
            settle()
    assert backend.score(model, moved(good._replace(shared=None), device)).value.isfinite().all()
    settle()


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("shared", [None, torch.tensor([3, 5, 3])], ids=["own", "shared"])
def test_summed_gradients_have_one_row_for_each_id(backend, dense, shared):
    oracle = Oracle(MODELS["gmf"])
    batch = draw_batch(40, 3 if shared is None else 1)._replace(shared=shared)
    objective = draw_objective("softmax", batch)
    model = oracle.as_model("cpu")
    found = backend.bind_loss(model, dense)(model.head, batch, objective)
    loss, *tables, head = expected_of(oracle, batch, objective)
    assert_matches(found.value, loss)
    assert_matches(found.head, head)
    named = batch.users, batch.item_ids
    for (indices, rows), expected, ids in zip((found.user, found.item), tables, named, strict=True):
        assert indices is None if dense else indices.sort().values.equal(ids.unique()[None])
        assert_matches(rows, expected if dense else expected[indices[0]])


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_products_of_more_than_one_panel(check):
    """BatchNorm's one tile has over 128 rows, and so has a layer's weight."""
    batch = draw_batch(70, 3)
    shape = Architecture(3, 70, (140, 9), batch_norm=True, dropout=0.2)
    check(Oracle(shape), batch, draw_objective("bce", batch), forward=True)


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["gmf", "neumf", "wide"])
def test_a_batch_of_several_of_the_largest_tiles(check, name, kind):
    batch = draw_batch(101, 3)
    oracle = Oracle(replace(MODELS[name], cosine=True, dropout=0.25))
    check(oracle, batch, draw_objective(kind, batch), forward=True)
