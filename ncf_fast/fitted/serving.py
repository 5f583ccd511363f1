"""Recommendations under the user's own ids."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Model, Table

from ..common.limits import MAX_K, checked_count
from ..common.messages import counted, logger
from ..data import Ids, UnknownIdError
from ..data.lists import Lists
from ..nn import as_model
from ..ops import ranking
from ..ops.allocation import compute_dtype
from .record import Fitted
from .scorer import Scorer

Ranked = tuple[np.ndarray, np.ndarray]  # item ids and their scores, best first
BLOCK_ROWS = 1 << 18  # of recommendations at a time


def as_list(ids: Any) -> Any:
    """A lone id is a list of one, and never a list of its characters."""
    if isinstance(ids, str) or not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) == 0:
        return [ids]
    return ids if hasattr(ids, "__getitem__") and not isinstance(ids, dict) else list(ids)


def pair_scores(fitted: Fitted, users: Any, items: Any) -> np.ndarray:
    user_rows = fitted.user_ids.rows(as_list(users))
    item_rows = fitted.item_ids.rows(as_list(items), "item")
    lengths = len(user_rows), len(item_rows)
    if lengths[0] != lengths[1] and 1 not in lengths:
        raise ValueError(f"users and items differ in length: {lengths[0]} and {lengths[1]}")
    user_rows, item_rows = np.broadcast_arrays(user_rows, item_rows)
    return fitted.scorer().scores(user_rows.copy(), item_rows.copy())  # torch wants them writable


def _candidates(scorer: Scorer, ids: Ids, allowed: Any, denied: Any) -> Tensor | None:
    device = scorer.model.head.device
    lists = (
        None if given is None else torch.from_numpy(ids.rows(as_list(given), "item")).to(device)
        for given in (allowed, denied)
    )
    return ranking.candidates_of(scorer.model, *lists)


def one_list(
    scorer: Scorer, ids: Ids, row: int, k: int, masked: Lists | None, allowed: Any, denied: Any
) -> Ranked:
    candidates = _candidates(scorer, ids, allowed, denied)
    scores, items = scorer.top_k(np.array([row]), checked_count("k", k, MAX_K), masked, candidates)
    return ids.take(items[items >= 0]), scores[items >= 0]


def many_lists(
    fitted: Fitted, users: Any, k: int, exclude_seen: bool, allowed: Any, denied: Any
) -> Iterator[pd.DataFrame]:
    """At least one frame. Arguments are checked now, not when the first frame is asked for."""
    k = checked_count("k", k, MAX_K)
    scorer = fitted.scorer()
    user_ids = fitted.user_ids
    rows = np.arange(len(user_ids)) if users is None else user_ids.rows(as_list(users))
    candidates = _candidates(scorer, fitted.item_ids, allowed, denied)
    step = max(1, BLOCK_ROWS // min(k, len(fitted.item_ids)))

    def frame(block: np.ndarray) -> pd.DataFrame:
        masked = fitted.seen.of_users(block) if exclude_seen else None
        scores, items = scorer.top_k(block, k, masked, candidates)
        who, place = np.nonzero(items >= 0)
        return pd.DataFrame(
            {
                "user": user_ids.to_arrow().take(block[who]).to_pandas(),
                "item": fitted.item_ids.to_arrow().take(items[who, place]).to_pandas(),
                "rank": place + 1,
                "score": scores[who, place],
            }
        )

    return (frame(rows[start : start + step]) for start in range(0, max(len(rows), 1), step))


def history_of(fitted: Fitted, history: Any) -> Lists:
    history = as_list(history)
    rows = fitted.item_ids.find(history)
    if not len(rows):
        raise ValueError("the history is empty")
    if (rows < 0).all():
        raise UnknownIdError(f"unknown item {next(iter(history))!r}, like all in this history")
    if unknown := np.count_nonzero(rows < 0):
        logger.warning("left out %s that training never saw", counted(int(unknown), "history item"))
    return Lists.of(np.zeros_like(rows[rows >= 0]), rows[rows >= 0], 1)


def similarity(fitted: Fitted) -> Scorer:
    """Items as their own users, scored by the cosine of their GMF parts (an MLP's whole rows)."""
    model = as_model(fitted.module)
    rows = model.item.parts[-1]
    table = Table(mlp=None, gmf=rows)
    shape = Architecture(rows.shape[1], 0, (), has_output=False, cosine=True)
    no_head = rows.new_empty(0, dtype=compute_dtype(rows))
    return Scorer(Model(shape, table, table, no_head), fitted.module.backend)
