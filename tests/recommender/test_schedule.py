"""What a fit chooses, the stages that it goes through, and what it says about them."""

import re
import time

import numba
import numpy as np
import pytest
import torch

from ncf_fast import Interactions, Recommender, evaluate, split
from ncf_fast.data import planted_interactions
from ncf_fast.fitted.record import fitted_of
from ncf_fast.ops.backends import CheckedBackend
from ncf_fast.options import Options
from ncf_fast.training import selection
from ncf_fast.training.defaults import LEARNING_RATES, resolve
from ncf_fast.training.fit import CATCH_UP_VISITS
from ncf_fast.training.recipe import DataSizes
from ncf_fast.training.trainer import Trainer
from ncf_fast_benchmarks import rivals
from ncf_fast_kernels.compiling import CLOCK

pytestmark = pytest.mark.usefixtures("repeatable")
SPARSE = DataSizes(users=5000, items=16_000, pairs=160_000)


@pytest.fixture(scope="module")
def niches():
    """Sparse pairs: each user picks near three places on a ring of items of uneven appeal."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(800), 40)
    places = rng.integers(2000, size=(800, 3))[users, rng.integers(3, size=len(users))]
    items = (places + rng.laplace(scale=6, size=len(users)).astype(int)) % 2000
    is_taken = rng.random(len(users)) < rng.uniform(0.1, 1, 2000)[items]
    return split(Interactions(users[is_taken], items[is_taken]), method="random", random_state=0)


def phases(model):
    return [record["phase"] for record in model.history_]


def test_the_defaults_match_ease_and_beat_a_jointly_trained_neumf(niches):
    """The latter is what the first release gave."""

    def recall(**options):
        model = Recommender(**options, random_state=0).fit(niches[0])
        return evaluate(model, niches[1])["recall@10"]

    fits = (rivals.ease(rivals.matrix_of(niches[0]), 0, strength) for strength in (3, 10, 30))
    ease = max(rivals.metrics_of(scores, *niches, 10)["recall@10"] for scores in fits)
    assert recall() > 0.95 * ease > recall(mlp_dim=32)


def test_the_defaults_train_once_and_every_pair_has_its_turn(niches, monkeypatch):
    counts, epoch = [], Trainer.epoch

    def counting(trainer, *arguments, **options):
        counts.append(trainer.examples.count)
        return epoch(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "epoch", counting)
    model = Recommender(random_state=0).fit(niches[0])
    assert phases(model) == ["train"] * 5 + ["tower", "final"]
    held_out = len(niches[0]) - counts[0]
    assert 0 < held_out < 0.04 * len(niches[0])
    assert counts[-1] == len(niches[0]) + CATCH_UP_VISITS * held_out


def test_early_stopping_trains_once_too(halves):
    model = Recommender(factors=8, learning_rate=0.05, random_state=0).fit(halves[0], patience=2)
    *train, final = model.history_
    best = int(np.argmax([record["validation_ndcg@20"] for record in train])) + 1
    assert phases(model) == ["train"] * (best + 2) + ["final"]
    assert final["epoch"] == best + 1


@pytest.mark.parametrize(
    ("sizes", "factors", "shared"),
    [
        (DataSizes(1000, 1700, 80_000), 128, False),
        (DataSizes(600, 9000, 80_000), 256, True),
        (SPARSE, 512, True),
        (DataSizes(200_000, 100_000, 10**7), 128, True),
        (DataSizes(10**7, 10**7, 10**8), 64, True),
    ],
)
def test_the_width_follows_the_data_until_memory_bounds_it(sizes, factors, shared):
    settings = resolve(Options(device="cpu"), sizes)
    assert (settings.factors, settings.shared_negatives) == (factors, shared)
    assert settings.popularity_correction == shared


@pytest.mark.parametrize(
    "options",
    [
        {"l2": 0.01},
        {"loss": "bpr"},
        {"temperature": 1.0},
        {"learning_rate": 0.05},
        {"cosine": False},
        {"optimizer": "sgd"},
        {"factors": 16},
        {"hidden": (8,)},
    ],
    ids=str,
)
def test_options_for_the_plain_product_rule_the_recipe_out(options):
    settings = resolve(Options(**options), SPARSE)
    assert (settings.cosine, settings.initialization) == (False, "random")
    assert not settings.shared_negatives


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0.02, 0.1, 0.001, 0.004)),
        ({"l2": 0.0, "head_learning_rate": 0.5}, (0.02, 0.1, 0.5, 0.0)),
        ({"batch_norm": True}, (0.008, 0.12, 0.008, 0.0002)),
        ({"model": "gmf", "cosine": True}, (0.008, 0.12, 0.008, 0.0)),
        ({"learning_rate": 0.005}, (0.005, 0.0, 0.005, 0.0002)),
        ({"optimizer": "adam"}, (0.001, 0.0, 0.001, 0.0002)),
        ({"loss": "bpr"}, (0.003, 0.0, 0.003, 0.0)),
    ],
    ids=str,
)
def test_narrow_bce_has_a_slow_head_only_where_the_library_chose_the_rate(options, expected):
    settings = resolve(Options(**{"factors": 8, "loss": "bce"} | options), SPARSE)
    rates = settings.learning_rate, settings.learning_rate_decay, settings.head_learning_rate
    assert (*rates, settings.l2) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"factors": 40, "negatives": 5, "negative_sampling": "popularity", "batch_size": 100},
        {"initialization": "random", "smoothing": 0.3, "popularity_boost": 0.0, "epochs": 2},
        {"cosine": True, "shared_negatives": True, "popularity_correction": False},
        {"factors": 8, "initialization": "spectral", "smoothing": 0.2, "epochs": 2},
        {"optimizer": "rowwise_adagrad", "table_dtype": "bf16", "smoothing": 0.0},
    ],
    ids=str,
)
def test_every_option_that_is_given_is_obeyed(halves, options):
    model = Recommender(**options, random_state=0).fit(halves[0])
    assert {name: model.settings_[name] for name in options} == options
    assert model.module_.head.architecture.cosine or not options.get("cosine")
    metrics = evaluate(model, halves[1], baseline=True)
    assert metrics["ndcg@10"] > 1.5 * metrics["popularity_ndcg@10"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model": "mlp", "smoothing": 1}, "smoothing works on the GMF part"),
        ({"model": "mlp", "initialization": "spectral"}, "initialization works on the GMF part"),
        ({"loss": "bpr", "popularity_correction": True}, "popularity_correction"),
        ({"smoothing": -1}, "smoothing"),
        ({"initialization": "svd"}, "initialization"),
    ],
    ids=str,
)
def test_what_cannot_be_obeyed_is_refused(halves, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Recommender(**options).fit(halves[0])


def test_the_correction_lets_a_model_learn_popularity_from_popular_negatives():
    rng = np.random.default_rng(0)
    appeal = 1 / np.arange(1, 201)
    items = rng.choice(200, 6000, p=appeal / appeal.sum())
    train = Interactions(rng.integers(1000, size=6000), items)
    options = {"factors": 1, "negative_sampling": "popularity", "epochs": 8, "learning_rate": 0.05}

    def slope(**more):
        model = Recommender("gmf", **options, **more, shared_negatives=True, random_state=0).fit(
            train
        )
        scores = [model.predict(user, model.item_ids_) for user in model.user_ids_[:200]]
        return np.polyfit(np.log(np.bincount(train.item_rows)), np.mean(scores, 0), 1)[0]

    # A logit should rise with the log of the count. Sampling by count^0.75 hides most of that.
    assert slope(popularity_correction=False) < 0.5 < slope()


@pytest.mark.parametrize(
    "options", [{"factors": 16}, {"mlp_dim": 32}, {"dropout": 0.1}, {"head_learning_rate": 1e-3}]
)
def test_a_tower_option_or_a_narrow_width_trains_jointly(halves, options):
    model = Recommender(**options, epochs=1).fit(halves[0], validation=halves[1])
    assert phases(model) == ["train"]
    assert fitted_of(model).scorer().has_tower


def test_a_useless_tower_is_left_out_and_never_ranked_through(halves, capsys, monkeypatch):
    model = Recommender(random_state=0).fit(halves[0], show_progress=True)
    assert selection.DROPPED in capsys.readouterr().err
    assert [record["kept"] for record in model.history_ if "kept" in record] == [False]
    assert not model.module_.head.output.weight[0, :16].any()
    shapes, top_k = [], CheckedBackend.top_k

    def recording(backend, ranked, *arguments):
        shapes.append(ranked.architecture.hidden)
        return top_k(backend, ranked, *arguments)

    monkeypatch.setattr(CheckedBackend, "top_k", recording)
    model.recommend_many()
    assert shapes == [()]


def test_a_tower_that_helps_is_kept_and_leaves_the_gmf_part_alone(capsys):
    """An untrained GMF part leaves everything to learn."""
    train, test = split(planted_interactions(1000, 160, 16), method="random", random_state=0)
    options = {"initialization": "random", "smoothing": 0, "epochs": 0, "random_state": 0}
    options["item_to_item"] = 0
    alone = Recommender(**options).fit(train)
    model = Recommender(**options).fit(train, validation=test, show_progress=True)
    assert selection.KEPT in capsys.readouterr().err
    assert model.history_[-1]["kept"]
    score = evaluate(model, test, k=20)["ndcg@20"]
    assert score == pytest.approx(model.history_[-1]["validation_ndcg@20"])
    assert score > evaluate(alone, test, k=20)["ndcg@20"]
    tables = (each.module_.item_embedding.weight[:, 32:] for each in (model, alone))
    assert torch.equal(*tables)
    assert len(model.recommend_from_history(model.item_ids_[:3])[0]) == 10


def test_a_tower_that_diverges_costs_the_fit_nothing(halves, monkeypatch):
    expected = Recommender(random_state=0).fit(halves[0]).recommend_many()
    monkeypatch.setitem(LEARNING_RATES, "lazy_adam", 1e30)
    model = Recommender(random_state=0).fit(halves[0])
    assert not model.history_[-2]["loss"] < 100
    assert model.recommend_many().equals(expected)


def test_validation_overrules_a_boost_and_a_smoothing_that_mislead(halves):
    pairs = halves[1].to_frame()
    counts = halves[0].to_frame().item.value_counts()
    rare = pairs[pairs.item.map(counts) < counts.median()]
    model = Recommender("mf", random_state=0)
    model.fit(halves[0], validation=Interactions(rare.user, rare.item))
    assert model.settings_["popularity_boost"] == 0
    assert model.fit(halves[0], validation=halves[1]).settings_["popularity_boost"] > 0


def test_progress_names_the_stage_the_time_and_the_best_score(halves, capsys):
    Recommender(random_state=0).fit(halves[0], validation=halves[1], show_progress=True)
    lines = capsys.readouterr().err.splitlines()
    assert all(re.search(r"\[\d+\.\d s\]$", line) for line in lines)
    text = "\n".join(lines)
    assert re.search("spectral start.*epoch 1 +train.*smoothing.*epoch 1 +tower", text, re.S)
    found = re.findall(r"validation ndcg@20 (\S+) in \d+\.\d s, best (\S+)", text)
    scores, best = np.array(found, float).T
    assert best.tolist() == np.maximum.accumulate(scores).tolist()


@pytest.mark.parametrize(("shown", "lines"), [(None, 1), (False, 0)])
def test_compiling_is_announced_once_and_kept_out_of_the_rate(
    halves, capsys, monkeypatch, shown, lines
):
    now, step = [0.0], Trainer.step

    def compiling_step(trainer, positions):
        now[0] += 1
        with CLOCK:
            CLOCK.announce()
            now[0] += 100
        step(trainer, positions)

    monkeypatch.setattr(CLOCK, "seconds", 0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Trainer, "step", compiling_step)
    model = Recommender("mf", epochs=2, batch_size=10**6).fit(halves[0], show_progress=shown)
    assert capsys.readouterr().err.count("compiling kernels") == lines
    assert [record["seconds"] for record in model.history_] == [1, 1]


def test_numba_reports_to_the_clock(monkeypatch):
    import ncf_fast_kernels.cpu  # noqa: F401

    announced, before = [], CLOCK.seconds
    monkeypatch.setattr(CLOCK, "listeners", [lambda: announced.append(True)])
    function = numba.njit(lambda: 1)
    function()
    function()
    assert announced == [True]
    assert CLOCK.seconds > before
