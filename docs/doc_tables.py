"""Rewrite the manual's tables from the saved results of `train`, `rank`, `serve` and `cost`.

Run it from the repository's root: python docs/doc_tables.py
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ncf_fast_benchmarks.report import hardware_of, load
from ncf_fast_benchmarks.shapes import TABLES

Row = dict[str, Any]

PAGES = Path("docs/benchmarks.md"), Path("docs/serving.md")
RESULTS = Path("benchmarks/results")
_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.S)
_NAMING = ("cpu", "users", "items", "shape", "loss", "batch_size", "negatives")
_TABLE_NAMES = {TABLES["ml-1m"]: "ML-1M", TABLES["1m"]: "1M x 1M"}
_RATES = ("triples_per_second", "pairs_per_second", "estimated_bound_per_second")


class DocTable(NamedTuple):
    files: tuple[str, ...]
    columns: dict[str, str]  # a heading, and a format string of the fields of `_cases`
    needs: str = "thousands"  # a case without this field is left out


_CASE = {"tables": "{tables}", "shape": "`{shape}`", "batch": "{batch_size:,}"}
_BPR_FILES = ("train-ml-1m", "train-1m", "train-avx2", "train-1m-avx2")
GENERATED = {
    "step": DocTable(
        _BPR_FILES,
        {
            "CPU": "{cpu}",
            **_CASE,
            "thousand triples/s": "{thousands}",
            "over the best PyTorch": "{speedup_over_pytorch:.1f}x",
            "over the best of all": "{speedup:.1f}x (`{best_baseline}`)",
            "share of roofline": "{roofline_share:.0%}",
            "`FusedStep` over the best PyTorch": "{ncf_fast_fused_step[speedup_over_pytorch]:.1f}x",
            "`FusedStep` over the step": "{ncf_fast_fused_step/ncf_fast}",
            "autograd over the best PyTorch": "{ncf_fast_autograd[speedup_over_pytorch]:.1f}x",
        },
    ),
    "implicit": DocTable(
        _BPR_FILES,
        {
            "CPU": "{cpu}",
            **_CASE,
            "lazy Adam": "{ncf_fast/implicit}",
            "SGD": "{ncf_fast_sgd/implicit}",
            "row-wise Adagrad": "{ncf_fast_adagrad/implicit}",
            "SGD, whole epochs": "{ncf_fast_fit_sgd/implicit}",
            "row-wise Adagrad, whole epochs": "{ncf_fast_fit_adagrad/implicit}",
        },
        needs="implicit",
    ),
    "epochs": DocTable(
        ("train-fit",),
        {
            **_CASE,
            "thousand triples/s": "{thousands}",
            "whole epochs over the step": "{ncf_fast_fit/ncf_fast}",
        },
    ),
    "losses": DocTable(
        ("train-defaults", "train-shared", "train-batch-norm"),
        {
            **_CASE,
            "factors": "{factors:,}",
            "loss": "{loss}",
            "negatives": "{negatives:,}",
            "thousand triples/s": "{thousands}",
            "share of sgemm": "{share_of_sgemm:.0%}",
            "over the best PyTorch": "{speedup_over_pytorch:.1f}x",
            "over our reference": "{ncf_fast/ncf_fast_reference}",
        },
    ),
    "threads": DocTable(
        tuple(f"train-threads{run}" for run in ("-defaults", "", "-fit", "-fit-citeulike")),
        {
            **_CASE,
            "threads": "{threads}",
            "the step over one thread's": "{ncf_fast/ncf_fast_one_thread}",
            "a whole fit over one thread's": (
                "{ncf_fast_default_fit/ncf_fast_default_fit_one_thread}"
            ),
        },
    ),
    "rank": DocTable(
        ("rank",),
        {
            "shape": "`{shape}`",
            "million pairs/s": "{millions}",
            "over halves": "{ncf_fast/torch_halves}",
            "over compiled halves": "{ncf_fast/torch_compile_halves}",
            "over scoring every pair whole": "{ncf_fast/torch_naive}",
        },
    ),
    "cost": DocTable(
        ("cost",),
        {
            "case": "`{case}`",
            "launches": "{launches}",
            "bytes": "{bytes_per_triple:,g}",
            "instructions of the pass": "{loss_instructions_per_triple:,g}",
            "all instructions": "{instructions_per_triple:,g}",
            "estimated bound, million/s": "{millions}",
        },
    ),
    "serve": DocTable(
        ("serve",),
        {
            "model": "{model}",
            "request": "{request}",
            "by": "{implementation}",
            "p50, ms": "{p50_ms:.1f}",
            "p99, ms": "{p99_ms:.1f}",
            "over the baseline, p50 / p99": "{p50_ratio:.2f}x / {p99_ratio:.2f}x",
        },
        needs="p50_ratio",
    ),
}


def _rate(row: Row) -> float:
    return next(row[name] for name in _RATES if name in row)


def _with_units(row: Row) -> Row:
    rates = {"thousands": _rate(row) / 1e3, "millions": _rate(row) / 1e6}
    return row | {unit: f"{x:,.0f}" if x >= 10 else f"{x:.2f}" for unit, x in rates.items()}


def _side_by_side(rows: dict[str, Row]) -> Row:
    """Our own row, with each implementation's under its name and each ratio of rates as `a/b`."""
    case: Row = {"loss": "bpr"} | _with_units(rows["ncf_fast"]) | rows
    if "users" in case:
        sizes = case["users"], case["items"]
        case["tables"] = _TABLE_NAMES.get(sizes, "{:,} x {:,}".format(*sizes))
    if "roofline_gflops" in case:
        case["share_of_sgemm"] = case["gflops"] / case["roofline_gflops"]
    ratios = {f"{a}/{b}": f"{_rate(rows[a]) / _rate(rows[b]):.2f}x" for a in rows for b in rows}
    return case | ratios


