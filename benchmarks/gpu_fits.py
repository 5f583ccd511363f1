"""The stages of `make gpu-check` that no suite of `ncf-bench` covers. Each yields its figures."""

import json
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from ncf_fast import Interactions, Recommender, evaluate
from ncf_fast.training.progress import Display
from ncf_fast.training.settings import device_of
from ncf_fast_benchmarks import corpora, measure, steppers
from ncf_fast_benchmarks.rank import Ranking
from ncf_fast_benchmarks.shapes import SHAPES, options_of
from ncf_fast_benchmarks.workload import Case, Workload, zipf

Figures = Iterator[tuple[str, float]]
DEVICE = device_of(None)
ON_GPU = DEVICE.type == "cuda"
ROWS, PAIRS, BATCH_SIZE = (10**6, 2 * 10**7, 65_536) if ON_GPU else (2000, 20_000, 256)
MODELS = {"default": {}, "paper": options_of(SHAPES["paper"]) | {"loss": "bce", "epochs": 8}}
LEAST_RECALL_SHARE = 0.9  # of the CPU's. On Last.fm, the seed alone moves `paper`'s by 3%
REPEATS = 20


def recall_of(corpus: corpora.Corpus, **options: Any) -> float:
    model = Recommender(**options, random_state=0).fit(corpus.train, show_progress=False)
    return evaluate(model, corpus.test, k=20)["recall@20"]


def recall(arguments: Namespace) -> Figures:
    """The CPU fits at the same time, in a process of its own."""
    name, corpus = arguments.corpus, corpora.load(arguments.corpus, arguments.data_dir)
    assert corpus is not None
    fit = partial(recall_of, corpus, **MODELS[arguments.model])
    with measure.fresh_process() as process:
        # Numba would compile for longer than plain PyTorch takes over a small set.
        on_cpu = process.submit(
            fit, device="cpu", backend="auto" if name == "gowalla" else "reference"
        )
        yield f"{name}, recall@20", (ours := fit())
        yield f"{name}, the CPU's recall@20", on_cpu.result()
    yield f"{name}, recall over the CPU's", ours / on_cpu.result()
    if not ours >= LEAST_RECALL_SHARE * on_cpu.result():
        raise SystemExit("the recall is far below the CPU's")


def kernel_seconds(work: Callable[[], Any]) -> dict[str, float]:
    """By name, the longest first. Copies are left out. A rehearsal lists torch's CPU operators."""
    kind = DEVICE.type.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as run:
        measure.seconds(work, DEVICE)
    found = {
        event.key: 1e-6 * (event.self_device_time_total if ON_GPU else event.self_cpu_time_total)
        for event in run.key_averages()
        if event.device_type.name == kind and not event.key.startswith("Memcpy")
    }
    if not found:
        raise SystemExit("the profiler saw no kernel")
    return dict(sorted(found.items(), key=lambda entry: -entry[1]))


def kernels(arguments: Namespace) -> Figures:
    for shape in ("default", "paper", "mlperf"):
        case = Case(shape, ROWS, ROWS, DEVICE, "bf16" if ON_GPU and shape == "mlperf" else "tf32")
        runs = {"step": steppers.ncf_fast(Workload(case, BATCH_SIZE)).run}
        if shape != "mlperf":
            ranking = Ranking(case, k=10, quick=True)
            runs["top-k"] = measure.repeating(partial(ranking.ncf_fast, 128))
        for name, run in runs.items():
            run(measure.WARM_UP_CALLS)
            for kernel, seconds in kernel_seconds(partial(run, REPEATS)).items():
                yield f"{shape}, {name}, microseconds in {kernel}", 1e6 * seconds / REPEATS


def generated_pairs() -> Interactions:
    rng = np.random.default_rng(0)
    users, items = (zipf(ROWS, PAIRS * 5 // 4, rng) for _ in range(2))
    drawn = Interactions(users, items)  # which holds a repeated pair once
    return drawn.select(rng.permutation(len(drawn)) < PAIRS)


def default_fit(arguments: Namespace) -> Figures:
    """The first fit compiles, the second is timed, and the third is profiled."""
    data, starts = generated_pairs(), []
    fit = partial(Recommender(random_state=0).fit, data, show_progress=False)

    def start(stage: str) -> None:
        starts.append((stage, measure.settled_clock(DEVICE)))

    yield "pairs", len(data)
    yield "seconds of the first fit", measure.seconds(fit, DEVICE)
    start("preparing")
    with patch.object(Display, "stage", staticmethod(start)):
        fit()
    start("done")
    seconds: dict[str, float] = defaultdict(float)
    for (stage, began), (_, ended) in pairwise(starts):
        seconds[f"seconds in {stage}"] += ended - began
    yield from seconds.items()
    yield "seconds", sum(seconds.values())
    yield "share in kernels", sum(kernel_seconds(fit).values()) / sum(seconds.values())


def serving(arguments: Namespace) -> Figures:
    model = Recommender(epochs=1, random_state=0).fit(generated_pairs(), show_progress=False)
    for request, ids in (
        (model.recommend, model.user_ids_),
        (model.similar_items, model.item_ids_),
    ):
        seconds = [measure.seconds(partial(request, one), DEVICE) for one in ids[:1001]][1:]
        for percent in (50, 99):
            yield f"{request.__name__}, p{percent}, ms", 1e3 * np.percentile(seconds, percent)
    users = model.user_ids_[:20_000]
    many = partial(model.recommend_many, users)
    many()  # compiles
    yield "recommend_many, users a second", len(users) / measure.seconds(many, DEVICE)


def main() -> None:
    stages = {stage.__name__: stage for stage in (recall, kernels, default_fit, serving)}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--corpus", choices=corpora.CORPORA, default="generated")
    parser.add_argument("--model", choices=MODELS, default="default")
    parser.add_argument("--data-dir", type=Path, default=Path())
    parser.add_argument("--json", type=Path, required=True)
    arguments, figures = parser.parse_args(), {}
    for name, value in stages[arguments.stage](arguments):
        print(f"{name[:100]}: {value:,.4f}", flush=True)
        figures[name] = value
        arguments.json.write_text(json.dumps({"figures": figures}))  # kept if a later one fails


if __name__ == "__main__":
    main()
