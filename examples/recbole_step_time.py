"""The step time of RecBole's Trainer with its own NeuMF and with the fused one, taking turns."""

import argparse
import sys
import time
from collections.abc import Iterable
from contextlib import chdir
from itertools import islice
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from with_recbole import FusedNeuMF, NeuMF, Trainer, prepare

from ncf_fast import Interactions, optim
from ncf_fast.data import planted_interactions

SIZES = ("mf_embedding_size", "mlp_embedding_size", "mlp_hidden_size", "dropout_prob")
# RecBole's default NeuMF, and that of He et al.
SHAPES = {"recbole": (64, 64, [128, 64], 0.1), "paper": (8, 32, [32, 16, 8], 0.0)}
CONTENDERS = {
    "RecBole's NeuMF, Adam": (NeuMF, False),
    "fused, Adam": (FusedNeuMF, False),
    "fused, sparse, LazyAdam": (FusedNeuMF, True),
}


def milliseconds(trainer: Trainer, batches: Iterable[Any], steps: int) -> float:
    """Of one step. The Trainer reads every loss back, so a GPU cannot run ahead."""
    start = time.perf_counter()
    trainer._train_epoch(islice(batches, steps), 0)
    return (time.perf_counter() - start) / steps * 1e3


def compare(data: Interactions, shape: str, batch_size: int, steps: int, rounds: int) -> None:
    settings = dict(zip(SIZES, SHAPES[shape], strict=True), train_batch_size=batch_size)
    trainers = {}
    for name, (model_class, sparse) in CONTENDERS.items():
        trainer, (loader, _, _) = prepare(
            model_class, data, sparse=sparse, learning_rate=1e-3, **settings
        )
        if sparse:
            trainer.optimizer = optim.LazyAdam(trainer.model.parameters(), trainer.learning_rate)
        trainers[name] = trainer
    ready = list(islice(loader, steps))
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in trainers}
    for _ in range(1 + rounds):  # the first round compiles and warms up
        for name, trainer in trainers.items():
            live = iter(loader)
            next(live)  # the first batch also shuffles the epoch
            count = min(steps, len(loader) - 1)
            times[name].append(
                (milliseconds(trainer, live, count), milliseconds(trainer, ready, count))
            )

    print(f"{data}; shape {shape}; {len(ready[0]):,} pairs a step; median of {rounds} rounds")
    print(f"torch {torch.__version__} on {trainer.device}, {torch.get_num_threads()} threads")
    print(f"{'ms a step':<26}{'with the loader':>16}{'batches ready':>16}")
    for name, measured in times.items():
        live_time, ready_time = map(median, zip(*measured[1:], strict=True))
        print(f"{name:<26}{live_time:>16.2f}{ready_time:>16.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="an interactions file; generated data without one")
    parser.add_argument("--shape", choices=SHAPES, default="recbole", help="of the model")
    parser.add_argument("--batch-size", type=int, default=2048, help="pairs, a fifth positive")
    parser.add_argument("--steps", type=int, default=100, help="in each turn")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if min(options.batch_size, options.steps, options.rounds) < 1:
        parser.error("--batch-size, --steps and --rounds must be at least 1")
    del sys.argv[1:]  # RecBole's Config would read them as its own
    data = Interactions.read(options.data) if options.data else planted_interactions(6040, 3706, 50)
    with TemporaryDirectory() as folder, chdir(folder):
        compare(data, options.shape, options.batch_size, options.steps, options.rounds)
