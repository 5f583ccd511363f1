"""Check a frame of finished lists, from any recommender, and find the hits in it."""

from typing import Any

import numpy as np
import pandas as pd

from ..common.messages import listed, shown
from ..data import Ids, Interactions
from ..data.ids import number_ids
from ..data.lists import pair_keys, seen_in
from ..data.values import parse_numbers

COLUMNS = ("user", "item", "rank")


def _places(users: np.ndarray) -> np.ndarray:
    """Each entry's place in its user's list, from 0. `users` is sorted."""
    return np.arange(len(users)) - users.searchsorted(users)


def _in_order(lists: Any) -> tuple[Ids, Ids, np.ndarray, np.ndarray]:
    """The ids of users and of items, and each entry's rows in them, by user and then by rank."""
    names = list(getattr(lists, "column_names", lists.columns))
    if any(names.count(name) != 1 for name in COLUMNS):
        raise ValueError(f"lists need the columns {listed(COLUMNS)}, but have {listed(names)}")
    if not len(lists):
        raise ValueError("the lists have no rows")
    user_ids, users = number_ids(lists["user"], "the lists' user ids")
    item_ids, items = number_ids(lists["item"], "the lists' item ids")
    ranks = parse_numbers(lists["rank"], "the lists' ranks")
    for name, is_missing in zip(COLUMNS, (users < 0, items < 0, np.isnan(ranks)), strict=True):
        if is_missing.any():
            raise ValueError(f"the {name} is missing in row {is_missing.argmax() + 1:,} of lists")
    order = np.lexsort((ranks, users))
    users, items, ranks = users[order], items[order], ranks[order]
    first_rank = 0 if ranks.min() == 0 else 1
    for fault, is_wrong in (
        ("has an item twice", pd.Index(pair_keys(users, items)).duplicated()),
        ("must be ranked 1, 2, 3, ... with no gap or tie", ranks != _places(users) + first_rank),
    ):
        if is_wrong.any():
            (user,) = user_ids.take([users[is_wrong.argmax()]]).tolist()
            raise ValueError(f"the list of user {shown(user)} {fault}")
    return user_ids, item_ids, users, items


def hits_in(
    lists: Any, test: Interactions, k: int, stock: Ids | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows in `test` of the users who have a list, and which of its top k are held out."""
    user_ids, item_ids, users, items = _in_order(lists)
    for kind, ours, theirs in (
        ("user", user_ids, test.user_ids),
        ("item", item_ids, test.item_ids),
    ):
        may_all_miss = kind == "item" and ours.are_integers == theirs.are_integers
        if not may_all_miss and (theirs.find(ours) < 0).all():
            raise ValueError(
                f"no {kind} of the lists is held out: their ids are like "
                f"{listed(ours.take([0]).tolist())}, and not {listed(theirs.take([0]).tolist())}"
            )
    test_users = test.user_ids.find(user_ids)
    if stock is not None:
        in_stock = (stock.find(item_ids) >= 0)[items]
        users, items = users[in_stock], items[in_stock]
    places = _places(users)
    is_hit = seen_in(test).find(test_users[users], test.item_ids.find(item_ids)[items]) >= 0
    is_hit &= places < k
    hits = np.zeros((len(user_ids), places[is_hit].max(initial=0) + 1), bool)
    hits[users[is_hit], places[is_hit]] = True
    return test_users[test_users >= 0], hits[test_users >= 0]
