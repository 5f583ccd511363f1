"""Write the manual's tables and plots from the saved results.

Run it from the repository's root: python docs/doc_tables.py
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from ncf_fast_benchmarks import plots
from ncf_fast_benchmarks.accuracy import RECALL_RATIO, TIME_RATIO
from ncf_fast_benchmarks.report import hardware_of
from ncf_fast_benchmarks.shapes import TABLES

Row = dict[str, Any]
Lines = list[list[str]]  # of cells, the headings first
Repeat = dict[str, Row]  # one case's rows in one run, by implementation
Figure = Callable[[Repeat], float]

PAGES = [Path("docs", f"{name}.md") for name in ("benchmarks", "serving", "features")]
RESULTS = Path("benchmarks/results")
BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.S)
TABLE_NAMES = {TABLES["ml-1m"]: "ML-1M", TABLES["1m"]: "1M x 1M"}


def saved(suite: str) -> Row:
    return json.loads((RESULTS / f"{suite}.json").read_text())


def rows_of(suite: str, *runs: str) -> list[Row]:
    return [row for row in saved(suite)["results"] if not runs or row["run"] in runs]


def ratios(values: list[float]) -> str:
    """The median, and the range if there is one."""
    digits = 1 if median(values) >= 2 else 2
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, median, max))
    return f"{middle}x" if low == high else f"{middle}x ({low}-{high})"


def speeds(rows: Iterable[Row], name: Callable[[Row], str], columns: Mapping[str, Figure]) -> Lines:
    """A line for each case. A figure that needs an absent implementation leaves its cell empty."""
    cases: dict[str, dict[int, Repeat]] = {}
    for row in rows:
        cases.setdefault(name(row), {}).setdefault(row["repeat"], {})[row["implementation"]] = row

    def cell(heading: str, repeats: Iterable[Repeat]) -> str:
        try:
            values = list(map(columns[heading], repeats))
        except KeyError:
            return ""
        if heading == "ms" or heading.endswith("/s"):
            return f"{float(f'{median(values):.3g}'):,g}"
        return ratios(values)

    lines = [[case, *(cell(h, each.values()) for h in columns)] for case, each in cases.items()]
    return [["case", *columns], *lines]


def step_case(row: Row) -> str:
    sizes = row["users"], row["items"]
    tables = TABLE_NAMES.get(sizes, "{:,} x {:,}".format(*sizes))
    return f"`{row['shape']}`, {tables}, {row['batch_size']:,}"


def field(name: str, of: str = "ncf_fast", unit: float = 1) -> Figure:
    return lambda rows: rows[of][name] / unit


def over(ours: str, theirs: str, rate: str = "triples_per_second") -> Figure:
    return lambda rows: rows[ours][rate] / rows[theirs][rate]


TRIPLES = {"million triples/s": field("triples_per_second", unit=1e6)}


def step() -> Lines:
    columns = {
        "the step": field("speedup_over_pytorch"),
        "`FusedStep`": field("speedup_over_pytorch", "ncf_fast_fused_step"),
        "autograd": field("speedup_over_pytorch", "ncf_fast_autograd"),
    }
    return speeds(
        rows_of("train", "small", "large", "default", "batch-norm"), step_case, TRIPLES | columns
    )


def libraries() -> Lines:
    columns = {
        "the step over FBGEMM": over("ncf_fast", "fbgemm"),
        "over implicit": over("ncf_fast", "implicit"),
        "SGD epochs over implicit": over("ncf_fast_fit_sgd", "implicit"),
    }
    return speeds(rows_of("train", "small", "large"), step_case, columns)


def threads() -> Lines:
    columns = {
        "the step": over("ncf_fast", "ncf_fast_one_thread"),
        "a whole fit": over("ncf_fast_default_fit", "ncf_fast_default_fit_one_thread"),
    }
    return speeds(rows_of("train", "threads", "threads-fit"), step_case, columns)


def rank() -> Lines:
    columns = {
        "million pairs/s": field("pairs_per_second", unit=1e6),
        "over the best PyTorch": field("speedup_over_pytorch"),
        "over scoring every pair whole": over("ncf_fast", "torch_naive", "pairs_per_second"),
    }
    return speeds(rows_of("rank"), lambda row: f"`{row['shape']}`", columns)


def retrieval() -> Lines:
    columns = {
        "ms": field("seconds", unit=1e-3),
        "over the best PyTorch": field("speedup"),
        "memory over the table and its gradient": field("over_table_and_gradient"),
    }
    return speeds(rows_of("retrieval"), lambda row: row["case"], columns)


def serve() -> Lines:
    form = "{model}|{request}|{p50_ms:.1f} / {p99_ms:.1f}|{p50_ratio:.2f}x / {p99_ratio:.2f}x"
    rows = (
        row | {"request": row["request"] + row["implementation"].removeprefix("ncf_fast")}
        for row in rows_of("serve")
        if "p50_ratio" in row
    )
    headings = ["model", "request", "p50 / p99, ms", "over the baseline"]
    return [headings, *(form.format_map(row).split("|") for row in rows)]


def cost() -> Lines:
    form = "`{case}`|{launches}|{bytes_per_triple:,g}|{instructions_per_triple:,g}|{bound:,.0f}"
    rows = (row | {"bound": row["estimated_bound_per_second"] / 1e6} for row in rows_of("cost"))
    headings = ["case", "launches", "bytes", "instructions", "estimated bound, million/s"]
    return [headings, *(form.format_map(row).split("|") for row in rows)]


def scale() -> Lines:
    cases: dict[str, list[str]] = {}
    for row in rows_of("scale"):
        case, _, part = row["case"].rpartition(", ")
        if row["measurement"] != "reading" or case.startswith("10,000,000"):
            unit = "x" if row["unit"] in ("ratio", "speedup") else f" {row['unit']}"
            name = f"`{row['measurement']}`" + f", {case}" * bool(case)
            cases.setdefault(name, []).append(f"{part}: {row['value']:.3g}{unit}")
    return [["measurement", "result"], *([name, "; ".join(x)] for name, x in cases.items())]


def metrics(suite: str, name: str, digits: int = 3, key: str = "value") -> str:
    """A model's figures at its cut-off, such as ".205 / .248"."""
    values = [row[key] for row in rows_of(suite) if row["name"] == name and "@" in row["metric"]]
    return " / ".join(f"{x:.{digits}f}".removeprefix("0") for x in values if x is not None)


