"""Every kernel, as the compiler emits it, against the float64 model and with race checks on."""

import pkgutil
from dataclasses import replace
from importlib import import_module
from itertools import product

import pytest
import torch

from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels import counter, gpu, reference
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Batch,
    Halves,
    Objective,
    Pairs,
    RowState,
    Rule,
    Seen,
    terms_per_user,
)
from ncf_fast_kernels.gpu.first_use.comparison import TensorCoreRounding, head_slices, row_slices
from ncf_fast_kernels.reference.ranking import all_scores
from oracle import Oracle, assert_matches
from simulator import HARMLESS, simulated

MODELS = {
    **SHAPES,
    "odd": Architecture(5, 7, (33, 9), cosine=True, dropout=0.25),
    "odd_wide": Architecture(70, 9, (130, 7), cosine=True, dropout=0.25),
    "batch_norm": Architecture(3, 16, (16,), batch_norm=True, dropout=0.1),
    "gmf": Architecture(33, 0, (), cosine=True),
    "very_wide": Architecture(3, 4, (20, 200)),
}
USERS = 70  # more than one tile, and ragged


def assert_as_close(actual, rounded, exact, precision, name):
    """In fp32 the error is bounded outright, and otherwise by that of rounding in PyTorch."""
    if precision == "fp32":
        assert_matches(actual, exact, name)
    else:
        assert (actual - exact).norm() <= 3 * (rounded - exact).norm() + 1e-5, name


def draw(shape, columns, shared=0):
    batch = Batch(
        torch.randint(23, (USERS,)),
        torch.randint(31, (USERS, columns)),
        torch.randint(31, (shared,)) if shared else None,
        torch.tensor(2**40 + 5),
    )
    pairs, units = torch.arange(USERS * columns), torch.arange(sum(shape.hidden))
    return batch, counter.keeps(batch.seed, pairs, units, shape.dropout)


def score(shape, precision):
    oracle = Oracle(shape)
    batch, keep = draw(shape, 2)
    with TensorCoreRounding(precision):
        rounded = reference.score(oracle.as_model(), batch).value
    actual = gpu.score(oracle.as_model(precision=precision), batch).value
    exact = oracle(batch.users, batch.items, keep).detach()
    assert_as_close(actual, rounded, exact, precision, "scores")


def loss(shape, precision, kind="bpr", columns=2, shared=0, l2=0.0, dtype=torch.float32):
    oracle = Oracle(shape)
    model = oracle.as_model(dtype=dtype)
    batch, keep = draw(shape, columns, shared)
    target, weight = torch.rand(2, USERS, terms_per_user(kind, columns))
    objective = Objective(kind, target.round() if kind == "bce" else None, scale=1 / USERS)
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

    items = torch.cat([batch.items, batch.shared.expand(USERS, -1)], 1) if shared else batch.items
    value = oracle.loss(batch.users, items, objective, keep)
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


def top_k(shape, precision, users=3):
    model = Oracle(replace(shape, cosine=False, dropout=0.0)).as_model()
    widths = sum(shape.hidden[:1]), shape.factors
    halves = [
        Halves(*(torch.randn(rows, width) / 2 if width else None for width in widths))
        for rows in (users, 530)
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


def sample(shape, precision):
    users, items = (torch.rand(20, 50) < 0.4).nonzero().T.contiguous()
    offsets = torch.searchsorted(users, torch.arange(21))
    mass = torch.randint(1, 100, (50,))
    running = [torch.nn.functional.pad(each.cumsum(0), (1, 0)) for each in (mass, mass[items])]
    for masses in ((), running):
        pairs = Pairs(users.int(), items.int(), offsets, 50, *masses)
        arguments = pairs, torch.randperm(len(users)), 3, torch.tensor(2**33 + 1)
        torch.testing.assert_close(gpu.sample(*arguments), reference.sample(*arguments))


# Each check, on a model, with the kernels that it must launch.
CASES = {
    (loss, "mf"): "loss",
    (loss, "paper"): "loss",
    (loss, "mid"): "loss",
    (loss, "mlperf"): "linear logits objective weight_gradient gmf_backward",
    (loss_with_everything, "gmf"): "loss",
    (loss_with_everything, "odd"): "loss",
    (loss_with_everything, "odd_wide"): "linear decay",
    (bce_on_bf16_tables, "mlperf"): "linear",
    (bce_on_bf16_tables, "batch_norm"): "linear dropout",
    (shared_negatives, "gmf"): "shared_users shared_negatives",
    (shared_negatives, "mf"): "shared_users shared_negatives",
    (score, "paper"): "score",
    (top_k, "mf"): "mask_seen rank",
    (top_k, "paper"): "rank",
    (top_k, "mid"): "rank",
    (top_k, "mlperf"): "rank",
    (top_k, "very_wide"): "linear rank",
    (top_k_of_one, "paper"): "rank",
    (update, "paper"): "claim merge update",
    (update_by_sgd, "odd"): "claim merge update",
    (update_in_order, "mlperf"): "ordered_merge update",
    (sample, "mf"): "sample",
}
WITHOUT_PRODUCTS = {
    loss: {"mf"},
    loss_with_everything: {"gmf"},
    sample: {"mf"},
}
UPDATES = update, update_by_sgd, update_in_order

# These run in every test run, and with those in SAMPLE on other targets and versions of Triton.
QUICK = {
    "loss-mf-fp32",
    "loss-paper-tf32",
    "loss-paper-bf16",
    "loss-mlperf-tf32",
    "loss_with_everything-odd-tf32",
    "shared_negatives-gmf-tf32",
    "score-paper-fp32",
    "top_k-mf-fp32",
    "top_k-mid-tf32",
    "update-paper-fp32",
    "update_in_order-mlperf-bf16",
    "sample-mf-fp32",
}
SAMPLE = QUICK | {"bce_on_bf16_tables-mlperf-bf16", "top_k-paper-tf32"}


def precisions(check, name):
    if name in WITHOUT_PRODUCTS.get(check, ()):
        return ["fp32"]
    return ["fp32", "bf16"] if check in UPDATES else ["fp32", "tf32", "bf16"]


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
        check(MODELS[name], precision)
    assert not run.races, "\n".join(map(str, run.races))
    assert {f"{kernel}_kernel" for kernel in CASES[check, name].split()} <= set(run.launches)


def test_every_kernel_has_a_case():
    modules = pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")
    names = {name for module in modules for name in vars(import_module(module.name))}
    kernels = {name for name in names if name.endswith("_kernel")}
    assert kernels == {f"{kernel}_kernel" for each in CASES.values() for kernel in each.split()}
    assert {kernel for kernel, _ in HARMLESS} <= kernels
