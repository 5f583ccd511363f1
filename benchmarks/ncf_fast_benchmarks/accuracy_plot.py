"""Recall against CPU seconds: a panel for each data set on which the defaults met their rivals."""

from typing import Any

COLUMNS = 3
LABELS = {
    "": "ncf_fast, no options",
    "ease": "EASE, tuned",
    "als": "implicit's ALS, tuned",
    "bm25": "implicit's BM25 kNN, tuned",
    "als-192": "implicit's ALS, 192 factors, not tuned",
    "als-gpu": "implicit's GPU ALS, tuned",
}


def plot(rows: list[dict[str, Any]], hardware: str, path: str) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, dict[str, Any]]] = {}
    for row in rows:
        if row["metric"].startswith("recall@") and "cpu_seconds" in row:
            name, _, rival = row["name"].partition(", ")
            panels.setdefault(name, {})[rival] = row
    panels = {name: models for name, models in panels.items() if len(models) > 1}
    if not panels:
        raise ValueError("--plot draws the rows that have rivals, and these results hold none")

    columns = min(COLUMNS, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(max(6, 3.4 * columns), 1.2 + 2.6 * lines), layout="constrained")
    marks = {}
    for place, (name, models) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, place, title=name.rpartition("/")[2])
        for rival, row in models.items():
            marks[LABELS[rival]] = axes.scatter(
                row["cpu_seconds"],
                row["value"],
                color=f"C{list(LABELS).index(rival)}",
                marker="o" if rival else "*",
                s=50 if rival else 200,
            )
        axes.set(xscale="log", xlabel="CPU seconds of one fit", ylabel=models[""]["metric"])
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.margins(0.15)
        axes.grid(which="both", alpha=0.2)
    figure.suptitle(f"Time to a good model ({hardware})", fontsize=10)
    figure.legend(
        marks.values(), marks.keys(), loc="outside lower center", ncols=columns, frameon=False
    )
    figure.savefig(path, dpi=110)
