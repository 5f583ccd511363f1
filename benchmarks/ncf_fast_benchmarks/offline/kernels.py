"""Registers, spills and shared memory of every Triton kernel, from the compiler alone.

Each case calls the library's own launcher on CPU tensors, under a stand-in for the CUDA driver.
"""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Backend,
    Batch,
    Halves,
    LossKind,
    Model,
    Objective,
    Precision,
    RowState,
    Rule,
    RuleKind,
    Seen,
    SortedPairs,
    Table,
    terms_per_user,
)

from ..shapes import SHAPES
from .driver import SHARED_LIMITS, Launch, compiling_process, offline

SIZE = 8  # no kernel is specialised on the size of a batch or a table
MORE_SHAPES = {
    "taught": Architecture(factors=0, mlp_dim=16, hidden=(16,)),  # the usual BatchNorm variant
    "fused_limit": Architecture(factors=128, mlp_dim=16, hidden=(128, 32)),
    "gmf_limit": Architecture(factors=512, mlp_dim=0, hidden=()),
}


class Compilation(NamedTuple):
    case: str
    shape: str
    precision: Precision
    target: str


def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype)


floats = partial(zeros, dtype=torch.float32)


def score(backend: Backend, model: Model) -> None:
    backend.score(model, Batch(zeros(SIZE), zeros(SIZE, 2)))


def loss(
    backend: Backend,
    model: Model,
    kind: LossKind,
    *,
    l2: float = 0.0,
    shared: bool = False,
    **options: Any,
) -> None:
    model = with_architecture(replace(model.architecture, **options), model.precision)
    columns = 1 if shared else 2
    seed = zeros() if model.architecture.dropout else None
    batch = Batch(zeros(SIZE), zeros(SIZE, columns), zeros(SIZE) if shared else None, seed)
    terms = floats(SIZE, terms_per_user(kind, columns))
    objective = Objective(kind, terms if kind == "bce" else None, terms if l2 else None, l2)
    backend.loss(model, batch, objective, True)


def top_k(backend: Backend, model: Model) -> None:
    shape = model.architecture
    widths = shape.hidden[0] if shape.hidden else 0, shape.factors
    halves = Halves(*(floats(SIZE, width) if width else None for width in widths))
    seen = Seen(zeros(SIZE), zeros(SIZE), zeros(SIZE, dtype=torch.int32))
    backend.top_k(model, halves, halves, seen, 1)


def update(backend: Backend, model: Model, kind: RuleKind, deterministic: bool = False) -> None:
    """Here the precision bf16 stands for a table in bf16."""
    rows = floats(SIZE, model.architecture.width)
    table = rows.bfloat16() if model.precision == "bf16" else rows
    state = RowState(rows, rows) if kind == "adam" else RowState(square=floats(SIZE))
    torch.use_deterministic_algorithms(deterministic)
    backend.update_rows(table, state, zeros(SIZE), rows, Rule(kind, zeros(), floats()))
    torch.use_deterministic_algorithms(False)


def sample(backend: Backend, model: Model) -> None:
    narrow, wide = zeros(SIZE, dtype=torch.int32), zeros(SIZE)
    for mass in (None, wide):
        backend.sample(SortedPairs(narrow, narrow, wide, SIZE, mass, mass), wide, 4, zeros())


CASES: dict[str, Callable[[Backend, Model], None]] = {
    "bpr": partial(loss, kind="bpr"),
    "bce": partial(loss, kind="bce"),
    "softmax_cosine_l2": partial(loss, kind="softmax", cosine=True, l2=0.1),
    "dropout": partial(loss, kind="bpr", dropout=0.1),
    "batch_norm": partial(loss, kind="bce", batch_norm=True, dropout=0.1, l2=0.1),
    "shared": partial(loss, kind="softmax", shared=True, cosine=True),
    "score": score,
    "top_k": top_k,
    "adam": partial(update, kind="adam"),
    "adagrad": partial(update, kind="adagrad"),
    "deterministic": partial(update, kind="adagrad", deterministic=True),
    "sample": sample,
}


def jobs(cases: str, shapes: str, precisions: str, targets: str) -> list[Compilation]:
    """Every combination of the words in each argument."""
    words = cases.split(), shapes.split(), precisions.split(), targets.split()
    return list(map(Compilation._make, product(*words)))


QUICK = [*jobs("bpr", "mf paper mid", "tf32", "sm_90"), *jobs("bpr", "mf paper", "tf32", "sm_80")]
FULL = [
    *jobs("bpr", "mf paper mid mlperf", "fp32 tf32 bf16", "sm_90"),
    *jobs("bpr", "mf paper mid mlperf", "tf32", "sm_80 sm_89"),
    *jobs("score top_k", "mf paper mid mlperf", "bf16", "sm_90"),
    *jobs("score top_k", "paper mid", "tf32", "sm_90"),
    *jobs("bce softmax_cosine_l2 dropout", "paper mid", "tf32", "sm_90"),
    *jobs("shared", "mf", "fp32 bf16", "sm_90"),
    *jobs("top_k", "paper mlperf", "fp32", "sm_90"),
    *jobs("adagrad", "mlperf", "bf16", "sm_90"),
    *jobs("batch_norm", "taught", "tf32", "sm_80 sm_89 sm_90"),
    *jobs("shared", "mf", "tf32", "sm_80 sm_89 sm_90"),
    *jobs("adam deterministic sample", "paper", "fp32", "sm_80 sm_89 sm_90"),
    *jobs("score", "mid", "tf32", "sm_80 sm_89"),
    *jobs("top_k", "mlperf", "tf32", "sm_80 sm_89 sm_90"),
    # The largest models of their designs, on the GPU with the least shared memory.
    *jobs("bpr", "fused_limit", "tf32", "sm_89"),
    *jobs("shared", "gmf_limit", "tf32", "sm_89"),
]


def with_architecture(shape: Architecture, precision: Precision) -> Model:
    table = Table.from_packed(floats(SIZE, shape.width), shape)
    return Model(shape, table, table, floats(shape.head_size), precision)


def rows_of(job: Compilation) -> list[dict[str, Any]]:
    """A row for each of its kernels. Launched for several layers, a kernel shows its worst."""
    from ncf_fast_kernels import gpu

    launches: list[Launch] = []
    model = with_architecture((SHAPES | MORE_SHAPES)[job.shape], job.precision)
    with offline(job.target, launches.append):
        CASES[job.case](gpu, model)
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
