"""`ncf-bench cost` counts what a kernel does, and its recorded counts meet the goals."""

import json
from pathlib import Path

import pytest
import torch

from ncf_fast_benchmarks import cli
from ncf_fast_benchmarks.offline import cost, kernels
from ncf_fast_benchmarks.offline.counting import Meter
from ncf_fast_benchmarks.offline.driver import offline
from simulator.compiled import compiling

RECORD = Path(__file__).parents[2] / "benchmarks" / "results" / "cost.json"
GOALS = {  # launches, bytes and the pass's instructions
    "paper": (7, 4900, 210),
    "softmax": (7, 3900, 150),
    "mf": (5, 5300, 300),
    "mlperf": (16, 33_000, 800),
}


def recorded():
    return json.loads(RECORD.read_text())["results"]


def test_bytes_and_loop_trips_are_those_of_the_launch(planted):
    """2,048 programs are sampled, and the compiler cannot know how often the loop runs."""
    values, meter = torch.zeros(2048 * 128), Meter()
    with compiling(), offline("sm_90", meter.launch), meter:
        for times in (100, 200, 300):
            planted().take_roots[(2048,)](values, times)
        values.add(1)
    assert [each.bytes for each in meter.costs] == [2 * values.nbytes] * 4
    assert meter.costs[3].kernel == "torch.add"
    per_warp = [each.instructions / (2048 * 4) for each in meter.costs[:3]]
    assert per_warp[2] - per_warp[1] == pytest.approx(per_warp[1] - per_warp[0], rel=0.01)
    assert 100 <= per_warp[1] - per_warp[0] <= 500  # a root, and a share of the loop's own


def test_the_recorded_counts_meet_the_goals():
    rows = {row["case"]: row for row in recorded()}
    assert rows.keys() == cost.CASES.keys()
    for case, goals in GOALS.items():
        assert all(rows[case][name] <= goal for name, goal in zip(cost.GATED, goals, strict=False))
    assert rows["top_k"]["instructions_per_triple"] <= 7
    assert rows["top_k_one_user"]["launches"] <= 15


@pytest.mark.parametrize("name", cost.GATED)
def test_a_count_that_grows_by_a_tenth_is_reported(name):
    row = recorded()[0]
    assert not cost.growths([row | {name: row[name] * 1.09}], recorded())
    assert name in cost.growths([row | {name: row[name] * 1.11}], recorded())[0]


def test_the_command_fails_on_growth(tmp_path, capsys):
    halved = [row | {"launches": row["launches"] // 2} for row in recorded()]
    (tmp_path / "old.json").write_text(json.dumps({"results": halved}))
    assert (
        cli.main(["cost", "--only", "top_k_one_user", "--check", str(tmp_path / "old.json")]) == 1
    )
    printed = capsys.readouterr()
    assert "tile_maxima_kernel" in printed.out
    assert printed.err.count(" grew from ") == printed.err.count("launches grew from ") == 1


def test_the_suite_of_kernels_lists_a_steps_and_that_they_fit_the_card():
    with compiling():
        rows = kernels.rows_of(kernels.Compilation("bpr", "mf", "tf32", "sm_80"))
    assert {"sample_kernel", "chained_kernel", "step_update_kernel"} <= {r["kernel"] for r in rows}
    assert all(0 < row["registers"] <= 255 for row in rows)
    assert all(row["shared_bytes"] <= row["shared_limit"] for row in rows)
