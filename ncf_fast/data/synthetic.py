"""Generated interactions with a known structure, for the demo and for tests."""

import numpy as np

from .interactions import Interactions

GENRES = ("jazz", "rock", "folk", "soul", "punk", "opera", "techno", "reggae")

_SHARE_IN_OWN_GENRE = 0.85
_ZIPF_EXPONENT = 0.8
_DRAWS_PER_BLOCK = 1 << 22


def planted_interactions(
    num_users: int = 2000,
    num_items: int = 800,
    per_user: int = 30,
    *,
    random_state: int | np.random.Generator | None = 0,
) -> Interactions:
    """Generate made-up listeners who each favour one genre. None of it is real data.

    Ids show the genre: the user ``jazz-fan-0012`` mostly picks items like ``jazz-0042``, and
    within a genre low numbers are the popular ones. Every user has ``per_user`` distinct items,
    timestamped in the order drawn. An item that nobody drew is absent. Time grows with
    ``num_users * num_items``.

    Args:
        num_users: How many listeners there are.
        num_items: How many tracks they choose from.
        per_user: How many each of them chooses.
        random_state: A seed or a NumPy generator.
    """
    if num_users < 1 or not 1 <= per_user <= num_items:
        raise ValueError("num_users must be at least 1, and per_user between 1 and num_items")
    rng = np.random.default_rng(random_state)
    appeal = _appeal_by_genre(num_items)
    users = np.arange(num_users)
    block = max(1, _DRAWS_PER_BLOCK // num_items)
    items = np.concatenate(
        [
            _draw_distinct(appeal[users[start : start + block] % len(GENRES)], per_user, rng)
            for start in range(0, num_users, block)
        ]
    )
    return Interactions(
        _names("{}-fan-{:04d}", num_users).repeat(per_user),
        _names("{}-{:04d}", num_items)[items.ravel()],
        timestamps=(np.arange(per_user) * num_users + users[:, None]).ravel(),
    )


def _appeal_by_genre(num_items: int) -> np.ndarray:
    """[genre, item]: how likely a fan of the genre is to pick the item, unnormalised."""
    rank, genre = np.divmod(np.arange(num_items), len(GENRES))
    is_own = genre == np.arange(len(GENRES))[:, None]
    taste = np.where(is_own, _SHARE_IN_OWN_GENRE, (1 - _SHARE_IN_OWN_GENRE) / (len(GENRES) - 1))
    return taste / (rank + 1) ** _ZIPF_EXPONENT


def _draw_distinct(appeal: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    # Items arrive after exponential waits; the first to arrive are a draw without replacement.
    waits = rng.standard_exponential(appeal.shape) / appeal
    first = np.argpartition(waits, count - 1, axis=1)[:, :count]
    return np.take_along_axis(first, np.take_along_axis(waits, first, 1).argsort(axis=1), 1)


def _names(template: str, count: int) -> np.ndarray:
    places = (divmod(index, len(GENRES)) for index in range(count))
    return np.array([template.format(GENRES[genre], rank) for rank, genre in places], object)
