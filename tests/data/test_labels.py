"""A row that says "no" is no positive."""

import io

import pandas as pd
import polars as pl
import pytest

from ncf_fast.data import Interactions


def table(name, values):
    rows = "".join(f"{k // 4},{100 + k},{value}\n" for k, value in enumerate(values))
    return rows if name is None else f"user,item,{name}\n{rows}"


def items(data):
    return (data.item_ids.values - 100).tolist()


@pytest.mark.parametrize(
    ("name", "no", "yes"),
    [
        ("label", 0, 1),
        ("label:float", "0.0", "2.0"),
        ("clicked", 0, 1),
        ("clicks", 0, 7),
        ("event", "impression", "click"),
        ("Event Type", "Not-Interested", "share"),
        ("verb", "remove_from_cart", "purchase"),
        ("feedback", "dislike", "like"),
        ("feedback", 0, 1),
        ("rating", -1, 1),
        ("vote", -1, "+1"),
        ("is_recommended", "false", "true"),
        ("voted_up", "False", "True"),
        ("thumbs", "down", "up"),
        ("liked", "N", ""),
        ("skipped", "true", "false"),
        (None, 0, 1),
        (None, "dislike", "like"),
    ],
)
def test_rows_that_say_no_are_dropped_and_counted(read, caplog, name, no, yes):
    content = table(name, [no, yes, no, yes, no])
    assert items(read(content)) == [1, 3]
    assert "dropped 3 rows whose column" in caplog.text
    assert len(read(content, label=False)) == 5


@pytest.mark.parametrize("liked", [range(1000), range(499, 2000, 500)], ids=["first", "rare"])
def test_the_whole_column_decides_and_not_its_start(read, liked):
    values = [int(k in liked) for k in range(2000)]
    assert items(read(table("rating", values))) == list(liked)
    assert len(read(table("rating", [*values, 8]))) == 2001


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("is_mobile", [0, 1]),
        ("verified", ["false", "true"]),
        ("rating", [0, 7, 10]),
        ("rating", [0, 0]),
        ("score", [-0.5, 0, 1]),
        ("vote", [0, 1, 12]),
        ("event_type", [0, 1]),
        ("event", ["view", "buy"]),
        ("feedback", ["no", *(f"remark {letter * 3}" for letter in "abcdefghijklmnopqrstuvwxyz")]),
        ("title", ["Skip", "Heat", "Up"]),
    ],
)
def test_a_column_that_is_no_verdict_drops_nothing(read, caplog, name, values):
    assert len(read(table(name, values))) == len(values)
    assert not caplog.messages


def test_every_kind_of_table_is_judged_alike(read):
    columns = {"user": [1, 1, 2], "item": [100, 101, 102], "liked": [False, True, None]}
    columns |= {"feedback": [{"text": "no"}] * 3, "rating": [0, 3, 5]}
    frame = pd.DataFrame(columns)
    lines = frame.to_json(orient="records", lines=True)
    assert items(Interactions.from_frame(frame)) == [1, 2]
    assert items(Interactions.from_frame(pl.DataFrame(columns))) == [1, 2]
    assert items(read(frame.to_parquet(), "a.parquet")) == [1, 2]
    assert items(Interactions.read(io.StringIO(lines), format="jsonl")) == [1, 2]


def test_the_user_overrules_the_names(read):
    assert items(read(table("kept", [0, 1]), label="kept")) == [1]
    assert items(read(table("clicked", [0, 1]), rating="clicked", min_rating=0)) == [0, 1]
    shown = read(table("event", ["impression", "click"]), event_weights={"impression": 1})
    assert items(shown) == [0]


def test_doubt_about_the_label_names_the_option(read):
    funnel = "user,item,clicked,bought\n1,100,0,0\n1,101,1,0\n1,102,1,1\n"
    unnamed = "1,100,1700000000,0\n1,101,1700000001,1\n1,102,1700000002,1\n"
    for content, label in ((funnel, "clicked"), (unnamed, 3)):
        with pytest.raises(ValueError, match=r"--label-column.*--no-label"):
            read(content)
        assert items(read(content, label=label)) == [1, 2]


def test_a_label_leaves_the_weights_in_use(read):
    assert read("user,item,label,weight\n1,100,0,2\n1,101,1,3\n").weights.tolist() == [3]
