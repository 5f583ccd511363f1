"""Caps by group, explanations, and removing users and items."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from ncf_fast import Features, Interactions, Recommender
from ncf_fast.cli import main
from ncf_fast.data import UnknownIdError
from ncf_fast.fitted import caps


@pytest.fixture(scope="module")
def model(halves):
    options = {"recency": 1, "item_to_item": 2, "trend": 0.5}
    return Recommender(factors=32, epochs=2, random_state=0, **options).fit(halves[0])


def best_subset(items, scores, groups, most, k):
    for size in range(min(k, len(items)), 0, -1):
        allowed = [
            list(chosen)
            for chosen in combinations(range(len(items)), size)
            if not (pd.Series([groups.get(items[at]) for at in chosen]).value_counts() > most).any()
        ]
        if allowed:
            return items[max(allowed, key=lambda chosen: scores[chosen].sum())].tolist()
    return []


@pytest.mark.parametrize("seed", range(12))
def test_capped_lists_are_the_best_of_all_subsets(model, monkeypatch, seed):
    monkeypatch.setattr(caps, "DEEPER", 2)
    monkeypatch.setattr(caps, "MOST_ENTRIES", 20)
    rng = np.random.default_rng(seed)
    stock = rng.choice(model.item_ids_, 9, replace=False)
    labels = ["a", "a", "a", "b", 7, None][: rng.integers(3, 7)]
    groups = {item: labels[rng.integers(len(labels))] for item in stock[seed % 2 :]}
    k, most = int(rng.integers(1, 5)), int(rng.integers(1, 3))
    capped = {"groups": pd.Series(groups) if seed % 3 else groups, "max_per_group": most}
    user, history = model.user_ids_[seed], model.item_ids_[:3]
    for ask, who in (
        (model.recommend, user),
        (model.recommend, "guest"),
        (model.recommend_from_history, history),
        (model.similar_items, stock[0]),
    ):
        expected = best_subset(*ask(who, 9, items=stock, unknown="popular"), groups, most, k)
        assert ask(who, k, items=stock, unknown="popular", **capped)[0].tolist() == expected
    many = model.recommend_many(model.user_ids_[:12], k, items=stock, **capped)
    for name, own in many.groupby("user"):
        assert own.item.tolist() == model.recommend(name, k, items=stock, **capped)[0].tolist()


def test_a_capped_list_reaches_the_last_item_of_the_catalog(model):
    user = model.user_ids_[0]
    ranking, _ = model.recommend(user, 1000)
    groups = dict.fromkeys(model.item_ids_, "all") | {ranking[-1]: "other"}
    for items in (
        model.recommend(user, groups=groups, max_per_group=2)[0],
        model.recommend_many(model.user_ids_[:9], groups=groups, max_per_group=2).item[:3],
    ):
        assert items.tolist() == ranking[[0, 1, -1]].tolist()


def test_groups_may_spell_ids_in_another_way():
    model = Recommender(epochs=0).fit(Interactions([1, 2, 3, 4], [1, 2, 3, 4]))
    for groups in ({"2": "a", "3": "a", "4": "a"}, pd.Series("a", [2.0, 3.0, 4.0, 9.0])):
        assert len(model.recommend(1, groups=groups, max_per_group=1)[0]) == 1


def test_bad_caps_are_refused(model):
    item = model.item_ids_[0]
    for options, complaint in (
        ({"groups": {}}, "need each other"),
        ({"max_per_group": 1}, "need each other"),
        ({"groups": {}, "max_per_group": 0}, "max_per_group"),
        ({"groups": ["a"], "max_per_group": 1}, "mapping or a Series"),
        ({"groups": pd.Series([1, 2], [item, item]), "max_per_group": 1}, "only one group"),
        ({"groups": {each: ["a"] for each in model.item_ids_}, "max_per_group": 1}, "only one"),
        ({"groups": {"no item": 1}, "max_per_group": 1}, "none of the model's items"),
    ):
        with pytest.raises((ValueError, TypeError), match=complaint):
            model.recommend(model.user_ids_[0], **options)


def test_a_history_is_oldest_first():
    data = Interactions([1, 1, 1, 1, 2], ["b", "c", "a", "b", "d"], timestamps=[1, 2, 3, 4, 5])
    model = Recommender(epochs=0).fit(data)
    assert model.history(1).tolist() == ["c", "a", "b"]
    assert model.history(3, unknown="skip").tolist() == []
    with pytest.raises(UnknownIdError):
        model.history(3)


@pytest.mark.parametrize("options", [None, {"model": "gmf", "factors": 16}], ids=str)
def test_an_explanations_items_lower_the_score_more_than_others_do(model, halves, options):
    if options is not None:
        model = Recommender(**options, random_state=0).fit(halves[0])
    falls = []
    for user in model.user_ids_[:30]:
        (item,), _ = model.recommend(user, 1)
        history, (why, shares) = model.history(user).tolist(), model.explain(user, item)
        assert set(why) <= set(history)
        assert (np.diff(shares) <= 0).all()
        assert model.explain(user, item, 100)[1].sum() == pytest.approx(1)
        others = [each for each in history if each not in why][-len(why) :]
        left = ([each for each in history if each not in out] for out in (why, others))
        scores = [model.recommend_from_history(each, items=[item])[1][0] for each in left]
        falls.append(scores[0] < scores[1])
    assert np.mean(falls) >= 0.8


def test_a_tower_has_no_explanation_and_an_unknown_id_follows_its_option(model, trained):
    with pytest.raises(ValueError, match="trained tower"):
        trained.explain(trained.user_ids_[0], trained.item_ids_[0])
    with pytest.raises(UnknownIdError):
        model.explain(model.user_ids_[0], "no item")
    assert model.explain("guest", model.item_ids_[0], unknown="skip")[0].tolist() == []


@pytest.fixture
def tagged(halves):
    data = halves[0]
    users, items = data.user_ids.values, data.item_ids.values
    user_tags = [["everyone", f"mail-of-{user}"] for user in users]
    features = {
        "user_features": Features(users, user_tags, allow_distinct=True),
        "item_features": Features(items, [item.split("-")[0] for item in items]),
    }
    return Recommender(factors=32, epochs=1, item_to_item=2, trend=1).fit(data, **features)


def test_a_removed_user_leaves_the_file_and_the_others_lists_stay(tagged, halves, tmp_path):
    gone, before = tagged.user_ids_[[0, 7]], tagged.recommend_many()
    assert tagged.remove_users(gone) is tagged
    tagged.save(tmp_path / "model")
    assert not any(user.encode() in (tmp_path / "model").read_bytes() for user in gone)
    model = Recommender.load(tmp_path / "model")
    pd.testing.assert_frame_equal(
        model.recommend_many(), before[~before.user.isin(gone)].reset_index(drop=True), atol=1e-5
    )
    model.partial_fit(Interactions(model.user_ids_[:1], model.item_ids_[:1]))
    assert not set(gone) & set(model.user_ids_)
    with pytest.raises(UnknownIdError):
        model.remove_users([model.user_ids_[0], gone[0]])
    assert len(model.remove_users(gone, unknown="skip").user_ids_) == halves[0].num_users - 2


def test_a_removed_item_leaves_every_list_and_history(tagged, tmp_path):
    user = tagged.user_ids_[0]
    gone, history = tagged.recommend(user, 1)[0][0], tagged.history(user).tolist()
    expected = tagged.recommend(user, exclude=[gone])
    tagged.remove_items(gone)
    assert tagged.recommend(user)[0].tolist() == expected[0].tolist()
    np.testing.assert_allclose(tagged.recommend(user)[1], expected[1], atol=1e-5)
    assert tagged.remove_items(history[1]).history(user).tolist() == history[:1] + history[2:]
    tagged.remove_items(history, unknown="skip").save(tmp_path / "model")
    assert gone.encode() not in (tmp_path / "model").read_bytes()
    assert len(Recommender.load(tmp_path / "model").recommend(user)[0]) == 10
    with pytest.raises(ValueError, match="would have no pairs"):
        tagged.remove_items(tagged.item_ids_)


def test_the_commands_give_what_python_does(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m")
    user, items = model.user_ids_[0], model.item_ids_
    groups = pd.Series([item.split("-")[0] for item in items], pd.Index(items, name="item"))
    groups.rename("genre").to_csv("groups.csv")

    def items_of(line):
        assert main(line.split()) == 0
        header, *rows = (row.split(",") for row in capsys.readouterr().out.split())
        return [row[header.index("item")] for row in rows]

    capped = model.recommend(user, groups=groups, max_per_group=1)[0].tolist()
    assert items_of(f"recommend m --user {user} --groups groups.csv --max-per-group 1") == capped
    assert items_of(f"explain m {user}") == model.history(user).tolist()
    assert items_of(f"explain m {user} {capped[0]}") == model.explain(user, capped[0])[0].tolist()
    assert main(f"remove m --users {user} --items {items[0]} -o m".split()) == 0
    (tmp_path / "empty.csv").write_text("user,item\n")
    assert main(["fit", "empty.csv", "--update", "m", "-o", "m"]) == 0
    assert Recommender.load("m").item_ids_.tolist() == items[1:].tolist()
    assert user not in Recommender.load("m").user_ids_
