"""`ncf-fast recommend`."""

import io
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..data import Interactions, load_movielens_titles, read_titles
from ..data.lists import seen_in
from ..data.write import check_output, write_csv, write_frames
from ..fitted.record import fitted_of
from ..fitted.requests import RequestOptions
from ..fitted.serving import RecommendationFrames
from ..recommender import Recommender
from .files import MOVIELENS, check_outputs


def _ids_in(path: str) -> list[str]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} must be UTF-8 text, with one id on each line") from None
    return [line.strip() for line in lines if line.strip()]


def _lists_in(path: str) -> dict[Any, np.ndarray]:
    # Every row counts, whatever else it says.
    pairs = Interactions.read(path, weight=False, timestamp=False, label=False)
    lists = seen_in(pairs)
    items = np.split(pairs.item_ids.take(lists.items), lists.offsets[1:-1])
    return dict(zip(pairs.user_ids.values.tolist(), items, strict=True))


def _limit(arguments: Namespace, name: str) -> Any:
    """The value of `items` or `exclude`, from the three flags that each has."""
    ids, file, by_user = (getattr(arguments, name + end) for end in ("", "_file", "_by_user"))
    if by_user is None:
        return ids if file is None else [*(ids or ()), *_ids_in(file)]
    if ids is not None or file is not None:
        raise ValueError(f"--{name}-by-user cannot be combined with --{name} or --{name}-file")
    return _lists_in(by_user)


def _frames(recommender: Recommender, arguments: Namespace) -> Iterable[pd.DataFrame]:
    k, exclude_seen = arguments.k, arguments.exclude_seen
    shared = {name: _limit(arguments, name) for name in ("items", "exclude")}
    shared["unknown"] = arguments.unknown
    if arguments.similar_items is None and arguments.from_history is None:
        users = arguments.user if arguments.users_file is None else _ids_in(arguments.users_file)
        options = RequestOptions(
            k, **shared, exclude_seen=exclude_seen, shortlist=arguments.shortlist
        )
        return RecommendationFrames(fitted_of(recommender), users, options)
    if arguments.items_by_user or arguments.exclude_by_user or arguments.shortlist is not None:
        raise ValueError("lists by user and --shortlist need --user, --users-file or --all")
    if arguments.similar_items is not None:
        items, scores = recommender.similar_items(arguments.similar_items, k, **shared)
    else:
        items, scores = recommender.recommend_from_history(
            arguments.from_history, k, exclude_seen=exclude_seen, **shared
        )
    return [pd.DataFrame({"item": items, "rank": np.arange(len(items)) + 1, "score": scores})]


def run(arguments: Namespace) -> None:
    inputs = [arguments.model, arguments.titles, arguments.users_file]
    inputs += [arguments.items_file, arguments.items_by_user]
    inputs += [arguments.exclude_file, arguments.exclude_by_user]
    check_outputs([arguments.output], inputs)
    if arguments.output is not None:
        check_output(arguments.output)
    recommender = Recommender.load(arguments.model, device=arguments.device)
    frames = _frames(recommender, arguments)
    name = arguments.titles
    if name is not None:
        if name.startswith(MOVIELENS):
            titles = load_movielens_titles(name.removeprefix(MOVIELENS))
        else:
            titles = read_titles(name, encoding=arguments.encoding, item_ids=recommender.item_ids_)
        frames = (
            frame.assign(title=pd.array(titles.of(frame["item"]), "string")) for frame in frames
        )
    if arguments.output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")  # as a file would be
        write_csv(frames, sys.stdout, arguments.escape_formulas)
    else:
        write_frames(frames, arguments.output, arguments.escape_formulas)
