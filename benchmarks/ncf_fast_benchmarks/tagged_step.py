"""The step that a default fit takes on generated pairs, with five tags an item and with none."""

from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ncf_fast.data.lists import Lists
from ncf_fast.nn import INITIAL_STD
from ncf_fast.options import Options
from ncf_fast.training.defaults import resolve
from ncf_fast.training.examples import examples_of
from ncf_fast.training.initial import new_module
from ncf_fast.training.pooling import NO_TAGS, TagRows
from ncf_fast.training.recipe import Sizes
from ncf_fast.training.trainer import Trainer

from . import measure
from .workload import zipf, zipf_lists

TAGS_PER_ITEM = 5


class Case(NamedTuple):
    sizes: Sizes
    tags: int
    factors: int | None = None  # fixed where catalogs are compared, since the default follows them


CASES = {
    "step/dense-2k-items": Case(Sizes(1000, 2000, 100_000), 20),
    "step/sparse-12k-items": Case(Sizes(20_000, 12_000, 150_000), 1000),
    "step/sparse-12k-items-50k-tags": Case(Sizes(20_000, 12_000, 150_000), 50_000),
    "step/100k-items": Case(Sizes(100_000, 100_000, 2_000_000), 10_000, 64),
    "step/1m-items": Case(Sizes(100_000, 1_000_000, 2_000_000), 10_000, 64),
    "step/4m-items": Case(Sizes(100_000, 4_000_000, 2_000_000), 10_000, 64),
}
QUICK_CASES = {"step/2k-items": Case(Sizes(2000, 2000, 20_000), 100, 64)}


def _random_tags(case: Case, width: int) -> TagRows:
    items = np.arange(case.sizes.items).repeat(TAGS_PER_ITEM)
    tags = zipf(case.tags, len(items), np.random.default_rng(1))
    weights = INITIAL_STD * torch.randn(
        case.tags, width, generator=torch.Generator().manual_seed(0)
    )
    return TagRows(Lists.of(items, tags, case.sizes.items), weights)


def _steps(trainer: Trainer) -> tuple[measure.Repeatable, int]:
    """What takes as many steps at a time as a fit does, and their number."""
    order = trainer.examples.shuffled(0).long()
    size = trainer.settings.batch_size
    count = min(trainer.steps_per_call, len(order) // size)
    calls = cycle(part for part in order.split(count * size) if len(part) == count * size)

    def run(repeats: int) -> None:
        for positions in islice(calls, repeats):
            if trainer.graph is None:
                trainer.step(positions)
            else:
                trainer.graph(trainer.step, positions)

    return run, count


def rows_of(name: str, case: Case, device: torch.device, quick: bool) -> list[dict[str, Any]]:
    users, items, _ = case.sizes
    options = Options("mf", factors=case.factors, device=device, random_state=0)
    settings = resolve(options, case.sizes)
    examples = examples_of(zipf_lists(*case.sizes), items, settings)
    runs = {}
    for kind, tags in (
        ("without", NO_TAGS),
        ("with", (None, _random_tags(case, settings.factors))),
    ):
        trainer = Trainer(new_module(settings, users, items), examples, settings, tags)
        runs[kind], steps = _steps(trainer)
        runs[kind](1)  # compiles
    timings = measure.interleaved(runs, device, quick)
    negatives = f"{settings.negatives} {'shared' if settings.shared_negatives else 'own'} negatives"
    note = f"{settings.factors} factors, batches of {settings.batch_size:,}, {negatives}"
    common = {"name": name, "better": "lower", "note": f"{note}, {case.tags:,} tags"}
    rows = [
        {"metric": f"ms {kind} tags", "value": 1e3 * seconds / steps, "spread": spread}
        for kind, (seconds, spread) in timings.items()
    ]
    ratio = timings["with"].seconds / timings["without"].seconds
    return [common | row for row in (*rows, {"metric": "with over without", "value": ratio})]
