"""Training on rows that have tags: an id's own row plus the mean of its tags' rows.

A module always holds the finished rows. A trainer takes them apart when it is made, trains the
parts, and puts them together again when it publishes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ncf_fast_kernels.contract import TableTags

from ..data.lists import Lists
from ..fitted.record import Fitted
from ..ops import allocation
from .device_lists import on_device
from .neighbours import Side, sides_of

DROPOUT_PER_TAG = 0.001
LEAST_DROPOUT, MOST_DROPOUT = 0.1, 0.5


class TagRows(NamedTuple):
    """The tags of a table's rows, and the columns of the tags' rows that go with the table."""

    lists: Lists
    weights: Tensor

    def means(self, table: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Blocks of the table's rows, each with the means of their tags' rows."""
        side = Side(table, on_device(self.lists, table.device))
        weights = self.weights.to(table.device)
        shares = side.degree_to(-1)
        for rows, sums in side.sums(weights, shares.new_ones(len(weights))):
            yield rows, sums.mul_(shares[rows, None])


BothTagRows = tuple[TagRows | None, TagRows | None]  # the users' and the items'
NO_TAGS: BothTagRows = None, None


def tag_rows_of(fitted: Fitted, columns: slice = slice(None)) -> BothTagRows:
    user, item = (
        None if tags is None else TagRows(tags.lists_of(ids), tags.weights[:, columns])
        for ids, _, tags in fitted.sides
    )
    return user, item


def _id_dropout(lists: Lists) -> float:
    """A few tags cannot tell ids apart, so steps that see only them teach the other side little."""
    tags = np.count_nonzero(np.bincount(lists.items))
    return float(np.clip(DROPOUT_PER_TAG * tags, LEAST_DROPOUT, MOST_DROPOUT))


def taken_apart(finished: Tensor, tags: TagRows | None) -> tuple[Tensor, TableTags | None]:
    """The table to train, and how its rows make the finished ones."""
    if tags is None or not len(tags.lists.items):
        return finished, None
    (ids, width), device = finished.shape, finished.device
    table = allocation.zeros((ids + len(tags.weights) + 1, width), finished.dtype, device)
    table[ids:-1] = tags.weights
    for rows, means in tags.means(finished):
        table[:ids][rows] = finished[rows] - means
    trained = TableTags(
        finished,
        offsets=torch.from_numpy(tags.lists.offsets).to(device),
        rows=torch.from_numpy(tags.lists.items + np.int32(ids)).to(device),
        most_tags=np.append(0, np.sort(tags.lists.counts)[::-1].cumsum()),
        dropout=_id_dropout(tags.lists),
    )
    return table, trained


def put_together(table: Tensor, trained: TableTags, tags: TagRows) -> None:
    """Bring the finished rows and the tags' rows up to date with the trained table."""
    ids = len(trained.finished)
    tags.weights.copy_(table[ids:-1])
    for rows, means in tags.means(trained.finished):
        trained.finished[rows] = table[:ids][rows] + means


def start_tags(fitted: Fitted) -> None:
    """Start each tag that is yet to be learned near the mean of its ids' rows."""
    for ids, table, tags in fitted.sides:
        if tags is None:
            continue
        lists = tags.lists_of(ids)
        of_new_tags = lists.without(np.flatnonzero(tags.is_learned[lists.items]))
        by_tag = sides_of(table, tags.weights, of_new_tags)[1]
        shares = 1 / (1 + by_tag.lists.counts).float()
        for rows, sums in by_tag.sums(table, table.new_ones(len(table), dtype=torch.float32)):
            tags.weights[rows] += (sums * shares[rows, None]).cpu()


def start_new_rows(fitted: Fitted, earlier: Fitted) -> None:
    """Add their tags' means to the rows that come after those of an earlier form of the model."""
    for side, before, tags in zip(fitted.sides, earlier.sides, tag_rows_of(fitted), strict=True):
        if tags is not None:
            new = np.arange(len(before.ids), len(side.ids))
            table = side.table[len(before.ids) :]
            for rows, means in tags._replace(lists=tags.lists.of_users(new)).means(table):
                table[rows] += means
