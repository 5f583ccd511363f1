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
from ncf_fast.data.interactions import rows_of
from ncf_fast.data.lists import seen_in
from ncf_fast.fitted.evaluation import Evaluation
from ncf_fast.fitted.record import Fitted, fitted_of
from ncf_fast.options import TERMS
from ncf_fast.training import validation
from ncf_fast.training.device_lists import on_device
from ncf_fast.training.settings import device_of
from ncf_fast_kernels.contract import Batch

from . import corpora, measure, plugins, report, rivals
from .corpora import Corpus
from .recipes import RECIPES, Recipe
from .rivals import YARDSTICK, Rival
from .steppers import STEPPERS
from .workload import Case, Workload

T = TypeVar("T")
Row = dict[str, Any]
RECALL_RATIO = "recall over the best tuned rival's"
NDCG_RATIO = "NDCG over the best tuned rival's"
RECENT_RATIO = "NDCG over recent popularity's"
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
    parts += [term.replace("_", "-") for term in TERMS if settings[term]]
    return ", ".join(filter(None, parts))


def _mean_of(windows: list[SeedResult]) -> SeedResult:
    metrics, *seconds = zip(*windows, strict=True)
    means = {name: statistics.mean(one[name] for one in metrics) for name in metrics[0]}
    return SeedResult(means, *map(statistics.mean, seconds))


def our_rows(name: str, recipe: Recipe, corpus: Corpus, device: Any, seeds: int) -> list[Row]:
    negatives = corpus.negatives if recipe.metrics[0].startswith("sampled") else None
    results, descriptions = [], []
    for seed in range(seeds):
        windows = []
        for train, test in corpus.folds():
            model = Recommender(**recipe.options, device=device, random_state=seed)
            _, *seconds = _timed(model.fit, train, show_progress=False)
            metrics = evaluate(model, test, k=recipe.k, negatives=negatives)
            windows.append(SeedResult(metrics, *seconds))
            descriptions.append(described(model))
        results.append(_mean_of(windows))
    description = "; or ".join(dict.fromkeys(descriptions))
    return _rows(name, "; ".join(filter(None, [description, recipe.remark])), recipe, results)


def rival_rows(
    name: str, rival: Rival, recipe: Recipe, corpus: Corpus, seeds: int, tuned: Any
) -> list[Row]:
    """A rival at its `tuned` settings, a list for windows. None finds them on validation."""
    folds, results = corpus.folds(), []
    if tuned is None:
        cuts = (corpus.cut(train) for train, _ in folds)
        tuned = [rivals.tuned(rival, *sides, recipe.metrics[0], recipe.k) for sides in cuts]
    each = tuned if isinstance(tuned, list) else [tuned]
    for seed in range(seeds if rival.is_random else 1):
        windows = []
        for (train, test), settings in zip(folds, each, strict=True):
            scores, *seconds = _timed(rival.scores, train, seed, **settings)
            windows.append(SeedResult(rivals.metrics_of(scores, train, test, recipe.k), *seconds))
        results.append(_mean_of(windows))
    rows = _rows(name, rival.description, recipe, results)
    return [row | {"settings": each if len(each) > 1 else each[0]} for row in rows]


def plugin_rows(name: str, make: Callable[[], Any], recipe: Recipe, corpus: Corpus) -> list[Row]:
    """On the held-out pairs that count for the other models. A user with no list scores 0."""
    if recipe.metrics[0].startswith("sampled"):
        measure.note(f"skipped {name}: finished lists cannot rank sampled negatives")
        return []
    windows = []
    for train, test in corpus.folds():
        _, *seconds = _timed((model := make()).fit, train)
        users, items = rows_of(test, train.user_ids, train.item_ids)
        held = test.select((users >= 0) & (seen_in(train).find(users, items) < 0))
        task = Evaluation(held, [], recipe.k, exclude_seen=True, items=None, unknown="skip")
        sums = task.of_lists(model.recommend_many(k=recipe.k)).sum()
        windows.append(SeedResult((sums / held.num_users).to_dict(), *seconds))
    return _rows(name, "a plug-in, fitted once", recipe._replace(published=()), [_mean_of(windows)])


def all_rival_rows(
    name: str, recipe: Recipe, corpus: Corpus, seeds: int, tuned: list[Row], measured: list[Row]
) -> list[Row]:
    """Earlier results can give a rival's settings, or its whole rows."""
    settings = {row["name"]: row.get("settings") for row in tuned}
    rows = []
    for key, rival in recipe.rivals.items():
        row_name = f"{name}, {key}"
        saved = [row for row in measured if row["name"] == row_name]
        if saved and key != YARDSTICK:  # Times compare only within a run.
            rows += saved
        elif reason := rivals.why_not(key, corpus.train):
            measure.note(f"skipped {row_name}: {reason}")
        else:
            rows += rival_rows(row_name, rival, recipe, corpus, seeds, settings.get(row_name))
    return rows


def ratio_rows(name: str, ours: Row, theirs: list[Row]) -> list[Row]:
    """Our metric over the best rival's and recent popularity's; our time over the yardstick's."""
    alike = {row["name"]: row for row in theirs if row["metric"] == ours["metric"]}
    yardstick = alike.pop(f"{name}, {YARDSTICK}", None)
    rows = []
    if alike:
        best = max(row["value"] for row in alike.values())
        metric = RECALL_RATIO if ours["metric"].startswith("recall") else NDCG_RATIO
        rows.append({"metric": metric, "value": ours["value"] / best})
    if name.startswith("windows/") and (recent := alike.get(f"{name}, recent-popularity")):
        rows.append({"metric": RECENT_RATIO, "value": ours["value"] / recent["value"]})
    if yardstick is not None:
        ratio = ours["cpu_seconds"] / yardstick["cpu_seconds"]
        rows.append({"metric": TIME_RATIO, "value": ratio, "better": "lower"})
    return [{"name": ours["name"]} | row for row in rows]


def mean_rows(rows: list[Row]) -> list[Row]:
    means = []
    for metric in (RECALL_RATIO, RECENT_RATIO, TIME_RATIO):
        mean: Any = statistics.geometric_mean if metric == TIME_RATIO else statistics.mean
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


def _rows_in(path: str | None) -> list[Row]:
    return [] if path is None else report.load(path)["results"]


def run(arguments: Namespace) -> list[Row]:
    device, seeds = device_of(arguments.device), seeds_of(arguments)
    only = arguments.only or (["generated", "race/generated"] if arguments.quick else None)
    names = measure.chosen([*RECIPES, "race/generated", "race/ml-1m"], only)
    earlier = _rows_in(arguments.tuned), _rows_in(arguments.rivals)
    outside = plugins.load(arguments.plugin)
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
            ours = [] if arguments.rivals_only else our_rows(name, recipe, corpus, device, seeds)
            theirs = all_rival_rows(name, recipe, corpus, seeds, *earlier)
            for plugin, make in outside.items():
                with plugins.blaming(plugin):
                    theirs += plugin_rows(f"{name}, {plugin}", make, recipe, corpus)
            rows += ours + theirs
            for row in ours + theirs:
                is_rated = row in ours or plugins.PREFIX in row["name"]
                if is_rated and row["metric"] == recipe.metrics[0]:
                    rows += ratio_rows(name, row, [each for each in theirs if each is not row])
    return rows + mean_rows([row for row in rows if plugins.PREFIX not in row["name"]])
