"""Models with features: cold ids, new ids, files and resuming."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ncf_fast import Features, Interactions, Recommender
from ncf_fast.cli import main
from ncf_fast.fitted import storage
from ncf_fast.fitted.record import fitted_of
from ncf_fast.training import memory, selection
from ncf_fast.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("repeatable")
SMALL = {"factors": 8, "mlp_dim": 8, "hidden": (8,), "learning_rate": 0.02, "random_state": 0}
NEW_ITEMS = ["jazz-new", "rock-new"]


def genres(ids):
    """The generated ids start with their genre."""
    ids = list(ids)
    return Features(ids, [each.split("-")[0] for each in ids])


def share_of(genre, items):
    return np.mean([item.startswith(genre) for item in items])


def fans(model, genre):
    return [user for user in model.user_ids_ if user.startswith(genre)]


def assert_fans_prefer(model, genre, item, other):
    users = fans(model, genre)
    assert (model.predict(users, item) > model.predict(users, other)).mean() > 0.9


def weights(model):
    return fitted_of(model).weights()


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


@pytest.fixture(scope="module")
def train(halves):
    return halves[0]


@pytest.fixture(scope="module")
def tags(train):
    return {
        "item_features": genres([*train.item_ids.values, *NEW_ITEMS]),
        "user_features": genres([*train.user_ids.values, "jazz-newcomer"]),
    }


@pytest.fixture(scope="module")
def fitted(train, tags):
    return Recommender(random_state=0).fit(train, **tags)


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.parametrize(
    "options",
    [
        {"random_state": 0},
        {"model": "mf", "table_dtype": "bf16", "optimizer": "rowwise_adagrad", "random_state": 0},
        SMALL | {"loss": "bce", "epochs": 6},
        SMALL | {"model": "mlp", "loss": "bpr", "epochs": 6},
    ],
    ids=["default", "mf", "neumf", "mlp"],
)
def test_ids_without_pairs_are_placed_by_their_tags(train, tags, options):
    model = Recommender(**options).fit(train, **tags)
    assert model.item_ids_.tolist() == [*train.item_ids.values, *NEW_ITEMS]
    assert_fans_prefer(model, "jazz", "jazz-new", "rock-new")
    assert_fans_prefer(model, "rock", "rock-new", "jazz-new")
    assert share_of("jazz", model.recommend("jazz-newcomer")[0]) >= 0.8


def test_new_items_reach_the_lists_of_their_fans_alone(fitted):
    lists = fitted.recommend_many(k=20)
    shown_to = lists.user[lists.item == "jazz-new"]
    assert len(shown_to) > 0.8 * len(fans(fitted, "jazz"))
    assert share_of("jazz", shown_to) > 0.6


def test_known_items_lose_nothing(fitted, halves):
    plain = Recommender(random_state=0).fit(halves[0])
    assert fitted.score(halves[1]) > 0.95 * plain.score(halves[1])


def test_cold_ids_change_nothing_else_and_can_as_well_be_added_later(train, fitted):
    warm = {"item_features": genres(train.item_ids.values)}
    later = Recommender(random_state=0).fit(
        train, **warm, user_features=genres(train.user_ids.values)
    )
    assert len(later.item_ids_) == train.num_items
    assert later.add_items(genres(NEW_ITEMS)).add_users(genres(["jazz-newcomer"])) is later
    assert_same_weights(later, fitted)


def test_items_with_the_same_tags_score_alike_and_take_turns(model):
    model.add_items(genres(["jazz-twin"]))
    users = fans(model, "jazz")
    first, second = model.predict(users, "jazz-new"), model.predict(users, "jazz-twin")
    np.testing.assert_allclose(first, second, rtol=1e-4)
    assert 0 < (first > second).mean() < 1


def test_new_tags_move_a_cold_item_and_not_one_with_pairs(model, fitted):
    known = model.item_ids_[0]
    model.add_items(Features(["jazz-new", known], ["rock", "rock"]))
    assert len(model.item_ids_) == len(fitted.item_ids_)
    users = model.user_ids_
    np.testing.assert_allclose(*(model.predict(users, item) for item in NEW_ITEMS), atol=1e-3)
    np.testing.assert_array_equal(model.predict(users, known), fitted.predict(users, known))


def test_partial_fit_keeps_every_row_in_place_and_learns_new_tags(model, fitted, halves):
    users = fans(model, "jazz")[:15]
    pairs = Interactions(users * 2, ["bebop-1"] * 15 + ["jazz-new"] * 15)
    model.partial_fit(pairs, item_features=genres(["bebop-1", "bebop-2", "rock-newer"]))
    assert model.item_ids_.tolist() == [*fitted.item_ids_, "bebop-1", "bebop-2", "rock-newer"]
    assert model.user_ids_.tolist() == fitted.user_ids_.tolist()
    assert_fans_prefer(model, "jazz", "bebop-2", "rock-new")
    assert_fans_prefer(model, "rock", "rock-newer", "bebop-2")
    assert "jazz-new" not in model.recommend(users[0], k=200)[0]
    assert model.score(halves[1]) > 0.93 * fitted.score(halves[1])


def test_partial_fit_undoes_the_smoothing_whatever_was_added(model, train):
    model.add_items(genres(f"jazz-{number}x" for number in range(200)))
    before = copy.deepcopy(model)
    model.partial_fit(train.to_frame()[["user", "item"]], epochs=0)
    torch.testing.assert_close(weights(model), weights(before), rtol=0, atol=1e-4)


def test_partial_fit_gives_features_to_a_model_that_had_none(train, tags):
    model = Recommender(random_state=0).fit(train).partial_fit(train, epochs=1, **tags)
    assert_fans_prefer(model, "jazz", "jazz-new", "rock-new")


def test_a_failed_update_leaves_the_tags_as_they_were(model, fitted, train, monkeypatch):
    monkeypatch.setattr("ncf_fast.training.partial_fit.Smoother.apply", None)
    with pytest.raises(TypeError):
        model.partial_fit(train.to_frame()[["user", "item"]], epochs=1)
    assert_same_weights(model, fitted)


def test_updates_from_several_threads_all_count(model):
    def update(number):
        if number % 2:
            return model.add_items(genres([f"jazz-{number}x"]))
        return model.partial_fit(Interactions(["someone"], [f"jazz-{number}x"]), epochs=1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(update, range(6)))
    assert set(model.item_ids_) >= {f"jazz-{number}x" for number in range(6)}


@pytest.mark.parametrize("kept", [True, False])
def test_the_towers_turn_reaches_the_tags_only_if_it_is_kept(halves, tags, monkeypatch, kept):
    monkeypatch.setattr(selection, "TOWER_ERRORS", -1e9 if kept else 1e9)
    model = Recommender(epochs=1, random_state=0).fit(halves[0], validation=halves[1], **tags)
    untrained = Recommender(epochs=0, random_state=0).fit(halves[0], **tags)
    mlp_parts = [weights(each)["item_tags.weights"][:, :32] for each in (model, untrained)]
    assert fitted_of(model).scorer().has_tower == kept
    assert torch.equal(*mlp_parts) != kept


def test_early_stopping_goes_back_to_the_best_epochs_tags(halves, tags):
    options = SMALL | {"learning_rate": 0.2}
    stopped = Recommender(**options).fit(halves[0], validation=halves[1], patience=1, **tags)
    best = Recommender(**options, epochs=len(stopped.history_) - 1).fit(halves[0], **tags)
    assert_same_weights(stopped, best)


@pytest.mark.parametrize(
    "options", [SMALL | {"dropout": 0.1}, {"random_state": 0}], ids=["neumf", "default"]
)
def test_a_run_resumes_exactly_from_the_middle_of_an_epoch(
    train, tags, tmp_path, monkeypatch, options
):
    whole = Recommender(**options, epochs=3).fit(train, **tags)
    calls = iter(range(10**6))
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "steps_per_call", 20)
        patch.setattr(Trainer, "agree", lambda *_: next(calls) == 4)
        with pytest.raises(SystemExit):
            Recommender(**options, epochs=3).fit(train, checkpoint=tmp_path / "run", **tags)
    assert storage.load(tmp_path / "run", torch.device("cpu")).snapshot.progress["done"] > 0
    assert "jazz-new" in Recommender.load(tmp_path / "run").item_ids_

    again = Recommender(**options, epochs=3)
    for other in ({}, tags | {"item_features": genres(train.item_ids.values)}):
        with pytest.raises(ValueError, match="trained with other features"):
            again.fit(train, checkpoint=tmp_path / "run", resume=True, **other)
    assert_same_weights(again.fit(train, checkpoint=tmp_path / "run", resume=True, **tags), whole)


def test_a_saved_model_keeps_its_tags(model, tmp_path):
    model.save(tmp_path / "tagged")
    copies = Recommender.load(tmp_path / "tagged"), pickle.loads(pickle.dumps(model))
    for each in (model, *copies):
        each.add_items(genres(["folk-new"]))
    for each in copies:
        assert each.recommend_many().equals(model.recommend_many())


@pytest.mark.parametrize("damage", ["weights", "lists"])
def test_a_file_whose_tags_do_not_fit_is_refused(model, tmp_path, damage):
    record = fitted_of(model)
    tags = record.item_tags
    wrong = {"weights": tags.weights[1:], "lists": tags.lists._replace(items=tags.lists.items + 1)}
    record.item_tags = tags._replace(**{damage: wrong[damage]})
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="item tags do not fit"):
        Recommender.load(tmp_path / "model")


def test_what_cannot_be_used_is_counted(train, caplog):
    known = train.item_ids.values[3:].tolist()
    ids, values = [*known, "a", "a", "b", "c"], ["any"] * len(known) + ["any", "x", "y", None]
    model = Recommender("mf", epochs=1).fit(train, item_features=Features(ids, values))
    assert caplog.messages == [
        "no tags for 3 items with pairs",
        "left out 2 item tags that training never saw",
        "gave the average row to 2 items with no pairs, and no tags that training saw",
    ]
    caplog.clear()
    model.add_items(Features(["d", "e", "e"], ["any", "any", "z"]))
    assert caplog.messages == ["left out 1 item tag that training never saw"]
    scores = model.predict(model.user_ids_[0], list("adebc"))
    np.testing.assert_allclose(scores, scores[[0, 0, 0, 3, 3]], atol=1e-3)


def test_features_that_do_not_fit_are_refused_by_name(train, trained, tags):
    with pytest.raises(ValueError, match="item_features has tags for no item of the data"):
        Recommender().fit(train, item_features=Features([1, 2], ["a", "a"]))
    with pytest.raises(TypeError, match="user_features must be Features, not dict"):
        Recommender().fit(train, user_features={"a": ["b"]})
    with pytest.raises(ValueError, match="item ids are integers, but item_features has text"):
        Recommender().fit(
            Interactions([1, 2], [1, 2]), item_features=Features(["1", "x"], ["a", "a"])
        )
    with pytest.raises(ValueError, match="has learned no item tags"):
        trained.add_items(tags["item_features"])
    with pytest.raises(TypeError, match="user_features must be Features, not NoneType"):
        trained.add_users(None)


def test_text_ids_can_follow_features_whose_ids_looked_like_integers():
    pairs = Interactions([1, 1, 2, 3], ["7", "8", "x", "7"])
    model = Recommender(epochs=1).fit(pairs, item_features=Features([7, 9], ["a", "a"]))
    assert model.add_items(Features(["y"], ["a"])).item_ids_.tolist() == ["7", "8", "x", "9", "y"]


def test_a_neumf_starts_from_parts_that_have_cold_ids(train, tags):
    parts = [Recommender(name, **SMALL, epochs=3).fit(train, **tags) for name in ("gmf", "mlp")]
    model = Recommender(epochs=1, random_state=0).fit(train, init=parts, **tags)
    assert_fans_prefer(model, "jazz", "jazz-new", "rock-new")


def test_the_memory_check_counts_the_tags(train, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 10**8)
    model = Recommender("mf", factors=64, epochs=0, device="cpu").fit(train)
    many = Features([train.item_ids.values[0]] * 10**5, np.arange(10**5))
    for learn in (model.fit, model.partial_fit):
        with pytest.raises(MemoryError, match=r"tags 0\.1"):
            learn(train, item_features=many)


def test_the_command_line_fits_and_updates_with_features(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train.write("pairs.csv")
    rows = [f"{item},{item.split('-')[0]}|any" for item in (*train.item_ids.values, "jazz-new")]
    (tmp_path / "items.csv").write_text("\n".join(["item,genres", *rows]))
    (tmp_path / "more.csv").write_text("item,genres\nrock-new,rock|any\n")
    common = "fit pairs.csv --epochs 2 --item-features-separator |"
    assert main(f"{common} --item-features items.csv -o first".split()) == 0
    assert main(f"{common} --item-features more.csv --update first -o second".split()) == 0
    assert_fans_prefer(Recommender.load("second"), "rock", "rock-new", "jazz-new")
    capsys.readouterr()
    assert main(["info", "second", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model"]["item_tags"] == 9
