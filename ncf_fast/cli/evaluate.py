"""`ncf-fast evaluate`."""

import json
from argparse import Namespace

from ..data import Interactions
from ..fitted.evaluation import evaluate
from ..recommender import Recommender
from .files import read_data


def print_metrics(metrics: dict[str, float]) -> None:
    names = [name for name in metrics if not name.startswith("popularity_")]
    width = max(map(len, names))
    print(f"{'':{width}}   model  popularity")
    for name in names:
        print(f"{name:{width}}  {metrics[name]:.4f}  {metrics[f'popularity_{name}']:10.4f}")


def run(arguments: Namespace) -> None:
    recommender = Recommender.load(arguments.model, device=arguments.device)
    negatives = arguments.negatives
    if arguments.negatives_file:
        negatives = Interactions.read(arguments.negatives_file, format="negatives")
    metrics = evaluate(
        recommender,
        read_data(arguments.test, arguments),
        k=arguments.k or 10,
        negatives=negatives,
        exclude_seen=arguments.exclude_seen,
        items=arguments.items,
        baseline=True,
        random_state=arguments.random_state,
    )
    if arguments.json:
        print(json.dumps(metrics, indent=1))
    else:
        print_metrics(metrics)
