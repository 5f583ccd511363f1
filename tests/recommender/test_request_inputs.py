"""Lists and histories that come from tables."""

import io

import numpy as np
import pandas as pd
import pytest

from ncf_fast import Interactions, Recommender
from ncf_fast.cli import main

EVENTS = pd.DataFrame({"user": [1, 1, 1, 2, 2, 2], "video": [7, 7, 7, 5, 9, 9]})


@pytest.fixture(scope="module")
def model():
    data = Interactions(np.repeat(np.arange(12), 3), np.arange(36) * 5 % 12)
    return Recommender("mf", factors=4, epochs=1, random_state=0).fit(data)


@pytest.fixture
def recommend(model, tmp_path, capsys):
    def recommend(flag, table):
        model.save(tmp_path / "model")
        (tmp_path / "table.csv").write_text(table)
        words = ["recommend", tmp_path / "model", "--user", 0, flag, tmp_path / "table.csv"]
        assert main(list(map(str, words))) == 0
        return pd.read_csv(io.StringIO(capsys.readouterr().out))

    return recommend


@pytest.mark.parametrize("column", ["weight", "label", "liked", "rating"])
def test_every_row_of_a_users_list_counts(model, recommend, column):
    first, second, *others = model.recommend(0)[0].tolist()
    table = f"user,item,{column}\n0,{first},0\n0,{second},1\n"
    assert recommend("--exclude-by-user", table)["item"].tolist() == others
    assert recommend("--items-by-user", table)["item"].tolist() == [first, second]


def test_titles_come_by_the_models_ids(recommend):
    rows = [f"{11 - item + 5},{item},Book {item}" for item in range(12)]
    lists = recommend("--titles", "\n".join(["isbn,book_id,title", *rows]))
    assert lists["title"].tolist() == [f"Book {item}" for item in lists["item"]]


@pytest.mark.parametrize("normalize", [False, True])
def test_value_counts_are_weights(model, normalize):
    counts = EVENTS["video"].value_counts(normalize=normalize)
    expected = model.recommend_from_history({7: 3, 9: 2, 5: 1})
    np.testing.assert_allclose(model.recommend_from_history(counts), expected, atol=1e-5)


def test_other_numbers_by_id_are_refused(model):
    for numbers in (EVENTS.groupby("video").size(), pd.Series({7: 3, 9: 2})):
        with pytest.raises(ValueError, match="to_dict"):
            model.recommend_from_history(numbers)
    with pytest.raises(ValueError, match="to_dict"):
        model.recommend(0, exclude=EVENTS["video"].value_counts())
    with pytest.raises(ValueError, match="to_dict"):
        model.recommend_many(EVENTS["user"].value_counts())


def test_a_column_is_its_values(model):
    expected = model.recommend_from_history([5, 9])
    for column in (EVENTS["video"][3:], EVENTS.set_index("user")["video"][2], pd.Series([5, 9])):
        np.testing.assert_array_equal(model.recommend_from_history(column), expected)
