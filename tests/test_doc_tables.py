"""The manual's tables of speed are those of the saved results."""

import json
from pathlib import Path

from doc_tables import GENERATED, PAGES, RESULTS, markdown, regenerated

ROOT = Path(__file__).parents[1]


def test_the_tables_are_as_generated():
    """If not: python docs/doc_tables.py"""
    pages = "".join((ROOT / page).read_text() for page in PAGES)
    assert all(f"<!-- generated: {name} -->" in pages for name in GENERATED)
    assert regenerated(pages, ROOT / RESULTS) == pages


def test_a_table_gives_ratios_and_leaves_out_what_was_not_measured(tmp_path):
    rows = [
        {"implementation": name, "shape": "mf", "pairs_per_second": rate}
        for name, rate in (("ncf_fast", 3e7), ("torch_halves", 2e7))
    ]
    machine = {"suite": "rank", "gpu": None, "cpu": "some CPU", "threads": 1}
    (tmp_path / "rank.json").write_text(json.dumps({"environment": machine, "results": rows}))
    assert markdown(GENERATED["rank"], tmp_path).splitlines()[:3] == [
        "| shape | million pairs/s | over halves |",
        "| --- | --- | --- |",
        "| `mf` | 30 | 1.50x |",
    ]
