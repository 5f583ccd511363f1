"""`ncf-bench accuracy`: train each model with several seeds, and read the test set once a run."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import count, zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ncf_fast import Interactions, Recommender, evaluate, split
from ncf_fast.common.limits import checked_count
from ncf_fast.data import planted_interactions
from ncf_fast.fitted.record import Fitted, fitted_of
from ncf_fast.training import validation
from ncf_fast.training.device_lists import on_device
from ncf_fast.training.settings import device_of
from ncf_fast_kernels.contract import Batch

from . import corpora, measure, report, rivals
from .corpora import Corpus
from .recipes import RECIPES, Recipe
from .rivals import YARDSTICK
from .steppers import STEPPERS
from .workload import Case, Workload

T = TypeVar("T")
Row = dict[str, Any]
RECALL_RATIO = "recall over the best tuned rival's"
TIME_RATIO = f"CPU seconds over {YARDSTICK}'s"
RACE_BATCH_SIZE = 1024
TARGET_SHARE = 0.95  # of the lower of the two baselines' best


class SeedResult(NamedTuple):
    """One seed of one model."""

    metrics: dict[str, float]
    seconds: float
    cpu_seconds: float


def _timed(fit: Callable[..., T], *arguments: Any, **options: Any) -> tuple[T, float, float]:
    """The fit's result, its seconds, and the CPU seconds of all its threads."""
    started, cpu_started = time.perf_counter(), time.process_time()
    result = fit(*arguments, **options)
    return result, time.perf_counter() - started, time.process_time() - cpu_started


def seeds_of(arguments: Namespace) -> int:
    usual = 1 if arguments.quick else 3
    return checked_count("seeds", usual if arguments.seeds is None else arguments.seeds, 100)


def over_seeds(name: str, metric: str, values: Sequence[float], description: str) -> Row:
    measure.note(f"{name}: {metric} {', '.join(f'{value:.4f}' for value in values)}")
    return {
        "name": name,
        "metric": metric,
        "value": statistics.mean(values),
        "deviation": statistics.stdev(values) if len(values) > 1 else None,
        "lowest": min(values),
        "seeds": len(values),
        "note": description,
    }


def _rows(name: str, model: str, recipe: Recipe, results: list[SeedResult]) -> list[Row]:
    times = {
        "train_seconds": statistics.median(result.seconds for result in results),
        "cpu_seconds": statistics.median(result.cpu_seconds for result in results),
    }
    return [
        over_seeds(name, metric, [result.metrics[metric] for result in results], model)
        | {"published": published, **times}
        for metric, published in zip_longest(recipe.metrics, recipe.published)
    ]


def described(model: Recommender) -> str:
    """What a fitted model is, from what it holds and not from what was asked for."""
    settings = model.settings_
    name = {"mf": "MF", "gmf": "GMF", "mlp": "MLP", "neumf": "NeuMF"}[settings["model"]]
    if settings["model"] == "neumf" and not fitted_of(model).scorer().has_tower:
        name = "NeuMF's GMF part alone"
    parts = [name, f"{settings['factors']} factors" * bool(settings["factors"]), settings["loss"]]
    parts.append("cosine" * settings["cosine"])
    parts.append("spectral start" * (settings["initialization"] == "spectral"))
    parts.append("smoothed" * bool(settings["smoothing"]))
    parts.append("popularity boost" * bool(settings["popularity_boost"]))
    return ", ".join(filter(None, parts))


def our_rows(name: str, recipe: Recipe, corpus: Corpus, device: Any, seeds: int) -> list[Row]:
    negatives = corpus.negatives if recipe.metrics[0].startswith("sampled") else None
    results, descriptions = [], []
    for seed in range(seeds):
        model = Recommender(**recipe.options, device=device, random_state=seed)
        _, *seconds = _timed(model.fit, corpus.train, show_progress=False)
        results.append(
            SeedResult(evaluate(model, corpus.test, k=recipe.k, negatives=negatives), *seconds)
        )
        descriptions.append(described(model))
    description = "; or ".join(dict.fromkeys(descriptions))
    return _rows(name, "; ".join(filter(None, [description, recipe.remark])), recipe, results)


def rival_rows(
    name: str, recipe: Recipe, corpus: Corpus, seeds: int, tuned: dict[str, Any]
) -> list[Row]:
    """Each rival at its `tuned` settings, which are found on validation if they are not there."""
    matrix, rows = rivals.matrix_of(corpus.train), []
    for key, rival in rivals.RIVALS.items():
        row_name = f"{name}, {key}"
        if reason := rivals.why_not(key, corpus.train):
            measure.note(f"skipped {row_name}: {reason}")
            continue
        settings = tuned.get(row_name) or rivals.tuned(key, corpus.train, recipe.k)
        results = []
        for seed in range(seeds if rival.is_random else 1):
            scores, *seconds = _timed(rival.fit, matrix, seed, **settings)
            metrics = rivals.metrics_of(scores, corpus.train, corpus.test, recipe.k)
            results.append(SeedResult(metrics, *seconds))
        of_rival = _rows(row_name, rival.description, recipe, results)
        rows += [row | {"settings": settings} for row in of_rival]
    return rows


