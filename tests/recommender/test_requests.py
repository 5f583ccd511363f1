"""Unknown ids, lists for each user, weights, shortlists, vectors, and the files that they reach."""

import csv
import io
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from ncf_fast import Interactions, Recommender, UnknownIdError, cli, nn
from ncf_fast.data import Ids


def untrained(data, model="neumf", **options):
    torch.manual_seed(0)
    module = nn.NCF(data.num_users, data.num_items, model, **options)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    return Recommender.from_module(module, data)


@pytest.fixture(scope="module")
def shop():
    """Item 100 + i has 12 - i users, who are those from i up."""
    pairs = [(user, 100 + item) for user in range(12) for item in range(user + 1)]
    return untrained(Interactions(*zip(*pairs, strict=True)))


def lists_of(frame):
    return {user: rows["item"].tolist() for user, rows in frame.groupby("user", sort=False)}


def test_the_default_raises_and_names_the_option(shop):
    for call in (
        lambda: shop.recommend(99),
        lambda: shop.recommend(0, exclude=[100, 99]),
        lambda: shop.recommend_many([0], items={0: [99]}),
        lambda: shop.recommend_many(exclude={99: [100]}),
        lambda: shop.similar_items(99),
        lambda: shop.predict(0, 99),
        lambda: shop.recommend_from_history({99: 2}),
    ):
        with pytest.raises(UnknownIdError, match=r'99.*unknown="skip"'):
            call()
    with pytest.raises(ValueError, match=r'empty.*unknown="skip"'):
        shop.recommend_from_history([])
    for call in (shop.recommend, shop.predict):
        with pytest.raises(ValueError, match="unknown must be one of"):
            call(0, 100, unknown="ignore")


def test_skip_leaves_unknown_ids_out_and_counts_them(shop, caplog):
    items, _ = shop.recommend(0, exclude=[101, "new", 999], unknown="skip")
    assert items.tolist() == shop.recommend(0, exclude=[101])[0].tolist()
    assert "2 items" in caplog.text
    assert shop.recommend(0, items=[999, 105], unknown="skip")[0].tolist() == [105]
    assert shop.recommend_many([99, 1], unknown="skip").equals(shop.recommend_many([1]))
    assert shop.recommend_many([99], items={99: [100]}, unknown="skip").empty
    for call in (shop.recommend, shop.similar_items, shop.recommend_from_history):
        assert [len(part) for part in call(99, unknown="skip")] == [0, 0]
    for unknown in ("skip", "popular"):
        scores = shop.predict([0, 99, 0], [101, 101, 99], unknown=unknown)
        np.testing.assert_array_equal(scores, [shop.predict(0, 101)[0], np.nan, np.nan])


def test_popular_gives_an_unknown_user_the_allowed_items_with_the_most_users(shop):
    options = {"k": 3, "exclude": [101, 999], "unknown": "popular"}
    for items, scores in (
        shop.recommend("guest", **options),
        shop.similar_items(99, **options),
        shop.recommend_from_history([], **options),
        shop.recommend_from_history([99], **options),
    ):
        assert (items.tolist(), scores.tolist()) == ([100, 102, 103], [12, 10, 9])
    assert shop.recommend(99, items=[109, 101, 104], **options)[0].tolist() == [104, 109]
    own = shop.recommend(1, 2)[0].tolist()
    frame = shop.recommend_many([99, 1, 98], 2, exclude={98: [100]}, unknown="popular")
    assert list(lists_of(frame).items()) == [(99, [100, 101]), (1, own), (98, [101, 102])]
    frame = shop.recommend_many(["guest", 1], 2, items={"guest": [111]}, unknown="popular")
    assert lists_of(frame) == {"guest": [111], "1": own}


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("shortlist", [None, 6])
def test_each_user_gets_their_own_lists(halves, backend, shortlist):
    model = untrained(halves[0], backend=backend)
    users, catalog = model.user_ids_[:40].tolist(), model.item_ids_
    exclude = {user: set(model.recommend(user, 3)[0]) for user in users[::2]}
    items = {users[0]: catalog[:30], users[1]: [], users[2]: catalog[7], users[3]: None}
    for given in (
        {"items": items, "exclude": exclude},
        {"items": catalog[::2], "exclude": exclude},
        {"items": items, "exclude": catalog[:3]},
        {"exclude": catalog[:90]},
    ):
        found = lists_of(model.recommend_many(users, 4, shortlist=shortlist, **given))
        for user in users:
            own = {name: x.get(user) if isinstance(x, dict) else x for name, x in given.items()}
            expected, _ = model.recommend(user, 4, shortlist=shortlist, **own)
            assert found.get(user, []) == expected.tolist()


def test_the_keys_of_a_mapping_are_users_and_not_items(shop):
    best = shop.recommend(2)[0].tolist()
    assert lists_of(shop.recommend_many([2], exclude={"2": [best[0]]})) == {2: best[1:]}
    with pytest.raises(ValueError, match="only recommend_many"):
        shop.recommend(2, exclude={2: [best[0]]})


