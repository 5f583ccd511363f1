"""Every kernel, as the compiler emits it, against the float64 model and with race checks on."""

import pkgutil
from dataclasses import replace
from importlib import import_module
from itertools import product

import pytest
import torch

from ncf_fast.ops.allocation import new_state
from ncf_fast_benchmarks import tune
from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels import counter, gpu, reference
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Batch,
    Draws,
    Halves,
    Learner,
    Objective,
    RowState,
    Rule,
    Seen,
    SortedPairs,
    terms_per_user,
)
from ncf_fast_kernels.gpu.first_use.comparison import TensorCoreRounding, head_slices, row_slices
from ncf_fast_kernels.reference.ranking import all_scores
from ncf_fast_kernels.traits import OPTIMIZERS
from oracle import NEGATIVES, Oracle, assert_matches, check_retrieval
from simulator import HARMLESS, simulated

MODELS = {
    **SHAPES,
    "odd": Architecture(5, 7, (33, 9), cosine=True, dropout=0.25),
    "odd_wide": Architecture(70, 9, (130, 7), cosine=True, dropout=0.25),
    "batch_norm": Architecture(3, 16, (16,), batch_norm=True, dropout=0.1),
    "gmf": Architecture(33, 0, (), cosine=True),
    "wide_mf": Architecture(96, 0, (), has_output=False, cosine=True),
    "widest_mf": Architecture(520, 0, (), has_output=False),
    "very_wide": Architecture(3, 4, (20, 200)),
}


def batch_size(shape, precision):
    """A ragged tile, and more tiles than a persistent pass has programs, where time allows."""
    if shape == SHAPES["mlperf"]:
        return 9 if precision == "fp32" else 70
    return 35 if precision == "fp32" and shape.hidden else 139


def assert_as_close(actual, rounded, exact, precision, name):
    """In fp32 the error is bounded outright, and otherwise by that of rounding in PyTorch."""
    if precision == "fp32":
        assert_matches(actual, exact, name)
    else:
        assert (actual - exact).norm() <= 3 * (rounded - exact).norm() + 1e-5, name


def draw(shape, size, columns, shared=0):
    batch = Batch(
        torch.randint(23, (size,)),
        torch.randint(31, (size, columns)),
        torch.randint(31, (shared,)) if shared else None,
        torch.tensor(2**40 + 5),
    )
    pairs, units = torch.arange(size * columns), torch.arange(sum(shape.hidden))
    return batch, counter.keeps(batch.seed, pairs, units, shape.dropout)


def score(shape, precision):
    oracle = Oracle(shape)
    batch, keep = draw(shape, batch_size(shape, precision), 2)
    with TensorCoreRounding(precision):
        rounded = reference.score(oracle.as_model(), batch).value
    actual = gpu.score(oracle.as_model(precision=precision), batch).value
    exact = oracle(batch.users, batch.items, keep).detach()
    assert_as_close(actual, rounded, exact, precision, "scores")


def loss(shape, precision, kind="bpr", columns=2, shared=0, l2=0.0, dtype=torch.float32):
    oracle = Oracle(shape)
    model = oracle.as_model(dtype=dtype)
    size = batch_size(shape, precision)
    batch, keep = draw(shape, size, columns, shared)
    target, weight = torch.rand(2, size, terms_per_user(kind, columns))
    objective = Objective(kind, target.round() if kind == "bce" else None, scale=1 / size)
    if l2:
        objective = objective._replace(weight=weight + 0.5, l2=l2, temperature=0.7)

    def slices(value, users, items, head):
        named = row_slices("users", users, shape) | row_slices("items", items, shape)
        named |= head_slices("head", head, shape)
        return {name: each.values for name, each in named.items()}, float(value)

    def dense(result):
        user_rows, item_rows, head = (each.double() for each in result.gradients)
        users = user_rows.new_zeros(23, shape.width).index_add_(0, batch.users, user_rows)
        items = item_rows.new_zeros(31, shape.width).index_add_(0, batch.item_ids, item_rows)
        return slices(result.value, users, items, head)

    items = torch.cat([batch.items, batch.shared.expand(size, -1)], 1) if shared else batch.items
    value = oracle.loss(batch.users, items, objective._replace(masks_columns=shared > 0), keep)
    exact, exact_value = slices(value.detach(), *oracle.gradients(value))
    with TensorCoreRounding(precision):
        rounded, _ = dense(reference.loss(model, batch, objective, True))
    actual, value = dense(gpu.loss(model._replace(precision=precision), batch, objective, True))
    assert value == pytest.approx(exact_value, rel=1e-5 if precision == "fp32" else 5e-3)
    for name in exact:
        assert_as_close(actual[name], rounded[name], exact[name], precision, name)


