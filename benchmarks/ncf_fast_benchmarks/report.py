"""`ncf-bench report`: Markdown tables, and a plot, from saved results."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from . import accuracy_plot

Saved = dict[str, Any]
# For each suite: the columns that name a row, and those that were measured.
COLUMNS = {
    "train": (
        (
            "shape",
            "users",
            "items",
            "ids",
            "batch_size",
            "loss",
            "negatives",
            "precision",
            "implementation",
            "optimizer",
        ),
        (
            "triples_per_second",
            "spread",
            "speedup",
            "best_baseline",
            "roofline_share",
            "first_call_seconds",
        ),
    ),
    "rank": (
        ("shape", "users", "items", "ids", "k", "precision", "implementation"),
        ("pairs_per_second", "spread", "speedup", "roofline_share"),
    ),
    "serve": (
        ("items", "model", "request", "implementation"),
        ("p50_ms", "p99_ms", "p50_ratio", "p99_ratio", "requests", "copies", "kept"),
    ),
    "scale": (("measurement", "case", "unit"), ("value",)),
    "accuracy": (
        ("name", "metric"),
        (
            "value",
            "deviation",
            "lowest",
            "published",
            "train_seconds",
            "cpu_seconds",
            "seeds",
            "settings",
        ),
    ),
    "features": (("name", "metric"), ("value", "deviation", "lowest", "spread", "seeds")),
    "cost": (
        ("case", "optimizer"),
        (
            "launches",
            "bytes_per_triple",
            "loss_instructions_per_triple",
            "instructions_per_triple",
            "estimated_bound_per_second",
        ),
    ),
    "tune": (
        ("operation", "shape", "precision", "setting"),
        ("seconds", "spread", "speedup", "kept"),
    ),
    "kernels": (
        ("kernel", "case", "shape", "precision", "target"),
        ("registers", "spill_bytes", "shared_bytes"),
    ),
}
SHARES = ("spread", "roofline_share")


def load(path: str) -> Saved:
    try:
        saved = json.loads(Path(path).read_bytes())
        if saved["environment"]["suite"] in COLUMNS and isinstance(saved["results"], list):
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
    names, measured = COLUMNS[environment["suite"]]
    # What all rows share is said once.
    common = [n for n in names if len(rows) > 1 and len({str(row.get(n)) for row in rows}) == 1]
    columns = [
        n
        for n in (*names, *measured)
        if n not in common and any(row.get(n) is not None for row in rows)
    ]
    lines = [f"`{environment['command']}` at commit {environment['commit']} ({hardware_of(saved)})"]
    if common:
        lines.append(", ".join(f"{n.replace('_', ' ')} {cell(n, rows[0].get(n))}" for n in common))
    notes = sorted({row["note"] for row in rows if "note" in row})
    marked = [
        row | {"note": f"({notes.index(row['note']) + 1})"} if "note" in row else row
        for row in rows
    ]
    lines += ["", table(marked, columns + ["note"] * bool(notes)), ""] if rows else ["no results"]
    return "\n".join(lines + [f"({number}) {note}" for number, note in enumerate(notes, 1)])


def _plot_train(rows: list[dict[str, Any]], hardware: str, path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator

    keys = [(row["shape"], row["users"], row["items"], row["batch_size"]) for row in rows]
    shapes = list(dict.fromkeys(key[0] for key in keys))
    names = list(dict.fromkeys(row["implementation"] for row in rows))
    ours = [name for name in names if name.startswith("ncf_fast")]
    others = [name for name in names if name not in ours]
    # Ours and the others differ in marker, so each kind has all ten colours to itself.
    styles: dict[str, dict[str, Any]] = {}
    for index, name in enumerate(ours):
        styles[name] = {"color": f"C{index}", "marker": "o", "s": 90}
    for index, name in enumerate(others):
        styles[name] = {"color": f"C{index}", "marker": "|", "s": 220, "linewidths": 2.5}
    figure = Figure(figsize=(1.5 + 3.2 * len(shapes), 4.2), layout="constrained")
    panels, marks = figure.subplots(1, len(shapes), squeeze=False, sharey=True)[0], {}
    groups = list(dict.fromkeys(key[1:] for key in keys))
    for shape, axes in zip(shapes, panels, strict=True):
        for row, key in zip(rows, keys, strict=True):
            if key[0] == shape:
                name = row["implementation"]
                marks[name] = axes.scatter(
                    row["triples_per_second"], groups.index(key[1:]), **styles[name]
                )
        axes.set(
            title=shape, xscale="log", xlabel="triples a second", ylim=(len(groups) - 0.5, -0.5)
        )
        axes.set_yticks(range(len(groups)), [f"{u:,} x {i:,}\nbatch {b:,}" for u, i, b in groups])
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(axis="x", which="both", alpha=0.2)
    figure.suptitle(f"The training step ({hardware})", fontsize=10)
    figure.legend(
        marks.values(),
        marks.keys(),
        loc="outside lower center",
        ncols=min(5, 2 * len(shapes)),
        frameon=False,
    )
    figure.savefig(path, dpi=110)


def plot(saved: list[Saved], path: str) -> None:
    """Draw the results of the train suite or, if there are none, those of the accuracy suite."""
    for suite, draw in (("train", _plot_train), ("accuracy", accuracy_plot.plot)):
        files = [one for one in saved if one["environment"]["suite"] == suite]
        if rows := [row for one in files for row in one["results"]]:
            return draw(rows, hardware_of(files[0]), path)
    raise ValueError("--plot draws train or accuracy results, and these files hold none")


def run(arguments: Namespace) -> None:
    from ncf_fast.cli.curves import check_can_draw

    saved = [load(path) for path in arguments.files]
    print("\n".join(map(render, saved)))
    if arguments.plot:
        check_can_draw(arguments.plot)
        plot(saved, arguments.plot)
