"""`ncf-bench cost`: what a step and a top-k would launch, move and execute on an H100.

The real launchers compile for sm_90, and the PTX runs on the CPU. Nothing is timed.
"""

import json
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ..report import table
from .cases import CASES
from .counting import Cost, Meter
from .driver import compiling_process, offline

H100_BYTES_PER_SECOND = 3.35e12
H100_INSTRUCTIONS_PER_SECOND = 132 * 4 * 1.75e9  # multiprocessors x schedulers x a loaded clock
PASSES = ("fused", "chained", "shared", "stage", "tile_maxima", "candidates")
GATED = ("launches", "bytes_per_triple", "loss_instructions_per_triple", "instructions_per_triple")
GROWTH = 0.1
QUICK = ("paper", "mf")


def loss_instructions(costs: list[Cost]) -> float:
    """Without a tower the pass does most of the updating too, so there all of that counts."""
    names = [cost.kernel for cost in costs]
    is_in_place = not any(name.startswith(("fused", "weight_gradient")) for name in names)
    counted = (*PASSES, "step") if is_in_place else PASSES
    return sum(cost.instructions or 0 for cost in costs if cost.kernel.startswith(counted))


def count(case: str, optimizer: str) -> dict[str, Any]:
    launching = import_module("ncf_fast_kernels.gpu.launch")
    launching.fault_on(torch.device("cpu"))  # made once in a process, so not part of a step
    meter = Meter()
    with offline("sm_90", meter.launch):  # in which a case can bind the Triton back end
        work, triples = CASES[case](optimizer)
        with meter:
            work()
    costs = meter.costs
    moving = (cost.bytes / H100_BYTES_PER_SECOND for cost in costs)
    running = ((cost.instructions or 0) / H100_INSTRUCTIONS_PER_SECOND for cost in costs)

    def each(total: float | None) -> float | None:
        return None if total is None else float(f"{total / triples:.4g}")

    return {
        "case": case,
        "optimizer": optimizer,
        "launches": len(costs),
        "bytes_per_triple": each(sum(cost.bytes for cost in costs)),
        "loss_instructions_per_triple": each(loss_instructions(costs)),
        "instructions_per_triple": each(sum(cost.instructions or 0 for cost in costs)),
        "estimated_bound_per_second": float(f"{triples / sum(map(max, moving, running)):.3g}"),
        "kernels": [
            {
                "kernel": cost.kernel,
                "bytes": each(cost.bytes),
                "instructions": each(cost.instructions),
                "spills_in_loops": each(cost.loop_spills),
                "registers": cost.registers,
                "occupancy": cost.occupancy,
            }
            for cost in costs
        ],
    }


def growths(rows: list[dict[str, Any]], recorded: list[dict[str, Any]]) -> list[str]:
    before = {(row["case"], row["optimizer"]): row for row in recorded}
    found = []
    for row in rows:
        if (old := before.get((row["case"], row["optimizer"]))) is None:
            found.append(f"{row['case']} with {row['optimizer']} is not recorded")
            continue
        for name in GATED:
            if row[name] >= (1 + GROWTH) * old[name]:
                found.append(f"{row['case']}: {name} grew from {old[name]} to {row[name]}")
    return found


def run(arguments: Namespace) -> list[dict[str, Any]]:
    cases = arguments.only or (QUICK if arguments.quick else CASES)
    if unknown := set(cases) - set(CASES):
        raise ValueError(f"--only takes {', '.join(CASES)}, not {', '.join(sorted(unknown))}")
    recorded = json.loads(Path(arguments.check).read_text())["results"] if arguments.check else None
    rows = []
    with compiling_process() as process:
        for case in cases:
            rows.append(process.submit(count, case, arguments.optimizer).result())
            kernels = rows[-1]["kernels"]
            print(f"{case}, per triple or pair:\n{table(kernels, list(kernels[0]))}\n")
    if recorded is not None and (found := growths(rows, recorded)):
        raise ValueError("; ".join(found))
    return rows
