"""How many copies of a model some forked workers hold between them. Linux only."""

import multiprocessing
import os
from pathlib import Path
from typing import Any

from ncf_fast import Interactions, Recommender

from . import measure

WORKERS, REQUESTS = 4, 100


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
    """The whole file once, and all that a parent and its workers gain beside it."""
    tiny = Interactions(range(REQUESTS), range(REQUESTS))
    _serve(Recommender("mf", epochs=0, device="cpu").fit(tiny))  # loads the kernels
    before = _anonymous_bytes([os.getpid()])
    preloaded = None if each_loads else Recommender.load(path, device="cpu")
    context = multiprocessing.get_context("fork")
    meeting = context.Barrier(WORKERS + 1, timeout=600)

    def work() -> None:
        model = preloaded or Recommender.load(path, device="cpu")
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
    return 1 + (after - before) / path.stat().st_size


def rows(path: Path, items: int) -> list[dict[str, Any]]:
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
