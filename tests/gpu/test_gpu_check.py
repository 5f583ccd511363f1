"""`make gpu-check` fits the machine that it meets, and timings on a GPU are fair."""

import pytest
import torch

import gpu_check
from ncf_fast_benchmarks import measure
from ncf_fast_benchmarks.cli import build_parser
from ncf_fast_benchmarks.shapes import SHAPES, tables_named


@pytest.mark.parametrize(("gigabytes", "cores", "workers"), [(84, 16, 16), (42, 4, 4), (24, 32, 8)])
def test_stages_fit_the_card_and_the_cores(gigabytes, cores, workers):
    machine = gpu_check.Machine("a GPU", gigabytes * 10**9, cores)
    assert machine.workers == workers
    assert "full_batch" in gpu_check.test_stages(machine)[0].command
    suites = [build_parser().parse_args(s.command[3:]) for s in gpu_check.benchmark_stages(machine)]
    for suite in (suite for suite in suites if suite.command == "train"):
        rows = sum(tables_named(suite.tables[0]))
        with_moments_and_gradient = 16 * rows * max(SHAPES[name].width for name in suite.shape)
        assert with_moments_and_gradient <= 0.8 * machine.free_bytes
        assert (rows == 2 * 10**7) >= (gigabytes == 84)


def test_an_absent_tool_is_skipped_and_a_failure_is_not():
    assert gpu_check.finish(gpu_check.Stage("", ["no-such-sanitizer"]), 60)[0] == "skipped"
    assert gpu_check.finish(gpu_check.Stage("", ["false"]), 60)[0] == "failed"


def test_recording_a_graph_does_not_set_the_repeat_count(monkeypatch):
    calls, counts = [], []

    def run(count):
        counts.append(count)
        calls.extend(10.0 if len(calls) + index == 3 else 0.001 for index in range(count))
        return sum(calls[-count:])

    monkeypatch.setattr(measure, "seconds", lambda work, device: work())  # a made-up clock
    measure.interleaved({"graphed": run}, torch.device("cuda"), quick=True)
    assert counts[-1] == 100