def loss_with_everything(shape, precision):
    loss(shape, precision, "softmax", columns=3, l2=0.01)


def bce_on_bf16_tables(shape, precision):
    loss(shape, precision, "bce", l2=0.01, dtype=torch.bfloat16)


def shared_negatives(shape, precision):
    loss(shape, precision, "softmax", columns=1, shared=75, l2=0.01)


def retrieval(shape, precision):
    """Each kind of negatives through the public function, and one of them unreduced."""
    assert precision == "fp32"
    for kind, reduction in [*product(NEGATIVES, ["mean"]), ("catalog", "none")]:
        check_retrieval(kind, "triton", 35, 45, shape.factors, reduction=reduction)


def top_k(shape, precision, users=3):
    model = Oracle(replace(shape, cosine=False, dropout=0.0)).as_model()
    widths = sum(shape.hidden[:1]), shape.factors
    halves = [
        Halves(*(torch.randn(rows, width) / 2 if width else None for width in widths))
        for rows in (users, 3 * gpu.tiling.of_ranking(model._replace(precision=precision)).rows - 5)
    ]
    doubled = [Halves(*(x if x is None else x.double() for x in each)) for each in halves]
    exact = all_scores(model._replace(head=model.head.double()), *doubled)
    with TensorCoreRounding(precision):
        slack = 3 * (all_scores(model, *halves) - exact).abs().max() + 1e-5
    best = exact.argmax(1)
    exact.scatter_(1, best[:, None], -torch.inf)
    seen = Seen(torch.arange(users), torch.arange(users) + 1, best.int())
    values, positions = gpu.top_k(model._replace(precision=precision), *halves, seen, 2)
    assert (values - exact.topk(2).values).abs().max() <= slack
    assert (values - exact.gather(1, positions)).abs().max() <= slack


def top_k_of_one(shape, precision):
    top_k(shape, precision, users=1)


def update(shape, precision, kind="adam"):
    """Here bf16 stands for the table's type."""
    table = torch.randn(50, shape.width).to(
        torch.bfloat16 if precision == "bf16" else torch.float32
    )
    mean = torch.randn(table.shape) if kind == "adam" else None
    square = {"adam": torch.rand(table.shape), "adagrad": torch.rand(50), "sgd": None}[kind]
    actual = table, mean, square
    exact = [each if each is None else each.double() for each in actual]
    rule = Rule(kind, torch.tensor(3), torch.tensor(0.5), weight_decay=0.1)
    for ids in (torch.randint(9, (40,)), torch.randint(50, (300,)), None):
        gradients = torch.randn(50 if ids is None else len(ids), shape.width)
        reference.update_rows(exact[0], RowState(*exact[1:]), ids, gradients.double(), rule)
        gpu.update_rows(table, RowState(mean, square), ids, gradients, rule)
    tolerance = 0.03 if precision == "bf16" else 1e-4
    torch.testing.assert_close(actual, exact, rtol=tolerance, atol=tolerance, check_dtype=False)


def update_by_sgd(shape, precision):
    update(shape, precision, "sgd")


def update_in_order(shape, precision):
    torch.use_deterministic_algorithms(True)
    try:
        update(shape, precision, "adagrad")
    finally:
        torch.use_deterministic_algorithms(False)


def pairs_of(num_users, num_items, density, by_mass):
    users, items = (torch.rand(num_users, num_items) < density).nonzero().T.contiguous()
    offsets = torch.searchsorted(users, torch.arange(num_users + 1))
    mass = torch.randint(1, 100, (num_items,))
    running = [torch.nn.functional.pad(each.cumsum(0), (1, 0)) for each in (mass, mass[items])]
    return SortedPairs(users.int(), items.int(), offsets, num_items, *(running if by_mass else ()))


