from typing import Any, NamedTuple


class Recipe(NamedTuple):
    corpus: str
    metrics: tuple[str, ...]
    options: dict[str, Any]
    published: tuple[float, ...] = ()
    pretraining: tuple[dict[str, Any], ...] = ()


RECIPES: dict[str, Recipe] = {}
