"""The SASRec example against its plain twin, and the script that times them."""

import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ncf_fast_benchmarks import measure


def run(monkeypatch, script, flags):
    monkeypatch.setattr(sys, "argv", [script, *flags.split()])
    runpy.run_module(script, run_name="__main__")


def test_the_twins_learn_alike(monkeypatch, capsys):
    run(monkeypatch, "sasrec", "--epochs 4")
    plain, fused = (float(line.split()[2]) for line in capsys.readouterr().out.splitlines())
    assert fused > 0.1  # by chance it is 0.015
    assert fused == pytest.approx(plain, rel=0.02)


def test_the_timing_script_checks_its_rivals_and_rates_us_against_the_best(monkeypatch):
    monkeypatch.setattr(measure, "FULL", (2, 0.001))
    monkeypatch.setattr(measure, "fresh_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    flags = "--items 300 --batch-size 16 --shared 9 --catalog 700 300 --json result.json"
    try:
        run(monkeypatch, "retrieval_time", flags)
    finally:
        torch.set_flush_denormal(False)
    rows = json.loads(Path("result.json").read_text())["results"]
    ours = [row for row in rows if row["implementation"] == "ncf_fast"]
    assert len(ours) == 4
    for row in ours:
        rivals = [each["seconds"] for each in rows if each["case"] == row["case"] and each != row]
        assert row["speedup"] == min(rivals) / row["seconds"]