def sample(shape, precision):
    for by_mass in (False, True):
        pairs = pairs_of(20, 50, 0.4, by_mass)
        arguments = pairs, torch.randperm(len(pairs.users)), 3, torch.tensor(2**33 + 1)
        torch.testing.assert_close(gpu.sample(*arguments), reference.sample(*arguments))


def step(shape, precision, optimizer="lazy_adam", kind="bpr", shared=False, drawn=True):
    """Two steps. Changes are compared, since the weights themselves would hide an error."""
    size = batch_size(shape, precision)
    tables = [torch.randn(150, shape.width) / 2 for _ in range(2)]
    starts = [*tables, Oracle(shape).as_model().head]
    examples = Draws(
        pairs_of(150, 150, 0.03, shared),
        torch.randperm(500)[: size + 9],
        2,
        torch.tensor(3),
        shared,
    )
    objective = Objective(kind, scale=float(size))
    if kind != "bpr":
        examples = examples._replace(weights=torch.rand(len(examples.pairs.users)) + 0.5)
        objective = objective._replace(l2=0.01, temperature=0.7)
    if shared:
        objective = objective._replace(log_probability=-torch.rand(150))
    if not drawn:
        examples = reference.sample(examples.pairs, examples.positions, 2, examples.seed)

    def changes(backend, dtype, precision):
        traits, parameters = OPTIMIZERS[optimizer], [x.to(dtype, copy=True) for x in starts]
        states = [new_state(traits.rule, parameter) for parameter in parameters]
        rule = Rule(traits.rule, torch.tensor(5), torch.tensor(0.05), eps=1.0)
        loss_sum = torch.zeros((), dtype=torch.float64)
        learner = Learner(shape, tuple(parameters), tuple(states), rule, rule, loss_sum, precision)
        given = objective
        if shared:
            given = objective._replace(log_probability=objective.log_probability.to(dtype))
        backend.bind_steps(learner)(examples, given, size)
        assert rule.step == 7
        user, item, head = (new.double() - old for new, old in zip(parameters, starts, strict=True))
        named = row_slices("users", user, shape) | row_slices("items", item, shape)
        return {
            name: each.values for name, each in (named | head_slices("head", head, shape)).items()
        }, loss_sum

    exact, exact_loss = changes(reference, torch.float64, "fp32")
    with TensorCoreRounding(precision):
        rounded, _ = changes(reference, torch.float32, "fp32")
    actual, loss_sum = changes(gpu, torch.float32, precision)
    assert float(loss_sum) == pytest.approx(
        float(exact_loss), rel=1e-5 if precision == "fp32" else 5e-3
    )
    for name in exact:
        assert_as_close(actual[name], rounded[name], exact[name], precision, name)


def step_by_adagrad(shape, precision):
    step(shape, precision, "rowwise_adagrad", "bce")


def step_on_a_given_batch(shape, precision):
    step(shape, precision, "sgd", drawn=False)


def step_with_shared_negatives(shape, precision):
    step(shape, precision, kind="softmax", shared=True)


# Each check, on a model, with the kernels that it must launch.
STEP = "sample step_resolve step_merge step_update"
CASES = {
    (loss, "mf"): "chained",
    (loss, "paper"): "fused",
    (loss, "mid"): "fused",
    (loss, "mlperf"): "chained weight_gradient",
    (loss_with_everything, "gmf"): "chained",
    (loss_with_everything, "odd"): "fused",
    (loss_with_everything, "odd_wide"): "chained",
    (bce_on_bf16_tables, "mlperf"): "chained",
    (bce_on_bf16_tables, "batch_norm"): "stage dropout chained",
    (shared_negatives, "gmf"): "shared_squares shared_users shared_negatives",
    (shared_negatives, "wide_mf"): "shared_users shared_negatives",
    (score, "paper"): "fused",
    (retrieval, "mf"): "shared_users shared_negatives chained",
    (retrieval, "widest_mf"): "shared_users shared_negatives chained",
    (score, "odd_wide"): "chained",
    (top_k, "mf"): "mark_seen tile_maxima candidates unpack",
    (top_k, "paper"): "tile_maxima",
    (top_k, "mid"): "tile_maxima",
    (top_k, "mlperf"): "tile_maxima",
    (top_k, "very_wide"): "tile_maxima",
    (top_k_of_one, "paper"): "tile_maxima",
    (update, "paper"): "claim merge update",
    (update_by_sgd, "odd"): "claim merge update",
    (update_in_order, "mlperf"): "claim update",
    (sample, "mf"): "sample",
    (step, "mf"): STEP,
    (step, "paper"): STEP,
    (step_by_adagrad, "gmf"): STEP,
    (step_by_adagrad, "odd_wide"): STEP,
    (step_on_a_given_batch, "gmf"): "claim step_update",
    (step_with_shared_negatives, "wide_mf"): f"{STEP} shared_users",
    (step_with_shared_negatives, "odd"): f"{STEP} fused",
}
SHARING = shared_negatives, step_with_shared_negatives
UPDATES = update, update_by_sgd, update_in_order

