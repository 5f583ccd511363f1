"""Timing, peak memory, the roofline that results are held against, and the machine."""

import datetime
import multiprocessing
import os
import platform
import shlex
import statistics
import subprocess
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ncf_fast.cli.info import gpu_name, versions

from .plugins import PREFIX

Repeatable = Callable[[int], Any]  # does its work that many times
QUICK, FULL = (5, 0.1), (7, 0.15)  # rounds, and the seconds that each implementation gets in one
WARM_UP_CALLS = 5  # a CUDA graph is recorded by the fourth, which must not set the repeat count


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def chosen(names: Collection[str], starts: Sequence[str] | None) -> list[str]:
    """The names that `--only` asks for."""
    found = [name for name in names if name.startswith(tuple(starts or [""]))]
    if not found:
        raise ValueError(f"--only takes the start of one of {', '.join(names)}")
    return found


def settled_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = settled_clock(device)
    work()
    return settled_clock(device) - start


def first_calls(calls: Mapping[str, Callable[[], Any]], device: torch.device) -> dict[str, float]:
    """The seconds of each, compiling included. One that does not compile is left out."""
    found = {}
    for name, call in calls.items():
        try:
            found[name] = seconds(call, device)
        except torch._dynamo.exc.ShortenTraceback as error:  # no C++ compiler, most often
            warnings.warn(f"left out {name}, which did not compile: {error}", stacklevel=1)
    return found


class Timing(NamedTuple):
    seconds: float  # the median, for one repetition
    spread: float  # the interquartile range over the median


def interleaved(
    runs: Mapping[str, Repeatable], device: torch.device, quick: bool
) -> dict[str, Timing]:
    """Warm each up, then time them in turn, so that a drifting machine treats all alike."""
    rounds, target = QUICK if quick else FULL

    def once(name: str, count: int) -> float:
        return seconds(lambda: runs[name](count), device) / count

    counts = {}
    for name in runs:
        if device.type == "cuda":
            runs[name](WARM_UP_CALLS)
        count = 1
        # The quicker of two, as a call that first touches a large table is mostly page faults.
        while (each := min(once(name, count), once(name, count))) * count < target / 2:
            count *= 4
        counts[name] = max(1, round(target / each))
    samples = [{name: once(name, count) for name, count in counts.items()} for _ in range(rounds)]
    quartiles = {
        name: statistics.quantiles([s[name] for s in samples], method="inclusive") for name in runs
    }
    return {
        name: Timing(median, (high - low) / median)
        for name, (low, median, high) in quartiles.items()
    }


def repeating(work: Callable[[], Any]) -> Repeatable:
    def run(count: int) -> None:
        for _ in range(count):
            work()

    return run


def on_one_thread(run: Repeatable) -> Repeatable:
    def alone(count: int) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        run(count)
        torch.set_num_threads(threads)

    return alone


def fresh_process() -> ProcessPoolExecutor:
    """With this one's number of threads. It starts when it is first given work."""
    context, count = multiprocessing.get_context("spawn"), (torch.get_num_threads(),)
    return ProcessPoolExecutor(1, context, torch.set_num_threads, count)


def resident_bytes() -> int | None:
    """This process's peak memory, on Linux. `getrusage` would count its parent's too."""
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return 1024 * int(line.split()[1])
    return None


class Roofline(NamedTuple):
    flops: float  # a second, of a large matmul
    bandwidth: float  # bytes a second, of a large in-place scaling

    def share(self, flops: float, moved: float, seconds: float) -> float:
        return max(flops / self.flops, moved / self.bandwidth) / seconds


@cache
def roofline(device: torch.device, precision: str) -> Roofline:
    size = 8192 if device.type == "cuda" else 1024
    square = torch.randn(size, size, device=device).to(
        torch.bfloat16 if precision == "bf16" else torch.float32
    )
    block = torch.ones(1 << 26, device=device)
    runs = {"matmul": repeating(lambda: square @ square), "memory": repeating(block.neg_)}
    timings = interleaved(runs, device, quick=True)
    return Roofline(
        2 * size**3 / timings["matmul"].seconds, 2 * block.nbytes / timings["memory"].seconds
    )


def is_ours(implementation: str) -> bool:
    return implementation.startswith("ncf_fast")


def add_ratios(rows: list[dict[str, Any]], rate: str) -> None:
    """Give our rows and plug-ins their ratios to the fastest baseline and to plain PyTorch."""
    plain = [row for row in rows if row["implementation"].startswith("torch_")]
    for row in rows:
        others = [each for each in rows if each is not row and not is_ours(each["implementation"])]
        if others and (is_ours(row["implementation"]) or row["implementation"].startswith(PREFIX)):
            best = max(others, key=lambda other: other[rate])
            row |= {"speedup": row[rate] / best[rate], "best_baseline": best["implementation"]}
            if plain:
                row["speedup_over_pytorch"] = row[rate] / max(other[rate] for other in plain)


def _cpu() -> str:
    details = Path("/proc/cpuinfo")
    lines = details.read_text().splitlines() if details.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.backends.cpu.get_cpu_capability()}"


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty"]
    return (
        subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    )


def environment(arguments: Namespace) -> dict[str, Any]:
    """What a result was measured on."""
    return {
        "suite": arguments.command,
        "command": shlex.join(["ncf-bench", *(arguments.words or sys.argv[1:])]),
        "date": datetime.date.today().isoformat(),
        "commit": _commit(),
        "gpu": gpu_name(),
        "cpu": _cpu(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions("implicit", "torchrec"),
    }
