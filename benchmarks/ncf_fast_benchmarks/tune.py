"""`ncf-bench tune`: time a few launch settings on this GPU, and keep the winners for later runs."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from ncf_fast.common.files import replacing
from ncf_fast.ops.allocation import new_state
from ncf_fast.ops.backends import CheckedBackend
from ncf_fast.ops.graph import Graphed
from ncf_fast.training.settings import device_of
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Batch,
    Halves,
    KernelError,
    Learner,
    Objective,
    Precision,
    Rule,
)
from ncf_fast_kernels.gpu import INTERPRETED, first_use, tiling, tuning
from ncf_fast_kernels.gpu.tuning import Tiling

from . import measure
from .shapes import shape_named

TABLE_FLOATS = 1 << 27  # of each table: far more than a GPU's cache holds
SHARED_NEGATIVES = 256
LEAST_GAIN = 0.03
CANDIDATES = {
    "fused": [Tiling(64, 4, per_thread=8), Tiling(128, 8), Tiling(32, 2)],
    "towerless": [Tiling(64, 2), Tiling(64, 4, per_thread=8), Tiling(32, 4, per_thread=4)],
    "chained": [Tiling(64, 4), Tiling(64, 4, 128), Tiling(128, 8), Tiling(128, 8, 128)],
    "shared": [Tiling(64, 4, per_thread=8), Tiling(128, 8), Tiling(32, 2)],
    "top_k": [Tiling(64, 4, 8), Tiling(128, 4, 16), Tiling(256, 4, 8), Tiling(256, 8, 32)],
}


class Contest(NamedTuple):
    operation: str
    settings: list[Tiling]  # the fixed table's comes first
    work: Callable[[Tensor], Any]  # which ignores its argument, the one that a graph wants


def scratch_learner(
    shape: Architecture, precision: Precision, rows: int, device: torch.device
) -> Learner:
    """Its rate is zero, so that every setting is timed on the same weights."""
    user, item = (torch.randn(rows, shape.width, device=device) / 8 for _ in range(2))
    head = torch.randn(shape.head_size, device=device) / 8
    states = new_state("adam", user), new_state("adam", item), new_state("adam", head)
    rule = Rule("adam", torch.ones((), dtype=torch.int64, device=device), head.new_zeros(()))
    return Learner(shape, (user, item, head), states, rule, rule, head.new_zeros(()), precision)


def contests(learner: Learner, size: int) -> Iterator[Contest]:
    shape, precision, model = learner.architecture, learner.precision, learner.model
    backend, rows = CheckedBackend("triton"), model.item.rows
    take_steps = backend.bind_steps(learner)
    ids = partial(torch.randint, rows, device=model.head.device)

    def steps(batch: Batch, objective: Objective) -> Contest:
        design = tiling.design_of(shape, batch.shared is not None)
        kind = "towerless" if design == "chained" and not shape.hidden else design
        settings = [tiling.fixed_pass(design, shape, precision), *CANDIDATES[kind]]
        return Contest(design, settings, lambda _: take_steps(batch, objective, size))

    def halves(count: int) -> Halves:
        widths = sum(shape.hidden[:1]), shape.factors
        return Halves(*(model.head.new_ones(count, n).normal_() if n else None for n in widths))

    yield steps(Batch(ids((size,)), ids((size, 2))), Objective("bpr"))
    if shape.shares_negatives:
        shared = ids((min(size, SHARED_NEGATIVES),))
        yield steps(Batch(ids((size,)), ids((size, 1)), shared), Objective("softmax"))
    users, items = halves(min(size, 256)), halves(min(rows, 1 << 18))
    settings = [tiling.fixed_ranking(shape, precision), *CANDIDATES["top_k"]]
    yield Contest("top_k", settings, lambda _: backend.top_k(model, users, items, None, 2))


def timings(contest: Contest, device: torch.device, quick: bool) -> dict[Tiling, measure.Timing]:
    """Leave out a setting that fails its first-use check, or that this GPU has no room for."""
    token = torch.zeros(1, device=device)

    def repeatable(tiles: Tiling) -> measure.Repeatable:
        # A graph takes Python's launches, which are slower than the kernels, out of the time.
        call = partial(Graphed(), contest.work) if device.type == "cuda" else contest.work

        def once() -> None:
            with tuning.trying(tiles):
                call(token)

        return measure.repeating(once)

    runs = {}
    for tiles in list(dict.fromkeys(contest.settings))[: 3 if quick else None]:
        try:
            run = repeatable(tiles)
            run(1)
            runs[tiles] = run
        except KernelError as error:
            measure.note(f"{contest.operation} with {tiles} is left out: {error}")
    timed = measure.interleaved({str(tiles): run for tiles, run in runs.items()}, device, quick)
    return {tiles: timed[str(tiles)] for tiles in runs}


def winner(timed: dict[Tiling, measure.Timing], fixed: Tiling) -> Tiling | None:
    """The fastest setting, unless the fixed one is as fast within the noise."""
    best = min(timed, key=lambda tiles: timed[tiles].seconds, default=None)
    if best is None or fixed not in timed:
        return best
    margin = max(LEAST_GAIN, timed[best].spread, timed[fixed].spread)
    return best if timed[best].seconds * (1 + margin) < timed[fixed].seconds else None


def keep(key: str, tiles: Tiling | None, device: torch.device) -> None:
    """None gives the case back to the fixed table."""
    entries = tuning.winners(device) | {key: tiles}
    saved = {name: each._asdict() for name, each in entries.items() if each is not None}
    path = tuning.cache_file(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(saved, indent=1).encode())
    tuning.winners.cache_clear()


def tune_shape(name: str, arguments: Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    shape, precision, on_gpu = shape_named(name), arguments.precision, device.type == "cuda"
    rows = TABLE_FLOATS // shape.width if on_gpu else 300
    size = arguments.batch_size or (65_536 if on_gpu else 4)
    for contest in contests(scratch_learner(shape, precision, rows, device), size):
        timed, fixed = timings(contest, device, arguments.quick), contest.settings[0]
        best = winner(timed, fixed)
        if on_gpu:
            keep(tuning.key_of(contest.operation, shape, precision), best, device)
        for tiles, timing in timed.items():
            yield {
                "operation": contest.operation,
                "shape": name,
                "precision": precision,
                "setting": " ".join(f"{field}={value}" for field, value in tiles._asdict().items()),
                **timing._asdict(),
                "speedup": timed[fixed].seconds / timing.seconds if fixed in timed else None,
                "kept": "yes" if on_gpu and tiles == best else None,
            }


def run(arguments: Namespace) -> list[dict[str, Any]]:
    """Under Triton's interpreter this is a rehearsal, which keeps nothing."""
    device = device_of(arguments.device)
    if device.type != "cuda" and not INTERPRETED:
        raise ValueError("tuning needs a GPU; TRITON_INTERPRET=1 rehearses it without one")
    if arguments.batch_size is not None and arguments.batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1, not {arguments.batch_size}")
    names = arguments.shape or (["paper"] if arguments.quick else ["paper", "mf", "mlperf"])
    with (
        patch.object(tiling, "REAL_TILES", True),
        patch.object(first_use, "CHECKED_DEVICES", {device.type}),
    ):
        return [row for name in names for row in tune_shape(name, arguments, device)]