def defaults() -> Lines:
    rows = {(row["name"], row["metric"]): row["value"] for row in rows_of("accuracy", "defaults")}
    lines = [
        ["data", "ours", "EASE", "ALS", "BM25 kNN", "recall over the best", "time over ALS-192"]
    ]
    for name in (name for name, metric in rows if metric == RECALL_RATIO):
        models = (metrics("accuracy", name + x) for x in ("", ", ease", ", als", ", bm25"))
        time = rows.get((name, TIME_RATIO)) or rows[f"geometric {name}", TIME_RATIO]
        figures = f"{rows[name, RECALL_RATIO]:.3f}", f"{time:.1f}x"
        lines.append([name.removeprefix("defaults/"), *models, *figures])
    return lines


def by_time() -> Lines:
    cases = {
        "last/amazon-toys": "Toys, last item",
        "last/yelp": "Yelp, last item",
        "windows/ml-100k": "ML-100K, windows",
        "windows/ml-latest-small": "ml-latest-small, windows",
    }
    models = {
        "**ours, no options**": "{}",
        "recent popularity": "{}, recent-popularity",
        "EASE on a decayed history": "{}, decayed-ease",
        "SASRec": "{}, sasrec",
        "ours, `recency=0`": "without/recency/{}",
        "ours, `item_to_item=0`": "without/item_to_item/{}",
        "ours, `trend=0`": "without/trend/{}",
        "ours, all three at 0": "without/terms/{}",
    }
    lines = (
        [model, *(metrics("accuracy", name.format(case), 4).split(" ")[0] for case in cases)]
        for model, name in models.items()
    )
    return [["NDCG@10", *cases.values()], *lines]


def published() -> Lines:
    names = dict.fromkeys(
        row["name"] for row in rows_of("accuracy", "published", "gowalla", "one-seed")
    )
    lines = (
        [f"`{name}`", metrics("accuracy", name), metrics("accuracy", name, key="published")]
        for name in names
    )
    return [["row", "ours", "published"], *lines]


def tags() -> Lines:
    models = {
        "new items, by chance": "cold/chance",
        "new items, by a TF-IDF profile of the user's items": "cold/tf-idf",
        "**new items, with tags**": "cold/default",
        "known items, without tags": "known/without-features",
        "known items, with tags": "known/default",
    }
    lines = (
        [model, *(metrics("features", f"{data}/{name}") for data in ("amazon-toys", "citeulike"))]
        for model, name in models.items()
    )
    return [["recall@10", "Amazon Toys", "CiteULike"], *lines]


GENERATED = {
    table.__name__: table
    for table in (
        *(step, libraries, threads, rank, retrieval, serve, cost, scale),
        *(defaults, by_time, published, tags),
    )
}


def markdown(lines: Lines) -> str:
    rows = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([rows[0], "|---" * len(lines[0]) + "|", *rows[1:]])


def regenerated(page: str) -> str:
    """The page, with each `<!-- generated: NAME -->` block written anew."""
    return BLOCK.sub(lambda it: f"{it[1]}\n{markdown(GENERATED[it[2]]())}\n\n{it[3]}", page)


def write_pages_and_plots() -> None:
    for path in PAGES:
        path.write_text(regenerated(path.read_text()))
    machine, repeats = hardware_of(saved("accuracy")), dict[tuple[str, str], list[Row]]()
    for run in ("defaults", "by-time"):
        plots.accuracy(rows_of("accuracy", run), machine, str(RESULTS / f"{run}.png"))
    for row in rows_of("train", "small", "large"):
        repeats.setdefault((step_case(row), row["implementation"]), []).append(row)
    rates = [
        rows[0] | {"triples_per_second": median(row["triples_per_second"] for row in rows)}
        for rows in repeats.values()
    ]
    plots.train(rates, machine, str(RESULTS / "train.png"))


if __name__ == "__main__":
    write_pages_and_plots()