def test_the_weights_of_a_history_count(trained):
    def jazz_in_the_list(**weights):
        history = {f"{genre}-000{n}": weights[genre] for genre in weights for n in range(3)}
        return sum(item.startswith("jazz") for item in trained.recommend_from_history(history)[0])

    assert jazz_in_the_list(jazz=50, folk=1) >= 8
    assert jazz_in_the_list(jazz=1, folk=50) <= 2
    other = "folk-0000"
    plain = trained.recommend_from_history(["jazz-0000", other])
    equal = trained.recommend_from_history({other: 3, "jazz-0000": 3, "jazz-0001": 0})
    np.testing.assert_array_equal(equal[1], plain[1])
    for weight in (-1, np.nan, np.inf, "often", [1], None):
        with pytest.raises(ValueError, match="history"):
            trained.recommend_from_history({other: weight})


def test_a_shortlist_is_the_gmf_parts_best_ranked_by_the_whole_model(halves):
    model = untrained(halves[0], factors=2)
    user, catalog = model.user_ids_[5], model.item_ids_
    by_gmf = catalog[np.argsort(-model.item_vectors() @ model.user_vectors()[5])]
    options = {"k": 5, "exclude_seen": False, "exclude": by_gmf[0]}
    found = model.recommend(user, shortlist=8, **options)
    np.testing.assert_equal(found, model.recommend(user, items=by_gmf[1:9], **options))
    exact = model.recommend(user, **options)
    assert found[0].tolist() != exact[0].tolist()
    np.testing.assert_equal(model.recommend(user, shortlist=1000, **options), exact)
    with pytest.raises(ValueError, match="shortlist, which cannot be below k"):
        model.recommend(user, 5, shortlist=4)
    mlp = untrained(halves[0], "mlp")
    for call in (mlp.item_vectors, lambda: mlp.recommend_many(shortlist=50)):
        with pytest.raises(ValueError, match="no GMF part"):
            call()


@pytest.mark.parametrize(
    "options", [{"model": "mf"}, {"model": "gmf", "cosine": True, "dtype": torch.bfloat16}], ids=str
)
def test_the_vectors_give_the_score_but_for_a_constant(halves, options):
    model = untrained(halves[0], **options)
    users, items = model.user_vectors(), model.item_vectors()
    assert users.dtype == items.dtype == np.float32
    scores = model.predict(model.user_ids_[3], model.item_ids_)
    assert np.ptp(scores - items @ users[3]) < 1e-4 * np.ptp(scores)
    items[:] = 0
    np.testing.assert_array_equal(model.predict(model.user_ids_[3], model.item_ids_), scores)


@pytest.mark.parametrize("count", [1, 5, 40, 1000])
def test_text_ids_are_found_however_many_are_asked_for(count):
    names = [f"é{number}" for number in np.random.default_rng(0).permutation(2001)]
    wanted = ["é0", "é999", "", None, "a", "é9999", "ü", *names][:count]
    expected = [names.index(name) if name in names else -1 for name in wanted]
    assert Ids(names).find(wanted).tolist() == expected


@pytest.fixture
def awkward(tmp_path):
    untrained(Interactions(["a", "b", "c"], ["x\r=1+1", "=2", "日本"])).save(tmp_path / "model")
    return Recommender.load(tmp_path / "model")


def test_a_carriage_return_in_an_id_starts_no_row(awkward, tmp_path):
    awkward.recommend_many(["c"], output=tmp_path / "a.csv", escape_formulas=True)
    with open(tmp_path / "a.csv", newline="") as file:
        assert sorted(row["item"] for row in csv.DictReader(file)) == ["'=2", "x\r=1+1"]


def test_an_output_has_the_format_that_its_name_says_or_is_refused(awkward, tmp_path):
    for name, read in (("a.jsonl", lambda p: pd.read_json(p, lines=True)), ("a.txt", pd.read_csv)):
        awkward.recommend_many(output=tmp_path / name, escape_formulas=False)
        expected = awkward.recommend_many()
        pd.testing.assert_frame_equal(read(tmp_path / name), expected, check_dtype=False)
    for name in ("a.xlsx", "a.csv.zst", "a.json.gz"):
        with pytest.raises(ValueError, match="the formats are"):
            awkward.recommend_many(output=tmp_path / name, escape_formulas=False)
        assert not (tmp_path / name).exists()


def test_stdout_is_utf_8_whatever_the_locale(awkward, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli.main(["recommend", str(tmp_path / "model"), "--all"]) == 0
    assert "日本".encode() in sys.stdout.buffer.getvalue()


def test_the_command_takes_users_and_lists_from_files(shop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shop.save("model")
    (tmp_path / "users").write_bytes(b"\xef\xbb\xbf1\r\n\r\n99\r\n")
    (tmp_path / "stock").write_text("100\n101\n105\n999\n")
    (tmp_path / "own.csv").write_text("user,item\n1,105\n99,100\n")
    command = "recommend model --users-file users --items-file stock --exclude-by-user own.csv"
    assert cli.main(f"{command} --items 107 --unknown popular --shortlist 10".split()) == 0
    found = lists_of(pd.read_csv(io.StringIO(capsys.readouterr().out)))
    assert found == {1: [107], 99: [101, 105, 107]}
    for words, cause in (
        (command, "--unknown skip"),
        (f"{command} --exclude 100", "cannot be combined"),
        (f"{command} --output stock", "named twice"),
        ("recommend absent --all --output a.xlsx", "the formats are"),
        ("recommend model --similar-items 100 --shortlist 20", "need --user"),
    ):
        assert cli.main(words.split()) == 1
        assert cause in capsys.readouterr().err
