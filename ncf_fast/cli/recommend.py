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
from ..distributed.job import Job
from ..distributed.serving import load_model
from ..fitted.record import Fitted, fitted_of
from ..fitted.requests import RequestOptions
from ..fitted.serving import Ranker, RecommendationFrames
from ..training.fold_in import fold_in
from ..training.timeline import times_of
from .files import MOVIELENS, check_outputs

NEED_A_WHOLE_MODEL = ("from_history", "from_histories", "similar_items", "recent", "shortlist")


def ids_in(path: str) -> list[str]:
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


def _histories_in(path: str) -> dict[Any, list[Any]]:
    """By the table's times, or else in the order of its rows."""
    pairs = Interactions.read(path, ordered=True, weight=False)
    frame = pairs.to_frame().iloc[np.lexsort((times_of(pairs) or ())[::-1])]
    return frame.groupby("user")["item"].agg(list).to_dict()


def _limit(arguments: Namespace, name: str) -> Any:
    """The value of `items` or `exclude`, from the three flags that each has."""
    ids, file, by_user = (getattr(arguments, name + end) for end in ("", "_file", "_by_user"))
    if by_user is None:
        return ids if file is None else [*(ids or ()), *ids_in(file)]
    if ids is not None or file is not None:
        raise ValueError(f"--{name}-by-user cannot be combined with --{name} or --{name}-file")
    return _lists_in(by_user)


def _frames(fitted: Fitted, arguments: Namespace) -> Iterable[pd.DataFrame]:
    k, exclude_seen = arguments.k, arguments.exclude_seen
    shared = {name: _limit(arguments, name) for name in ("items", "exclude")}
    shared |= {"unknown": arguments.unknown, "max_per_group": arguments.max_per_group}
    if arguments.groups is not None:
        ids = fitted.item_ids.values
        column = arguments.groups_column
        table = read_titles(
            arguments.groups, title=column, encoding=arguments.encoding, item_ids=ids
        )
        shared["groups"] = pd.Series(table.of(ids), ids).replace("", None)
    options = RequestOptions(k, **shared, exclude_seen=exclude_seen, shortlist=arguments.shortlist)
    if arguments.recent is not None and len(arguments.user or ()) != 1:
        raise ValueError("--recent needs --user with one id")
    if arguments.from_histories is not None:
        histories = _histories_in(arguments.from_histories)
        return RecommendationFrames.of_visitors(fitted, histories, options, fold_in)
    if arguments.similar_items is arguments.from_history is arguments.recent is None:
        users = arguments.user if arguments.users_file is None else ids_in(arguments.users_file)
        return RecommendationFrames.of_users(fitted, users, options)
    has_lists = arguments.items_by_user or arguments.exclude_by_user
    if has_lists or (arguments.shortlist is not None and arguments.recent is None):
        raise ValueError("lists by user and --shortlist need --user, --users-file or --all")
    ranker, columns = Ranker(fitted, options), {}
    if arguments.similar_items is not None:
        items, scores = ranker.similar_items(arguments.similar_items)
    elif arguments.from_history is not None:
        items, scores = ranker.recommend_from_history(arguments.from_history, fold_in)
    else:
        items, scores = ranker.recommend(arguments.user[0], arguments.recent, fold_in)
        columns["user"] = arguments.user[0]
    columns |= {"item": items, "rank": np.arange(len(items)) + 1, "score": scores}
    return [pd.DataFrame(columns)]


def run(arguments: Namespace, job: Job | None = None) -> None:
    inputs = [arguments.model, arguments.titles, arguments.users_file, arguments.from_histories]
    inputs += [arguments.groups, arguments.items_file, arguments.items_by_user]
    inputs += [arguments.exclude_file, arguments.exclude_by_user]
    check_outputs([arguments.output], inputs)
    if arguments.output is not None:
        check_output(arguments.output)
    for name in NEED_A_WHOLE_MODEL:
        if getattr(arguments, name) is not None and Path(arguments.model).is_dir():
            raise ValueError(f"--{name.replace('_', '-')} needs a model file, from `consolidate`")
    fitted = fitted_of(load_model(arguments.model, arguments.device, job))
    frames = _frames(fitted, arguments)
    if job is not None and not job.is_leader:
        for _ in frames:  # of which it ranks its own items
            pass
        return
    if (name := arguments.titles) is not None:
        if name.startswith(MOVIELENS):
            titles = load_movielens_titles(name.removeprefix(MOVIELENS))
        else:
            titles = read_titles(name, encoding=arguments.encoding, item_ids=fitted.item_ids.values)
        frames = (
            frame.assign(title=pd.array(titles.of(frame["item"]), "string")) for frame in frames
        )
    if arguments.output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")  # as a file would be
        write_csv(frames, sys.stdout, arguments.escape_formulas)
    else:
        write_frames(frames, arguments.output, arguments.escape_formulas)
