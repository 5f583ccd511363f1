"""`make gpu-check`: whether the GPU trains good models, and how fast, in 9 minutes.

It sizes itself to the card and the cores, and starts with the stages that tell the most. The result
is rewritten after each stage, so that a run which is cut short loses little. Without a GPU it
rehearses every stage on the CPU, at small sizes, and says so in the result's name.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ncf_fast_benchmarks.cli import data_folder
from ncf_fast_benchmarks.report import table
from ncf_fast_benchmarks.shapes import SHAPES

Record = dict[str, Any]
# The first fits, the tests and the whole run end this long after the start.
FIRST_SECONDS, TEST_SECONDS, TOTAL_SECONDS = 150, 270, 550
BENCHMARK_SECONDS = 90  # for each
PYTEST = [sys.executable, "-m", "pytest", "--gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
FITS = [sys.executable, str(Path(__file__).with_name("gpu_fits.py"))]
BENCH = [sys.executable, "-m", "ncf_fast_benchmarks"]
SMALL_TEST = "tests/kernels/test_losses.py::test_ragged_batches[triton-neumf-65]"
GRAPH_TESTS = "tests/modules/test_cuda_graph.py"
GRAPHED = "torch_compile_adagrad"
FALLBACK = "using plain PyTorch"  # from the library's warning
BYTES_PER_TEST_PROCESS = 2 << 30
LARGEST_TEST_BYTES = 6 << 30
# Two tables of fp32, each with two moments and the baselines' dense gradient, and a third to spare.
BYTES_PER_COLUMN = 2 * 4 * 4 * 4 / 3
# For an H100: a stage, one of its figures, and the bound on that.
AIMS = [
    ("default model", "written after seconds", "at most", 90),
    ("paper model", "written after seconds", "at most", 90),
    ("default model", "lastfm, recall over the CPU's", "at least", 0.99),
    ("gowalla", "gowalla, recall over the CPU's", "at least", 0.99),
    ("paper step", "triples a second on 10,000,000 rows", "at least", 500e6),
    ("mlperf step", "triples a second on 10,000,000 rows", "at least", 100e6),
    ("paper step", "over the graphed baseline", "at least", 3),
    ("mlperf step", "over the graphed baseline", "at least", 3),
    ("default fit", "seconds", "at most", 3),
    ("default fit", "share in kernels", "at least", 0.7),
]


class Machine(NamedTuple):
    gpu: str | None
    free_bytes: int  # on the GPU
    cores: int

    @classmethod
    def here(cls) -> "Machine":
        cores = len(os.sched_getaffinity(0))
        quota = Path("/sys/fs/cgroup/cpu.max")  # a container may see more cores than it may use
        if quota.exists() and not (limit := quota.read_text()).startswith("max"):
            allowed, period = map(int, limit.split())
            cores = min(cores, max(1, allowed // period))
        if not torch.cuda.is_available():
            return cls(None, 0, cores)
        return cls(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0], cores)

    @property
    def workers(self) -> int:
        """Test processes to run side by side. Most of their time is Triton compiling."""
        if self.gpu is None:
            return self.cores
        fitting = (self.free_bytes - LARGEST_TEST_BYTES) // BYTES_PER_TEST_PROCESS
        return max(1, min(self.cores, fitting))

    def tables(self, *shapes: str) -> str:
        """The largest tables, up to 10M rows each, on which these shapes can be timed."""
        if self.gpu is None:
            return "ml-1m"
        # On large tables, a default fit is as wide as `mf`.
        row_bytes = BYTES_PER_COLUMN * max(SHAPES.get(name, SHAPES["mf"]).width for name in shapes)
        rows = min(10**7, int(self.free_bytes / row_bytes) // 10**5 * 10**5)
        return "10m" if rows == 10**7 else f"{rows}x{rows}"


class CheckStage(NamedTuple):
    name: str
    command: list[str]
    variables: tuple[tuple[str, str], ...] = ()
    is_optional: bool = False  # so that it may run out of time


def recall_stage(name: str, corpus: str, model: str, folder: Path, machine: Machine) -> CheckStage:
    flags = ["--corpus", corpus, "--model", model, "--data-dir", str(folder)]
    threads = (("OMP_NUM_THREADS", str(max(1, machine.cores // 4))),)  # four fits run at once
    return CheckStage(name, [*FITS, "recall", *flags], threads)


def test_stages(machine: Machine) -> list[CheckStage]:
    one_thread = (("OMP_NUM_THREADS", "1"),)

    def shared_out(name: str, parts: int, *selection: str) -> list[CheckStage]:
        command = [*PYTEST, "--first-use", "-m", "not exhaustive", *selection, "--share"]
        return [
            CheckStage(f"{name} {part + 1}/{parts}", [*command, f"{part}/{parts}"], one_thread)
            for part in range(parts)
        ]

    few, many = (3, max(4, machine.workers - 8)) if machine.gpu else (1, 1)
    training = ["tests/gpu", "tests/recommender"]
    others = [f"--ignore={folder}" for folder in (*training, GRAPH_TESTS, "tests/examples")]
    sample = [] if machine.gpu else ["-k", "whole_job or ragged or hot_rows"]
    # Without torch's caching allocator, a stray access lands outside every allocation.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1"] if machine.gpu else []
    uncached = (*one_thread, ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"))
    return [
        *shared_out("full batches", few, "tests/gpu/test_first_use.py", "-k", "full_batch"),
        *shared_out("graphs", 1, GRAPH_TESTS),
        *shared_out("training", few, *training, "-k", "not full_batch"),
        *shared_out("kernels", many, "tests", *others, *sample),
        CheckStage("compute-sanitizer", [*sanitizer, *PYTEST, SMALL_TEST], uncached),
    ]


def benchmark_stages(machine: Machine) -> list[CheckStage]:
    def train(shapes: str, others: str) -> list[str]:
        tables, batch_size = machine.tables(*shapes.split()), 65_536 if machine.gpu else 256
        flags = f"--shape {shapes} --tables {tables} --batch-size {batch_size}"
        return [*BENCH, *f"train --quick {flags} --only ncf_fast {others}".split()]

    rank = f"rank --quick --shape paper mf --tables {machine.tables('mf')}"
    is_roomy = machine.tables("paper") == "10m"
    scale = "scale --only step_time training_memory" + ("" if is_roomy else " --quick")
    no_update = "ncf_fast_autograd torch_sparse torch_compile_sparse --no-update"
    interpreted = () if machine.gpu else (("TRITON_INTERPRET", "1"),)
    optional = [
        CheckStage("other shapes", train("default mf mid", GRAPHED)),
        CheckStage("top-k", [*BENCH, *rank.split()]),
        CheckStage("forward and backward", train("paper", no_update)),
        CheckStage("scale", [*BENCH, *scale.split()]),
        # It comes last, so that every other figure is of the fixed launch settings.
        CheckStage("tune", [*BENCH, "tune", "--quick"], interpreted),
    ]
    return [
        CheckStage(
            "paper step", train("paper", f"ncf_fast_adagrad {GRAPHED} torch_dense torch_sparse")
        ),
        CheckStage("mlperf step", train("mlperf", f"{GRAPHED} torch_sparse --precision bf16")),
        CheckStage("each kernel", [*FITS, "kernels"]),
        CheckStage("default fit", [*FITS, "default_fit"]),
        CheckStage("serving", [*FITS, "serving"]),
        *(stage._replace(is_optional=True) for stage in optional),
    ]


def finish(stage: CheckStage, limit: float) -> tuple[str, str]:
    """Give the stage's status and its output."""
    if shutil.which(stage.command[0]) is None:
        return "skipped", f"there is no {stage.command[0]}"
    if limit < 5:
        return "out of time", ""
    child = subprocess.Popen(
        stage.command,
        env=os.environ | dict(stage.variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = child.communicate(timeout=limit)[0]
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)  # with its compiler processes
        return "out of time", child.communicate()[0]
    return "failed" if child.returncode or FALLBACK in output else "passed", output


def run(stage: CheckStage, limit: float) -> Record:
    started, is_test = time.monotonic(), "pytest" in stage.command
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "stage.json"
        command = stage.command if is_test else [*stage.command, "--json", str(path)]
        status, output = finish(stage._replace(command=command), limit)
        saved = json.loads(path.read_text().replace(str(path), "FILE")) if path.exists() else {}
    if status == "out of time" and stage.is_optional:
        status = "skipped"
    seconds, lines = round(time.monotonic() - started, 1), output.strip().splitlines()
    shown = lines[-1:] if is_test and status == "passed" else lines[-60:]
    shown += [line for line in lines[:-60] if FALLBACK in line]
    print(f"== {stage.name}: {status}, {seconds} s", *shown, sep="\n", flush=True)
    return {"stage": stage.name, "status": status, "seconds": seconds, "output": shown} | saved


def figures_of(record: Record) -> dict[str, float]:
    figures = dict(record.get("figures", {}))
    rows = {row.get("implementation"): row for row in record.get("results", [])}
    if rate := rows.get("ncf_fast", {}).get("triples_per_second"):
        figures[f"triples a second on {rows['ncf_fast']['items']:,} rows"] = rate
        if GRAPHED in rows:
            figures["over the graphed baseline"] = rate / rows[GRAPHED]["triples_per_second"]
    return figures | {"written after seconds": record["written_after_seconds"]}


def against_aims(records: list[Record], on_gpu: bool) -> list[Record]:
    """A stage that failed measured nothing that counts."""
    passed = {each["stage"]: figures_of(each) for each in records if each["status"] == "passed"}
    rows = []
    for stage, figure, side, bound in AIMS:
        value, verdict = passed.get(stage, {}).get(figure), "not measured"
        if value is not None and on_gpu:
            verdict = (
                "met" if (value <= bound if side == "at most" else value >= bound) else "missed"
            )
        row = {"stage": stage, "figure": figure, "aim": f"{side} {bound:,.10g}"}
        rows.append(row | {"measured": value, "verdict": verdict})
    return rows


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a folder with lastfm/ and gowalla/")
    parser.add_argument("--results", type=Path, required=True, help="folder for the JSON file")
    parser.add_argument("--slowdown", type=float, default=1, help="multiplies every time limit")
    arguments = parser.parse_args()
    folder = arguments.data or data_folder()
    if absent := [name for name in ("lastfm", "gowalla") if not (folder / name).is_dir()]:
        if arguments.data:
            parser.error(f"there is no folder {folder / absent[0]}")
        print(f"no {' or '.join(absent)} in {folder}, so no recall on that; give DATA=FOLDER")
    started, machine = time.monotonic(), Machine.here()
    label = re.sub(r"[^a-z0-9]+", "-", (machine.gpu or "rehearsal").lower())
    path = arguments.results / f"gpu-check-{label}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    environment = machine._asdict() | {"torch": torch.__version__, "absent_data": absent}
    records: list[Record] = []

    def save(record: Record) -> None:
        records.append(record | {"written_after_seconds": round(time.monotonic() - started, 1)})
        aims = against_aims(records, machine.gpu is not None)
        saved = {"environment": environment, "aims": aims, "results": records}
        path.write_text(json.dumps(saved, indent=1))

    def left_of(seconds: float) -> float:
        return started + arguments.slowdown * seconds - time.monotonic()

    def side_by_side(stages: list[CheckStage], until: float) -> None:
        with ThreadPoolExecutor(machine.workers) as pool:
            runs = [pool.submit(lambda stage: run(stage, left_of(until)), each) for each in stages]
            for finished in as_completed(runs):
                save(finished.result())

    small, models = "generated" if "lastfm" in absent else "lastfm", ("default", "paper")
    first = [recall_stage(f"{model} model", small, model, folder, machine) for model in models]
    side_by_side(first, FIRST_SECONDS)
    # The CPU's fit of Gowalla takes minutes and is not timed, so it runs beside the tests.
    gowalla = recall_stage("gowalla", "gowalla", "default", folder, machine)
    side_by_side([gowalla] * ("gowalla" not in absent) + test_stages(machine), TEST_SECONDS)
    limit = arguments.slowdown * BENCHMARK_SECONDS
    for stage in benchmark_stages(machine):
        save(run(stage, min(limit, left_of(TOTAL_SECONDS))))
        if records[-1]["status"] == "failed" and GRAPHED in stage.command:
            # A fault in that baseline must not cost us our own rate.
            alone = stage._replace(command=[*stage.command, "--skip", GRAPHED])
            save(run(alone, min(limit, left_of(TOTAL_SECONDS))))
    aims = against_aims(records, machine.gpu is not None)
    failed = [each["stage"] for each in records if each["status"] not in ("passed", "skipped")]
    print(
        f"== The aims for an H100, on {machine.gpu or 'no GPU'}",
        table(aims, list(aims[0])),
        sep="\n",
    )
    print(f"wrote {path}; failed: {', '.join(failed) or 'nothing'}")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
