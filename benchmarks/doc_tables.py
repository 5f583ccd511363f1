"""Rewrite the manual's tables from the saved results of `train`, `rank`, `serve` and `cost`.

Run it from the repository's root: python benchmarks/doc_tables.py
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ncf_fast_benchmarks.report import cell, hardware_of, load
from ncf_fast_benchmarks.shapes import TABLES

Row = dict[str, Any]
CaseRows = dict[str, Row]  # its row for each implementation
Cell = Callable[[CaseRows], str]  # raises KeyError for what was not measured

PAGES = Path("docs/benchmarks.md"), Path("docs/serving.md")
RESULTS = Path("benchmarks/results")
_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.S)
_NAMING = ("cpu", "users", "items", "shape", "loss", "batch_size", "negatives")
_TABLE_NAMES = {TABLES["ml-1m"]: "ML-1M", TABLES["1m"]: "1M x 1M"}


def _rate(row: Row) -> float:
    return row["triples_per_second"] if "triples_per_second" in row else row["pairs_per_second"]


def rate(name: str, unit: float) -> Cell:
    def formatted(case: CaseRows) -> str:
        value = _rate(case[name]) / unit
        return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"

    return formatted


def ratio(name: str, baseline: str) -> Cell:
    return lambda case: f"{_rate(case[name]) / _rate(case[baseline]):.2f}x"


def over_pytorch(name: str) -> Cell:
    return lambda case: f"{case[name]['speedup_over_pytorch']:.1f}x"


def named(field: str, form: str = "{:,}") -> Cell:
    return lambda case: form.format(case["ncf_fast"][field])


def _tables(case: CaseRows) -> str:
    sizes = case["ncf_fast"]["users"], case["ncf_fast"]["items"]
    return _TABLE_NAMES.get(sizes, "{:,} x {:,}".format(*sizes))


def _over_the_best(case: CaseRows) -> str:
    return "{speedup:.1f}x (`{best_baseline}`)".format(**case["ncf_fast"])


def _share_of_sgemm(case: CaseRows) -> str:
    return f"{case['ncf_fast']['gflops'] / case['ncf_fast']['roofline_gflops']:.0%}"


class DocTable(NamedTuple):
    files: tuple[str, ...]
    columns: dict[str, Cell]
    needs: str = "ncf_fast"  # a case without this implementation is left out


_CASE = {"tables": _tables, "shape": named("shape", "`{}`"), "batch": named("batch_size")}
_STEP = _CASE | {"thousand triples/s": rate("ncf_fast", 1e3)}
_CPU: dict[str, Cell] = {"CPU": lambda case: case["ncf_fast"]["cpu"].split()[-1]}
_BPR_FILES = ("train-ml-1m", "train-1m", "train-avx2", "train-1m-avx2")
_THREAD_FILES = (
    "train-threads-defaults",
    "train-threads",
    "train-threads-fit",
    "train-threads-fit-citeulike",
)
GENERATED = {
    "step": DocTable(
        _BPR_FILES,
        _CPU
        | _STEP
        | {
            "over the best PyTorch": over_pytorch("ncf_fast"),
            "over the best of all": _over_the_best,
            "share of roofline": named("roofline_share", "{:.0%}"),
            "`FusedStep` over the best PyTorch": over_pytorch("ncf_fast_fused_step"),
            "`FusedStep` over the step": ratio("ncf_fast_fused_step", "ncf_fast"),
            "autograd over the best PyTorch": over_pytorch("ncf_fast_autograd"),
        },
    ),
    "implicit": DocTable(
        _BPR_FILES,
        _CPU
        | _CASE
        | {
            "lazy Adam": ratio("ncf_fast", "implicit"),
            "SGD": ratio("ncf_fast_sgd", "implicit"),
            "row-wise Adagrad": ratio("ncf_fast_adagrad", "implicit"),
            "SGD, whole epochs": ratio("ncf_fast_fit_sgd", "implicit"),
            "row-wise Adagrad, whole epochs": ratio("ncf_fast_fit_adagrad", "implicit"),
        },
        needs="implicit",
    ),
    "epochs": DocTable(
        ("train-fit",), _STEP | {"whole epochs over the step": ratio("ncf_fast_fit", "ncf_fast")}
    ),
    "losses": DocTable(
        ("train-defaults", "train-shared", "train-batch-norm"),
        _CASE
        | {
            "factors": named("factors"),
            "loss": lambda case: case["ncf_fast"].get("loss", "bpr"),
            "negatives": named("negatives"),
            "thousand triples/s": rate("ncf_fast", 1e3),
            "share of sgemm": _share_of_sgemm,
            "over the best PyTorch": over_pytorch("ncf_fast"),
            "over our reference": ratio("ncf_fast", "ncf_fast_reference"),
            "whole epochs over the step": ratio("ncf_fast_fit", "ncf_fast"),
        },
    ),
    "threads": DocTable(
        _THREAD_FILES,
        _CASE
        | {
            "threads": named("threads"),
            "the step over one thread's": ratio("ncf_fast", "ncf_fast_one_thread"),
            "whole epochs over one thread's": ratio("ncf_fast_fit", "ncf_fast_fit_one_thread"),
            "a whole fit over one thread's": ratio(
                "ncf_fast_default_fit", "ncf_fast_default_fit_one_thread"
            ),
        },
    ),
    "rank": DocTable(
        ("rank",),
        {
            "shape": _CASE["shape"],
            "million pairs/s": rate("ncf_fast", 1e6),
            "over halves": ratio("ncf_fast", "torch_halves"),
            "over compiled halves": ratio("ncf_fast", "torch_compile_halves"),
            "over scoring every pair whole": ratio("ncf_fast", "torch_naive"),
        },
    ),
}


def _cell(column: Cell, case: CaseRows) -> str:
    try:
        return column(case)
    except KeyError:
        return ""


def markdown(table: DocTable, results: Path) -> str:
    """The table, less any column that nothing was measured for, and where it came from."""
    paths = [path for name in table.files if (path := results / f"{name}.json").exists()]
    files = [load(str(path)) for path in paths]
    cases: dict[tuple[Any, ...], CaseRows] = {}
    rows = [
        row | {"cpu": saved["environment"]["cpu"]} for saved in files for row in saved["results"]
    ]
    for row in rows:
        cases.setdefault(tuple(map(row.get, _NAMING)), {})[row["implementation"]] = row
    chosen = [case for case in cases.values() if table.needs in case]
    if not chosen:
        return "No results are saved for this table.\n"
    cells = {name: [_cell(make, case) for case in chosen] for name, make in table.columns.items()}
    columns = [[name, "---", *values] for name, values in cells.items() if any(values)]
    lines = [f"| {' | '.join(line)} |" for line in zip(*columns, strict=True)]
    links: dict[str, list[str]] = {}
    for path, saved in zip(paths, files, strict=True):
        link = f"[{path.name}](../{RESULTS.as_posix()}/{path.name})"
        links.setdefault(hardware_of(saved), []).append(link)
    sources = [f"{', '.join(of_machine)} ({machine})" for machine, of_machine in links.items()]
    return "\n".join([*lines, "", f"From {' and '.join(sources)}.", ""])


def cost_markdown(results: Path) -> str:
    headings = {
        "launches": "launches",
        "bytes_per_triple": "bytes",
        "loss_instructions_per_triple": "instructions of the pass",
        "instructions_per_triple": "all instructions",
    }
    lines = [["case", *headings.values(), "estimated bound, million/s"], ["---"] * 6]
    for row in load(str(results / "cost.json"))["results"]:
        bound = f"{row['estimated_bound_per_second'] / 1e6:,.0f}"
        lines.append([f"`{row['case']}`", *(cell(name, row[name]) for name in headings), bound])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def serve_markdown(results: Path) -> str:
    saved = load(str(results / "serve.json"))
    lines = [["model", "request", "by", "p50, ms", "p99, ms", "over the baseline, p50 / p99"]]
    lines.append(["---"] * 6)
    for row in saved["results"]:
        if "p50_ratio" in row:
            names = [row[field] for field in ("model", "request", "implementation")]
            times = [f"{row[field]:.1f}" for field in ("p50_ms", "p99_ms")]
            lines.append([*names, *times, "{p50_ratio:.2f}x / {p99_ratio:.2f}x".format(**row)])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    source = f"[serve.json](../{RESULTS.as_posix()}/serve.json) ({hardware_of(saved)})"
    return f"{table}\nFrom {source}.\n"


WRITERS: dict[str, Callable[[Path], str]] = {
    "cost": cost_markdown,
    "serve": serve_markdown,
    **{name: partial(markdown, table) for name, table in GENERATED.items()},
}


def regenerated(page: str, results: Path) -> str:
    """The page, with each `<!-- generated: NAME -->` block written anew."""

    def written(block: re.Match[str]) -> str:
        return f"{block[1]}\n{WRITERS[block[2]](results)}\n{block[3]}"

    return _BLOCK.sub(written, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(regenerated(path.read_text(), RESULTS))
