"""That `ncf-bench serve` compares what it says. No speed is asserted."""

import json

import pytest

from ncf_fast_benchmarks import serve
from ncf_fast_benchmarks.cli import main


def test_each_request_is_held_against_its_best_baseline(tmp_path, monkeypatch):
    pytest.importorskip("implicit")
    monkeypatch.setattr(serve, "QUICK", (1, 0.005))
    words = ["serve", "--quick", "--items", "5000", "--only", "latency"]
    assert main([*words, "--json", str(tmp_path / "serve.json")]) == 0
    results = json.loads((tmp_path / "serve.json").read_text())["results"]
    rows = {(row["model"], row["request"], row["implementation"]): row for row in results}
    for ours, baselines in (
        (
            ("default", "deny list"),
            [key for key in rows if key[:2] == ("default", "deny list")][2:],
        ),
        (("tower", "recommend"), [("tower", "recommend", "as a batch of one")]),
        (("tower", "shortlist=500"), [("mf", "recommend", "ncf_fast")]),
    ):
        row = rows[*ours, "ncf_fast"]
        for figure in ("p50", "p99"):
            best = min(rows[key][f"{figure}_ms"] for key in baselines)
            assert row[f"{figure}_ratio"] == pytest.approx(row[f"{figure}_ms"] / best)
