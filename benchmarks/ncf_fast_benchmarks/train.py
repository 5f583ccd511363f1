"""`ncf-bench train`: triples a second of the whole step, on batches that are already drawn."""

import gc
import math
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from ncf_fast.training.settings import device_of

from . import measure, plain, plugins
from .libraries import LIBRARIES
from .steppers import STEPPERS, VARIANTS, Stepper, applicable, plugin_stepper
from .workload import DEFAULT, Workload, cases

QUICK = ("ncf_fast", "torch_dense", "torch_sparse", "torch_compile_dense", "torch_compile_adagrad")


def step_cost(work: Workload) -> tuple[float, float]:
    """The least FLOPs and bytes a triple: the user's half once, and rows with Adam's moments."""
    shape, negatives = work.settings.architecture, work.negatives
    user_half = shape.mlp_dim * sum(shape.hidden[:1])
    pair = shape.head_size - user_half if shape.hidden else shape.factors
    flops = 6 * (user_half + (1 + negatives) * pair)
    rows = 2 + negatives / (work.batch_size if work.settings.shared_negatives else 1)
    return flops / negatives, 24 * shape.width * rows / negatives


def check(name: str, stepper: Stepper, work: Workload, head: Tensor) -> None:
    """It must give plain PyTorch's loss, and its step must lower that loss."""
    if stepper.step is None:
        return stepper.run(1)
    batch, module = work.restart(head), work.module
    tables = module.user_embedding.weight, module.item_embedding.weight

    @torch.no_grad()
    def plain_loss() -> float:
        return float(plain.loss_of_tables(module.head, work.trainer.objective, batch, *tables))

    with plugins.blaming(name):
        before, given, after = plain_loss(), float(stepper.step(batch)), plain_loss()
    tolerance = {"fp32": 1e-4, "tf32": 2e-3, "bf16": 2e-2}[work.case.precision]
    if not math.isclose(given, before, rel_tol=tolerance) or (work.updates and not after < before):
        error = ValueError if name.startswith(plugins.PREFIX) else RuntimeError
        raise error(f"{name} is wrong: it gave a loss of {given} for {before}, and left {after}")


def _steppers(
    work: Workload, only: Sequence[str] | None, skip: Sequence[str]
) -> dict[str, Stepper]:
    makers = STEPPERS | VARIANTS | LIBRARIES
    if unknown := {*(only or ()), *skip} - set(makers):
        raise ValueError(f"no implementation {min(unknown)!r} here; there are {', '.join(makers)}")
    names = applicable(work, is_asked_for=only is not None)
    if work.updates and work.is_plain:
        names += LIBRARIES
    made = {name: makers[name](work) for name in names if name in set(only or names) - set(skip)}
    return {name: stepper for name, stepper in made.items() if stepper is not None}


def _first_calls(steppers: dict[str, Stepper], work: Workload, quick: bool) -> dict[str, float]:
    """Check each and time that call, which compiles."""
    head, device = work.trainer.model.head.clone(), work.case.device
    checks = {name: partial(check, name, stepper, work, head) for name, stepper in steppers.items()}
    # Inductor's trial builds for each instruction set are a quarter of its first compile.
    with inductor_config.patch({"cpp.vec_isa_ok": True} if quick else {}):
        seconds = measure.first_calls(checks, device)
    if device.type == "cuda":  # until it is a graph's replay that is checked
        for name in seconds:
            measure.repeating(checks[name])(measure.WARM_UP_CALLS)
    return seconds


def run_case(work: Workload, quick: bool, steppers: dict[str, Stepper]) -> list[dict[str, Any]]:
    device, case = work.case.device, work.case
    first_calls = _first_calls(steppers, work, quick)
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
            | {"roofline_share": roof.share(flops, moved if work.updates else moved / 3, 1 / rate)}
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


def run(arguments: Namespace) -> list[dict[str, Any]]:
    quick, on_gpu = arguments.quick, device_of(arguments.device).type == "cuda"
    shapes = ["paper"] if quick else ["paper", "mlperf", "mf"]
    flags = ("loss", "negatives", "shared_negatives", "batch_norm")
    options = {name: value for name in flags if (value := getattr(arguments, name)) is not False}
    if arguments.plugin and arguments.no_update:
        raise ValueError("a plug-in's step updates the weights, so --no-update cannot time it")
    outside = plugins.load(arguments.plugin)
    if not (quick or outside or any(options.values())):
        shapes.append(DEFAULT)
    tables = ["ml-1m"] if quick else ["ml-1m", "10m" if on_gpu else "1m"]
    sizes = [1024, 65_536] if on_gpu else [256, 8192]
    only = arguments.only or (QUICK if quick else None)
    rows = []
    torch.set_flush_denormal(True)  # our kernels do, so the baselines should
    try:
        for case in cases(arguments, shapes, tables):
            batch_sizes = arguments.batch_size or ([None] if case.is_default else sizes[quick:])
            for batch_size in batch_sizes:
                work = Workload(case, batch_size, updates=not arguments.no_update, **options)
                sides = f"{case.num_users:,} x {case.num_items:,}"
                measure.note(f"{case.shape}, {sides}, batch {work.batch_size:,}")
                steppers = _steppers(work, only, arguments.skip)
                for name, make_step in outside.items():
                    steppers[name] = plugins.blaming(name)(plugin_stepper)(make_step, work)
                rows += run_case(work, quick, steppers)
                del work, steppers
                torch.compiler.reset()
                gc.collect()
    finally:
        torch.set_flush_denormal(False)
    return rows
