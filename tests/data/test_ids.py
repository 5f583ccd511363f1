import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ncf_fast.data import Ids, Interactions, UnknownIdError

AWKWARD_IDS = ["007", "7", "NA", str(2**53 + 1), "f" * 64, "=1+1", "[bold]", "Café", "7.5"]


def user_ids(values):
    return Interactions(values, [0] * len(values)).user_ids


def test_awkward_ids_stay_distinct_and_come_back_as_given():
    ids = user_ids(AWKWARD_IDS)
    assert ids.values.tolist() == sorted(AWKWARD_IDS)
    assert ids.take(ids.rows(AWKWARD_IDS)).tolist() == AWKWARD_IDS


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([10, 9, -3], [-3, 9, 10]),
        (["10", "9", "9.0"], [9, 10]),
        ([7, "7", 7.0, 8], [7, 8]),
        ([2**53 + 1, 2.0], [2, 2**53 + 1]),
        ([str(2**63 - 1), "1"], [1, 2**63 - 1]),
        ([2**63, 1], ["1", str(2**63)]),
        (np.array([2**63, 1], np.uint64), ["1", str(2**63)]),
        ([1.5, 2.0, 1e12], ["1.5", "1000000000000", "2"]),
        (["+7", "7"], ["+7", "7"]),
        ([7, "7", "a"], ["7", "a"]),
        (np.array(["b", "a"]), ["a", "b"]),
        (pd.Series(["b", "a"], dtype=pd.CategoricalDtype(["z", "b", "a"])), ["a", "b"]),
        (pl.Series(["b", "a"], dtype=pl.Categorical), ["a", "b"]),
        (pa.chunked_array([["b"], ["a", "b"], ["c"]]), ["a", "b", "c"]),
    ],
)
def test_ids_are_integers_only_when_all_are_plain_integers(given, expected):
    values = user_ids(given).values
    assert values.tolist() == expected
    assert values.dtype == (object if isinstance(expected[0], str) else np.int64)


@pytest.mark.parametrize("values", [np.array([2.0**53]), np.array([2.0**24], np.float32)])
def test_floats_that_may_have_been_rounded_are_refused(values):
    with pytest.raises(ValueError, match="rounded"):
        user_ids(values)


def test_an_id_is_found_by_its_text():
    wanted = [7, "7", 7.0, np.int32(7), "007", 7.5, None, 0, 2**70, 99]
    assert Ids([9, 7, 0]).find(wanted).tolist() == [1, 1, 1, 1, -1, -1, -1, 2, -1, -1]
    assert Ids(["x", "7", "007"]).find(wanted).tolist() == [1, 1, 1, 1, 2, -1, -1, -1, -1, -1]
    assert Ids([9, 7]).find(Ids(["a", "7"])).tolist() == [-1, 1]
    assert Ids(["a", "7"]).find(pd.Series([7.0, np.nan])).tolist() == [1, -1]
    assert Ids(["a"]).find([]).dtype == np.int64


def test_single_lookups_agree_with_bulk_lookups():
    names = [f"{'zé𝄞ﬁ'[n % 4]}{n * 7919 % 5000}" for n in range(5000)]
    ids = Ids(names)
    assert ids.find(names).tolist() == list(range(5000))
    assert [ids.find([name])[0] for name in names[::97]] == list(range(0, 5000, 97))
    assert ids.find(["", "z", "\U0010ffff", None]).tolist() == [-1] * 4


def test_an_unknown_id_is_a_key_error_that_reads_cleanly():
    with pytest.raises(KeyError) as caught:
        Ids(["a"]).rows(["a", "b", "c"], kind="item")
    assert isinstance(caught.value, UnknownIdError)
    assert str(caught.value) == "unknown item 'b' (and 1 more)"


def test_one_string_is_not_taken_for_a_list_of_letters():
    with pytest.raises(ValueError, match="must be a sequence"):
        Ids(["a", "b"]).find("ab")


def test_take_keeps_the_shape_and_refuses_padding():
    assert Ids(["a", "b"]).take([[1, 0], [1, 1]]).tolist() == [["b", "a"], ["b", "b"]]
    with pytest.raises(IndexError):
        Ids([4, 5]).take([-1])


def test_extending_keeps_old_rows_and_the_kind_of_id():
    extended = Ids([5, 9]).extended(Ids([1, 9]))
    assert extended.values.tolist() == [5, 9, 1]
    assert extended.find([1, 9]).tolist() == [2, 1]
    assert Ids(["a", "7"]).extended(Ids([7, 8])).values.tolist() == ["a", "7", "8"]
    with pytest.raises(ValueError, match="'x' cannot join"):
        Ids([5]).extended(Ids(["6", "x"]))


@pytest.mark.parametrize("values", [[3, -1, 2**62], AWKWARD_IDS])
def test_ids_survive_as_numeric_arrays(values):
    arrays = Ids(values).to_arrays()
    assert all(array.dtype.kind in "iu" for array in arrays.values())
    assert Ids.from_arrays(arrays).values.tolist() == values


def saved(offsets, text):
    return {"offsets": np.array(offsets, np.int64), "utf8": np.frombuffer(text, np.uint8)}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "must be int64"),
        ({"integers": np.array([1.0])}, "must be int64"),
        ({"integers": np.array([1, 2, 1])}, "not distinct"),
        (saved([0, 1, 2, 3], b"aba"), "not distinct"),
        (saved([0, 9], b"ab"), "offsets"),
        (saved([0, 9, 2], b"ab"), "offsets"),
        (saved([], b""), "offsets"),
        (saved([0, 1, 2], "é".encode()), "UTF-8"),
    ],
)
def test_damaged_arrays_are_refused(arrays, cause):
    with pytest.raises(ValueError, match=cause):
        Ids.from_arrays(arrays)
