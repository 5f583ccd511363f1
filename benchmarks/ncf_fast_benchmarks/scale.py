"""`ncf-bench scale`: how time and memory grow. Each measurement gets a fresh process."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch

from ncf_fast import Interactions, Recommender, evaluate
from ncf_fast.training.settings import device_of

from . import corpora, measure, steppers
from .rank import Ranking
from .shapes import SHAPES, TABLES, options_of
from .workload import Case, Workload, zipf

Figures = Iterator[tuple[str, float, str]]  # a case, its value and the unit


def step_time(arguments: Namespace) -> Figures:
    device, sizes = device_of(arguments.device), (10**5, 10**6 if arguments.quick else 10**7)
    works = {f"{n:,} items": Workload(Case("paper", 10**5, n, device), 8192) for n in sizes}
    runs = {name: steppers.ncf_fast(work).run for name, work in works.items()}
    for name, work in works.items():
        runs[name](work.batches)  # until every page that the batches touch exists
    small, large = (timings := measure.interleaved(runs, device, arguments.quick)).values()
    yield from ((name, 1e3 * timing.seconds, "ms") for name, timing in timings.items())
    yield "large over small", large.seconds / small.seconds, "ratio"


def training_memory(arguments: Namespace) -> Figures:
    """A whole `fit` that validates and keeps its best weights, with the process's peak memory."""
    size, rng = 2 * 10**5 if arguments.quick else 10**7, np.random.default_rng(0)
    everyone = np.arange(size, dtype=np.int32)
    data = Interactions(
        np.tile(everyone, 2), np.append(everyone, zipf(size, size, rng).astype(np.int32))
    )
    held = Interactions(everyone[:100], rng.integers(size, size=100))
    model = Recommender(**options_of(SHAPES["paper"]), device=arguments.device, random_state=0)
    model.set_params(optimizer="rowwise_adagrad", negatives=1, epochs=2)
    if on_gpu := device_of(arguments.device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    model.fit(data, validation=held, patience=1, show_progress=False)
    peak = torch.cuda.max_memory_allocated() if on_gpu else measure.resident_bytes()
    tables = 2 * model.module_.user_embedding.weight.nbytes
    held_bytes = data.user_rows.nbytes + data.item_rows.nbytes + 2 * data.user_ids.values.nbytes
    name = f"{size:,} x {size:,}"
    yield f"{name}, tables", tables / 1e9, "GB"
    yield f"{name}, data", held_bytes / 1e9, "GB"
    if peak is not None:
        yield f"{name}, peak", peak / 1e9, "GB"
        yield f"{name}, peak over tables and data", peak / (tables + held_bytes), "ratio"


def evaluation_memory(arguments: Namespace) -> Figures:
    name = "gowalla"
    if not arguments.quick and (corpus := corpora.load(name, arguments.data_dir)):
        train, test = corpus.train, corpus.test
    else:
        users, items = (3000, 4000) if arguments.quick else (29_858, 40_981)
        rng, name = np.random.default_rng(0), f"generated, {users:,} x {items:,}"
        train, test = (
            Interactions(zipf(users, n * users, rng), zipf(items, n * users, rng)) for n in (27, 7)
        )
    model = Recommender(epochs=1, device=arguments.device, random_state=0).fit(
        train, show_progress=False
    )
    seconds = measure.seconds(lambda: evaluate(model, test, k=20), device_of(arguments.device))
    if peak := measure.resident_bytes():
        yield f"{name}, peak", peak / 1e9, "GB"
    yield f"{name}, time", seconds, "s"


def _timed_read(path: Path) -> tuple[float, int | None]:
    start = time.perf_counter()
    Interactions.read(path)
    return time.perf_counter() - start, measure.resident_bytes()


def _log(count: int, kind: str, rng: np.random.Generator) -> pa.Table:
    ids = {"user": rng.integers(count // 10, size=count), "item": zipf(count // 100, count, rng)}
    if kind == "text":
        ids = {
            name: pc.binary_join_element_wise(name, pa.array(ids[name]).cast(pa.string()), "-")
            for name in ids
        }
    return pa.table(
        ids | {"rating": rng.integers(1, 6, count), "timestamp": 10**9 + np.arange(count)}
    )


def _read_back(log: pa.Table, format: str, parts: int) -> tuple[float, int | None]:
    write = pyarrow.csv.write_csv if format == "CSV" else pyarrow.parquet.write_table
    size = len(log) // parts
    with tempfile.TemporaryDirectory() as folder:
        for part in range(parts):
            write(log.slice(part * size, size), path := Path(folder, f"{part:03}.{format.lower()}"))
        return _in_fresh_process(_timed_read, path if parts == 1 else path.parent)


def reading(arguments: Namespace) -> Figures:
    most, rng = 400_000 if arguments.quick else 10**7, np.random.default_rng(0)
    one, many = [("CSV", 1)], [("CSV", 1), ("CSV", 100), ("Parquet", 1), ("Parquet", 100)]
    cases = [(most // 4, "integer", one), (most // 2, "integer", one)]
    cases += [(most, "integer", many), (most, "text", one)]
    for count, kind, layouts in [(most, "integer", many[:2])] if arguments.quick else cases:
        log = _log(count, kind, rng)
        for format, parts in layouts:
            seconds, peak = _read_back(log, format, parts)
            name = f"{count:,} {format} rows, {kind} ids" + f", {parts} files" * (parts > 1)
            yield f"{name}, time", seconds, "s"
            if peak is not None:
                yield f"{name}, peak", peak / 1e9, "GB"


def threads(arguments: Namespace) -> Figures:
    """Of top-k. For the step, `train` has `ncf_fast_one_thread`."""
    most, cpu = torch.get_num_threads(), torch.device("cpu")
    ranking = Ranking(Case("paper", *TABLES["ml-1m"], cpu), 10, arguments.quick)
    task = measure.repeating(lambda: ranking.ncf_fast(len(ranking.users)))
    task(1)
    runs = {"one": measure.on_one_thread(task), "many": task}
    one, many = measure.interleaved(runs, cpu, arguments.quick).values()
    yield f"top-k, paper, {most} over 1", one.seconds / many.seconds, "speedup"


MEASUREMENTS = {
    each.__name__: each
    for each in (step_time, training_memory, evaluation_memory, reading, threads)
}


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with measure.fresh_process() as pool:
        return pool.submit(function, *arguments).result()


def _rows(name: str, arguments: Namespace) -> list[dict[str, Any]]:
    return [
        {"measurement": name, "case": case, "value": value, "unit": unit}
        | {"better": "higher" if unit == "speedup" else "lower"}
        for case, value, unit in MEASUREMENTS[name](arguments)
    ]


def run(arguments: Namespace) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name in measure.chosen(MEASUREMENTS, arguments.only):
        measure.note(name)
        # A quick run's peaks are mostly the libraries', so it saves the time of fresh processes.
        take = partial(_rows, name, arguments)
        rows += take() if arguments.quick else _in_fresh_process(take)
    return rows
