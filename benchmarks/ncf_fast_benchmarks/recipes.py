"""The rows of `ncf-bench accuracy`. Settings and epochs come from splits of the training files.

Published figures: He et al. 2017 for ML-1M, irspack's iALS for its best; BARS for Gowalla.
"""

from typing import Any, NamedTuple

from .corpora import CORPORA

SAMPLED = ("sampled_hr@10", "sampled_ndcg@10")
AT_20 = ("recall@20", "ndcg@20")
AT_10 = ("recall@10", "popularity_recall@10")


class Recipe(NamedTuple):
    corpus: str
    metrics: tuple[str, ...]
    options: dict[str, Any]
    published: tuple[float, ...] = ()
    pretraining: tuple[dict[str, Any], ...] = ()  # options of a GMF and an MLP


def _schedule(rate: float, decay: float, epochs: int, **options: Any) -> dict[str, Any]:
    return {"learning_rate": rate, "learning_rate_decay": decay, "epochs": epochs, **options}


def _ml_1m(options: dict[str, Any], *published: float, **more: Any) -> Recipe:
    return Recipe("ml-1m", SAMPLED, options, published, **more)


_TOWER = {"mlp_dim": 32, "hidden": (32, 16, 8)}

RECIPES = {
    "ml-1m/neumf-8": _ml_1m({"factors": 8, **_TOWER, "loss": "bce"}, 0.688, 0.410),
    "ml-1m/gmf-8": _ml_1m(
        _schedule(0.01, 0.15, 15, model="gmf", factors=8, loss="bce", negatives=4, l2=0),
        0.643,
        0.371,
    ),
    "ml-1m/mf-bpr-8": _ml_1m(
        _schedule(0.01, 0.15, 15, model="mf", factors=8, loss="bpr", l2=3e-4), 0.629, 0.361
    ),
    "ml-1m/mf-bpr-64": _ml_1m(
        _schedule(0.01, 0.15, 15, model="mf", loss="bpr", l2=3e-3), 0.690, 0.419
    ),
    "ml-1m/neumf-bpr-64": _ml_1m(_schedule(0.01, 0.15, 15, loss="bpr"), 0.705, 0.426),
    "ml-1m/best": _ml_1m(_schedule(0.01, 0.17, 18, model="mf", factors=192, l2=7e-3), 0.731, 0.452),
    "ml-1m/mlp-8": _ml_1m(
        _schedule(
            2e-3,
            0.14,
            14,
            model="mlp",
            **_TOWER,
            loss="bce",
            l2=6e-4,
            head_learning_rate=6e-3,
            batch_size=256,
        ),
        0.671,
        0.399,
    ),
    "ml-1m/pretrained-64": _ml_1m(
        _schedule(7e-4, 0, 1, negatives=16, l2=1.3e-3, head_learning_rate=1e-5),
        0.730,
        0.447,
        # Joining halves both logits. These temperatures leave GMF's full-size and the MLP's small.
        pretraining=(
            _schedule(0.014, 0.17, 18, model="gmf", l2=2e-3, temperature=2),
            _schedule(3e-3, 0.1, 8, model="mlp", negatives=4, temperature=0.25),
        ),
    ),
    "gowalla/neumf": Recipe(
        "gowalla",
        AT_20,
        _schedule(
            3e-3,
            0,
            11,
            factors=128,
            mlp_dim=16,
            hidden=(16, 8),
            negatives=16,
            l2=5e-4,
            head_learning_rate=2e-5,
        ),
        (0.1399, 0.1212),
    ),
    "gowalla/best": Recipe(
        "gowalla",
        AT_20,
        _schedule(
            2e-3,
            0.1,
            16,
            model="mf",
            factors=192,
            cosine=True,
            shared_negatives=True,
            temperature=0.1,
            batch_size=1024,
        ),
        (0.1872, 0.1557),
    ),
    **{f"defaults/{corpus}": Recipe(corpus, AT_10, {}) for corpus in CORPORA},
}
