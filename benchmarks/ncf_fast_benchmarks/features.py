"""`ncf-bench features`: what tags do for new items and for known ones, and what they cost a step.

"cold" holds a random tenth of the items out of training, and ranks those alone. "known" holds out
a random fifth of the pairs, and ranks the whole catalog. Both give the model every item's tags.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_matrix, diags

from ncf_fast import Features, Interactions, Recommender, evaluate, split
from ncf_fast.data import planted_interactions
from ncf_fast.data.lists import Lists
from ncf_fast.nn import INITIAL_STD
from ncf_fast.options import Options
from ncf_fast.training.defaults import resolve
from ncf_fast.training.examples import examples_of
from ncf_fast.training.initial import new_module
from ncf_fast.training.recipe import DataSizes
from ncf_fast.training.settings import device_of
from ncf_fast.training.tag_rows import NO_TAGS, TagRows
from ncf_fast.training.trainer import Trainer

from . import measure
from .accuracy import described, over_seeds, seeds_of
from .rivals import matrix_of
from .workload import zipf, zipf_lists

Row = dict[str, Any]
K = 10
FILES = {  # a folder, and its file of tags
    "amazon-toys": ("amazon-toys", "item-attributes.csv.gz"),
    "citeulike": ("citeulike-a", "item-tags.csv.gz"),
}
TAGS_PER_ITEM = 5


class Task(NamedTuple):
    train: Interactions
    test: Interactions
    features: Features
    among: np.ndarray | None = None  # the ids to rank, unless that is all of them


def _read(name: str, root: Path) -> tuple[Interactions, Features]:
    if name == "generated":
        data = planted_interactions(400, 400, 12)
        items = data.item_ids.values
        return data, Features(items, [item.split("-")[0] for item in items])
    folder, file = FILES[name]
    data, tags = (
        Interactions.read(root / folder / "pairs.csv.gz"),
        Features.read(root / folder / file),
    )
    ids = np.append(tags.ids.take(tags.id_rows), data.item_ids.values)  # so untagged ones count too
    return data, Features(ids, [*tags.tags.take(tags.tag_rows), *[None] * data.num_items])


@cache
def task_of(name: str, protocol: str, root: Path) -> Task:
    data, features = _read(name, root)
    if protocol == "known":
        return Task(*split(data, method="random", random_state=0), features)
    is_cold = np.random.default_rng(0).permutation(data.num_items) < data.num_items // 10
    train, test = data.select(~is_cold[data.item_rows]), data.select(is_cold[data.item_rows])
    return Task(train, test, features, test.item_ids.values)


def ours(task: Task, seed: int, device: Any, model: str, tagged: bool = True) -> tuple[float, str]:
    recommender = Recommender(model, device=device, random_state=seed)
    recommender.fit(
        task.train, item_features=task.features if tagged else None, show_progress=False
    )
    metrics = evaluate(recommender, task.test, k=K, items=task.among)
    return metrics[f"recall@{K}"], described(recommender)


def chance(task: Task, seed: int, device: Any) -> tuple[float, str]:
    return K / task.test.num_items, "the expectation for a random list"


def tf_idf(task: Task, seed: int, device: Any) -> tuple[float, str]:
    """Ties fall at random."""
    train, test, features, _ = task
    tags = csr_matrix(
        (np.ones(len(features), np.float32), (features.id_rows, features.tag_rows)),
        (len(features.ids), len(features.tags)),
    )
    tags = tags @ diags(1 + np.log((1 + tags.shape[0]) / (1 + tags.getnnz(0))))
    lengths = np.sqrt(np.asarray(tags.power(2).sum(1)).ravel())
    tags = csr_matrix(diags(1 / np.maximum(lengths, 1e-9)) @ tags)
    known, cold = (tags[features.ids.find(side.item_ids)] for side in (train, test))
    users = train.user_ids.find(test.user_ids)
    scores = (matrix_of(train)[users[users >= 0]] @ known @ cold.T).toarray()
    best = np.lexsort((np.random.default_rng(seed).random(scores.shape), -scores))[:, :K]
    relevant = matrix_of(test)[users >= 0].toarray()
    recall = float((np.take_along_axis(relevant, best, 1).sum(1) / relevant.sum(1)).mean())
    return recall, "cosine with the sum of the user's TF-IDF vectors"


MODELS: dict[str, Callable[..., tuple[float, str]]] = {
    "cold/chance": chance,
    "cold/tf-idf": tf_idf,
    "cold/default": partial(ours, model="neumf"),
    "cold/mf": partial(ours, model="mf"),
    "known/without-features": partial(ours, model="neumf", tagged=False),
    "known/default": partial(ours, model="neumf"),
    "known/mf": partial(ours, model="mf"),
}


def _recall_rows(name: str, root: Path, seeds: int, device: Any) -> list[Row]:
    corpus, protocol, model = name.split("/")
    if corpus in FILES and not (root / FILES[corpus][0]).is_dir():
        measure.note(f"skipped {name}: {FILES[corpus][0]} is not in {root}")
        return []
    trial = partial(MODELS[f"{protocol}/{model}"], task_of(corpus, protocol, root))
    values, notes = zip(*(trial(seed, device) for seed in range(seeds)), strict=True)
    return [over_seeds(name, f"recall@{K}", values, "; or ".join(dict.fromkeys(notes)))]


class StepCase(NamedTuple):
    sizes: DataSizes
    tags: int
    factors: int | None = None  # fixed where catalogs are compared, since the default follows them


STEP_CASES = {
    "step/dense-2k-items": StepCase(DataSizes(1000, 2000, 100_000), 20),
    "step/sparse-12k-items": StepCase(DataSizes(20_000, 12_000, 150_000), 1000),
    "step/sparse-12k-items-50k-tags": StepCase(DataSizes(20_000, 12_000, 150_000), 50_000),
    "step/100k-items": StepCase(DataSizes(100_000, 100_000, 2_000_000), 10_000, 64),
    "step/1m-items": StepCase(DataSizes(100_000, 1_000_000, 2_000_000), 10_000, 64),
    "step/4m-items": StepCase(DataSizes(100_000, 4_000_000, 2_000_000), 10_000, 64),
}
QUICK_STEP_CASES = {"step/2k-items": StepCase(DataSizes(2000, 2000, 20_000), 100, 64)}


def _random_tags(case: StepCase, width: int) -> TagRows:
    items = np.arange(case.sizes.items).repeat(TAGS_PER_ITEM)
    tags = zipf(case.tags, len(items), np.random.default_rng(1))
    weights = INITIAL_STD * torch.randn(
        case.tags, width, generator=torch.Generator().manual_seed(0)
    )
    return TagRows(Lists.of(items, tags, case.sizes.items), weights)


def _step_rows(name: str, case: StepCase, device: torch.device, quick: bool) -> list[Row]:
    """The mean step of a default fit's epoch on generated pairs, with tags and with none."""
    users, items, _ = case.sizes
    options = Options("mf", factors=case.factors, device=device, random_state=0)
    settings = resolve(options, case.sizes)
    examples = examples_of(zipf_lists(*case.sizes), items, settings)
    steps = -(-examples.count // settings.batch_size)
    runs = {}
    for kind, tags in (
        ("without", NO_TAGS),
        ("with", (None, _random_tags(case, settings.factors))),
    ):
        trainer = Trainer(new_module(settings, users, items), examples, settings, tags)
        runs[kind] = measure.repeating(partial(lambda each: max(each.epoch(0)), trainer))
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


def run(arguments: Namespace) -> list[Row]:
    quick, device, seeds = arguments.quick, device_of(arguments.device), seeds_of(arguments)
    corpora, steps = (["generated"], QUICK_STEP_CASES) if quick else (list(FILES), STEP_CASES)
    recalls = [f"{corpus}/{model}" for corpus in corpora for model in MODELS]
    rows = []
    for name in measure.chosen([*recalls, *steps], arguments.only):
        if name in steps:
            rows += _step_rows(name, steps[name], device, quick)
        else:
            rows += _recall_rows(name, arguments.data_dir, seeds, device)
    return rows
