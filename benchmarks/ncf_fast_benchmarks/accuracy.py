"""`ncf-bench accuracy`: train each recipe with several seeds, and read the test set once a run."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from ncf_fast import Interactions, Recommender, evaluate
from ncf_fast.common.limits import checked_count
from ncf_fast.training.settings import device_of

from . import corpora, measure, race
from .recipes import RECIPES, Recipe


def trained(recipe: Recipe, device: Any, data: Interactions, seed: int) -> Recommender:
    def fit(options: dict[str, Any], init: Any = None) -> Recommender:
        model = Recommender(**options, device=device, random_state=seed)
        return model.fit(data, init=init, show_progress=False)

    return fit(recipe.options, tuple(map(fit, recipe.pretraining)) or None)


def implicit_bpr(data: Interactions, seed: int) -> Recommender:
    """At its defaults. Its factors go into an MF of ours, so that one evaluation serves both."""
    from implicit.cpu.bpr import BayesianPersonalizedRanking
    from scipy.sparse import csr_matrix

    theirs = BayesianPersonalizedRanking(random_state=seed, num_threads=torch.get_num_threads())
    theirs.fit(
        csr_matrix((np.ones(len(data), np.float32), (data.user_rows, data.item_rows))), False
    )
    ours = Recommender("mf", factors=theirs.user_factors.shape[1], epochs=0, device="cpu")
    module = ours.fit(data, show_progress=False).module_
    module.user_embedding.weight.data.copy_(torch.from_numpy(theirs.user_factors))
    module.item_embedding.weight.data.copy_(torch.from_numpy(theirs.item_factors))
    return ours


def rows_of(
    name: str,
    recipe: Recipe,
    train: Callable[[Interactions, int], Recommender],
    corpus: corpora.Corpus,
    seeds: int,
) -> list[dict[str, Any]]:
    runs, durations = [], []
    negatives = corpus.negatives if recipe.metrics[0].startswith("sampled") else None
    k = int(recipe.metrics[0].partition("@")[2])
    baseline = recipe.metrics[-1].startswith("popularity")
    for seed in range(seeds):
        started = time.perf_counter()
        model = train(corpus.train, seed)
        durations.append(time.perf_counter() - started)
        runs.append(evaluate(model, corpus.test, k=k, negatives=negatives, baseline=baseline))
        figures = " / ".join(f"{runs[-1][metric]:.4f}" for metric in recipe.metrics)
        measure.note(f"{name}, seed {seed}: {figures} in {durations[-1]:.0f} s")
    return [
        {
            "name": name,
            "metric": metric,
            "value": statistics.mean(run[metric] for run in runs),
            "deviation": statistics.stdev(run[metric] for run in runs) if seeds > 1 else None,
            "published": recipe.published[index] if recipe.published else None,
            "train_seconds": statistics.median(durations),
            "seeds": seeds,
        }
        for index, metric in enumerate(recipe.metrics)
    ]


def run(arguments: Namespace) -> list[dict[str, Any]]:
    quick, device = arguments.quick, device_of(arguments.device)
    seeds = checked_count(
        "seeds", (1 if quick else 3) if arguments.seeds is None else arguments.seeds, 100
    )
    wanted = tuple(arguments.only or (["defaults/generated", "race/generated"] if quick else [""]))
    races = [f"race/{corpus}" for corpus in ("generated", "ml-1m")]
    names = [name for name in (*RECIPES, *races) if name.startswith(wanted)]
    if not names:
        raise ValueError(f"--only takes the start of one of {', '.join([*RECIPES, *races])}")
    tiny = Interactions([0, 1], [0, 1])
    Recommender(epochs=1, device=device).fit(tiny, show_progress=False)  # compiles
    rows = []
    for name in names:
        recipe = RECIPES.get(name)
        corpus_name = name.removeprefix("race/") if recipe is None else recipe.corpus
        if (corpus := corpora.load(corpus_name, arguments.data_dir)) is None:
            measure.note(
                f"skipped {name}: {corpora.CORPORA[corpus_name][0]} is not in {arguments.data_dir}"
            )
        elif recipe is None:
            rows += race.run(
                corpus_name, corpus.train, device, epochs=6 if corpus_name == "ml-1m" else 12
            )
        else:
            rows += rows_of(name, recipe, partial(trained, recipe, device), corpus, seeds)
            if not recipe.options and find_spec("implicit"):
                alone = recipe._replace(metrics=recipe.metrics[:1])
                rows += rows_of(f"{name}, implicit's BPR", alone, implicit_bpr, corpus, seeds)
    return rows
