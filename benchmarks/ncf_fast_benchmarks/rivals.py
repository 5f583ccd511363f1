"""The models to beat, EASE and implicit's ALS and BM25 kNN, and the grids they are tuned on."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_matrix

from ncf_fast import Interactions
from ncf_fast.data.lists import seen_in
from ncf_fast.fitted.evaluation import held_out
from ncf_fast.fitted.metrics import per_user

Scores = Callable[[np.ndarray], np.ndarray]  # from user rows to their scores for every item
USERS_PER_BLOCK = 1024
YARDSTICK = "als-192"  # of time: it is not tuned, and its recall counts for nothing
MOST_EASE_ROWS = 21_000  # it inverts a dense matrix with this many rows


def matrix_of(data: Interactions) -> csr_matrix:
    return csr_matrix((np.ones(len(data), np.float32), (data.user_rows, data.item_rows)))


def _inverse_gram(matrix: csr_matrix, regularization: float) -> np.ndarray:
    gram = torch.from_numpy((matrix @ matrix.T).toarray())
    gram.diagonal().add_(regularization)
    return torch.cholesky_inverse(torch.linalg.cholesky(gram)).T.contiguous().numpy()


def ease_of_histories(
    matrix: csr_matrix, regularization: float
) -> Callable[[csr_matrix], np.ndarray]:
    """Steck 2019: an item not in history h scores -(h P)[i] / P[i, i], for P = (X'X + lambda I)^-1.

    With fewer users than items, lambda P is the cheaper I - X' (X X' + lambda I)^-1 X.
    """
    if matrix.shape[0] >= matrix.shape[1]:
        inverse = _inverse_gram(matrix.T.tocsr(), regularization)
        return lambda histories: histories @ inverse / -inverse.diagonal()
    product = (matrix.T @ _inverse_gram(matrix, regularization)).T
    diagonal = 1 - np.asarray(matrix.multiply(product).sum(0))
    return lambda rows: ((rows @ matrix.T).toarray() @ product - rows.toarray()) / diagonal


def ease(matrix: csr_matrix, seed: int, regularization: float) -> Scores:
    scores_of = ease_of_histories(matrix, regularization)
    return lambda users: scores_of(matrix[users])


def als(matrix: csr_matrix, seed: int, **settings: Any) -> Scores:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # as implicit asks, since it has threads of its own
        threads = torch.get_num_threads()
        model = AlternatingLeastSquares(**settings, random_state=seed, num_threads=threads)
        model.fit(matrix, show_progress=False)
    return lambda users: model.user_factors[users] @ model.item_factors.T


def als_on_gpu(matrix: csr_matrix, seed: int, **settings: Any) -> Scores:
    from implicit.gpu.als import AlternatingLeastSquares

    model = AlternatingLeastSquares(**settings, random_state=seed)
    model.fit(matrix, show_progress=False)
    user_factors, item_factors = model.user_factors.to_numpy(), model.item_factors.to_numpy()
    return lambda users: user_factors[users] @ item_factors.T


def bm25(matrix: csr_matrix, seed: int, **settings: Any) -> Scores:
    from implicit.nearest_neighbours import BM25Recommender

    model = BM25Recommender(**settings, num_threads=torch.get_num_threads())
    model.fit(matrix, show_progress=False)
    return lambda users: (matrix[users] @ model.similarity).toarray()


class Rival(NamedTuple):
    """With a `sweep`, `fit` takes `Interactions` and gives a function from its values to scores."""

    fit: Callable[..., Any]
    description: str
    grid: dict[str, tuple[float, ...]]
    is_random: bool = False
    sweep: tuple[str, Sequence[float]] | None = None  # a setting that needs no new fit
    patience: float = np.inf  # how many of its values in a row may bring no gain

    def scores(self, data: Interactions, seed: int, **settings: float) -> Scores:
        if self.sweep is None:
            return self.fit(matrix_of(data), seed, **settings)
        value = settings.pop(self.sweep[0])
        return self.fit(data, seed, **settings)(value)


ALS_GRID: dict[str, tuple[float, ...]] = {
    "regularization": (0.1, 1, 3, 10, 30, 100, 300),
    "alpha": (1, 2, 4, 8, 16, 32, 64),
    "factors": (16, 32, 64, 128, 192, 256),
}
RIVALS = {
    "ease": Rival(
        ease,
        "EASE, dense item-to-item weights",
        {"regularization": (3, 10, 30, 100, 300, 1000, 3000)},
    ),
    "als": Rival(als, "implicit's ALS, 15 iterations", ALS_GRID, is_random=True),
    "als-gpu": Rival(als_on_gpu, "implicit's GPU ALS, 15 iterations", ALS_GRID, is_random=True),
    "bm25": Rival(
        bm25,
        "implicit's item kNN with BM25 weights",
        {
            "B": (0, 0.25, 0.5, 0.75, 0.9, 1),
            "K1": (0.3, 1.2, 5, 20, 100),
            "K": (10, 20, 50, 100, 200, 500, 1000),
        },
    ),
    YARDSTICK: Rival(als, "implicit's ALS, 15 iterations, not tuned", {"factors": (192,)}, True),
}


def why_not(name: str, data: Interactions) -> str | None:
    """Why a rival cannot run on this data, or None."""
    if name.endswith("ease"):
        too_large = min(data.num_users, data.num_items) > MOST_EASE_ROWS
        return f"there are over {MOST_EASE_ROWS:,} users and items" if too_large else None
    if name in RIVALS and not find_spec("implicit"):
        return "implicit is not installed"
    if name == "als-gpu" and not import_module("implicit.gpu").HAS_CUDA:
        return "implicit finds no GPU, or was installed without support for one"
    return None


def metrics_of(scores: Scores, train: Interactions, test: Interactions, k: int) -> dict[str, float]:
    """Hit rate, recall and NDCG over the whole catalog, as `evaluate` defines them."""
    seen = seen_in(train)
    held = held_out(test, train.user_ids, train.item_ids, seen)
    best = []
    for start in range(0, len(held.users), USERS_PER_BLOCK):
        users = held.users[start : start + USERS_PER_BLOCK]
        block, masked = scores(users), seen.of_users(users)
        block[masked.users, masked.items] = -np.inf
        best.append(torch.from_numpy(block).topk(k).indices.numpy())
    hits = held.relevant.find(np.arange(len(held.users))[:, None], np.concatenate(best)) >= 0
    values = per_user(hits, held.totals, k)
    return {f"{name}@{k}": float(values[name].mean()) for name in ("hr", "recall", "ndcg")}


def climb(grid: dict[str, tuple[float, ...]], score: Callable[..., float]) -> dict[str, float]:
    """From the middle of the grid, move to a better neighbour until there is none.

    Neighbours differ by one step in one setting, or in each of the first two, which trade off.
    """
    scores: dict[tuple[int, ...], float] = {}

    def settings_at(point: tuple[int, ...]) -> dict[str, float]:
        return {name: grid[name][index] for name, index in zip(grid, point, strict=True)}

    def score_at(point: tuple[int, ...]) -> float:
        if not all(0 <= i < len(values) for i, values in zip(point, grid.values(), strict=True)):
            return -np.inf
        if point not in scores:
            scores[point] = score(**settings_at(point))
        return scores[point]

    axes = np.eye(len(grid), dtype=int)
    moves = [sign * move for move in (*axes, axes[:2].sum(0)) for sign in (1, -1)]
    point, previous = tuple(len(values) // 2 for values in grid.values()), None
    while point != previous:
        previous = point
        for move in moves:
            while score_at(neighbour := tuple(point + move)) > score_at(point):
                point = neighbour
    return settings_at(point)


def tuned(
    rival: Rival, train: Interactions, validation: Interactions, metric: str, k: int
) -> dict[str, float]:
    """The settings with the best `metric` on validation."""
    if rival is RIVALS.get(YARDSTICK):
        return {setting: values[0] for setting, values in rival.grid.items()}
    swept: dict[tuple[float, ...], dict[str, float]] = {}

    def score(**settings: float) -> float:
        if rival.sweep is None:
            return metrics_of(rival.scores(train, 0, **settings), train, validation, k)[metric]
        name, values = rival.sweep
        scores_at = rival.fit(train, 0, **settings)
        results = []
        for value in values:
            results.append(metrics_of(scores_at(value), train, validation, k)[metric])
            if len(results) - np.argmax(results) > rival.patience:
                break
        swept[tuple(settings.values())] = {name: values[int(np.argmax(results))]}
        return max(results)

    best = climb(rival.grid, score)
    return best | swept.get(tuple(best.values()), {})