# These run in every test run, and with those in SAMPLE on other targets and versions of Triton.
QUICK = {
    "loss-paper-bf16",
    "loss-mlperf-tf32",
    "loss_with_everything-odd-tf32",
    "bce_on_bf16_tables-batch_norm-tf32",
    "score-paper-fp32",
    "top_k-mf-fp32",
    "top_k-mid-tf32",
    "update-paper-fp32",
    "update_in_order-mlperf-bf16",
    "step-mf-fp32",
    "step-paper-tf32",
    "step_with_shared_negatives-wide_mf-tf32",
}
SAMPLE = QUICK | {"bce_on_bf16_tables-mlperf-bf16", "loss-mid-tf32", "top_k-paper-tf32"}


def precisions(check, name):
    if check in UPDATES:
        return ["fp32", "bf16"]
    has_products = MODELS[name].hidden or check in (*SHARING, top_k)
    return ["fp32", "tf32", "bf16"] if has_products else ["fp32"]


def variants():
    for (check, name), target in product(CASES, ["sm_90", "sm_80", "sm_89"]):
        for precision in precisions(check, name):
            label = f"{check.__name__}-{name}-{precision}"
            marks = [] if label in QUICK and target == "sm_90" else [pytest.mark.slow]
            if label in SAMPLE and target == "sm_90":
                marks.append(pytest.mark.sample)
            if label in SAMPLE or target == "sm_90":
                yield pytest.param(
                    check, name, precision, target, id=f"{label}-{target}", marks=marks
                )


@pytest.mark.parametrize(("check", "name", "precision", "target"), list(variants()))
def test_compiled_kernels(check, name, precision, target):
    with torch.random.fork_rng(devices=[]), simulated(target) as run:
        torch.manual_seed(0)
        with import_module("ncf_fast_kernels.gpu.tiling").on_one_processor():
            check(MODELS[name], precision)
    assert not run.races, "\n".join(map(str, run.races))
    assert {f"{kernel}_kernel" for kernel in CASES[check, name].split()} <= set(run.launches)


TUNED = {
    "fused": (step, "paper", "tf32"),
    "towerless": (step, "mf", "fp32"),
    "chained": (loss, "odd_wide", "bf16"),
    "shared": (shared_negatives, "wide_mf", "tf32"),
    "top_k": (top_k, "paper", "tf32"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tiles"), [(kind, each) for kind in TUNED for each in tune.CANDIDATES[kind]], ids=str
)
def test_every_setting_that_tuning_may_pick(kind, tiles):
    check, name, precision = TUNED[kind]
    with torch.random.fork_rng(devices=[]), simulated("sm_90") as run:
        torch.manual_seed(0)
        with import_module("ncf_fast_kernels.gpu.tuning").trying(tiles):
            check(MODELS[name], precision)
    assert not run.races, "\n".join(map(str, run.races))


def test_every_kernel_has_a_case():
    modules = pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")
    names = {name for module in modules for name in vars(import_module(module.name))}
    kernels = {name for name in names if name.endswith("_kernel")}
    assert kernels == {f"{kernel}_kernel" for each in CASES.values() for kernel in each.split()}
    assert {kernel for kernel, _ in HARMLESS} <= kernels
