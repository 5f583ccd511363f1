"""`ncf-bench train`: triples a second of the whole step, on batches that are already drawn."""

import gc
import math
import warnings
from argparse import Namespace
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from ncf_fast.training.settings import device_of
from ncf_fast_kernels.architecture import Architecture

from . import measure, plain
from .libraries import LIBRARIES
from .shapes import TABLES
from .steppers import STEPPERS, Stepper
from .workload import Case, Workload, cases

FIT = "ncf_fast_fit"
QUICK = ("ncf_fast", "torch_dense", "torch_sparse", "torch_compile_dense")


def step_cost(shape: Architecture, negatives: int) -> tuple[float, float]:
    """The least FLOPs and bytes a triple: the user's half once, and rows with Adam's moments."""
    user_half = shape.mlp_dim * sum(shape.hidden[:1])
    pair = shape.head_size - user_half if shape.hidden else shape.factors
    flops, moved = 6 * (user_half + (1 + negatives) * pair), 24 * shape.width * (2 + negatives)
    return flops / negatives, moved / negatives


def check(name: str, stepper: Stepper, work: Workload, head: Tensor, update: bool) -> None:
    """It must give plain PyTorch's loss, and its step must lower that loss."""
    if stepper.step is None:
        return stepper.run(1)
    batch, module = work.restart(head), work.module
    tables = module.user_embedding.weight, module.item_embedding.weight

    @torch.no_grad()
    def plain_loss() -> float:
        return float(plain.bpr_of_ids(module.head, *tables, batch.users, batch.items))

    before, given, after = plain_loss(), float(stepper.step(batch)), plain_loss()
    tolerance = {"fp32": 1e-4, "tf32": 2e-3, "bf16": 2e-2}[work.case.precision]
    if not math.isclose(given, before, rel_tol=tolerance) or (update and not after < before):
        raise RuntimeError(f"{name} is wrong: it gave {given} for {before}, and left {after}")


def _steppers(work: Workload, update: bool, only: Sequence[str] | None) -> dict[str, Stepper]:
    makers: dict[str, Any] = {name: partial(make, work, update) for name, make in STEPPERS.items()}
    if update:
        makers |= {name: partial(make, work) for name, make in LIBRARIES.items()}
        if work.case.data is not None:
            makers[FIT] = partial(_whole_epochs, work)
    if unknown := set(only or ()) - {*STEPPERS, *LIBRARIES, FIT}:
        raise ValueError(f"no implementation {min(unknown)!r} here; there are {', '.join(makers)}")
    made = {name: make() for name, make in makers.items() if only is None or name in only}
    return {name: stepper for name, stepper in made.items() if stepper is not None}


def _whole_epochs(work: Workload) -> Stepper:
    """As `fit` runs them, shuffling and sampling included."""
    trainer = type(work.trainer)(work.module, work.trainer.examples, work.settings)
    run = measure.repeating(lambda: max(trainer.epoch(0)))
    return Stepper("lazy adam", run, triples=trainer.examples.count * work.negatives)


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
    work: Workload, quick: bool, update: bool, only: Sequence[str] | None
) -> list[dict[str, Any]]:
    device, case, steppers = work.case.device, work.case, _steppers(work, update, only)
    first_calls = _first_calls(steppers, work, quick, update)
    steppers = {name: stepper for name, stepper in steppers.items() if name in first_calls}
    timings = measure.interleaved({name: s.run for name, s in steppers.items()}, device, quick)
    roof = measure.roofline(device, case.precision)
    flops, moved = step_cost(work.settings.architecture, work.negatives)
    rows = []
    for name, stepper in steppers.items():
        rate = (stepper.triples or work.batch_size * work.negatives) / timings[name].seconds
        rows.append(
            {"implementation": name, **case.describe()}
            | {
                "batch_size": work.batch_size,
                "negatives": work.negatives,
                "optimizer": stepper.optimizer,
            }
            | {"triples_per_second": rate, "spread": timings[name].spread}
            | {"first_call_seconds": first_calls[name], "gflops": rate * flops / 1e9}
            | {"roofline_share": roof.share(flops, moved if update else moved / 3, 1 / rate)}
            | {"roofline_gflops": roof.flops / 1e9, "roofline_gb_per_second": roof.bandwidth / 1e9}
            | {"peak_step_bytes": measure.extra_memory(partial(stepper.run, 1), device)}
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


def run(arguments: Namespace) -> list[dict[str, Any]]:
    quick, on_gpu = arguments.quick, device_of(arguments.device).type == "cuda"
    shapes = ["paper"] if quick else ["paper", "mlperf", "mf"]
    tables = ["ml-1m"] if quick else ["ml-1m", "10m" if on_gpu else "1m"]
    sizes = [1024, 65_536] if on_gpu else [256, 8192]
    only = arguments.only or (QUICK if quick else None)
    torch.set_flush_denormal(True)  # ours does, so the baselines should
    rows = []
    for case in cases(arguments, shapes, tables):
        for batch_size in arguments.batch_size or sizes[quick:]:
            measure.note(
                f"{case.shape}, {case.num_users:,} x {case.num_items:,}, batch {batch_size:,}"
            )
            rows += run_case(
                Workload(case, batch_size, arguments.negatives),
                quick,
                not arguments.no_update,
                only,
            )
            torch.compiler.reset()
            gc.collect()
    torch.set_flush_denormal(False)
    return rows
