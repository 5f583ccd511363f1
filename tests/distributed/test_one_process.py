"""The parts that need no second process."""

import sys
from unittest.mock import Mock

import pytest
import torch
from torch.distributed.run import get_args_parser

from ncf_fast.cli.parser import build_parser
from ncf_fast.distributed.sharded import Shards, sharded_options
from ncf_fast.options import Options
from ncf_fast.training import memory
from ncf_fast.training.defaults import resolve
from ncf_fast.training.initial import initialize_rows
from ncf_fast.training.recipe import DataSizes
from ncf_fast.training.schedule import FitArguments
from ncf_fast_kernels.counter import random_bits, seed_from_row


@pytest.mark.parametrize(("first", "end"), [(0, 10), (2000, 9000), (9999, 10_000)])
def test_a_shard_starts_as_its_rows_of_the_whole_table(first, end):
    whole = initialize_rows(torch.empty(10_000, 96), 5, 1)
    assert initialize_rows(torch.empty(end - first, 96), 5, 1, first).equal(whole[first:end])


def test_initial_rows_are_distinct_and_small():
    rows = torch.cat([initialize_rows(torch.empty(10_000, 96), 5, table) for table in (0, 1)])
    assert len(rows.unique(dim=0)) == len(rows)
    assert (rows.mean().item(), rows.std().item()) == pytest.approx((0, 0.01), abs=1e-4)


def test_the_memory_check_counts_shards_and_replicas(monkeypatch):
    settings = resolve(
        Options("mf", factors=64, optimizer="sgd", device="cpu"), DataSizes(10**6, 1000, 1000)
    )
    sizes = settings, 10**6, 10**6, 1000
    whole = sum(memory.estimate(*sizes).values())
    monkeypatch.setattr(memory, "available", lambda device: 0.6 * whole)
    memory.check_fits(*sizes, shards=2)
    with pytest.raises(MemoryError, match="more devices"):
        memory.check_fits(*sizes, shards=2, processes=2)


def test_sharding_without_torchrun_says_so(work, capsys):
    assert work.alone(work.fit("model", "--shard-tables")) == 1
    assert capsys.readouterr().err.startswith("error: --shard-tables needs torchrun")


def test_sharding_without_torchrec_says_so(monkeypatch):
    monkeypatch.delitem(sys.modules, "ncf_fast.distributed.sharded_trainer", raising=False)
    monkeypatch.setitem(sys.modules, "fbgemm_gpu.split_embedding_configs", None)
    with pytest.raises(ValueError, match=r"needs TorchRec \(the extra ncf-fast\[shard\]\)"):
        sharded_options(Options())


def test_sharding_on_a_gpu_refuses_rows_that_fbgemm_cannot_take(halves):
    shards = Shards(Mock(device=torch.device("cuda"), once=lambda compute: compute()))
    shards.fingerprint = Mock()
    with pytest.raises(ValueError, match="rows of at most 2,048 weights"):
        shards.settings(Options("mf", factors=2052), FitArguments(halves[0]), DataSizes(9, 9, 9))


@pytest.mark.parametrize(("seed", "first"), [(0, 0), (7, 12345), (2**32 - 1, 3 << 31)])
def test_a_shards_first_pair_draws_as_it_does_among_all_pairs(seed, first):
    rows, own_seed = torch.arange(5), torch.tensor(seed_from_row(seed, first))
    expected = random_bits(torch.tensor(seed), first + rows, rows)
    assert random_bits(own_seed, rows, rows).equal(expected)


def test_a_sharded_model_without_torchrun_says_so(work, capsys):
    assert work.alone(["recommend", ".", "--all"]) == 1
    assert "needs torchrun, or `consolidate`" in capsys.readouterr().err


def test_torchrun_passes_on_every_flag_of_fit():
    """It rejects any argument that abbreviates two of its own flags, wherever that stands."""
    commands = build_parser()._subparsers._group_actions[0].choices
    command = ["fit", *commands["fit"]._option_string_actions]
    parsed = get_args_parser().parse_args(["-m", "ncf_fast", *command])
    assert parsed.training_script_args == command
