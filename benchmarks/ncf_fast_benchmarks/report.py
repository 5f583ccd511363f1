"""`ncf-bench report` and `compare`: tables, plots and changes, from saved results."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from . import plots

Saved = dict[str, Any]


class SuiteTable(NamedTuple):
    """A suite's rows. Spaces separate the columns."""

    names: str  # the columns that name a row
    measured: str
    figure: str = "value"  # the one that `compare` judges
    better: str = "higher"  # unless a row says otherwise


LAYOUTS = {
    "train": SuiteTable(
        "shape users items ids batch_size loss negatives precision implementation optimizer",
        "triples_per_second spread speedup best_baseline roofline_share first_call_seconds",
        "triples_per_second",
    ),
    "rank": SuiteTable(
        "shape users items ids k precision implementation",
        "pairs_per_second spread speedup roofline_share",
        "pairs_per_second",
    ),
    "serve": SuiteTable(
        "items model request implementation",
        "p50_ms p99_ms p50_ratio p99_ratio requests copies kept",
    ),
    "scale": SuiteTable("measurement case unit", "value"),
    "accuracy": SuiteTable(
        "name metric", "value deviation lowest published train_seconds cpu_seconds seeds settings"
    ),
    "features": SuiteTable("name metric", "value deviation lowest spread seeds"),
    "cost": SuiteTable(
        "case optimizer",
        "launches bytes_per_triple loss_instructions_per_triple instructions_per_triple "
        "estimated_bound_per_second",
        "estimated_bound_per_second",
    ),
    "tune": SuiteTable(
        "operation shape precision setting", "seconds spread speedup kept", "seconds", "lower"
    ),
    "kernels": SuiteTable(
        "kernel case shape precision target",
        "registers spill_bytes shared_bytes",
        "spill_bytes",
        "lower",
    ),
}
SHARES = ("spread", "roofline_share")
LEAST_METRIC_CHANGE = 0.005


def load(path: str) -> Saved:
    try:
        saved = json.loads(Path(path).read_bytes())
        if saved["environment"]["suite"] in LAYOUTS and isinstance(saved["results"], list):
            return saved
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is not a result file written by an ncf-bench suite's --json")


def cell(column: str, value: Any) -> str:
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if column in SHARES:
        return f"{value:.0%}"
    if column == "speedup":
        return f"{value:.1f}x"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def table(rows: list[dict[str, Any]], columns: list[str]) -> str:
    cells = [[name.replace("_", " ") for name in columns]]
    cells += [[cell(name, row.get(name)) for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def hardware_of(saved: Saved) -> str:
    machine = saved["environment"]
    return machine["gpu"] or f"no GPU; {machine['cpu']}; threads: {machine['threads']}"


def render(saved: Saved) -> str:
    environment, rows = saved["environment"], saved["results"]
    layout = LAYOUTS[environment["suite"]]
    names, measured = layout.names.split(), layout.measured.split()
    # What all rows share is said once.
    common = [n for n in names if len(rows) > 1 and len({str(row.get(n)) for row in rows}) == 1]
    columns = [
        n
        for n in (*names, *measured)
        if n not in common and any(row.get(n) is not None for row in rows)
    ]
    lines = [f"`{environment['command']}` at commit {environment['commit']} ({hardware_of(saved)})"]
    if said := [n for n in common if rows[0].get(n) is not None]:
        lines.append(", ".join(f"{n.replace('_', ' ')} {cell(n, rows[0][n])}" for n in said))
    notes = sorted({row["note"] for row in rows if "note" in row})
    marked = [
        row | {"note": f"({notes.index(row['note']) + 1})"} if "note" in row else row
        for row in rows
    ]
    lines += ["", table(marked, columns + ["note"] * bool(notes)), ""] if rows else ["no results"]
    return "\n".join(lines + [f"({number}) {note}" for number, note in enumerate(notes, 1)])


def plot(saved: list[Saved], path: str) -> None:
    """Draw the results of the train suite or, if there are none, those of the accuracy suite."""
    for suite, draw in (("train", plots.train), ("accuracy", plots.accuracy)):
        files = [one for one in saved if one["environment"]["suite"] == suite]
        if rows := [row for one in files for row in one["results"]]:
            return draw(rows, hardware_of(files[0]), path)
    raise ValueError("--plot draws train or accuracy results, and these files hold none")


def report(arguments: Namespace) -> None:
    from ncf_fast.cli.curves import check_can_draw

    saved = [load(path) for path in arguments.files]
    print("\n".join(map(render, saved)))
    if arguments.plot:
        check_can_draw(arguments.plot)
        plot(saved, arguments.plot)


def verdict(suite: str, old: dict[str, Any], new: dict[str, Any], tolerance: float) -> str:
    layout = LAYOUTS[suite]
    before, after, better = old[layout.figure], new[layout.figure], new.get("better", layout.better)
    if before is None or after is None:
        return "same"
    noise = abs(before) * max(tolerance, (old.get("spread", 0) + new.get("spread", 0)) / 2)
    if suite == "accuracy" and better == "higher":  # a tenth of a metric is far more than noise
        noise = max(LEAST_METRIC_CHANGE, (old.get("deviation") or 0) + (new.get("deviation") or 0))
    if abs(after - before) <= noise:
        return "same"
    return "improvement" if (after > before) == (better == "higher") else "REGRESSION"


def compare(arguments: Namespace) -> int:
    """List the rows that changed by more than their noise."""
    old, new = load(arguments.old), load(arguments.new)
    suite = new["environment"]["suite"]
    if old["environment"]["suite"] != suite:
        raise ValueError(f"the files are of two suites: {old['environment']['suite']} and {suite}")
    names, figure = LAYOUTS[suite].names.split(), LAYOUTS[suite].figure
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
