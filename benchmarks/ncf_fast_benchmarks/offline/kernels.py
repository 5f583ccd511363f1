"""Registers, spills and shared memory of the Triton kernels, from the compiler alone.

Each case makes the calls of `cost` on CPU tensors, under a stand-in for the CUDA driver.
"""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Objective, Precision

from ..shapes import SHAPES
from . import cases
from .driver import SHARED_LIMITS, Launch, compiling_process, offline

MORE_SHAPES = {
    "taught": Architecture(0, 16, (16,), batch_norm=True, dropout=0.1),
    "dropout": replace(SHAPES["paper"], dropout=0.1),
    "cosine": replace(SHAPES["mid"], cosine=True),
    "fused_limit": Architecture(factors=128, mlp_dim=16, hidden=(128, 32)),
    "gmf_limit": Architecture(factors=512, mlp_dim=0, hidden=(), cosine=True),
}
# No kernel is specialised on the size of a table.
_step = partial(cases.step, optimizer="lazy_adam", tables="ml-1m")
CASES: dict[str, Callable[..., cases.Work]] = {
    "bpr": _step,
    "bce": partial(_step, objective=Objective("bce")),
    "softmax_l2": partial(_step, objective=Objective("softmax", l2=0.1)),
    "shared": partial(_step, objective=Objective("softmax"), negatives=256, shared=True),
    "adagrad": partial(_step, optimizer="rowwise_adagrad"),
    "top_k": partial(cases.ranking, optimizer="", users=8),
}


class Compilation(NamedTuple):
    case: str
    shape: str
    precision: Precision
    target: str


def jobs(cases: str, shapes: str, precisions: str, targets: str) -> list[Compilation]:
    """Every combination of the words in each argument."""
    words = cases.split(), shapes.split(), precisions.split(), targets.split()
    return list(map(Compilation._make, product(*words)))


QUICK = jobs("bpr", "mf paper", "tf32", "sm_80 sm_90")
FULL = [
    *jobs("bpr top_k", "mf paper mid mlperf", "fp32 tf32 bf16", "sm_90"),
    *jobs("bpr top_k", "mf paper mid mlperf", "tf32", "sm_80 sm_89"),
    *jobs("bce softmax_l2 adagrad", "paper cosine", "tf32", "sm_90"),
    *jobs("bpr", "taught dropout", "tf32", "sm_80 sm_89 sm_90"),
    *jobs("shared", "mf", "fp32 tf32 bf16", "sm_80 sm_89 sm_90"),
    # The largest models of their designs, on the GPU with the least shared memory.
    *jobs("bpr", "fused_limit", "tf32", "sm_89"),
    *jobs("shared", "gmf_limit", "tf32", "sm_89"),
]


def rows_of(job: Compilation) -> list[dict[str, Any]]:
    """A row for each of its kernels. Launched for several layers, a kernel shows its worst."""
    launches: list[Launch] = []
    with offline(job.target, launches.append):
        CASES[job.case]((SHAPES | MORE_SHAPES)[job.shape], precision=job.precision).run()
    variants = defaultdict(list)
    for launch in launches:
        variants[launch.binary.name].append(launch.binary)
    return [
        {
            "kernel": kernel,
            **job._asdict(),
            "registers": max(binary.usage[0] for binary in binaries),
            "spill_bytes": max(binary.usage[1] for binary in binaries),
            "shared_bytes": max(binary.shared_bytes for binary in binaries),
            "shared_limit": SHARED_LIMITS[job.target],
        }
        for kernel, binaries in variants.items()
    ]


def run(arguments: Namespace) -> list[dict[str, Any]]:
    with compiling_process() as process:
        results = process.map(rows_of, QUICK if arguments.quick else FULL)
        return [row for rows in results for row in rows]
