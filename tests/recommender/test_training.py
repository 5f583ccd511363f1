import copy
import logging
import tracemalloc

import numpy as np
import pytest
import torch

from ncf_fast import Interactions, Recommender, evaluate, nn
from ncf_fast.data import planted_interactions
from ncf_fast.training import checkpoints
from ncf_fast.training.initial import new_module
from ncf_fast.training.settings import Settings
from ncf_fast.training.trainer import Trainer
from ncf_fast_kernels import cpu

pytestmark = pytest.mark.usefixtures("repeatable")
SMALL = {"factors": 8, "mlp_dim": 8, "hidden": (16, 8), "random_state": 0}
METRIC = "validation_ndcg@20"


def losses(model):
    return [record["loss"] for record in model.history_]


def assert_same_weights(first, second, **tolerance):
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(first.module_.state_dict(), second.module_.state_dict(), **tolerance)


@pytest.mark.filterwarnings("ignore:ncf_fast is using plain PyTorch")
@pytest.mark.parametrize(
    "options",
    [
        {"model": "mf"},
        {"model": "gmf", "loss": "bce"},
        {"model": "mlp", "loss": "bce", "epochs": 20},
        {"model": "mlp", "loss": "bce", "batch_norm": True},
        {"loss": "bpr", "dropout": 0.2},
        {"loss": "softmax", "cosine": True},
        {"model": "mf", "shared_negatives": True, "negatives": 32, "cosine": True},
        {"shared_negatives": True, "negatives": 8, "negative_sampling": "popularity"},
        {"optimizer": "adam", "weight_decay": 1e-6},
        {"optimizer": "rowwise_adagrad", "learning_rate": None, "table_dtype": "bf16"},
        {"optimizer": "sgd", "learning_rate": None},
        {"negative_sampling": "popularity", "learning_rate_decay": 0.1},
    ],
    ids=str,
)
@pytest.mark.any_device
def test_every_variant_beats_popularity(halves, options):
    model = Recommender(**SMALL | {"epochs": 10, "learning_rate": 0.01} | options).fit(halves[0])
    metrics = evaluate(model, halves[1], baseline=True)
    assert metrics["ndcg@10"] > 1.5 * metrics["popularity_ndcg@10"]


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize(
    "options",
    [
        {"loss": "bpr", "dropout": 0.25, "l2": 0.01},
        {"loss": "bce", "optimizer": "rowwise_adagrad", "negative_sampling": "popularity"},
        {"model": "mf", "shared_negatives": True, "negatives": 20, "cosine": True},
    ],
    ids=str,
)
def test_fused_back_ends_follow_the_references_loss_curve(halves, backend, options):
    pairs = halves[0].to_frame()
    data = Interactions(pairs.user, pairs.item, weights=np.arange(len(pairs)) % 3)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    options = (
        SMALL | {"epochs": 2, "batch_size": 700, "device": device, "precision": "fp32"} | options
    )
    fused, plain = (
        Recommender(**options, backend=name).fit(data) for name in (backend, "reference")
    )
    assert losses(fused) == pytest.approx(losses(plain), rel=1e-3)
    assert losses(fused)[1] < losses(fused)[0]


@pytest.mark.parametrize("loss", ["bpr", "bce", "softmax"])
def test_many_steps_in_one_call_equal_one_step_per_call(halves, monkeypatch, loss):
    options = SMALL | {
        "epochs": 2,
        "loss": loss,
        "dropout": 0.1,
        "batch_size": 100,
        "device": "cpu",
    }
    together = Recommender(**options).fit(halves[0])
    monkeypatch.setattr(Trainer, "steps_per_call", 1)
    assert_same_weights(together, Recommender(**options).fit(halves[0]))


def drawn_batches(monkeypatch):
    """A list that receives each batch that the CPU's sampler draws."""
    batches, sample = [], cpu.operations.sample

    def recording(*arguments):
        batches.append(sample(*arguments))
        return batches[-1]

    monkeypatch.setattr(cpu.operations, "sample", recording)
    return batches


def test_dense_adam_is_torchs(halves, monkeypatch):
    batches = drawn_batches(monkeypatch)
    options = {"optimizer": "adam", "weight_decay": 1e-3, "l2": 0, "loss": "bpr", "device": "cpu"}
    model = Recommender(
        **SMALL, **options, epochs=1, batch_size=500, learning_rate=1e-3, head_learning_rate=1e-3
    ).fit(halves[0])
    module = new_module(Settings(**model.settings_), halves[0].num_users, halves[0].num_items)
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-3, weight_decay=1e-3)
    for users, items, *_ in batches:
        optimizer.zero_grad()
        nn.BPRLoss(module)(users, items[:, 0], items[:, 1:]).backward()
        optimizer.step()
    torch.testing.assert_close(
        model.module_.state_dict(), module.state_dict(), rtol=1e-3, atol=1e-5
    )


