"""Whatever a file holds, reading gives pairs or a ValueError, in bounded memory."""

import gzip
import io
import json
import tracemalloc

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ncf_fast.data import Features, Interactions

CSV = 'user,item,weight,event,date\n1,"a, b",2,view,2024-01-13\n2,c,1.5,buy,2024-02-01\n'
FRAME = pd.read_csv(io.StringIO(CSV))
TABLES = [
    ("csv", CSV.encode()),
    ("csv", b"1::10::5::978300760\n1::11::3::978302109\n2::10::4::978301968\n"),
    ("csv", b"1\t10\n2\t11\n"),
    ("adjacency", b"0 10 11\n1 12\n"),
    ("counted", b"2 10 11\n1 12\n"),
    ("negatives", b"(0,9)\t5\t6\n(2,8)\t5\n"),
    ("jsonl", FRAME.to_json(orient="records", lines=True).encode()),
    ("parquet", FRAME.to_parquet()),
]
MARKS = [
    *'",;|: \t\n\r\\[]{}0-\0\x1f\ufeff\u00b2\uff11',
    "NaN",
    "null",
    "1e999",
    "9" * 400,
    "\\ud800",
]
EDITS = st.tuples(
    st.floats(0, 1),
    st.sampled_from([0, 0, 1, 2, 10]),
    st.sampled_from([mark.encode() for mark in MARKS]) | st.binary(max_size=3),
)
OPTIONS = [
    *[{}] * 4,
    {"header": True, "user": 1, "item": 0},
    {"header": False, "delimiter": " "},
    {"skip_rows": 1, "encoding": "latin-1"},
    {"weight": 2, "weight_transform": "log"},
    {"min_rating": 2, "rating": 2},
    {"event_weights": {"buy": 2}},
    {"since": "2000-12-31T22:30"},
]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(TABLES), st.lists(EDITS, max_size=5), st.sampled_from(OPTIONS), st.booleans()
)
def test_a_mutated_table_gives_pairs_or_a_value_error(table, edits, options, as_features):
    format, content = table
    for share, removed, added in edits:
        at = int(share * len(content))
        content = content[:at] + added + content[at + removed :]
    try:
        if as_features and not options:
            result = Features.read(io.BytesIO(content), format=format, separator=" ")
        else:
            result = Interactions.read(io.BytesIO(content), format=format, **options).to_frame()
    except ValueError as error:
        assert "\n" not in str(error)  # noqa: PT017
    else:
        assert len(result) > 0


def long_line(start):
    """300 MB on one line, in 300 KB of gzip."""
    return gzip.compress(start) + gzip.compress(b"x" * 10**6) * 300


@pytest.mark.parametrize(
    ("make", "options", "limit"),
    [
        (lambda: long_line(b""), {"name": "a.csv.gz"}, "16,000,000"),
        (lambda: long_line(b""), {"name": "a.csv.gz", "skip_rows": 1}, "16,000,000"),
        (lambda: long_line(b'user,item\n1,"a\n'), {"name": "a.csv.gz"}, "16,000,000"),
        (lambda: long_line(b'{"user": "'), {"name": "a.jsonl.gz"}, "16,000,000"),
        (lambda: "ab," * 10**6, {}, "100,000"),
        (lambda: "user,item\n" + "1,2\n" * 400 + "ab," * 10**6, {}, "100,000"),
        (lambda: json.dumps(dict.fromkeys(range(100_001))), {"name": "a.jsonl"}, "100,000"),
        (lambda: '{"user": 1, "item": ' + "[" * 2000 + "]" * 2000 + "}", {"name": "a.json"}, "500"),
    ],
)
def test_a_limit_is_named_before_much_is_in_memory(read, make, options, limit):
    content = make()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"the limit of {limit}"):
            read(content, **options)
        assert tracemalloc.get_traced_memory()[1] < 100 * 10**6
    finally:
        tracemalloc.stop()


def test_what_lies_within_the_limits_is_read(read):
    assert len(read("user,item" + ",x" * 20_000 + "\n1,2" + ",3" * 20_000)) == 1
    assert len(read('user,item,note\n1,2,"' + "a," * 200_000 + '"')) == 1
    record = {"user": 1, "item": 2, "note": "[" * 1000, "visits": [[]] * 1000}
    assert len(read(json.dumps(record), "a.jsonl")) == 1
