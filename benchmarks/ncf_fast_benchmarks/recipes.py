"""The rows of `ncf-bench accuracy`. Settings and epochs come from splits of the training files.

Published figures: He et al. 2017 for ML-1M, irspack's iALS for its best; BARS for Gowalla.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .rivals import RIVALS, Rival
from .timed_rivals import TIMED_RIVALS, WINDOW_RIVALS

SAMPLED = ("sampled_hr@10", "sampled_ndcg@10")
AT_20 = ("recall@20", "ndcg@20")
AT_10 = ("recall@10", "ndcg@10")


class Recipe(NamedTuple):
    corpus: str
    metrics: tuple[str, ...]
    options: dict[str, Any]
    published: tuple[float, ...] = ()
    remark: str = ""  # what the fitted model's settings do not say about it
    rivals: Mapping[str, Rival] = {}  # tuned for the first of the metrics

    @property
    def k(self) -> int:
        return int(self.metrics[0].partition("@")[2])


def _schedule(rate: float, decay: float, epochs: int, **options: Any) -> dict[str, Any]:
    return {"learning_rate": rate, "learning_rate_decay": decay, "epochs": epochs, **options}


def _ml_1m(options: dict[str, Any], *published: float) -> Recipe:
    return Recipe("ml-1m", SAMPLED, options, published)


def _defaults(corpus: str) -> Recipe:
    return Recipe(corpus, AT_10, {}, rivals=RIVALS)


_NEXT = ("ndcg@10", "hr@10")
_BY_TIME = {
    "last/amazon-toys": Recipe("amazon-toys-last", _NEXT, {}, rivals=TIMED_RIVALS),
    "last/yelp": Recipe("yelp-last", _NEXT, {}, rivals=TIMED_RIVALS),
    "windows/ml-100k": Recipe("ml-100k-windows", _NEXT[:1], {}, rivals=WINDOW_RIVALS),
    "windows/ml-latest-small": Recipe(
        "ml-latest-small-windows", _NEXT[:1], {}, rivals=WINDOW_RIVALS
    ),
}
_NO_TERMS = {"recency": 0, "item_to_item": 0, "trend": 0}
_WITHOUT = {"last": (*_NO_TERMS, "terms"), "windows": ("trend", "terms")}
_SMOOTHED = {"model": "mf", "factors": 192, "epochs": 6, "popularity_boost": 0.05}
_TOWER = {"mlp_dim": 32, "hidden": (32, 16, 8)}
_GMF_8 = _schedule(0.01, 0.15, 15, model="gmf", factors=8, loss="bce", negatives=4, l2=0)
_MLP_8 = _schedule(
    2e-3,
    0.14,
    14,
    model="mlp",
    **_TOWER,
    loss="bce",
    l2=6e-4,
    head_learning_rate=6e-3,
    batch_size=256,
)

RECIPES = {
    "defaults/lastfm": _defaults("lastfm"),
    "defaults/citeulike": _defaults("citeulike"),
    "defaults/amazon-toys": _defaults("amazon-toys"),
    "defaults/ml-100k": _defaults("ml-100k"),
    "defaults/ml-latest-small": _defaults("ml-latest-small"),
    "defaults/ml-1m": _defaults("ml-1m-at-random"),
    "generated": _defaults("generated"),
    **_BY_TIME,
    # The defaults, each with one part taken away.
    "parts/random-start": Recipe("citeulike", AT_10, {"initialization": "random", "epochs": 4}),
    "parts/untrained": Recipe("citeulike", AT_10, {"epochs": 0}, remark="not trained at all"),
    "parts/unsmoothed": Recipe("citeulike", AT_10, {"smoothing": 0}),
    **{
        f"without/{part}/{name}": Recipe(*row[:2], _NO_TERMS if part == "terms" else {part: 0})
        for name, row in _BY_TIME.items()
        for part in _WITHOUT[name.partition("/")[0]]
    },
    # A row that cites the paper has the paper's model and loss, a random start and no smoothing.
    "paper/neumf-8": _ml_1m({"factors": 8, **_TOWER, "loss": "bce"}, 0.688, 0.410),
    "paper/gmf-8": _ml_1m(_GMF_8, 0.643, 0.371),
    "paper/mlp-8": _ml_1m(_MLP_8, 0.671, 0.399),
    "paper/mf-bpr-8": _ml_1m(
        _schedule(0.01, 0.15, 15, model="mf", factors=8, loss="bpr", l2=3e-4), 0.629, 0.361
    ),
    "paper/mf-bpr-64": _ml_1m(
        _schedule(0.01, 0.15, 15, model="mf", loss="bpr", l2=3e-3), 0.690, 0.419
    ),
    "ml-1m/best": _ml_1m(_schedule(0.01, 0.17, 18, model="mf", factors=192, l2=7e-3), 0.731, 0.452),
    "ml-1m/smoothed": _ml_1m(_SMOOTHED | {"item_to_item": 0}, 0.731, 0.452),
    "gowalla/defaults": Recipe("gowalla", AT_20, {}),
    "gowalla/best": Recipe(
        "gowalla",
        AT_20,
        {"model": "mf", "negative_sampling": "uniform", "epochs": 4},
        (0.1872, 0.1557),
    ),
    "gowalla/64": Recipe("gowalla", AT_20, {"model": "mf", "factors": 64}, (0.1872, 0.1557)),
}
