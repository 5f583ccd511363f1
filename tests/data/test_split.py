import numpy as np
import pandas as pd
import pytest

from ncf_fast.data import Interactions, planted_interactions, split
from ncf_fast.data.split import SPLIT_METHODS, hold_out


def pairs(data):
    return set(data.to_frame()[["user", "item"]].itertuples(index=False, name=None))


@pytest.fixture(scope="module")
def data():
    return planted_interactions(50, 200, 10)


@pytest.mark.parametrize("method", SPLIT_METHODS)
def test_sides_partition_the_pairs(data, method):
    train, test = split(data, method=method, random_state=0)
    assert (len(train), len(test)) == (400, 100)
    assert pairs(train) | pairs(test) == pairs(data)
    assert test.num_items == len({item for _, item in pairs(test)})


def rows(data):
    return data.to_frame().assign(latest=data.latest_timestamps).to_numpy(object).tolist()


def test_a_random_split_keeps_the_events_of_a_pair_together():
    data = Interactions([1] * 4, list("aaba"), timestamps=[1, 2, 3, 4])
    train, test = split(data, method="random", test_size=0.5, random_state=0)
    assert sorted(rows(train) + rows(test)) == [[1, "a", 1, 4], [1, "b", 3, 3]]


def test_a_later_purchase_does_not_weigh_in_training(read):
    log = "user,item,event,timestamp\n1,10,view,100\n2,11,view,110\n1,11,view,120\n"
    log += "2,12,view,130\n2,10,view,200\n1,10,buy,300\n"
    train, test = split(read(log, event_weights={"view": 1, "buy": 5}), method="time", test_size=1)
    assert train.weights.tolist() == [1, 1, 1, 1]
    assert train.latest_timestamps.tolist() == [100, 120, 110, 130]
    assert rows(test) == [[1, 10, 5, 300, 300], [2, 10, 1, 200, 200]]


def event_log():
    rng = np.random.default_rng(0)
    highs = {"user": 8, "item": 12, "weight": 9, "timestamp": 60}
    return pd.DataFrame({name: rng.integers(1, high, 300) for name, high in highs.items()})


@pytest.mark.parametrize("transform", [None, "log"])
@pytest.mark.parametrize("method", ["last", "time"])
def test_each_side_is_what_its_own_events_would_give(method, transform):
    options = {"weight_transform": transform}
    log = event_log().sort_values("timestamp", kind="stable")
    firsts = log.drop_duplicates(["user", "item"])
    group = (lambda frame: frame["user"]) if method == "last" else lambda frame: frame["user"] * 0
    is_held = log.index.isin(firsts.groupby(group(firsts)).tail(3).index)
    is_late = pd.Series(is_held, log.index).groupby(group(log)).cummax()
    sides = split(Interactions.from_frame(event_log(), **options), method=method, test_size=3)
    for side, events in zip(sides, (log[~is_late], log[is_late]), strict=True):
        expected = Interactions.from_frame(events, **options)
        assert rows(side) == rows(expected)
        assert rows(split(side, test_size=1)[0]) == rows(split(expected, test_size=1)[0])


@pytest.mark.parametrize("transform", [None, "log"])
def test_a_written_file_splits_as_the_data_does(tmp_path, transform):
    data = Interactions.from_frame(event_log(), weight_transform=transform, min_item_count=7)
    data.write(tmp_path / "log.csv")
    again = Interactions.read(tmp_path / "log.csv")
    np.testing.assert_allclose(rows(again), rows(data), rtol=1e-6)
    np.testing.assert_allclose(rows(split(again)[0]), rows(split(data)[0]), rtol=1e-6)


def test_the_default_is_last_wherever_times_differ(data):
    assert pairs(split(data, random_state=0)[1]) == pairs(split(data, method="last")[1])
    frame = data.to_frame()
    at_random = pairs(split(data, method="random", random_state=0)[1])
    for untimed in (frame[["user", "item"]], frame.assign(timestamp=0)):
        assert pairs(split(Interactions.from_frame(untimed), random_state=0)[1]) == at_random


def test_the_seed_decides_a_random_split(data):
    first, again, other = (
        pairs(split(data, method="random", random_state=seed)[1]) for seed in (0, 0, 1)
    )
    assert first == again != other


def test_last_is_per_user_and_time_is_global():
    data = Interactions([1, 1, 1, 2, 2, 3], list("abcabc"), timestamps=[9, 7, 8, 1, 2, 3])
    assert pairs(split(data, method="last", test_size=1)[1]) == {(1, "a"), (2, "b")}
    assert pairs(split(data, method="last", test_size=9)[0]) == {(1, "b"), (2, "a"), (3, "c")}
    assert pairs(split(data, method="time", test_size=2)[1]) == {(1, "a"), (1, "c")}


@pytest.mark.parametrize("method", ["last", "time"])
def test_ties_in_time_go_by_input_order(method):
    data = Interactions([1] * 4, list("dacb"), timestamps=[5, 5, 1, 5])
    train, test = split(data, method=method, test_size=1)
    assert pairs(test) == {(1, "b")}
    assert pairs(split(train, method=method, test_size=1)[1]) == {(1, "a")}


def test_hold_out_leaves_every_user_a_pair():
    user_rows = np.repeat(np.array([0, 2, 3], np.int32), [1, 2, 10])
    for test_size, kept in [(0.99, [1, 1, 1]), (3, [1, 1, 7])]:
        held = hold_out(user_rows, test_size, np.random.default_rng(0))
        assert np.bincount(user_rows[~held])[[0, 2, 3]].tolist() == kept


def test_hold_out_keeps_the_share_among_small_users_and_favours_no_position():
    held = hold_out(np.arange(4000).repeat(3), 0.1, np.random.default_rng(0))
    assert held.sum() == 1200
    assert held.reshape(-1, 3).sum(axis=0) == pytest.approx([400] * 3, abs=60)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "newest"}, "--method"),
        ({"method": "time", "test_size": 500}, "below the 500 pairs"),
        ({"test_size": 1e-9}, "would be empty"),
        *(({"test_size": size}, "--test-size") for size in (0, 1.0, -1, 2.5, np.nan, True, "1")),
    ],
)
def test_bad_options_are_named(data, options, cause):
    with pytest.raises(ValueError, match=cause):
        split(data, **options)


@pytest.mark.parametrize(("timestamps", "cause"), [(None, "has none"), ([0, 0], "all are 0")])
def test_a_split_in_time_needs_times(timestamps, cause):
    with pytest.raises(ValueError, match=cause):
        split(Interactions([1, 1], [1, 2], timestamps=timestamps), method="last")


def test_rows_that_are_only_in_order_cannot_be_split_by_time():
    data = Interactions(np.arange(40) // 8, np.arange(40) % 11, ordered=True)
    for each in (data, data.select(data.user_rows > 0), split(data)[0]):
        with pytest.raises(ValueError, match=r"do not compare two users.*last"):
            split(each, method="time")
