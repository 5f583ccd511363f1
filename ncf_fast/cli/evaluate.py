"""`ncf-fast evaluate`."""

import json
import secrets
import sys
from argparse import Namespace

import pandas as pd

from ..data import Interactions
from ..distributed.job import Job
from ..distributed.serving import load_model
from ..fitted.evaluation import compare, evaluate
from .files import read_data

STANDARD_ERRORS_OF_A_FALL = 2


def print_metrics(metrics: dict[str, float]) -> None:
    names = [name for name in metrics if "popularity_" not in name]
    columns = {"": "model", "popularity_": "popularity", "recent_popularity_": "recent popularity"}
    columns = {prefix: title for prefix, title in columns.items() if prefix + names[0] in metrics}
    width = max(map(len, names))
    print(" " * width, *(f"{title:>6}" for title in columns.values()), sep="  ")
    for name in names:
        values = (f"{metrics[prefix + name]:{len(title)}.4f}" for prefix, title in columns.items())
        print(f"{name:{width}}", *values, sep="  ")


def _gate(changes: pd.DataFrame, as_json: bool) -> int:
    """Print the comparison, and return 1 if NDCG has fallen at any k."""
    if as_json:
        print(json.dumps(changes.to_dict("index"), indent=1))
    else:
        print(changes.to_string(float_format="{:.4f}".format, index_names=False))
    ndcg = changes.filter(like="ndcg", axis=0)
    fallen = ndcg.index[ndcg.difference < -STANDARD_ERRORS_OF_A_FALL * ndcg.standard_error]
    for name in fallen:
        print(f"{name} fell by over {STANDARD_ERRORS_OF_A_FALL} standard errors", file=sys.stderr)
    return int(len(fallen) > 0)


def run(arguments: Namespace, job: Job | None = None) -> int:
    negatives, seed = arguments.negatives, arguments.random_state
    prints = job is None or job.is_leader
    if arguments.against is not None and (negatives is not None or arguments.negatives_file):
        raise ValueError("--against ranks the whole catalog or --items, so it takes no negatives")
    recommender = load_model(arguments.model, arguments.device, job)
    test = read_data(arguments.test, arguments)
    options = {name: getattr(arguments, name) for name in ("exclude_seen", "items", "unknown")}
    options["k"] = arguments.k or 10
    if arguments.against is not None:
        old = load_model(arguments.against, arguments.device, job)
        changes = compare(recommender, old, test, **options)
        return _gate(changes, arguments.json) if prints else 0
    if arguments.negatives_file:
        negatives = Interactions.read(arguments.negatives_file, format="negatives")
    if job is not None and seed is None:  # the ranks must draw the same negatives
        seed = job.once(lambda: secrets.randbits(31))
    options |= {"negatives": negatives, "random_state": seed}
    metrics = evaluate(recommender, test, baseline=True, **options)
    if prints and arguments.json:
        print(json.dumps(metrics, indent=1))
    elif prints:
        print_metrics(metrics)
    return 0
