"""On small tables the CPU sums a sparse gradient by id as it makes it, on any number of threads."""

import pytest
import torch

from ncf_fast import nn
from ncf_fast_kernels.contract import Objective
from ncf_fast_kernels.cpu import operations

COLUMNS = 3


@pytest.fixture
def backend():
    return "numba"


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("model", ["mf", "neumf"])
def test_each_thread_gives_one_row_for_each_of_its_ids(
    build, draw, assert_gradients, monkeypatch, model, threads
):
    monkeypatch.setattr(operations, "threads_for_pass", lambda *_: threads)
    (module, oracle), (users, items) = build(model, sparse=True), draw(203, COLUMNS)
    nn.BPRLoss(module)(users, items[:, 0], items[:, 1:]).backward()
    objective = Objective("bpr", scale=1 / items[:, 1:].numel())
    assert_gradients(module, oracle, oracle.loss(users, items, objective))
    ends = [len(users) * thread // threads for thread in range(1, threads)]
    for table, ids in ((module.user_embedding, users), (module.item_embedding, items)):
        distinct = torch.cat([share.unique() for share in ids.tensor_split(ends)])
        assert table.weight.grad._indices()[0].sort().values.equal(distinct.sort().values)
