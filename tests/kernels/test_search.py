"""The CPU's search for one user: against the float64 model, and with the screen against without."""

import numpy as np
import pytest
import torch

from ncf_fast.ops.backends import CheckedBackend
from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels import tasks
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Model, Table
from ncf_fast_kernels.screen import Request, screen_of
from oracle import Oracle

search = CheckedBackend("numba").search
NONE = np.empty(0, np.int64)
MODELS = {
    **SHAPES,
    "cosine": Architecture(33, 0, (), cosine=True),
    "one_layer": Architecture(0, 5, (7,)),
    "odd": Architecture(3, 7, (100, 33, 1, 7), cosine=True),
}


def gmf(users, items, cosine=False, bias=0.0):
    factors = items.shape[1]
    head = torch.cat([torch.linspace(-1, 2, factors), torch.tensor([bias])])
    shape = Architecture(factors, 0, (), cosine=cosine)
    return Model(shape, Table(None, users), Table(None, items), head)


@pytest.mark.parametrize("name", MODELS)
def test_the_best_of_the_allowed_items(name):
    oracle = Oracle(MODELS[name], num_users=3, num_items=131)
    expected = oracle(torch.tensor([2]), torch.arange(131)[None]).detach()[0].numpy()
    denied = np.sort(np.argsort(-expected)[[0, 2, 2, 50]])
    for candidates in (None, np.arange(130, 0, -3)):
        scores, rows = search(oracle.as_model("cpu"), Request(2, 5, denied, candidates))
        allowed = np.setdiff1d(np.arange(131) if candidates is None else candidates, denied)
        np.testing.assert_allclose(scores, -np.sort(-expected[allowed])[:5], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(scores, expected[rows], rtol=1e-4, atol=1e-5)
        assert len(set(rows) & set(allowed)) == 5


def test_nan_is_first_ties_go_to_the_lower_row_and_nothing_pads():
    values = torch.tensor([0.0, 5, -torch.inf, torch.nan, -0.0, 5, torch.inf, 9])
    model = gmf(-torch.ones(1, 1), values[:, None])
    assert search(model, Request(0, 99, np.array([7])))[1].tolist() == [3, 6, 1, 5, 0, 4]
    assert search(model, Request(0, 1, NONE, np.array([5, 1])))[1].tolist() == [1]
    assert search(model, Request(0, 3, NONE, NONE))[1].tolist() == []


def worst_rounding(rows):
    """For a user of ones, some rows round up all the way, and some better ones down all the way."""
    signs = torch.linspace(-1, 2, 40).sign()
    rows = rows - 9 * signs
    rows[:30] = 0.501 * signs
    rows[30:60] = 0.499 * signs
    rows[30:60, 16] += 1
    rows[:, 13] = 127  # whose output weight is 0
    return rows


def with_extremes(rows):
    for row, value in enumerate([torch.nan, torch.inf, -torch.inf, 1e30, -1e30]):
        rows[700 * row + 9, 20] = value
    rows[100:110] = 0
    rows[200:300] *= 1e-20
    return rows


TABLES = {
    "normal": lambda rows: rows,
    "uneven": lambda rows: rows * torch.randn(len(rows), 1).mul(2).exp(),
    "ties": lambda rows: rows[torch.randint(30, (len(rows),))],
    "all alike": lambda rows: 1 + 1e-4 * rows,
    "ascending": lambda rows: rows + torch.arange(len(rows))[:, None] / 9,
    "worst rounding": worst_rounding,
    "extremes": with_extremes,
    "bf16": lambda rows: rows.bfloat16(),
    "strided": lambda rows: torch.cat([rows, rows], 1)[:, 3:43],
}


@pytest.mark.parametrize("name", TABLES)
def test_the_screen_changes_no_bit_of_any_list(name, two_threads, monkeypatch):
    torch.manual_seed(0)
    items = TABLES[name](torch.randn(5003, 40))
    users = torch.randn(7, 40)
    users[:5] = torch.tensor([1, -1, 0, 1e-30, 1e36])[:, None]
    screen = screen_of(items)
    for cosine, bias, least_flops in ((False, 0.0, 1e9), (True, -1.0, 1), (False, 1e7, 1)):
        model = gmf(users.to(items.dtype), items, cosine, bias)
        for user in range(7):
            for k in (1, 10, 300, 6000):
                monkeypatch.setattr(tasks, "LEAST_FLOPS", 1e9)
                denied = np.sort(search(model, Request(user, 20, NONE))[1][::2])
                expected = search(model, Request(user, k, denied))
                monkeypatch.setattr(tasks, "LEAST_FLOPS", least_flops)
                found = search(model, Request(user, k, denied, screen=screen))
                np.testing.assert_array_equal(found[1], expected[1])
                np.testing.assert_array_equal(found[0], expected[0])


def test_the_rows_that_the_screen_rules_out_are_not_read():
    torch.manual_seed(0)
    model = gmf(torch.randn(1, 64), torch.randn(20_000, 64))
    request = Request(0, 10, NONE, screen=screen_of(model.item.gmf))
    ranked = search(model, Request(0, 20_000, NONE))[1]
    model.item.gmf[ranked[40:]] = torch.nan  # which would rank first
    assert search(model, request)[1].tolist() == ranked[:10].tolist()


def test_what_the_kernel_would_misread_is_refused():
    model = gmf(torch.ones(2, 4), torch.ones(100, 4))
    for request in (Request(2, 1, NONE), Request(0, 1, NONE, np.array([-1]))):
        with pytest.raises(IndexError, match="out of range"):
            search(model, request)
    with pytest.raises(ValueError, match="int64"):
        search(model, Request(0, 1, NONE.astype(np.int32)))
    with pytest.raises(ValueError, match="codes must be"):
        search(model, Request(0, 1, NONE, screen=screen_of(torch.ones(64, 4))))
