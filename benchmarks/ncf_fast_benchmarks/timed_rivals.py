"""The models to beat where time counts: recent popularity, EASE on a decayed history and SASRec.

Each gives its scores as a function of one setting, whose values all share one fit.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from ncf_fast import Interactions
from ncf_fast.data.interactions import pairs_of

from .rivals import Rival, Scores, ease_of_histories, matrix_of
from .sasrec import SASRec, pieces_of

TARGETS_PER_BATCH = 768  # about SASRec's 128 sequences, where users have a few items each
TARGETS_PER_BLOCK = 128  # whose logits stay in the cache


def _in_order(data: Interactions) -> np.ndarray:
    """The pairs' places, by user and then by time."""
    events = pairs_of(data).events()
    return np.lexsort((events.per_pair(np.minimum, events.ranks_in_time()), data.user_rows))


def recent_popularity(data: Interactions, seed: int) -> Callable[[float], Scores]:
    """The half-life is a share of the data's span."""
    times = np.asarray(data.timestamps, np.float64)
    ages = (times.max() - times) / np.ptp(times)

    def with_half_life(half_life: float) -> Scores:
        counts = np.bincount(data.item_rows, 0.5 ** (ages / half_life))
        return lambda users: np.tile(counts, (len(users), 1))

    return with_half_life


def decayed_ease(data: Interactions, seed: int, regularization: float) -> Callable[[float], Scores]:
    """An item of a history weighs `decay` to the power of the number of items after it."""
    scores_of = ease_of_histories(matrix_of(data), regularization)
    places = data.user_rows, data.item_rows[_in_order(data)]
    ages = np.bincount(data.user_rows).cumsum()[data.user_rows] - 1 - np.arange(len(data))

    def with_decay(decay: float) -> Scores:
        histories = csr_matrix((decay**ages, places), dtype=np.float32)
        return lambda users: scores_of(histories[users])

    return with_decay


def softmax_backward(queries: Tensor, items: Tensor, targets: Tensor) -> None:
    """The backward pass of the mean cross-entropy, which never holds a whole batch's logits."""
    of_queries, of_items = [], torch.zeros_like(items)
    with torch.no_grad():
        for rows in torch.arange(len(targets)).split(TARGETS_PER_BLOCK):
            errors = (queries[rows] @ items.T).softmax(1)
            errors[torch.arange(len(rows)), targets[rows]] -= 1
            of_queries.append(errors @ items / len(targets))
            of_items.addmm_(errors.T, queries[rows] / len(targets))
    torch.autograd.backward([queries, items], [torch.cat(of_queries), of_items])


def sasrec(
    data: Interactions, seed: int, dropout: float, learning_rate: float
) -> Callable[[int], Scores]:
    """Training goes on from the last call, so the epochs must rise from call to call."""
    torch.manual_seed(seed)
    items = torch.from_numpy(data.item_rows[_in_order(data)]).long()
    histories = items.split(np.bincount(data.user_rows).tolist())
    pieces, model = pieces_of(histories), SASRec(data.num_items, dropout)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, betas=(0.9, 0.98), fused=True)
    batch_size = TARGETS_PER_BATCH * len(pieces) // (len(data) - data.num_users)
    trained = 0

    @torch.no_grad()
    def scores(users: np.ndarray) -> np.ndarray:
        queries = model.eval().last_queries([histories[user] for user in users])
        return (queries @ model.items.weight.T).numpy()

    def after(epochs: int) -> Scores:
        nonlocal trained
        model.train()
        while trained < epochs:
            for batch in torch.randperm(len(pieces)).split(batch_size):
                chosen = [pieces[index] for index in batch.tolist()]
                queries = model([piece[:-1] for piece in chosen])
                targets = torch.cat([piece[1:] for piece in chosen])
                optimizer.zero_grad()
                softmax_backward(queries, model.items.weight, targets)
                optimizer.step()
            trained += 1
        return scores

    return after


TIMED_RIVALS = {
    "recent-popularity": Rival(
        recent_popularity,
        "each item's decayed count",
        {},
        sweep=("half_life", (10, 1, 0.3, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)),
    ),
    "decayed-ease": Rival(
        decayed_ease,
        "EASE on a decayed history",
        {"regularization": (3, 10, 30, 100, 300, 1000, 3000)},
        sweep=("decay", (1, 0.98, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.3)),
    ),
    "sasrec": Rival(
        sasrec,
        "SASRec under full softmax, 2 blocks of 64 factors, one seed",
        {"dropout": (0.2, 0.5), "learning_rate": (0.002,)},
        sweep=("epochs", range(1, 41)),
        patience=4,
    ),
}
# Dense data needs less dropout, and a window's few users make validation noisy.
_DENSE: dict[str, tuple[float, ...]] = {"dropout": (0.2,), "learning_rate": (0.002,)}
WINDOW_RIVALS = TIMED_RIVALS | {"sasrec": TIMED_RIVALS["sasrec"]._replace(grid=_DENSE, patience=8)}
