"""A GPU's first rows and shuffles use integer arithmetic alone, so the CPU can check them."""

import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ncf_fast.options import Options
from ncf_fast.training import examples, initial, memory
from ncf_fast.training.defaults import resolve
from ncf_fast.training.examples import Examples
from ncf_fast.training.recipe import DataSizes
from ncf_fast_kernels.contract import SortedPairs

CPU = torch.device("cpu")
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Watch(TorchDispatchMode):
    """Notes whether torch's generators were used, and the most bytes that new tensors held."""

    def __init__(self):
        super().__init__()
        self.drew, self.peak, self.alive = False, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.drew |= torch.Tag.nondeterministic_seeded in operator.tags
        if torch.is_tensor(result) and not operator.is_view and not operator._schema.is_mutable:
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def hashed(count, table=0, first=0, seed=5):
    rows = torch.empty(count, 96)
    initial.fill_by_hash(rows, seed, table, first)
    return rows


def test_rows_off_the_cpu_use_no_generator_and_little_scratch():
    rows = torch.empty(10**6, 96, device="meta")
    with Watch() as watch:
        initial.initialize_rows(rows, 5, 0)
    assert not watch.drew
    assert 0 < watch.peak < 200e6 < rows.nbytes
    with Watch() as watch:
        initial.initialize_rows(torch.empty(4, 96), 5, 0)
    assert watch.drew


def test_hashed_rows_are_distinct_normal_and_uncorrelated():
    rows = torch.cat([hashed(4000), hashed(4000, table=1), hashed(4000, seed=6)])
    assert len(rows.unique(dim=0)) == len(rows)
    z = rows / initial.INITIAL_STD
    moments = [float((z**power).mean()) for power in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.03)
    assert (torch.corrcoef(z.T) - torch.eye(96)).abs().max() < 0.05
    assert (z[1:] * z[:-1]).mean().abs() < 0.005


def test_a_hashed_shard_is_its_part_of_the_whole_table(monkeypatch):
    whole = hashed(100)
    monkeypatch.setattr(initial, "HASHED_BLOCK", 7 * 96)
    assert hashed(60, first=31).equal(whole[31:91])


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation_whatever_its_blocks(monkeypatch, count):
    order = examples.permutation(count, 2**32 - 1, CPU)
    assert order.sort().values.tolist() == list(range(count))
    monkeypatch.setattr(examples, "SHUFFLE_BLOCK", 7)
    assert examples.permutation(count, 2**32 - 1, CPU).equal(order)


def test_a_shuffle_parts_neighbours_and_differs_by_seed():
    count = 50_000
    orders = [torch.arange(count), *(examples.permutation(count, seed, CPU) for seed in (1, 2))]
    rows = torch.stack([*orders, orders[1].roll(1)]).double()
    assert (torch.corrcoef(rows) - torch.eye(4)).abs().max() < 0.02
    # Pairs are sorted by user. Random batches of 500 hold 316 of 500 users on average.
    users = (orders[1] // 100).view(-1, 500)
    assert sum(len(batch.unique()) for batch in users) / len(users) == pytest.approx(317, abs=4)


def test_a_gpus_shuffle_uses_no_generator_and_stays_within_the_estimate(monkeypatch):
    monkeypatch.setattr(examples, "SHUFFLE_BLOCK", 1 << 12)
    count = 100_000
    on_cpu = resolve(Options("mf", device="cpu"), DataSizes(10, count, count))
    needs = (
        memory.estimate(x, 10, 10, count)["data"] for x in (replace(on_cpu, device="cuda"), on_cpu)
    )
    scratch = next(needs) - next(needs)
    with Watch() as watch:
        examples.permutation(count, 1, CPU)
    assert not watch.drew
    assert 8 * count < watch.peak <= 8 * count + scratch < 12 * count

    users = torch.empty(count, device="meta")
    monkeypatch.setattr(examples, "permutation", lambda *arguments: arguments)
    on_meta = Examples(SortedPairs(users, users, users, 10), None, None, None)
    assert on_meta.shuffled(7) == (count, 7, users.device)