def _cases(files: list[Row]) -> list[Row]:
    """The fields of each line of a table."""
    if (suite := files[0]["environment"]["suite"]) in ("cost", "serve"):
        return [_with_units(row) if suite == "cost" else row for row in files[0]["results"]]
    cases: dict[tuple[Any, ...], dict[str, Row]] = {}
    for saved in files:
        for row in saved["results"]:
            row["cpu"] = saved["environment"]["cpu"].split()[-1]
            cases.setdefault(tuple(map(row.get, _NAMING)), {})[row["implementation"]] = row
    return list(map(_side_by_side, cases.values()))


def _cell(column: str, case: Row) -> str:
    try:
        return column.format_map(case)
    except KeyError:  # not measured
        return ""


def markdown(table: DocTable, results: Path) -> str:
    """The table, less any column that nothing was measured for, and where it came from."""
    files = {name: load(str(results / f"{name}.json")) for name in table.files}
    cases = [case for case in _cases(list(files.values())) if table.needs in case]
    cells = {name: [_cell(form, case) for case in cases] for name, form in table.columns.items()}
    columns = [[name, "---", *values] for name, values in cells.items() if any(values)]
    lines = [f"| {' | '.join(line)} |" for line in zip(*columns, strict=True)]
    links: dict[str, list[str]] = {}
    for name, saved in files.items():
        link = f"[{name}.json](../{RESULTS.as_posix()}/{name}.json)"
        links.setdefault(hardware_of(saved), []).append(link)
    sources = [f"{', '.join(of_machine)} ({machine})" for machine, of_machine in links.items()]
    return "\n".join([*lines, "", f"From {' and '.join(sources)}.", ""])


def regenerated(page: str, results: Path) -> str:
    """The page, with each `<!-- generated: NAME -->` block written anew."""

    def written(block: re.Match[str]) -> str:
        return f"{block[1]}\n{markdown(GENERATED[block[2]], results)}\n{block[3]}"

    return _BLOCK.sub(written, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(regenerated(path.read_text(), RESULTS))
