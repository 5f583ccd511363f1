"""`make gpu-check`: tests, compute-sanitizer and benchmarks in 9 minutes, with one JSON result.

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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ncf_fast_benchmarks.shapes import SHAPES

TOTAL_SECONDS, TEST_SECONDS, BENCHMARK_SECONDS = 540, 240, 90
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SMALL_TEST = "tests/kernels/test_losses.py::test_ragged_batches[triton-neumf-65]"
PYTORCH = "torch_dense torch_sparse torch_compile_dense torch_compile_sparse"
BYTES_PER_TEST_PROCESS = 2 << 30
LARGEST_TEST_BYTES = 6 << 30
# Two tables of fp32, each with two moments and the baselines' dense gradient, and a third to spare.
BYTES_PER_COLUMN = 2 * 4 * 4 * 4 / 3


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
        row_bytes = BYTES_PER_COLUMN * max(SHAPES[name].width for name in shapes)
        rows = min(10**7, int(self.free_bytes / row_bytes) // 10**5 * 10**5)
        return "10m" if rows == 10**7 else f"{rows}x{rows}"


class Stage(NamedTuple):
    name: str
    command: list[str]
    variables: tuple[tuple[str, str], ...] = ()


def test_stages(machine: Machine) -> list[Stage]:
    def shared_out(name: str, parts: int, *selection: str) -> list[Stage]:
        command = [*PYTEST, "--first-use", *selection, "--share"]
        return [
            Stage(f"{name} {part + 1}/{parts}", [*command, f"{part}/{parts}"])
            for part in range(parts)
        ]

    few, many = (3, max(4, machine.workers - 6)) if machine.gpu else (1, 1)
    kernels = "triton" if machine.gpu else "triton and (whole_job or ragged or hot_rows)"
    training = [
        "tests/gpu/test_lean_step.py",
        "tests/recommender/test_step.py",
        "tests/recommender/test_training.py",
    ]
    # Without torch's caching allocator, a stray access lands outside every allocation.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1"] if machine.gpu else []
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    return [
        *shared_out("full batches", few, "tests/gpu/test_first_use.py", "-k", "full_batch"),
        *shared_out("training", few, *(training if machine.gpu else training[:2])),
        *shared_out(
            "kernels", many, "tests/kernels", "tests/modules", "-k", kernels, "-m", "not exhaustive"
        ),
        Stage("compute-sanitizer", [*sanitizer, *PYTEST, SMALL_TEST], uncached),
    ]


def benchmark_stages(machine: Machine) -> list[Stage]:
    def train(*shapes: str) -> str:
        sizes = f"--tables {machine.tables(*shapes)} --batch-size {65_536 if machine.gpu else 256}"
        return f"train --quick --shape {' '.join(shapes)} {sizes} --only ncf_fast"

    is_roomy = machine.tables("paper") == "10m"
    suites = {
        "paper, whole step": f"{train('paper')} {PYTORCH}",
        "mlperf": f"{train('mlperf')} torch_dense torch_sparse --precision bf16",
        "top-k": f"rank --quick --shape paper mf --tables {machine.tables('mf')}",
        "paper, forward and backward": f"{train('paper')} ncf_fast_autograd {PYTORCH} --no-update",
        "other shapes": f"{train('mf', 'mid')} torch_sparse",
        "scale": "scale --only step_time training_memory" + ("" if is_roomy else " --quick"),
    }
    bench = [sys.executable, "-m", "ncf_fast_benchmarks"]
    stages = [Stage(name, [*bench, *line.split()]) for name, line in suites.items()]
    # Tuning comes after the three figures that matter most, which are thus of the fixed table.
    interpreted = () if machine.gpu else (("TRITON_INTERPRET", "1"),)
    stages.insert(3, Stage("tune", [*bench, "tune", "--quick"], interpreted))
    return stages


def finish(stage: Stage, limit: float) -> tuple[str, str]:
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
    return "failed" if child.returncode else "passed", output


def run(stage: Stage, limit: float, lines_shown: int) -> dict[str, Any]:
    started = time.monotonic()
    status, output = finish(stage, limit)
    seconds, lines = round(time.monotonic() - started, 1), output.strip().splitlines()
    shown = lines[-lines_shown:] if status == "passed" else lines[-60:]
    print(f"== {stage.name}: {status}, {seconds} s", *shown, sep="\n", flush=True)
    return {
        "stage": stage.name,
        "status": status,
        "seconds": seconds,
        "summary": "".join(lines[-1:]),
    }


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True, help="folder for the JSON file")
    parser.add_argument("--slowdown", type=float, default=1, help="multiplies every time limit")
    arguments = parser.parse_args()
    started, machine = time.monotonic(), Machine.here()
    label = re.sub(r"[^a-z0-9]+", "-", (machine.gpu or "rehearsal").lower())
    path = arguments.results / f"gpu-check-{label}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    records: list[dict[str, Any]] = []

    def save(record: dict[str, Any]) -> None:
        records.append(record)
        environment = machine._asdict() | {"torch": torch.__version__}
        path.write_text(json.dumps({"environment": environment, "results": records}, indent=1))

    def left_of(seconds: float) -> float:
        return started + arguments.slowdown * seconds - time.monotonic()

    def run_test(stage: Stage) -> dict[str, Any]:
        one_thread = stage._replace(variables=(*stage.variables, ("OMP_NUM_THREADS", "1")))
        return run(one_thread, left_of(TEST_SECONDS), lines_shown=1)

    with ThreadPoolExecutor(machine.workers) as pool:
        for record in pool.map(run_test, test_stages(machine)):
            save(record)
    for stage in benchmark_stages(machine):
        with tempfile.TemporaryDirectory() as scratch:
            saved = Path(scratch) / "suite.json"
            stage.command.extend(["--json", str(saved)])
            limit = min(arguments.slowdown * BENCHMARK_SECONDS, left_of(TOTAL_SECONDS))
            record = run(stage, limit, lines_shown=60)
            if saved.exists():
                record |= json.loads(saved.read_text().replace(str(saved), "FILE"))
        save(record)
    print(f"wrote {path}")
    return int(any(record["status"] not in ("passed", "skipped") for record in records))


if __name__ == "__main__":
    raise SystemExit(main())
