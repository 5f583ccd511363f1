"""A rank's share of the data: the pairs of a range of users, among the ids of all."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ..data import Ids, Interactions
from ..data.arrays import TEXT
from ..data.ids import number_ids
from ..data.interactions import of_pairs, pairs_of
from ..data.pairs import Pairs
from ..data.readers import source as sources
from ..data.readers.columns import Columns, choose_columns, header_words
from ..data.readers.formats import open_source
from ..data.readers.read import Filters, read_pairs
from .job import Job

Share = tuple[Pairs, Ids, Ids]  # a rank's pairs, numbered by themselves, and all users and items
NEED_ALL_PAIRS = {"min_item_count", "since", "until"}  # the last two may leave a range empty


def _united(each: Sequence[Ids]) -> Ids:
    arrays = [ids.to_arrow() for ids in each if len(ids)] or [each[0].to_arrow()]
    if len({array.type for array in arrays}) > 1:
        arrays = [array.cast(TEXT) for array in arrays]
    return number_ids(pa.chunked_array(arrays), "ids")[0]


def _own_pairs(names: list[str], options: dict[str, Any], job: Job) -> Pairs:
    """One pass over the parts finds the users, and a second keeps the rows of this rank's."""
    columns = Columns(*(options.get(field.name) for field in fields(Columns)))
    filters = Filters(*(options.get(field.name) for field in fields(Filters)))
    opened = partial(open_source, names, "parquet", sources.TextOptions(), header_words())
    with opened() as source:
        at = choose_columns(source, replace(columns, rating=None, timestamp=False), ())["user"]
        found: list[Ids] = []
        for load in source.jobs([at]):
            found.append(number_ids(load()[0], "user ids")[0])
            if sum(map(len, found)) > 2 * len(found[0]):
                found = [_united(found)]
    user_ids = _united(found)
    users = job.share_of(len(user_ids), "user")

    def own_rows(load: sources.Job, user: int) -> list[Any]:
        values = load()
        rows = user_ids.find(values[user]).clip(0)  # so rank 0 counts the rows that have no user
        return [column.filter((rows >= users.start) & (rows < users.stop)) for column in values]

    def jobs(positions: list[int]) -> Iterator[sources.Job]:
        return (partial(own_rows, load, positions.index(at)) for load in source.jobs(positions))

    with opened() as source:
        columns = replace(columns, user=source.names[at])
        times = options.get("timestamp_format"), options.get("ordered", False)
        return read_pairs(replace(source, jobs=jobs), columns, filters, *times)


def _from_parts(names: list[str], options: dict[str, Any], job: Job) -> Share | None:
    """None if the data has to be read whole."""
    formats = [options.get("format", part.suffix[1:]) for part in sources.find_parts(names)]
    if len(formats) < 2 or set(formats) - {"parquet", "pq"} or options.keys() & NEED_ALL_PAIRS:
        return None
    with job.failing_together():
        pairs = _own_pairs(names, options, job)
    users, items = (job.all_gather(ids) for ids in (pairs.user_ids, pairs.item_ids))
    user_ids, item_ids = _united(users), _united(items)
    # Where a few ids are text among numbers, the ranks may have sorted them in different ways.
    are_alike = all(len({ids.are_integers for ids in each}) == 1 for each in (users, items))
    in_order = (np.diff(np.concatenate([user_ids.find(ids) for ids in users])) == 1).all()
    return (pairs, user_ids, item_ids) if are_alike and in_order else None


def _from_whole(data: Interactions, job: Job) -> Share:
    users, rows = job.share_of(data.num_users, "user"), data.user_rows
    pairs = pairs_of(data).select((rows >= users.start) & (rows < users.stop))
    return pairs, data.user_ids, data.item_ids


def read_share(
    names: list[str], options: dict[str, Any], read_whole: Callable[[], Interactions], job: Job
) -> Interactions:
    """With the options of `Interactions.read`."""
    pairs, user_ids, item_ids = _from_parts(names, options, job) or _from_whole(read_whole(), job)
    users = user_ids.find(pairs.user_ids).astype(np.int32)[pairs.user_rows]
    items = item_ids.find(pairs.item_ids).astype(np.int32)[pairs.item_rows]
    pairs = replace(pairs, user_ids=user_ids, user_rows=users)
    return of_pairs(replace(pairs, item_ids=item_ids, item_rows=items))