def test_one_seed_gives_equal_bits_with_a_hot_item_and_leaves_torchs_generator_alone():
    data = Interactions([*range(4096), *range(50)], [0] * 4096 + list(range(1, 51)))
    state = torch.get_rng_state()
    torch.use_deterministic_algorithms(True)
    try:
        first, second, other = (
            Recommender(**SMALL | {"random_state": seed}, epochs=2, batch_size=4096).fit(data)
            for seed in (1, 1, 2)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_weights(first, second)
    assert losses(first) != losses(other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("in_memory_bytes", [1, 1 << 28], ids=["on disk", "in memory"])
def test_validation_stops_early_and_keeps_the_best_weights(halves, monkeypatch, in_memory_bytes):
    monkeypatch.setattr(checkpoints, "IN_MEMORY_BYTES", in_memory_bytes)
    model = Recommender(**SMALL, learning_rate=0.05).fit(
        halves[0], validation=halves[1], patience=2
    )
    scores = [record[METRIC] for record in model.history_]
    assert int(np.argmax(scores)) == len(scores) - 3
    assert evaluate(model, halves[1], k=20)["ndcg@20"] == pytest.approx(max(scores))


def test_no_options_on_a_handful_of_pairs():
    model = Recommender().fit(Interactions(["a", "a", "b"], ["x", "y", "z"]))
    assert model.recommend("a")[0].tolist() == ["z"]


def test_a_callback_sees_each_epoch_and_can_stop(halves):
    model = Recommender(**SMALL, epochs=9).fit(
        halves[0], callback=lambda r: np.equal(r["epoch"], 2)
    )
    assert len(model.history_) == 2


@pytest.mark.parametrize("model", ["mf", "neumf"])
def test_divergence_names_the_epoch_and_the_remedy_and_keeps_the_old_model(trained, halves, model):
    again = copy.deepcopy(trained).set_params(model=model, learning_rate=1e6)
    with pytest.raises(ValueError, match=r"epoch 1 .*learning_rate"):
        again.fit(halves[0])
    assert_same_weights(again, trained)


def test_users_who_have_seen_everything_or_all_but_one(caplog, monkeypatch):
    items = np.arange(10_000)
    data = Interactions([0] * 10_000 + [1] * 9_999, np.append(items, np.delete(items, 77)))
    batches = drawn_batches(monkeypatch)
    with caplog.at_level(logging.WARNING):
        model = Recommender(**SMALL, epochs=1, device="cpu").fit(data)
    assert "skipped 1 user " in caplog.text
    assert torch.cat([batch.items[:, 1:] for batch in batches]).unique().tolist() == [77]
    assert (model.recommend(0)[0].tolist(), model.recommend(1)[0].tolist()) == ([], [77])
    with pytest.raises(ValueError, match="every user has seen every item"):
        model.fit(Interactions([1, 2], [5, 5]))


def test_nothing_is_as_large_as_users_by_items():
    rng = np.random.default_rng(0)
    users, items = rng.integers(100_000, size=10**6), rng.integers(50_000, size=10**6)
    data, test = Interactions(users, items), Interactions(np.arange(2000), np.arange(2000))
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        model = Recommender("mf", factors=4, epochs=1, negatives=1, device="cpu").fit(data)
        evaluate(model, test)
    numpy_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert 0 < max(largest, numpy_peak) < 2000 * 50_000  # one byte a ranked pair


def test_a_fit_that_cannot_fit_names_the_remedies(halves):
    huge = Recommender(factors=16_384, negatives=65_536, batch_size=4096)
    with pytest.raises(MemoryError, match=r"GB.*rowwise_adagrad.*bf16.*batch_size"):
        huge.fit(halves[0])


@pytest.mark.parametrize(
    "options",
    [
        {"factors": 10**9},
        {"hidden": (8, 0)},
        {"hidden": 8},
        {"negatives": 10**12},
        {"epochs": 1.5},
        {"learning_rate": float("nan")},
        {"dropout": 1},
        {"batch_norm": "False"},
        {"loss": "hinge"},
        {"model": None},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_once_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Recommender(**options)


def test_pretraining_starts_from_the_mean_of_its_two_models(halves):
    train, test = halves
    gmf, mlp = (Recommender(name, **SMALL, epochs=3).fit(train) for name in ("gmf", "mlp"))
    pairs = test.to_frame().head(20)
    joined = Recommender(epochs=0).fit(train, init=(gmf, mlp))
    expected = (gmf.predict(pairs.user, pairs.item) + mlp.predict(pairs.user, pairs.item)) / 2
    np.testing.assert_allclose(joined.predict(pairs.user, pairs.item), expected, atol=1e-5)
    tuned = Recommender(epochs=3, optimizer="sgd", random_state=0).fit(train, init=(gmf, mlp))
    assert losses(tuned)[-1] < losses(tuned)[0]
    with pytest.raises(ValueError, match="in that order"):
        joined.fit(train, init=(mlp, gmf))
    with pytest.raises(ValueError, match="these users and items"):
        joined.fit(planted_interactions(50, 160, 5), init=(gmf, mlp))


def test_only_a_rate_that_the_library_chose_decays(halves):
    chosen, given = (
        Recommender(epochs=0, learning_rate=rate).fit(halves[0]).settings_ for rate in (None, 0.01)
    )
    assert chosen["learning_rate_decay"] > given["learning_rate_decay"] == 0


def test_fine_tuning_at_the_defaults_keeps_what_pre_training_learned(halves):
    train, test = halves
    parts = [Recommender(name, epochs=12, random_state=0).fit(train) for name in ("gmf", "mlp")]
    joined, tuned = (
        Recommender(epochs=epochs, random_state=0).fit(train, init=parts) for epochs in (0, 2)
    )
    assert tuned.settings_["learning_rate"] == 0.001 < parts[0].settings_["learning_rate"]
    assert evaluate(tuned, test)["ndcg@10"] > 0.95 * evaluate(joined, test)["ndcg@10"]
