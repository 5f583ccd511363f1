"""The simulator finds the faults that are planted for it, and passes their mended twins."""

import re
from importlib import import_module
from importlib.metadata import version

import pytest
import torch

from ncf_fast_benchmarks.offline import driver
from ncf_fast_benchmarks.offline.ptx.memory import AccessError
from ncf_fast_benchmarks.offline.ptx.parsing import UnknownInstructionError
from ncf_fast_kernels.contract import KernelError
from simulator import simulated


def kinds(run):
    return " | ".join(race.kind for race in run.races)


def multiply(planted, left_kind, stages):
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(4, (2, 256, 64), generator=generator).float()
    out = torch.empty(64, 64)
    compiled = planted().product[(1,)](
        out, torch.empty(64), left, right, left_kind, num_stages=stages
    )
    assert torch.equal(out, (left.T if left_kind == "also summed" else left.view(64, 256)) @ right)
    return compiled


def without(monkeypatch, pattern):
    """Take instructions out of the PTX on its way to the simulator."""
    parse = driver.parse
    monkeypatch.setattr(driver, "parse", lambda text: parse(re.sub(pattern, "", text)))


@pytest.mark.parametrize("barrier", [True, False])
def test_a_missing_barrier(planted, barrier):
    out, scratch = torch.zeros(2, 128, dtype=torch.int32)
    with simulated("sm_90") as run:
        planted().reverse[(1,)](out, scratch, barrier)
    assert out.tolist() == list(range(127, -1, -1))
    assert ("after another warp's write, with no barrier" in kinds(run)) != barrier
    assert all(race.source.startswith("planted_kernels.py") for race in run.races)


@pytest.mark.parametrize("check_races", [True, False])
def test_a_store_out_of_bounds(planted, check_races):
    memory = torch.zeros(1024)
    with simulated("sm_90", check_races=check_races):
        planted().fill[(2,)](memory[:999], 999)
        with pytest.raises(AccessError, match=r"fill: .* out of bounds .* planted_kernels.py"):
            planted().fill[(2,)](memory[:999], 1001)
    assert memory.tolist() == [1] * 999 + [0] * 25


def test_a_misaligned_address(planted):
    memory = torch.zeros(1024)
    with simulated("sm_90"):
        planted().fill_as_if_aligned[(1,)](memory, 16)
        with pytest.raises(AccessError, match="misaligned"):
            planted().fill_as_if_aligned[(1,)](memory, 1)
    assert memory.sum() == 512


@pytest.mark.parametrize("atomic", [True, False])
def test_a_race_between_programs(planted, atomic):
    total = torch.zeros(1)
    with simulated("sm_80") as run:
        planted().count_programs[(3,)](total, atomic)
    assert total == 3
    assert ("a read of what another program writes" in kinds(run)) != atomic
    assert bool(run.races) != atomic


def test_an_unknown_instruction_is_an_error(planted):
    with simulated("sm_90"), pytest.raises(UnknownInstructionError, match=r"brev\.b32"):
        planted().reverse_bits[(1,)](torch.ones(1, dtype=torch.int32))


@pytest.mark.parametrize(
    ("left_kind", "expected"),
    [
        ("also summed", ["shared: a write under a wgmma in flight"]),
        ("made in registers", ["^a register is written under", "machine code: a register"]),
    ],
)
def test_a_pipelined_wgmma_races_and_the_launcher_refuses_it(planted, left_kind, expected):
    with simulated("sm_90") as run:
        launch = import_module("ncf_fast_kernels.gpu.launch")
        launch.refuse_pipelined_wgmma(multiply(planted, left_kind, 1))
        assert not run.races
        with pytest.raises(KernelError, match="pipelines a wgmma in product"):
            launch.refuse_pipelined_wgmma(multiply(planted, left_kind, 2))
    if not version("triton").startswith(("3.6", "3.7")):
        expected = expected[-1:]  # later PTX keeps the registers apart, and ptxas then joins them
    for pattern in expected:
        assert any(re.search(pattern, race.kind) for race in run.races), run.races


@pytest.mark.parametrize(
    ("target", "stages", "instruction", "expected"),
    [
        ("sm_80", 2, r"cp\.async\.wait_group.*", "a read under a cp.async in flight"),
        ("sm_80", 1, r"bar\.sync.*", "shared: a read after another warp's write"),
        ("sm_90", 1, r"fence\.proxy.*", "a wgmma reads a write with no fence"),
        ("sm_90", 1, r"wgmma\.wait_group.*", "a write under a wgmma in flight"),
    ],
)
def test_a_missing_wait(planted, monkeypatch, target, stages, instruction, expected):
    with simulated(target) as run:
        multiply(planted, "made in registers", stages)
        assert not run.races
        without(monkeypatch, instruction)
        multiply(planted, "made in registers", stages)
    assert expected in kinds(run)
