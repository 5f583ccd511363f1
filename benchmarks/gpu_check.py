"""`make gpu-check`: tests, compute-sanitizer and benchmarks in 8 minutes, with one JSON result.

Without a GPU it rehearses every stage on the CPU, at small sizes, and says so in the result's name.
The result is rewritten after each stage, so that a run which is cut short loses little.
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

TOTAL_SECONDS, TEST_SECONDS, BENCHMARK_SECONDS = 465, 200, 90
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SMALL_TEST = "tests/kernels/test_losses.py::test_ragged_batches[triton-neumf-65]"
PYTORCH = "torch_dense torch_sparse torch_compile_dense torch_compile_sparse"


class Stage(NamedTuple):
    name: str
    command: list[str]
    variables: tuple[tuple[str, str], ...] = ()


def test_stages(on_gpu: bool) -> list[Stage]:
    """Run side by side, since most of their time is Triton compiling on the CPU."""
    targets = [["tests/kernels", "tests/modules", "-k", "triton", "-m", "not exhaustive"]]
    targets.append(["tests/recommender/test_step.py", "tests/recommender/test_training.py"])
    shares = [min(11, max(1, (os.cpu_count() or 1) - 5)), 3]
    if not on_gpu:  # `make test` runs the rest
        targets, shares = [[*targets[0], "--collect-only"], targets[1][:1]], [1, 2]
    stages = [
        Stage(f"{target[0]} {part + 1}/{parts}", [*PYTEST, *target, "--share", f"{part}/{parts}"])
        for target, parts in zip(targets, shares, strict=True)
        for part in range(parts)
    ]
    # Without torch's caching allocator, a stray access lands outside every allocation.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1"] if on_gpu else []
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    return [*stages, Stage("compute-sanitizer", [*sanitizer, *PYTEST, SMALL_TEST], uncached)]


def benchmark_stages(on_gpu: bool) -> list[Stage]:
    """The most wanted figures first."""
    large = f"--tables {'10m' if on_gpu else 'ml-1m'}"
    batch = f"{large} --batch-size {65_536 if on_gpu else 256}"
    paper, mlperf = (
        f"train --shape {shape} {batch} --only ncf_fast" for shape in ("paper", "mlperf")
    )
    suites = {
        "paper, whole step": f"{paper} {PYTORCH}",
        "paper, forward and backward": f"{paper} ncf_fast_autograd {PYTORCH} --no-update",
        "mlperf": f"{mlperf} torch_dense torch_sparse --precision bf16",
        "top-k": f"rank --shape paper mf {large}",
        "other shapes": f"train --shape mf mid {batch} --only ncf_fast torch_sparse",
    }
    quick = {name: f"{line} --quick" for name, line in suites.items()}  # fewer rounds, same sizes
    scale = {"scale": "scale --only step_time training_memory" + " --quick" * (not on_gpu)}
    bench = [sys.executable, "-m", "ncf_fast_benchmarks"]
    return [Stage(name, [*bench, *line.split()]) for name, line in (quick | scale).items()]


def run(stage: Stage, limit: float, *extra: str) -> dict[str, Any]:
    started, output = time.monotonic(), ""
    if shutil.which(stage.command[0]) is None or limit < 5:
        status = "not run: no time left" if limit < 5 else f"not run: no {stage.command[0]}"
    else:
        child = subprocess.Popen(
            [*stage.command, *extra],
            env=os.environ | dict(stage.variables) | ({} if extra else {"OMP_NUM_THREADS": "1"}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            output = child.communicate(timeout=limit)[0]
            status = "failed" if child.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)  # with its compiler processes
            output, status = child.communicate()[0], "timed out"
    seconds, lines = round(time.monotonic() - started, 1), output.strip().splitlines()
    shown = lines[-1:] if status == "passed" and not extra else lines[-60:]
    print(f"== {stage.name}: {status}, {seconds} s", *shown, sep="\n", flush=True)
    record = {"stage": stage.name, "status": status, "seconds": seconds}
    return record | ({} if extra else {"summary": "".join(lines[-1:])})


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True, help="folder for the JSON file")
    folder, deadline = parser.parse_args().results, time.monotonic() + TOTAL_SECONDS
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"gpu-check-{re.sub(r'[^a-z0-9]+', '-', (gpu or 'rehearsal').lower())}.json"
    records: list[dict[str, Any]] = []

    def save() -> None:
        result = {"environment": {"gpu": gpu, "torch": torch.__version__}, "results": records}
        path.write_text(json.dumps(result, indent=1) + "\n")

    tests = test_stages(gpu is not None)
    with ThreadPoolExecutor(len(tests)) as pool:
        records += pool.map(lambda stage: run(stage, TEST_SECONDS), tests)
    save()
    for stage in benchmark_stages(gpu is not None):
        with tempfile.TemporaryDirectory() as scratch:
            saved = Path(scratch) / "suite.json"
            limit = min(BENCHMARK_SECONDS, deadline - time.monotonic())
            records.append(run(stage, limit, "--json", str(saved)))
            if saved.exists():
                records[-1] |= json.loads(saved.read_text().replace(str(saved), "FILE"))
        save()
    print(f"wrote {path}")
    return int(any(record["status"] != "passed" for record in records))


if __name__ == "__main__":
    raise SystemExit(main())
