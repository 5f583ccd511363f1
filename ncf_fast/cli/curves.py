"""Learning curves, for `fit --plot`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..training.validation import METRIC

PHASES = {"search": "search", "train": "training", "final": "all pairs", "partial": "updates"}


def check_can_draw(path: str) -> None:
    if find_spec("matplotlib") is None:
        raise ValueError("plots need matplotlib: pip install matplotlib")
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise ValueError(f"a plot's name must end in .png, .svg, .pdf or .jpg, not {path}")


def draw(history: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    keys = [key for key in ("loss", f"validation_{METRIC}") if any(key in r for r in history)]
    figure = Figure(figsize=(5 * max(len(keys), 1), 3.5), layout="constrained")
    for place, key in enumerate(keys, 1):
        axes = figure.add_subplot(1, len(keys), place, xlabel="epoch", ylabel=key.replace("_", " "))
        for phase, label in PHASES.items():
            values = [
                record[key] for record in history if record["phase"] == phase and key in record
            ]
            if values:
                axes.plot(range(1, len(values) + 1), values, marker=".", label=label)
        axes.legend()
    figure.savefig(path)
