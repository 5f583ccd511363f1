import tracemalloc
from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from ncf_fast.data import Interactions, planted_interactions, split


def rows(data):
    return data.to_frame().to_numpy(object).tolist()


def test_repeats_merge_with_summed_weights_and_the_earliest_time(caplog):
    data = Interactions(
        ["b", "a", "b", "b"], [1, 2, 1, 1], weights=[1, 5, 2, 4], timestamps=[8, 9, 3, 7]
    )
    assert rows(data) == [["a", 2, 5.0, 9], ["b", 1, 7.0, 3]]
    assert data.weights.dtype == np.float32
    assert "merged 2 rows" in caplog.text


def test_pairs_are_sorted_int32_whatever_the_input_order():
    users, items = np.random.default_rng(0).integers(0, 40, (2, 500)) * [[1], [10**12]]
    for data in (Interactions(users, items), Interactions(users[::-1], items[::-1])):
        assert rows(data) == np.unique(np.stack([users, items], 1), axis=0).tolist()
        for array in (data.user_rows, data.item_rows):
            assert (array.dtype, array.flags.c_contiguous, array.flags.writeable) == (
                "i4",
                True,
                True,
            )


def test_weights_follow_their_pairs_among_millions_of_ids():
    # Enough ids that a pair and its position do not fit in 63 bits together.
    ids = np.arange(2**21 + 1)[::-1]
    data = Interactions(ids, ids, weights=ids + 1)
    assert np.array_equal(data.weights, data.user_rows + 1)
    assert np.array_equal(data.item_rows, ids[::-1])


def test_memory_follows_rows_not_users_times_items():
    rng = np.random.default_rng(0)
    users, items = rng.integers(0, 100_000, 1_000_000), rng.integers(0, 50_000, 1_000_000)
    tracemalloc.start()
    data = Interactions(users, items)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data) == len(pd.unique(users * 50_000 + items))
    assert peak < 32 * len(users)


@pytest.mark.parametrize(
    ("users", "options", "cause"),
    [
        ([1], {}, "differ in length"),
        ([1, None], {}, "user id is missing in 1 row"),
        (["a", ""], {}, "user id is missing"),
        (np.ones((2, 2)), {}, "one-dimensional"),
        ([[1], [2]], {}, "not a list"),
        ([1, 1], {"weights": [5, -1]}, "at least 0"),
        ([1, 2], {"weights": [1, np.inf]}, "finite"),
        ([1, 2], {"weights": [1, np.nan]}, "missing"),
        ([1, 1], {"weights": [3e38, 3e38]}, "finite"),
        ([1, 2], {"timestamps": [1, None]}, "timestamp is missing"),
    ],
)
def test_bad_arguments_name_the_cause(users, options, cause):
    with pytest.raises(ValueError, match=cause):
        Interactions(users, [1, 1], **options)


def test_masked_rows_are_left_out(caplog):
    users = np.ma.masked_equal([1, -9, 2, 3], -9)
    items = np.ma.masked_equal(["a", "b", "?", "c"], "?")
    times = np.ma.masked_equal([5, 6, 7, 0], 0)
    assert rows(Interactions(users, items, weights=[1, 2, 3, 4])) == [[1, "a", 1], [3, "c", 4]]
    assert "dropped 2 masked rows" in caplog.text
    assert rows(Interactions(users, items, timestamps=times)) == [[1, "a", 5]]
    assert Interactions([1, -9], [1, 1]).user_ids.find(users[:2]).tolist() == [1, -1]


@pytest.mark.parametrize("step", [1, -1])
def test_dates_among_datetimes_cost_no_time_of_day(step):
    times = [date(2024, 1, 1), datetime(2024, 1, 2, 13, 30)][::step]
    data = Interactions([1, 1], [1, 2], timestamps=times)
    assert np.array_equal(data.timestamps, np.array(times, "datetime64[us]"))


def test_float16_ids_are_read_unless_rounded():
    halves = np.array([1, 2047], np.float16)
    assert rows(Interactions(halves, halves + 0, weights=halves)) == [[1, 1, 1], [2047] * 3]
    with pytest.raises(ValueError, match="float16, which has rounded"):
        Interactions(halves + 2, [1, 2])


