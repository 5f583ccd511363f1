"""The CPU kernels on two threads against one, at sizes that are really divided."""

import numpy as np
import pytest
import torch

from ncf_fast import Interactions, Recommender
from ncf_fast_kernels.cpu import operations, steps

OPTIONS = {"epochs": 1, "batch_size": 4096, "device": "cpu", "backend": "numba", "random_state": 0}
# Adam would turn the rounding of a gradient near 0 into a whole step, so its rate is small.
CASES = {
    "adam": {"dropout": 0.1, "learning_rate": 1e-3, "head_learning_rate": 1e-3},
    "adagrad": {"loss": "bce", "optimizer": "rowwise_adagrad", "head_learning_rate": 1e-3},
    "sgd": {"model": "gmf", "loss": "bpr", "optimizer": "sgd", "negatives": 8},
    "shared": {"model": "mf", "factors": 256, "optimizer": "sgd", "shared_negatives": True},
    "dense": {"optimizer": "adam", "learning_rate": 1e-3, "head_learning_rate": 1e-3},
}


@pytest.fixture(scope="module")
def data():
    """Both threads' shares hold most of the ids, and the last batch is short and odd."""
    rng = np.random.default_rng(0)
    keys = rng.choice(300 * 200, 3 * 4096 + 1001, replace=False)
    return Interactions(keys // 200, keys % 200, weights=rng.uniform(0.5, 2, len(keys)))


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
    expected = {"_fused_steps.take_steps", "sample.task"}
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
        assert (together - alone).norm() <= 1e-3 * (alone - before).norm(), key
    assert not one.module_.item_embedding.weight.equal(start.module_.item_embedding.weight)
