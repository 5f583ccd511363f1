"""`ncf-bench compare`: the rows that changed by more than their noise."""

from argparse import Namespace
from typing import Any

from .report import COLUMNS, load, table

FIGURES = {
    "train": "triples_per_second",
    "rank": "pairs_per_second",
    "kernels": "spill_bytes",
    "cost": "estimated_bound_per_second",
    "tune": "seconds",
}
LEAST_METRIC_CHANGE = 0.005


def verdict(suite: str, old: dict[str, Any], new: dict[str, Any], tolerance: float) -> str:
    before, after = (row[FIGURES.get(suite, "value")] for row in (old, new))
    better = "lower" if suite in ("kernels", "tune") else new.get("better", "higher")
    if before is None or after is None:
        return "same"
    noise = abs(before) * max(tolerance, (old.get("spread", 0) + new.get("spread", 0)) / 2)
    if suite == "accuracy" and better == "higher":  # a tenth of a metric is far more than noise
        noise = max(LEAST_METRIC_CHANGE, (old.get("deviation") or 0) + (new.get("deviation") or 0))
    if abs(after - before) <= noise:
        return "same"
    return "improvement" if (after > before) == (better == "higher") else "REGRESSION"


def run(arguments: Namespace) -> int:
    old, new = load(arguments.old), load(arguments.new)
    suite = new["environment"]["suite"]
    if old["environment"]["suite"] != suite:
        raise ValueError(f"the files are of two suites: {old['environment']['suite']} and {suite}")
    names, figure = COLUMNS[suite][0], FIGURES.get(suite, "value")
    before, after = (
        {tuple(row.get(n) for n in names): row for row in saved["results"]} for saved in (old, new)
    )
    if not before.keys() & after.keys():
        raise ValueError("the files have no case in common")
    for fact in ("gpu", "cpu", "threads"):
        if old["environment"][fact] != new["environment"][fact]:
            print(f"{fact} differs: {old['environment'][fact]}, then {new['environment'][fact]}")
    rows = [
        row
        | {
            "old": before[key][figure],
            "new": row[figure],
            "change": verdict(suite, before[key], row, arguments.tolerance),
        }
        for key, row in after.items()
        if key in before
    ]
    if changed := [row for row in rows if row["change"] != "same"]:
        print(table(changed, [*names, "old", "new", "change"]))
    worse = sum(row["change"] == "REGRESSION" for row in rows)
    unmatched = len(before.keys() ^ after.keys())
    counts = f"{len(rows)} compared, {worse} worse, {len(changed) - worse} better"
    print(f"{figure}: {counts}, {unmatched} in one file only")
    return int(arguments.check and worse > 0)