def test_there_must_be_an_interaction():
    with pytest.raises(ValueError, match="no interactions"):
        Interactions([], [])


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_drop_rows_aloud_and_leave_ratings_out(make_frame, caplog):
    columns = {"Item": list("abcd"), "userId": [7.0, None, 8.0, 8.0], "rating": [5, 5, 1, 4]}
    data = Interactions.from_frame(make_frame(columns), min_rating=4)
    assert rows(data) == [[7, "a"], [8, "d"]]
    assert data.item_ids.values.tolist() == ["a", "d"]
    assert caplog.messages == ["dropped 1 row with no user id", "dropped 1 row rated below 4"]
    assert Interactions.from_frame(make_frame(columns), weight="rating").weights.tolist() == [
        5,
        1,
        4,
    ]


def test_minimum_counts_hold_together(caplog):
    # Dropping item z starves user 3, which starves item y, which starves user 4.
    frame = pd.DataFrame({"user": [1, 1, 2, 2, 3, 3, 4, 4], "item": list("ababyzya")})
    data = Interactions.from_frame(frame, min_user_count=2, min_item_count=2)
    assert rows(data) == [[1, "a"], [1, "b"], [2, "a"], [2, "b"]]
    assert "dropped 4 pairs, 2 users and 2 items" in caplog.text
    with pytest.raises(ValueError, match="--min-user-count"):
        Interactions.from_frame(frame, min_user_count=3)


def test_a_sparse_matrix_gives_its_non_zero_entries():
    matrix = scipy.sparse.csr_array(([2.0, 0.0, 3.0], ([0, 1, 4], [1, 1, 2])))
    assert rows(Interactions.from_sparse(matrix)) == [[0, 1], [4, 2]]
    assert Interactions.from_sparse(matrix, weighted=True).weights.tolist() == [2, 3]
    with pytest.raises(ValueError, match="negative"):
        Interactions.from_sparse(-matrix)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "parquet", "parquet.gz"])
@pytest.mark.parametrize("as_time", [np.array, lambda t: pd.to_datetime(t, unit="D", utc=True)])
def test_written_data_reads_back(tmp_path, suffix, as_time):
    items = ["NA", "007", 'say "hi", \\"ok', "a\tb", "two\nlines", "é;|::"]
    times = as_time([2, 2, 1, 1, 1, 1])
    data = Interactions([2**53 + 1] * 6, items, weights=np.arange(1, 7) / 7, timestamps=times)
    data.write(tmp_path / f"data.{suffix}")
    (path,) = tmp_path.iterdir()
    again = Interactions.read(path)
    pd.testing.assert_frame_equal(again.to_frame(), data.to_frame())
    assert split(again, method="last", test_size=1)[1].item_ids.values.tolist() == ["007"]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError("disk full")

    path = tmp_path / "data.csv"
    path.write_text("old")
    with pytest.raises(ValueError, match=r"write a \.parquet"):
        Interactions(["a\rb"], [1]).write(path)
    with pytest.raises(ValueError, match="must end in"):
        Interactions([1], [1]).write(tmp_path / "data.xlsx")
    with pytest.raises(FileNotFoundError, match=r"data\.csv"):
        Interactions([1], [1]).write(tmp_path / "absent" / "data.csv")
    monkeypatch.setattr("pyarrow.csv.write_csv", fill_disk)
    with pytest.raises(OSError, match="disk full"):
        Interactions([1], [1]).write(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_planted_data_has_tastes_and_favourites():
    data = planted_interactions(400, 400, 10)
    frame = data.to_frame()
    assert frame.equals(planted_interactions(400, 400, 10).to_frame())
    assert not frame.equals(planted_interactions(400, 400, 10, random_state=1).to_frame())
    assert np.bincount(data.user_rows).tolist() == [10] * 400
    genres = frame[["user", "item"]].map(lambda name: name.partition("-")[0])
    assert 0.7 < (genres["user"] == genres["item"]).mean() < 0.9
    counts = frame["item"].value_counts()
    assert counts["jazz-0000"] > 3 * counts.median()
