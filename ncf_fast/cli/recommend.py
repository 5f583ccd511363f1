"""`ncf-fast recommend`."""

import sys
from argparse import Namespace
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ..data import load_movielens_titles, read_titles
from ..fitted import export, serving
from ..fitted.record import fitted_of
from ..recommender import Recommender
from .files import MOVIELENS, check_outputs


def _frames(recommender: Recommender, arguments: Namespace) -> Iterable[pd.DataFrame]:
    k, allowed, denied = arguments.k, arguments.items, arguments.exclude
    if arguments.similar_items is not None:
        items, scores = recommender.similar_items(
            arguments.similar_items, k, items=allowed, exclude=denied
        )
    elif arguments.from_history:
        items, scores = recommender.recommend_from_history(
            arguments.from_history,
            k,
            exclude_seen=arguments.exclude_seen,
            items=allowed,
            exclude=denied,
        )
    else:
        fitted = fitted_of(recommender)
        return serving.many_lists(
            fitted, arguments.user, k, arguments.exclude_seen, allowed, denied
        )
    return [pd.DataFrame({"item": items, "rank": np.arange(len(items)) + 1, "score": scores})]


def run(arguments: Namespace) -> None:
    check_outputs([arguments.output], [arguments.model, arguments.titles])
    frames = _frames(Recommender.load(arguments.model, device=arguments.device), arguments)
    name = arguments.titles
    if name is not None:
        if name.startswith(MOVIELENS):
            titles = load_movielens_titles(name.removeprefix(MOVIELENS))
        else:
            titles = read_titles(name, encoding=arguments.encoding)
        frames = (
            frame.assign(title=pd.array(titles.of(frame["item"]), "string")) for frame in frames
        )
    if arguments.output is None:
        export.write_csv(frames, sys.stdout, arguments.escape_formulas)
    else:
        export.write_frames(frames, arguments.output, arguments.escape_formulas)
