"""The manual's tables are those of the saved results."""

import shlex
from pathlib import Path

import pytest

import doc_tables
import results
from ncf_fast_benchmarks.cli import build_parser


@pytest.fixture(autouse=True)
def in_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])


def test_the_tables_are_as_generated():
    """If not: python docs/doc_tables.py"""
    pages = "".join(page.read_text() for page in doc_tables.PAGES)
    assert all(f"<!-- generated: {name} -->" in pages for name in doc_tables.GENERATED)
    assert doc_tables.regenerated(pages) == pages


def test_a_table_gives_medians_and_ranges_and_leaves_out_what_was_not_measured():
    rows = [
        {"implementation": name, "repeat": repeat, "rate": rate}
        for repeat, ours in enumerate((3e7, 2.4e7, 3.2e7))
        for name, rate in (("ours", ours), ("theirs", 2e7))
    ]
    columns = {name: doc_tables.over("ours", name, "rate") for name in ("theirs", "absent")}
    assert doc_tables.speeds(rows, lambda _: "mf", columns)[1] == ["mf", "1.50x (1.20-1.60)", ""]


def test_the_commands_that_measure_parse():
    runs = [(suite, run) for suite, runs in results.SUITES.items() for run in runs.values()]
    for suite, run in runs:
        program, *words = shlex.split(run.command)
        assert program == "python" or build_parser().parse_args(words).command == suite
