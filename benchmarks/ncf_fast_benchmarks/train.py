"""`ncf-bench train`: triples a second of the whole step, on batches that are already drawn."""

import gc
import math
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from ncf_fast.training.settings import device_of

from . import measure, plain
from .libraries import LIBRARIES
from .shapes import TABLES
from .steppers import STEPPERS, VARIANTS, Stepper, usual_variants
from .workload import DEFAULT, Case, Workload, cases

QUICK = ("ncf_fast", "torch_dense", "torch_sparse", "torch_compile_dense", "torch_compile_adagrad")


def step_cost(work: Workload) -> tuple[float, float]:
    """The least FLOPs and bytes a triple: the user's half once, and rows with Adam's moments."""
    shape, negatives = work.settings.architecture, work.negatives
    user_half = shape.mlp_dim * sum(shape.hidden[:1])
    pair = shape.head_size - user_half if shape.hidden else shape.factors
    flops = 6 * (user_half + (1 + negatives) * pair)
    rows = 2 + negatives / (work.batch_size if work.settings.shared_negatives else 1)
    return flops / negatives, 24 * shape.width * rows / negatives


def check(name: str, stepper: Stepper, work: Workload, head: Tensor, update: bool) -> None:
    """It must give plain PyTorch's loss, and its step must lower that loss."""
    if stepper.step is None:
        return stepper.run(1)
    batch, module = work.restart(head), work.module
    tables = module.user_embedding.weight, module.item_embedding.weight

    @torch.no_grad()
    def plain_loss() -> float:
        return float(plain.loss_of_tables(module.head, work.trainer.objective, batch, *tables))

    before, given, after = plain_loss(), float(stepper.step(batch)), plain_loss()
    tolerance = {"fp32": 1e-4, "tf32": 2e-3, "bf16": 2e-2}[work.case.precision]
    if not math.isclose(given, before, rel_tol=tolerance) or (update and not after < before):
        raise RuntimeError(f"{name} is wrong: it gave {given} for {before}, and left {after}")


def _steppers(
    work: Workload, update: bool, only: Sequence[str] | None, skip: Sequence[str]
) -> dict[str, Stepper]:
    known = [*STEPPERS, *VARIANTS, *LIBRARIES]
    if unknown := {*(only or ()), *skip} - set(known):
        raise ValueError(f"no implementation {min(unknown)!r} here; there are {', '.join(known)}")
    makers: dict[str, Any] = {name: partial(make, work, update) for name, make in STEPPERS.items()}
    if update:
        variants = usual_variants(work) if only is None else VARIANTS
        makers |= {name: partial(VARIANTS[name], work) for name in variants}
    else:
        del makers["ncf_fast_fused_step"]
    if update and work.is_plain:
        makers |= {name: partial(make, work) for name, make in LIBRARIES.items()}
    if work.trainer.objective.log_probability is not None:  # which `nn`'s losses do not take
        makers.pop("ncf_fast_fused_step", None)
        del makers["ncf_fast_autograd"]
    chosen = set(only or makers) - set(skip)
    made = {name: make() for name, make in makers.items() if name in chosen}
    return {name: stepper for name, stepper in made.items() if stepper is not None}


def _compile(names: list[str], case: Case, batch_size: int, negatives: int, update: bool) -> None:
    work = Workload(case, batch_size, negatives)
    for name in names:
        STEPPERS[name](work, update).run(1)


