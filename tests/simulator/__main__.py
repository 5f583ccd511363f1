"""Fit the paper's NeuMF with BPR on a simulated GPU, beside plain PyTorch, and recommend."""

import time
from argparse import ArgumentParser

from ncf_fast import Interactions, Recommender
from ncf_fast.cli import run_command
from ncf_fast_benchmarks.offline_driver import SHARED_LIMITS
from ncf_fast_benchmarks.shapes import SHAPES, options_of

from . import simulated

LOSS_TOLERANCE = 0.01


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


def main() -> int:
    parser = ArgumentParser(prog="python -m simulator", description=__doc__)
    parser.add_argument("data", help="a file of interactions")
    parser.add_argument("--target", choices=SHARED_LIMITS, default="sm_90")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    data = Interactions.read(arguments.data)
    expected = fit_and_report(data, "reference", arguments.epochs)
    with simulated(arguments.target, check_races=False, first_use=True) as run:
        actual = fit_and_report(data, "triton", arguments.epochs)
    gaps = [abs(ours - theirs) for ours, theirs in zip(actual, expected, strict=True)]
    print(f"{len(run.launches)} launches on {arguments.target}; losses differ by {max(gaps):.1e}")
    return int(not all(gap <= LOSS_TOLERANCE for gap in gaps))


if __name__ == "__main__":
    raise SystemExit(run_command(main))
