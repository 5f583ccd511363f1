"""Fit the paper's NeuMF and a default model on a simulated GPU, each beside the CPU's."""

import time
from argparse import ArgumentParser
from pathlib import Path

import numpy as np

from ncf_fast import Interactions, Recommender, evaluate, split
from ncf_fast.cli import run_command
from ncf_fast_benchmarks.cli import data_folder
from ncf_fast_benchmarks.offline.driver import SHARED_LIMITS
from ncf_fast_benchmarks.shapes import SHAPES, options_of

from . import simulated

LOSS_TOLERANCE = 0.01
RECALL_TOLERANCE = 0.01  # as a share of the CPU's
SAMPLED_USERS = 300


def fit_and_report(data: Interactions, backend: str, epochs: int) -> list[float]:
    model = Recommender(
        **options_of(SHAPES["paper"]),
        loss="bpr",
        negatives=1,
        precision="tf32",
        epochs=epochs,
        batch_size=4096,
        learning_rate=0.01,
        backend=backend,
        device="cpu",
        random_state=0,
    )
    start = time.perf_counter()
    model.fit(data, show_progress=False)
    losses = [epoch["loss"] for epoch in model.history_]
    print(f"{backend}: loss by epoch", *(f"{loss:.5f}" for loss in losses))
    for user in model.user_ids_[:3]:
        items, scores = model.recommend(user, k=5)
        listed = (f"{item} ({score:.3f})" for item, score in zip(items, scores, strict=True))
        print(f"  user {user}:", ", ".join(listed))
    print(f"  took {time.perf_counter() - start:.0f} s", flush=True)
    return losses


def paper_agrees(data: Interactions, target: str, epochs: int) -> bool:
    expected = fit_and_report(data, "reference", epochs)
    with simulated(target, check_races=False, first_use=True) as run:
        actual = fit_and_report(data, "triton", epochs)
    gaps = [abs(ours - theirs) for ours, theirs in zip(actual, expected, strict=True)]
    print(f"{len(run.launches)} launches on {target}; losses differ by {max(gaps):.1e}")
    return all(gap <= LOSS_TOLERANCE for gap in gaps)


def default_recall(train: Interactions, test: Interactions, backend: str, precision: str) -> float:
    start = time.perf_counter()
    model = Recommender(backend=backend, precision=precision, device="cpu", random_state=0)
    settings = model.fit(train, show_progress=True).settings_
    if not (settings["shared_negatives"] and settings["smoothing"]):
        raise ValueError("the default fit left out the shared negatives or the smoothing")
    recall = evaluate(model, test, k=20)["recall@20"]
    print(f"{backend}: recall@20 {recall:.4f}, in {time.perf_counter() - start:.0f} s", flush=True)
    return recall


def default_agrees(data: Interactions, target: str) -> bool:
    train, test = split(data, method="random", random_state=0)
    print(f"a default fit of {train.num_users} x {train.num_items}, with {len(train):,} pairs")
    expected = default_recall(train, test, "numba", "fp32")
    with simulated(target, check_races=False, first_use=True) as run:
        actual = default_recall(train, test, "triton", "tf32")
    print(f"{len(run.launches)} launches of", ", ".join(sorted(set(run.launches))))
    print(f"the recall on {target} is {actual / expected:.4f} of the CPU's")
    return abs(actual / expected - 1) <= RECALL_TOLERANCE


def sample_of_lastfm(path: Path) -> Interactions:
    data = Interactions.read(path, weight=False)
    is_chosen = np.random.default_rng(0).permutation(data.num_users) < SAMPLED_USERS
    return data.select(is_chosen[data.user_rows])


def main() -> int:
    parser = ArgumentParser(prog="python -m simulator", description=__doc__)
    about_data = "a folder with lastfm/ (default: $NCF_FAST_DATA), or a file for the paper's model"
    parser.add_argument("data", nargs="?", type=Path, default=data_folder(), help=about_data)
    parser.add_argument("--target", choices=SHARED_LIMITS, default="sm_90")
    parser.add_argument("--epochs", type=int, default=2, help="of the paper's model")
    arguments = parser.parse_args()
    own = Interactions.read(arguments.data) if arguments.data.is_file() else None
    lastfm = (arguments.data if own is None else data_folder()) / "lastfm" / "user_artists.dat"
    if own is not None and not lastfm.exists():
        print(f"skipped the default fit: there is no {lastfm}")
        return int(not paper_agrees(own, arguments.target, arguments.epochs))
    sample = sample_of_lastfm(lastfm)
    is_paper_right = paper_agrees(
        sample if own is None else own, arguments.target, arguments.epochs
    )
    return int(not (default_agrees(sample, arguments.target) and is_paper_right))


if __name__ == "__main__":
    raise SystemExit(run_command(main))
