"""The CPU kernels on two threads against one, at sizes that are really divided."""

import numpy as np
import pytest
import torch

from ncf_fast import Interactions, Recommender, optim
from ncf_fast.ops.head import Head
from ncf_fast_kernels.cpu import operations, steps

OPTIONS = {"epochs": 1, "batch_size": 4096, "device": "cpu", "backend": "numba", "random_state": 0}
# Adam would turn the rounding of a gradient near 0 into a whole step, so its rate is small.
# Dropout keeps the softmax's gradient of a bias from cancelling.
ADAM = {"dropout": 0.1, "learning_rate": 1e-3, "head_learning_rate": 1e-3}
CASES = {
    "adam": ADAM,
    "adagrad": {"loss": "bce", "optimizer": "rowwise_adagrad", "head_learning_rate": 1e-3},
    "sgd": {"model": "gmf", "loss": "bpr", "optimizer": "sgd", "negatives": 8},
    "shared": {"model": "mf", "factors": 256, "optimizer": "sgd", "shared_negatives": True},
    "dense": ADAM | {"optimizer": "adam"},
}


@pytest.fixture(scope="module")
def data():
    """Both threads' shares hold most of the ids, and the last batch is short and odd."""
    rng = np.random.default_rng(0)
    keys = rng.choice(300 * 200, 3 * 4096 + 1001, replace=False)
    return Interactions(keys // 200, keys % 200, weights=rng.uniform(0.5, 2, len(keys)))


@pytest.fixture
def decided_units(monkeypatch):
    """Each ReLU starts clearly on or off, since rounding would flip one that is near 0."""
    reset = Head.reset_parameters

    def with_biases(head, generator=None):
        reset(head, generator)
        for layer, size in zip(head.layers, (0.2, 1.0), strict=False):
            layer.bias.data[::2], layer.bias.data[1::2] = size, -size

    monkeypatch.setattr(Head, "reset_parameters", with_biases)


@pytest.mark.usefixtures("decided_units")
@pytest.mark.usefixtures("two_threads")  # which also puts the count back
@pytest.mark.parametrize("name", CASES)
def test_training_on_two_threads_gives_the_values_of_one(data, monkeypatch, name):
    divided = set()
    for module in (operations, steps):

        def counting(task, count, run_tasks=module.run_tasks):
            if count > 1:
                divided.add(task.__qualname__.split(".")[0] + "." + task.__name__)
            run_tasks(task, count)

        monkeypatch.setattr(module, "run_tasks", counting)

    options = OPTIONS | CASES[name]
    two = Recommender(**options).fit(data)
    expected = {"FusedSteps.work", "sample.task"}
    if name == "dense":  # whose steps are made of the separate operations
        expected = {"run_pass.task", "sample.task"}
    assert divided == (expected - {"sample.task"} if name == "shared" else expected)
    divided.clear()
    torch.set_num_threads(1)
    one, start = (Recommender(**options | {"epochs": epochs}).fit(data) for epochs in (1, 0))
    assert not divided

    assert two.history_[0]["loss"] == pytest.approx(one.history_[0]["loss"], rel=1e-6)
    for key, before in start.module_.state_dict().items():
        alone, together = (model.module_.state_dict()[key] for model in (one, two))
        assert (together - alone).norm() <= 1e-4 * (alone - before).norm(), key
    assert not one.module_.item_embedding.weight.equal(start.module_.item_embedding.weight)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [optim.LazyAdam, optim.RowWiseAdagrad])
def test_a_group_on_two_threads_updates_each_parameter_as_it_would_alone(monkeypatch, kind, dtype):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    def sparse(count, rows, *width):
        ids = torch.randint(rows, (1, count), generator=generator)
        values = random(count, *width)
        return torch.sparse_coo_tensor(ids, values, (rows, *width), check_invariants=True)

    gradients = [random(300), sparse(20_000, 900, 40), random(7, 5), sparse(50, 30), sparse(0, 4)]
    together, alone = [], []
    for gradient in gradients:
        start = random(*gradient.shape)
        for parameters in (together, alone):
            parameters.append(torch.nn.Parameter(start.clone()))
            parameters[-1].grad = gradient

    counts, run_tasks = [], operations.run_tasks

    def counting(task, count):
        counts.append(count)
        run_tasks(task, count)

    monkeypatch.setattr(operations, "run_tasks", counting)
    kind(together, 0.1).step()
    assert counts == [2]
    torch.set_num_threads(1)
    for parameter in alone:
        kind([parameter], 0.1).step()
    torch.testing.assert_close(together, alone, rtol=0, atol=0)
