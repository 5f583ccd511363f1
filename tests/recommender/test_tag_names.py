"""A tag is the same tag in every table that has it, however many columns that has."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ncf_fast import Features, Interactions, Recommender
from ncf_fast.fitted.record import fitted_of

ITEMS = np.arange(12)
GENRE = [f"g{item % 3}" for item in ITEMS]
BRAND = [f"b{item % 2}" for item in ITEMS]


def table(ids, **columns):
    return Features.from_frame(pd.DataFrame({"item": ids, **columns}))


def fit(features):
    data = Interactions(np.repeat(np.arange(12), 3), np.arange(36) * 5 % 12)
    return Recommender("mf", factors=4, epochs=1, random_state=0).fit(data, item_features=features)


def learned_tags(model, features):
    """The tags, of those that training saw, that the model gives a new item."""
    tags = fitted_of(model.add_items(features)).item_tags
    rows = tags.lists_of(features.ids).items
    return sorted(tags.names.take(rows[tags.is_learned[rows]]))


def test_one_column_matches_a_model_of_several():
    model = fit(table(ITEMS, genre=GENRE, brand=BRAND))
    for new in (table([20], genre="g1"), table([21], genres="g1"), Features([22], ["g1"])):
        assert learned_tags(model, new) == ["genre=g1"]
    assert learned_tags(model, Features([23], ["genre=g1"])) == ["genre=g1"]
    assert learned_tags(model, table([24], brand="g1")) == []
    scores = model.predict(0, [20, 21, 22, 23])
    np.testing.assert_allclose(scores, scores[0], rtol=1e-3)


def test_several_columns_match_a_model_of_one():
    model = fit(table(ITEMS, genre=ITEMS % 3 + 2))
    assert learned_tags(model, table([20], genre=3, brand=4)) == ["genre=3"]
    assert learned_tags(model, table([21], kind=3)) == ["genre=3"]


def test_several_columns_match_a_model_whose_tags_name_no_column():
    model = fit(Features(ITEMS, GENRE))
    for item in (20, 21):
        assert learned_tags(model, table([item], genre="g1", brand="b0")) == ["g1"]
    with pytest.raises(ValueError, match="any of the columns 'brand', 'genre'"):
        model.add_items(table([22], genre="g1", brand="g2"))


def test_a_text_of_two_columns_needs_its_column():
    model = fit(table(ITEMS, size=ITEMS % 3 + 6, brand=ITEMS % 2 + 7))
    assert learned_tags(model, table([20], size=7)) == ["size=7"]
    with pytest.raises(ValueError, match="could be any of 'brand=7', 'size=7'"):
        model.add_items(Features([21], [7]))


def test_flags_match_in_every_form():
    model = fit(table(ITEMS, Folk=ITEMS % 2, Jazz=1 - ITEMS % 2))
    for new in (
        table([20], Folk=0, Jazz=1),
        table([21], Jazz=True),
        table([22], genre="Jazz", year=1999),
        Features([23], ["Jazz"]),
    ):
        assert learned_tags(model, new) == ["Jazz"]


def test_codes_that_happen_to_be_0_and_1_stay_codes():
    model = fit(table(ITEMS, shelf=ITEMS % 3, colour=ITEMS % 4))
    assert learned_tags(model, table([20], shelf=0, colour=1)) == ["colour=1", "shelf=0"]
    assert learned_tags(model, table([21], shelf=0, colour=0)) == ["colour=0", "shelf=0"]


def test_partial_fit_trains_the_tag_that_the_model_has():
    model = fit(table(ITEMS, genre=GENRE, brand=BRAND))
    model.partial_fit(
        Interactions([0, 1], [20, 21]), item_features=table([20, 21], genre=["g1", "g7"])
    )
    names = fitted_of(model).item_tags.names.values.tolist()
    assert names == ["brand=b0", "brand=b1", "genre=g0", "genre=g1", "genre=g2", "genre=g7"]


def test_flags_match_a_model_that_learned_their_zeros_too():
    model = fit(Features(ITEMS, [[f"folk={n % 2}", f"jazz={n % 3 == 0}"] for n in ITEMS]))
    assert learned_tags(model, table([20], Folk=1, Jazz="False")) == ["folk=1", "jazz=False"]


def test_the_second_releases_models_match_fewer_and_more_columns():
    path = Path(__file__).parents[1] / "fixtures/format-2-release/tagged.safetensors"
    model = Recommender.load(path, device="cpu")
    assert learned_tags(model, table([500], genre="g0")) == ["genre=g0"]
    model.add_users(table(["one"], age="a1")).add_users(table(["two"], age="a1", plan="free"))
    np.testing.assert_allclose(model.predict("one", 500), model.predict("two", 500), rtol=1e-3)
