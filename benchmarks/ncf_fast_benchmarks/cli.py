"""`ncf-bench`."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ncf_fast.cli import run_command
from ncf_fast.cli.parser import add_read_flags

from . import report

SUITES = {
    "train": "the training step, against PyTorch and other libraries",
    "rank": "top-k over the whole catalog, against PyTorch",
    "serve": "single requests on a CPU against implicit, workers' memory, and shortlists",
    "scale": "how time and memory grow with tables, data and threads",
    "accuracy": "the defaults against tuned rivals, published results, and time to a target",
    "features": "recall on items that only have tags, and what tags add to a step",
    "kernels": "compile every Triton kernel: registers, spills and shared memory (needs no GPU)",
    "cost": "count a GPU step's launches, bytes and instructions (needs no GPU)",
    "tune": "time some launch settings on this GPU, and keep the fastest",
}
OFFLINE = ("kernels", "cost")


def data_folder() -> Path:
    return Path(os.environ.get("NCF_FAST_DATA", "../shared/data"))


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="ncf-bench", description="Benchmarks for ncf_fast.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    suites = {name: command(name, summary) for name, summary in SUITES.items()}
    for name, suite in suites.items():
        add = suite.add_argument
        add("--quick", action="store_true", help="a small run, of about a minute")
        add("--json", metavar="FILE", help="also write the environment and the results")
        if name not in OFFLINE:
            if name != "serve":
                add("--device", help="default: cuda if there is one, else cpu")
            add("--threads", type=int, metavar="N", help="default: torch's")
        if name in ("train", "rank"):
            add("--shape", nargs="+", help="mf, paper, mid, mlperf, default, or e.g. 16/32/64,32")
            add("--tables", nargs="+", help="ml-1m, 1m, 10m, or sizes such as 5000x2000")
            add("--data", metavar="FILE", help="take table sizes and ids from your interactions")
            add("--only", nargs="+", metavar="NAME", help="run just these implementations")
            add("--precision", choices=("fp32", "tf32", "bf16"), help="on a GPU; default: tf32")
            add_read_flags(suite)
        if name in ("train", "accuracy"):
            add("--plugin", nargs="+", default=[], metavar="MODULE:NAME", help="add your own code")
        if name in ("serve", "scale", "accuracy", "features"):
            add("--data-dir", type=Path, default=data_folder(), help="default: $NCF_FAST_DATA")
        if name in ("scale", "accuracy", "features"):
            add("--only", nargs="+", metavar="NAME", help="run just the rows whose names start so")
    add = suites["train"].add_argument
    add("--batch-size", type=int, nargs="+", metavar="N", help="positives in a step")
    add("--negatives", type=int, metavar="N", help="for each positive; default: 1")
    add("--skip", nargs="+", default=[], metavar="NAME", help="leave out these implementations")
    add("--loss", choices=("bpr", "bce", "softmax"), help="default: bpr")
    add("--shared-negatives", action="store_true", help="one set for a batch, under softmax")
    add("--batch-norm", action="store_true", help="after each of the tower's layers")
    add("--no-update", action="store_true", help="time forward and backward, with no optimizer")
    suites["rank"].add_argument("-k", type=int, default=10, metavar="N", help="default: 10")
    add = suites["serve"].add_argument
    add("--items", type=int, metavar="N", help="default: 1,000,000")
    add("--only", nargs="+", choices=("latency", "workers", "shortlist"), help="default: all")
    add = suites["accuracy"].add_argument
    add("--seeds", type=int, metavar="N", help="default: 3")
    add("--tuned", metavar="FILE", help="take the rivals' settings from this earlier result")
    add("--rivals", metavar="FILE", help="take the rivals' figures from it, and do not run them")
    add("--rivals-only", action="store_true", help="measure none of our own models")
    add("--plot", metavar="FILE", help="draw accuracy against CPU seconds (needs matplotlib)")
    suites["features"].add_argument("--seeds", type=int, metavar="N", help="default: 3")
    add = suites["cost"].add_argument
    add("--only", nargs="+", metavar="CASE", help="count just these cases")
    add("--optimizer", choices=("lazy_adam", "rowwise_adagrad", "sgd"), default="lazy_adam")
    add("--check", metavar="FILE", help="exit 1 if a count is a tenth above this saved result's")
    add = suites["tune"].add_argument
    add("--shape", nargs="+", help="default: paper, mf and mlperf")
    add("--precision", choices=("fp32", "tf32", "bf16"), default="tf32", help="default: tf32")
    add("--batch-size", type=int, metavar="N", help="default: 65,536")

    add = command("report", "tables, and a plot, from saved results").add_argument
    add("files", nargs="+", metavar="FILE")
    add("--plot", metavar="FILE", help="draw train or accuracy (needs matplotlib)")
    add = command("compare", "what got better or worse between two result files").add_argument
    add("old", metavar="OLD")
    add("new", metavar="NEW")
    add("--tolerance", type=float, default=0.1, metavar="X", help="default: 0.1")
    add("--check", action="store_true", help="exit 1 if anything got worse")
    return parser


def _run_suite(arguments: Namespace) -> None:
    import torch

    from ncf_fast.cli.curves import check_can_draw
    from ncf_fast.cli.files import check_outputs
    from ncf_fast.common.files import replacing
    from ncf_fast.common.limits import checked_count

    from . import measure

    picture = getattr(arguments, "plot", None)
    check_outputs([arguments.json, picture], [getattr(arguments, "data", None)])
    if picture:
        check_can_draw(picture)
    if getattr(arguments, "threads", None) is not None:
        torch.set_num_threads(checked_count("threads", arguments.threads, 4096))
    folder = ".offline" if arguments.command in OFFLINE else ""
    suite = import_module(f"{folder}.{arguments.command}", __package__)
    saved = {"environment": measure.environment(arguments), "results": suite.run(arguments)}
    if arguments.json:
        with replacing(Path(arguments.json)) as file:
            file.write(json.dumps(saved, indent=1).encode() + b"\n")
    print(report.render(saved))
    if picture:
        report.plot([saved], picture)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    arguments.words = list(argv) if argv is not None else None
    if arguments.command in SUITES:
        return run_command(lambda: _run_suite(arguments))
    return run_command(lambda: getattr(report, arguments.command)(arguments))
