"""`ncf-bench serve`: single requests against implicit, the memory of workers, and shortlists."""

import multiprocessing
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ncf_fast import Interactions, Recommender, nn
from ncf_fast.common.limits import checked_count
from ncf_fast.fitted.record import fitted_of
from ncf_fast.training.tower import zero_tower_output

from . import corpora, measure

Row = dict[str, Any]
Answer = Callable[[int], Any]  # for a user's or an item's number: the items, and their scores

FACTORS, K, SEEN_PER_USER, DENIED, SHORTLIST = 64, 10, 100, 1000, 500
QUICK, FULL = (3, 0.02), (20, 0.25)  # rounds, and the seconds that each case gets in one
BLAS_SPIN_SECONDS = 0.1  # for which its idle threads would keep a core from the next case
PARTS = ("latency", "workers", "shortlist")
TOWERS: dict[str, dict[str, Any]] = {
    "neumf, slow head": {"hidden": (32, 16)},
    "neumf, head at the rows' rate": {"learning_rate": 0.003, "head_learning_rate": 0.003},
}
WORKERS, REQUESTS = 4, 100


class RequestCase(NamedTuple):
    model: str
    request: str
    implementation: str


def saved_model(kind: str, items: int, folder: Path) -> Path:
    """Random weights, and ids that are the rows. A "default" model's tower is unused."""
    torch.manual_seed(0)
    rows = np.random.default_rng(0).permutation(items)
    data = Interactions(np.arange(items) // SEEN_PER_USER, rows, ordered=kind == "terms")
    if kind == "terms":
        model = Recommender(factors=FACTORS, epochs=0, initialization="random", device="cpu")
        model.set_params(recency=1, item_to_item=4, trend=1).fit(data).save(folder / kind)
        return folder / kind
    name = "mf" if kind == "mf" else "neumf"
    module = nn.NCF(data.num_users, items, name, factors=FACTORS, device="cpu")
    for table in (module.user_embedding, module.item_embedding):
        table.weight.detach().mul_(25)  # scores as far apart as a trained model's
    if kind == "default":
        zero_tower_output(module)
    Recommender.from_module(module, data).save(folder / kind)
    return folder / kind


def _ours(model: Recommender, denied: np.ndarray) -> dict[str, Answer]:
    return {
        "recommend": partial(model.recommend, k=K),
        "deny list": partial(model.recommend, k=K, exclude=denied),
        "similar_items": partial(model.similar_items, k=K),
    }


def _implicit(model: Recommender, denied: np.ndarray, users: int) -> dict[str, Answer]:
    from implicit.cpu.bpr import BayesianPersonalizedRanking
    from scipy.sparse import csr_matrix

    rival = BayesianPersonalizedRanking(FACTORS, num_threads=torch.get_num_threads())
    rival.user_factors, rival.item_factors = model.user_vectors(), model.item_vectors()
    seen = fitted_of(model).seen
    shape = len(rival.user_factors), len(rival.item_factors)
    matrix = csr_matrix((np.ones(len(seen.items), np.float32), seen.items, seen.offsets), shape)
    liked = [matrix[user] for user in range(users)]  # cut out beforehand, which is not timed
    return {
        "recommend": lambda user: rival.recommend(user, liked[user], K),
        "deny list": lambda user: rival.recommend(user, liked[user], K, filter_items=denied),
        "similar_items": lambda item: [part[1:] for part in rival.similar_items(item, K + 1)],
    }


def _as_a_batch(model: Recommender, user: int) -> tuple[np.ndarray, np.ndarray]:
    """The path of many users, which lays the items out for each call."""
    fitted, rows = fitted_of(model), np.array([user])
    scores, items = fitted.scorer().top_k(rows, K, fitted.seen.of_users(rows))
    return items[0], scores[0]


def _cases(paths: dict[str, Path], items: int, users: int) -> dict[RequestCase, Answer]:
    denied = np.random.default_rng(1).choice(items, min(DENIED, items // 2), replace=False)
    cases: dict[RequestCase, Answer] = {}
    for kind in ("mf", "default"):
        model, unscreened = (Recommender.load(paths[kind], device="cpu") for _ in range(2))
        unscreened.module_.eval()  # a model whose module has been handed out keeps no screen
        ways = {"ncf_fast": _ours(model, denied), "ncf_fast, no screen": _ours(unscreened, denied)}
        rival = _implicit(model, denied, users)
        ways |= {"implicit": rival, "implicit, 1 BLAS thread": rival}
        for request in ways["ncf_fast"]:
            cases |= {RequestCase(kind, request, name): way[request] for name, way in ways.items()}
    tower = Recommender.load(paths["tower"], device="cpu")
    shortlisted = partial(tower.recommend, k=K, shortlist=SHORTLIST)
    terms = Recommender.load(paths["terms"], device="cpu")
    history = list(range(SEEN_PER_USER))
    return cases | {
        RequestCase("terms", "recommend", "ncf_fast"): partial(terms.recommend, k=K),
        RequestCase("terms", "history", "ncf_fast"): lambda _: terms.recommend_from_history(
            history
        ),
        RequestCase("tower", "recommend", "ncf_fast"): partial(tower.recommend, k=K),
        RequestCase("tower", "recommend", "as a batch of one"): partial(_as_a_batch, tower),
        RequestCase("tower", f"shortlist={SHORTLIST}", "ncf_fast"): shortlisted,
    }


def _samples(
    cases: dict[RequestCase, Answer], users: int, quick: bool
) -> dict[RequestCase, list[float]]:
    """The milliseconds of single requests. The cases take turns, so that drift treats all alike."""
    from threadpoolctl import threadpool_limits

    rounds, seconds = QUICK if quick else FULL
    samples: dict[RequestCase, list[float]] = {case: [] for case in cases}
    for _ in range(rounds):
        for case, answer in cases.items():
            blas_threads = 1 if "1 BLAS thread" in case.implementation else torch.get_num_threads()
            with threadpool_limits(blas_threads, "blas"):
                answer(0)
                end = time.perf_counter() + seconds
                while (start := time.perf_counter()) < end:
                    answer(len(samples[case]) % users)
                    samples[case].append(1e3 * (time.perf_counter() - start))
            time.sleep(0 if quick else BLAS_SPIN_SECONDS)
    return samples


def _baselines(case: RequestCase, cases: dict[RequestCase, Any]) -> list[RequestCase]:
    if case.request.startswith("shortlist"):
        return [RequestCase("mf", "recommend", "ncf_fast")]
    if case.request == "history":
        return [case._replace(request="recommend")]
    model = "default" if case.model == "terms" else case.model
    alike = (other for other in cases if other[:2] == (model, case.request))
    return [other for other in alike if not measure.is_ours(other.implementation)]


def latency(paths: dict[str, Path], items: int, quick: bool) -> list[Row]:
    users = min(1000, items // SEEN_PER_USER)
    cases = _cases(paths, items, users)
    for case, answer in cases.items():
        expected = cases[case._replace(implementation="ncf_fast")](1)[1]
        np.testing.assert_allclose(answer(1)[1], expected, 1e-4, err_msg=f"{case} is wrong")
    samples = _samples(cases, users, quick)
    figures = {case: np.percentile(times, [50, 99]) for case, times in samples.items()}
    rows = []
    for case, (p50, p99) in figures.items():
        row = case._asdict() | {"items": items, "requests": len(samples[case])}
        row |= {"p50_ms": p50, "p99_ms": p99, "value": p50, "better": "lower"}
        if measure.is_ours(case.implementation) and (others := _baselines(case, cases)):
            best_p50, best_p99 = np.min([figures[other] for other in others], 0)
            row |= {"p50_ratio": p50 / best_p50, "p99_ratio": p99 / best_p99}
        rows.append(row)
    return rows


def _anonymous_bytes(processes: list[Any]) -> int:
    """Their PSS, in which a shared page counts once in all, less what files back.

    The share of the libraries' pages would change with whatever else the machine runs.
    """
    texts = (Path(f"/proc/{process}/smaps_rollup").read_text() for process in processes)
    return sum(1024 * int(text.partition("\nPss_Anon:")[2].split()[0]) for text in texts)


def _serve(model: Recommender) -> None:
    for number in range(REQUESTS):
        model.recommend(model.user_ids_[number % len(model.user_ids_)], exclude=[number])
        model.similar_items(number)


def copies_held(path: Path, each_loads: bool) -> float:
    """All that a parent and its workers gain. Workers that each load map the file, once in all."""
    tiny = Interactions(range(REQUESTS), range(REQUESTS))
    _serve(Recommender("mf", epochs=0, device="cpu").fit(tiny))  # loads the kernels
    before = _anonymous_bytes([os.getpid()])
    preloaded = None if each_loads else Recommender.load(path, device="cpu")
    context = multiprocessing.get_context("fork")
    meeting = context.Barrier(WORKERS + 1, timeout=600)

    def work() -> None:
        model = preloaded or Recommender.load(path, device="cpu", mmap=True)
        _serve(model)
        meeting.wait()
        meeting.wait()

    workers = [context.Process(target=work) for _ in range(WORKERS)]
    for worker in workers:
        worker.start()
    meeting.wait()
    after = _anonymous_bytes([os.getpid(), *(worker.pid for worker in workers)])
    meeting.wait()
    for worker in workers:
        worker.join()
    return each_loads + (after - before) / path.stat().st_size


def workers_memory(path: Path, items: int) -> list[Row]:
    """How many copies of a model some forked workers hold between them. Linux only."""
    if not Path("/proc/self/smaps_rollup").exists():
        return []
    found = []
    for each_loads, how in ((False, "forked after load"), (True, "that each load")):
        with measure.fresh_process() as process:
            copies = process.submit(copies_held, path, each_loads).result()
        model = f"default, {path.stat().st_size / 1e6:.0f} MB"
        row = {"model": model, "request": f"{WORKERS} workers {how}", "implementation": "ncf_fast"}
        found.append(row | {"items": items, "copies": copies, "value": copies, "better": "lower"})
    return found


def shortlists(data_dir: Path, quick: bool) -> list[Row]:
    """The share of the exact top K that a shortlist keeps, on towers that were really trained."""
    name = "generated" if quick or not (data_dir / "gowalla").is_dir() else "gowalla"
    corpus = corpora.load(name, data_dir)
    assert corpus is not None
    rows = []
    for label, options in TOWERS.items():
        measure.note(f"training a {label} on {name}")
        model = Recommender(**options, factors=FACTORS, epochs=1 if quick else 5, random_state=0)
        model.set_params(device="cpu").fit(corpus.train, show_progress=False)
        users = model.user_ids_[:: max(1, len(model.user_ids_) // 1000)]
        exact = [model.recommend(user, K)[0] for user in users]
        for length in (100, SHORTLIST):
            found = [model.recommend(user, K, shortlist=length)[0] for user in users]
            kept = float(np.mean(list(map(np.isin, exact, found))))
            case = RequestCase(f"{label}, on {name}", f"shortlist={length}", "ncf_fast")
            rows.append(case._asdict() | {"items": corpus.train.num_items, "kept": kept})
    return [row | {"value": row["kept"]} for row in rows]


def run(arguments: Namespace) -> list[Row]:
    quick, parts = arguments.quick, arguments.only or PARTS
    items = arguments.items or (20_000 if quick else 1_000_000)
    checked_count("items", items, 1 << 30, 2 * SHORTLIST)
    if "latency" in parts and not find_spec("implicit"):
        raise ValueError("latency is measured against implicit: pip install implicit")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        if "latency" in parts:
            kinds = ("mf", "default", "terms", "tower")
            paths = {kind: saved_model(kind, items, Path(folder)) for kind in kinds}
            rows += latency(paths, items, quick)
        if "workers" in parts:
            rows += workers_memory(saved_model("default", items, Path(folder)), items)
    if "shortlist" in parts:
        rows += shortlists(arguments.data_dir, quick)
    return rows
