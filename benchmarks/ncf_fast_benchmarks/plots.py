"""The pictures of the train and accuracy suites' results."""

from typing import Any

COLUMNS = 3
LABELS = {
    "": "ncf_fast, no options",
    "ease": "EASE, tuned",
    "als": "implicit's ALS, tuned",
    "bm25": "implicit's BM25 kNN, tuned",
    "als-192": "implicit's ALS, 192 factors, not tuned",
    "als-gpu": "implicit's GPU ALS, tuned",
    "recent-popularity": "recent popularity, tuned",
    "decayed-ease": "EASE on a decayed history, tuned",
    "sasrec": "SASRec, lightly tuned",
}


def train(rows: list[dict[str, Any]], hardware: str, path: str) -> None:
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
        axes.grid(axis="x", which="both", alpha=0.2)
    _save(figure, f"The training step ({hardware})", marks, min(5, 2 * len(shapes)), path)


def accuracy(rows: list[dict[str, Any]], hardware: str, path: str) -> None:
    """The first metric against CPU seconds: a panel for each case that has rivals."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, dict[str, Any]]] = {}
    for row in rows:
        if "cpu_seconds" in row:
            name, _, rival = row["name"].partition(", ")
            panels.setdefault(name, {}).setdefault(rival, row)
    panels = {name: models for name, models in panels.items() if len(models) > 1}
    if not panels:
        raise ValueError("--plot draws the rows that have rivals, and these results hold none")

    lines = -(-len(panels) // COLUMNS)
    columns = -(-len(panels) // lines)
    figure = Figure(figsize=(max(6, 3.4 * columns), 1.2 + 2.6 * lines), layout="constrained")
    marks = {}
    for place, (name, models) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, place, title=name.removeprefix("defaults/"))
        for rival, row in models.items():
            marks[LABELS.get(rival, rival)] = axes.scatter(
                row["cpu_seconds"],
                row["value"],
                color=f"C{list(LABELS | models).index(rival)}",
                marker="o" if rival else "*",
                s=50 if rival else 200,
            )
        axes.set(xscale="log", xlabel="CPU seconds of one fit", ylabel=models[""]["metric"])
        axes.margins(0.15)
        axes.grid(which="both", alpha=0.2)
    _save(figure, f"Time to a good model ({hardware})", marks, columns, path)


def _save(figure: Any, title: str, marks: dict[str, Any], columns: int, path: str) -> None:
    for axes in figure.axes:
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    figure.suptitle(title, fontsize=10)
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=110)
