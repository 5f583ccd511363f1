"""The cases of `ncf-bench train` and `rank`, under pytest-benchmark: `make bench`."""

import pytest
import torch

from ncf_fast.training.settings import device_of
from ncf_fast_benchmarks import measure, train
from ncf_fast_benchmarks.rank import Ranking
from ncf_fast_benchmarks.shapes import TABLES
from ncf_fast_benchmarks.steppers import STEPPERS
from ncf_fast_benchmarks.workload import Case, Workload

DEVICE = device_of(None)
pytestmark = pytest.mark.parametrize("shape", ["mf", "paper", "mlperf"])


@pytest.mark.parametrize("implementation", STEPPERS)
@pytest.mark.parametrize("batch_size", [256, 8192])
def test_training_steps(benchmark, shape, batch_size, implementation):
    work = Workload(Case(shape, *TABLES["ml-1m"], DEVICE), batch_size)
    torch.compiler.reset()
    stepper, steps = STEPPERS[implementation](work), 8192 // batch_size
    train.check(implementation, stepper, work, work.trainer.model.head.clone())
    benchmark.group = f"8,192 triples of {shape} in batches of {batch_size}"
    benchmark(measure.seconds, lambda: stepper.run(steps), DEVICE)


@pytest.mark.parametrize("implementation", ["ncf_fast", "torch_halves", "torch_naive"])
def test_top_k(benchmark, shape, implementation):
    ranking = Ranking(Case(shape, *TABLES["ml-1m"], DEVICE), k=10, quick=True)
    rank = getattr(ranking, implementation)
    torch.testing.assert_close(rank(2), ranking.torch_naive(2), rtol=1e-4, atol=1e-4)
    benchmark.group = f"top 10 for 256 users of {shape}"
    benchmark(measure.seconds, lambda: rank(256), DEVICE)