def _first_calls(
    steppers: dict[str, Stepper], work: Workload, quick: bool, update: bool
) -> dict[str, float]:
    """Check each and time that call, which compiles. One that does not compile is left out."""
    head, device, seconds = work.trainer.model.head.clone(), work.case.device, {}

    def call(names: Iterable[str]) -> None:
        for name in names:
            try:
                first = partial(check, name, steppers[name], work, head, update)
                seconds[name] = measure.seconds(first, device)
                if device.type == "cuda":  # until it is a graph's replay that is checked
                    measure.repeating(first)(measure.WARM_UP_CALLS)
            except torch._dynamo.exc.ShortenTraceback as error:  # no C++ compiler, most often
                warnings.warn(f"left out {name}, which did not compile: {error}", stacklevel=1)

    ours = list(filter(measure.is_ours, steppers))
    with measure.fresh_process() as other:
        # From cold caches Numba and Inductor would take over a minute, one after the other.
        if quick and device.type == "cpu" and any("compile" in name for name in steppers):
            small = Case(work.case.shape, *TABLES["ml-1m"], device)
            other.submit(
                _compile,
                [n for n in ours if n in STEPPERS],
                small,
                work.batch_size,
                work.negatives,
                update,
            )
        # Inductor's trial builds for each instruction set are a quarter of its first compile.
        with inductor_config.patch({"cpp.vec_isa_ok": True} if quick else {}):
            call(name for name in steppers if name not in ours)
    call(ours)
    return seconds


def run_case(
    work: Workload, quick: bool, update: bool, only: Sequence[str] | None, skip: Sequence[str]
) -> list[dict[str, Any]]:
    device, case, steppers = work.case.device, work.case, _steppers(work, update, only, skip)
    first_calls = _first_calls(steppers, work, quick, update)
    steppers = {name: stepper for name, stepper in steppers.items() if name in first_calls}
    timings = measure.interleaved({name: s.run for name, s in steppers.items()}, device, quick)
    roof = measure.roofline(device, case.precision)
    flops, moved = step_cost(work)
    rows = []
    for name, stepper in steppers.items():
        rate = (stepper.triples or work.batch_size * work.negatives) / timings[name].seconds
        rows.append(
            {"implementation": name, **work.describe(), "optimizer": stepper.optimizer}
            | {"triples_per_second": rate, "spread": timings[name].spread}
            | {"first_call_seconds": first_calls[name], "gflops": rate * flops / 1e9}
            | {"roofline_share": roof.share(flops, moved if update else moved / 3, 1 / rate)}
            | {"roofline_gflops": roof.flops / 1e9, "roofline_gb_per_second": roof.bandwidth / 1e9}
        )
    measure.add_ratios(rows, "triples_per_second")
    _label_dense_gains(rows, work)
    return rows


def _label_dense_gains(rows: list[dict[str, Any]], work: Workload) -> None:
    dense = {row["implementation"] for row in rows if row["optimizer"] == "dense adam"}
    untouched = work.case.num_users + work.case.num_items > work.batch_size * (2 + work.negatives)
    for row in rows:
        if untouched and row.get("best_baseline") in dense:
            row["note"] = "part of this gain is from skipping dense Adam, not from the kernels"


def _options(arguments: Namespace) -> dict[str, Any]:
    """The `Recommender` options that flags have set."""
    names = ("loss", "shared_negatives", "batch_norm")
    return {name: value for name in names if (value := getattr(arguments, name))}


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Our kernels flush them, so the baselines should."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def run(arguments: Namespace) -> list[dict[str, Any]]:
    quick, on_gpu = arguments.quick, device_of(arguments.device).type == "cuda"
    shapes = ["paper"] if quick else ["paper", "mlperf", "mf"]
    if not (quick or arguments.negatives or _options(arguments)):
        shapes.append(DEFAULT)
    tables = ["ml-1m"] if quick else ["ml-1m", "10m" if on_gpu else "1m"]
    sizes = [1024, 65_536] if on_gpu else [256, 8192]
    only = arguments.only or (QUICK if quick else None)
    rows = []
    with _flushing_denormals():
        for case in cases(arguments, shapes, tables):
            batch_sizes = arguments.batch_size or ([None] if case.is_default else sizes[quick:])
            for batch_size in batch_sizes:
                work = Workload(case, batch_size, arguments.negatives, **_options(arguments))
                sides = f"{case.num_users:,} x {case.num_items:,}"
                measure.note(f"{case.shape}, {sides}, batch {work.batch_size:,}")
                rows += run_case(work, quick, not arguments.no_update, only, arguments.skip)
                del work
                torch.compiler.reset()
                gc.collect()
    return rows
