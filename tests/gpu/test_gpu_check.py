"""`make gpu-check` fits the machine that it meets, and timings on a GPU are fair."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpu_check
import gpu_fits
from ncf_fast_benchmarks import measure
from ncf_fast_benchmarks.cli import build_parser
from ncf_fast_benchmarks.shapes import tables_named
from ncf_fast_benchmarks.workload import Case

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("gigabytes", "cores", "workers"), [(84, 16, 16), (42, 4, 4), (24, 32, 8)])
def test_stages_fit_the_card_and_the_cores(gigabytes, cores, workers):
    machine = gpu_check.Machine("a GPU", gigabytes * 10**9, cores)
    assert machine.workers == workers
    assert "full_batch" in gpu_check.test_stages(machine)[0].command
    commands = [stage.command for stage in gpu_check.benchmark_stages(machine)]
    suites = [build_parser().parse_args(words[3:]) for words in commands if "-m" in words]
    for suite in (suite for suite in suites if suite.command == "train"):
        rows = sum(tables_named(suite.tables[0]))
        cases = [Case(name, rows // 2, rows // 2, torch.device("cpu")) for name in suite.shape]
        width = max(case.settings().architecture.width for case in cases)
        with_moments_and_gradient = 16 * rows * width
        assert with_moments_and_gradient <= 0.8 * machine.free_bytes
        assert (rows == 2 * 10**7) >= (gigabytes == 84)


def test_every_test_that_a_stage_names_exists():
    stages = gpu_check.test_stages(gpu_check.Machine("a GPU", 84 * 10**9, 16))
    words = {word for stage in stages for word in stage.command if word.startswith("tests/")}
    for word in words:
        path, _, test = word.partition("::")
        assert (ROOT / path).exists(), path
        assert not test or f"def {test.partition('[')[0]}(" in (ROOT / path).read_text()


def test_an_absent_tool_is_skipped_and_a_failure_is_not():
    assert gpu_check.finish(gpu_check.CheckStage("", ["no-such-sanitizer"]), 60)[0] == "skipped"
    assert gpu_check.finish(gpu_check.CheckStage("", ["false"]), 60)[0] == "failed"


def test_a_fallback_fails_a_stage_that_ends_well():
    code = "import torch, ncf_fast.nn as nn; nn.NCF(2, 2).double()(*torch.zeros(2, 1).long())"
    status, output = gpu_check.finish(gpu_check.CheckStage("", [sys.executable, "-c", code]), 600)
    assert status == "failed"
    assert "Traceback" not in output


def test_only_a_stage_that_passed_on_a_gpu_meets_an_aim():
    rates = {"ncf_fast": 6e8, gpu_check.GRAPHED: 3e8}
    rows = [{"implementation": x, "items": 10**7, "triples_per_second": rates[x]} for x in rates]
    records = [
        {"stage": stage, "status": status, "written_after_seconds": 1, "results": rows}
        for stage, status in (("paper step", "passed"), ("mlperf step", "failed"))
    ]
    judged = [
        (aim["stage"], aim["measured"], aim["verdict"])
        for aim in gpu_check.against_aims(records, on_gpu=True)
        if aim["verdict"] != "not measured"
    ]
    assert judged == [("paper step", 6e8, "met"), ("paper step", 2, "missed")]
    rehearsed = gpu_check.against_aims(records, on_gpu=False)
    assert {aim["verdict"] for aim in rehearsed} == {"not measured"}


def test_a_folder_without_the_data_is_refused_before_anything_runs(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--results", str(tmp_path / "results")])
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main()
    assert str(tmp_path / "lastfm") in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_default_fit_is_timed_by_stage(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_fits, "ROWS", 500)
    monkeypatch.setattr(gpu_fits, "PAIRS", 3000)
    monkeypatch.setattr(gpu_fits, "kernel_seconds", lambda work: {"one": 0.25, "another": 0.5})
    monkeypatch.setattr(sys, "argv", ["", "default_fit", "--json", str(tmp_path / "fit.json")])
    gpu_fits.main()
    figures = json.loads((tmp_path / "fit.json").read_text())["figures"]
    stages = ("preparing", "spectral start", "train", "smoothing", "final")
    assert figures["pairs"] == 3000
    assert all(figures[f"seconds in {stage}"] > 0 for stage in stages)
    assert figures["share in kernels"] == 0.75 / figures["seconds"]
    assert {figure for stage, figure, *_ in gpu_check.AIMS if stage == "default fit"} <= {*figures}


def test_a_test_that_is_not_for_a_gpu_hides_it_from_its_subprocesses():
    code = "import os; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "''\n"


def test_recording_a_graph_does_not_set_the_repeat_count(monkeypatch):
    calls, counts = [], []

    def run(count):
        counts.append(count)
        calls.extend(10.0 if len(calls) + index == 3 else 0.001 for index in range(count))
        return sum(calls[-count:])

    monkeypatch.setattr(measure, "seconds", lambda work, device: work())  # a made-up clock
    measure.interleaved({"graphed": run}, torch.device("cuda"), quick=True)
    assert counts[-1] == 100