def ratio_rows(name: str, ours: Row, theirs: list[Row]) -> list[Row]:
    """Our recall over the best rival's, and our time over the yardstick's."""
    recalls = {row["name"]: row for row in theirs if row["metric"] == ours["metric"]}
    yardstick = recalls.pop(f"{name}, {YARDSTICK}", None)
    rows = []
    if recalls:
        best = max(row["value"] for row in recalls.values())
        rows.append({"name": name, "metric": RECALL_RATIO, "value": ours["value"] / best})
    if yardstick is not None:
        ratio = ours["cpu_seconds"] / yardstick["cpu_seconds"]
        rows.append({"name": name, "metric": TIME_RATIO, "value": ratio, "better": "lower"})
    return rows


def mean_rows(rows: list[Row]) -> list[Row]:
    means = []
    for metric, mean in ((RECALL_RATIO, statistics.mean), (TIME_RATIO, statistics.geometric_mean)):
        ratios = [row for row in rows if row["metric"] == metric and row["name"] != "generated"]
        if len(ratios) > 1:
            value = mean([row["value"] for row in ratios])
            name = f"{mean.__name__.replace('_', ' ')} of {len(ratios)}"
            means.append(ratios[0] | {"name": name, "value": value})
    return means


def _epochs(
    name: str, train: Interactions, held_out: Interactions, device: torch.device
) -> Iterator[tuple[float, float]]:
    """After each epoch: seconds of training so far, drawing batches aside, and the metric."""
    work = Workload(
        Case("paper", train.num_users, train.num_items, device, data=train), RACE_BATCH_SIZE
    )
    stepper, trainer, spent = STEPPERS[name](work), work.trainer, 0.0
    fitted = Fitted(work.module, train.user_ids, train.item_ids, work.seen, asdict(work.settings))
    held = validation.given(held_out, train, on_device(work.seen, device), np.random.default_rng(0))
    stepper.run(1)  # compiles
    work.batches = max(1, len(train) // RACE_BATCH_SIZE)
    for epoch in count():
        trainer.seed.fill_(epoch)
        order = trainer.examples.shuffled(epoch).long()
        work.pool = Batch(*trainer.draw(order)[:2])
        work.cursor = 0
        spent += measure.seconds(lambda: stepper.run(work.batches), device)
        if name == "ncf_fast":
            trainer.publish()
        yield spent, held.judge(fitted.scorer()).means[validation.SCORE]


def _race_rows(corpus: str, data: Interactions, device: torch.device, epochs: int) -> list[Row]:
    """Time to a target: ours and stock PyTorch, from the same weights on the same batches."""
    train, held_out = split(data, method="random", test_size=0.1, random_state=0)
    names = ("torch_dense", "torch_sparse", "ncf_fast")
    # An epoch of each in turn, so that a drifting machine treats all alike.
    each = [_epochs(name, train, held_out, device) for name in names]
    rounds = [list(map(next, each)) for _ in range(epochs)]
    curves = dict(zip(names, zip(*rounds, strict=True), strict=True))
    target = TARGET_SHARE * min(max(score for _, score in curves[name]) for name in names[:2])
    return [
        {
            "name": f"race/{corpus}/{name}",
            "metric": f"seconds to validation {validation.METRIC} {target:.3f}",
            "value": next((spent for spent, score in curve if score >= target), None),
            "best": max(score for _, score in curve),
            "better": "lower",
        }
        for name, curve in curves.items()
    ]


def _tuned_in(path: str | None) -> dict[str, Any]:
    rows = [] if path is None else report.load(path)["results"]
    return {row["name"]: row["settings"] for row in rows if "settings" in row}


def run(arguments: Namespace) -> list[Row]:
    device, seeds = device_of(arguments.device), seeds_of(arguments)
    only = arguments.only or (["generated", "race/generated"] if arguments.quick else None)
    names = measure.chosen([*RECIPES, "race/generated", "race/ml-1m"], only)
    tuned = _tuned_in(arguments.tuned)
    warm_up = planted_interactions(200, 100, 10)
    Recommender(device=device).fit(warm_up, show_progress=False)  # compiles
    rows: list[Row] = []
    for name in names:
        recipe = RECIPES.get(name)
        corpus_name = name.removeprefix("race/") if recipe is None else recipe.corpus
        if (corpus := corpora.load(corpus_name, arguments.data_dir)) is None:
            folder = corpora.CORPORA[corpus_name][0]
            measure.note(f"skipped {name}: {folder} is not in {arguments.data_dir}")
        elif recipe is None:
            epochs = 6 if corpus_name == "ml-1m" else 12
            rows += _race_rows(corpus_name, corpus.train, device, epochs)
        else:
            ours = our_rows(name, recipe, corpus, device, seeds)
            theirs = rival_rows(name, recipe, corpus, seeds, tuned) if recipe.has_rivals else []
            rows += ours + theirs + ratio_rows(name, ours[0], theirs)
    return rows + mean_rows(rows)
