import datetime

import numpy as np
import pandas as pd
import pytest

from ncf_fast.data import Interactions

LOG = (
    "user,item,event,date,quantity\n"
    "1,a,view,2024-01-01,1\n"
    "1,a,buy,2024-01-05,2\n"
    "1,b,impression,2024-01-05,\n"
    "2,b,view,2024-01-09,1\n"
)
WEIGHTS = {"view": 1, "buy": 5}


def rows(data):
    return data.to_frame().drop(columns="timestamp", errors="ignore").to_numpy(object).tolist()


def test_events_are_weighted_and_the_others_dropped_aloud(read, caplog):
    assert rows(read(LOG, event_weights=WEIGHTS)) == [[1, "a", 6], [2, "b", 1]]
    assert "dropped 1 row of other events ('impression')" in caplog.text
    assert read(LOG, event_weights=WEIGHTS, weight="quantity").weights.tolist() == [11, 1]
    assert rows(read(LOG, event_weights=WEIGHTS, weight=False)) == [[1, "a"], [2, "b"]]
    assert rows(read(LOG, event_weights={"buy": 1, "veiw": 1})) == [[1, "a", 1]]
    assert "no row has the event 'veiw'" in caplog.text


def test_numbered_events_match_however_they_are_stored():
    for kinds in ([1, 4, None], ["1", "4.0", ""], pd.Categorical([1, 4, 2])):
        frame = pd.DataFrame({"user": 1, "item": list("abc"), "kind": kinds})
        data = Interactions.from_frame(frame, event="kind", event_weights={1: 2, "4": 3})
        assert rows(data) == [[1, "a", 2], [1, "b", 3]]


def test_the_log_is_taken_after_merging(read):
    data = read(LOG, event_weights=WEIGHTS, weight_transform="log")
    assert data.weights == pytest.approx(np.log([7, 2]))


@pytest.mark.parametrize(
    "since",
    [
        "2024-01-05",
        datetime.date(2024, 1, 5),
        np.datetime64("2024-01-05"),
        pd.Timestamp("2024-01-05T01:00+01:00"),
    ],
)
@pytest.mark.parametrize("unit", [None, "s", "ms", "ns"])
def test_a_window_holds_its_start_and_not_its_end_before_merging(since, unit):
    times = np.array(["2024-01-01", "2024-01-05", "2024-01-09"], f"datetime64[{unit or 's'}]")
    times = times if unit is None else times.astype(np.int64)
    frame = pd.DataFrame({"user": 1, "item": list("aab"), "time": times})
    data = Interactions.from_frame(frame, since=since, until="2024-01-09")
    assert rows(data) == [[1, "a"]]
    assert data.timestamps[0] == times[1]


def test_a_bound_on_another_scale_is_said_aloud(read, caplog):
    assert len(read("1,10,1700000000\n1,11,1700000009\n", since=2024)) == 2
    assert "since= (--since) drops no row" in caplog.text


def test_a_weight_of_zero_is_no_interaction(read, caplog):
    data = read("user,item,weight\n1,10,1\n1,11,0\n2,11,1\n2,12,0\n")
    assert rows(data) == [[1, 10, 1], [2, 11, 1]]
    assert data.num_items == 2
    assert "dropped 2 rows with a weight of 0" in caplog.text
    assert rows(Interactions([1, 1], [10, 11], weights=[1, 0])) == [[1, 10, 1]]
    with pytest.raises(ValueError, match="every weight is 0"):
        read("user,item,weight\n1,10,0\n")


def test_raw_weights_are_said_aloud_and_can_be_turned_off(read, caplog):
    mild, heavy = (f"user,item,weight\n1,a,3\n1,b,5\n1,c,{most}\n" for most in (9, 90_000))
    assert read(heavy, weight=False).weights is None
    read(heavy, weight_transform="log")
    read(mild, weight="weight")
    assert not caplog.messages
    read(mild)
    read(heavy, weight="weight")
    assert ["heavy-tailed" in message for message in caplog.messages] == [False, True]
    assert caplog.text.count("weight=False") == caplog.text.count("weight_transform=") == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"event": "event"}, "needs event_weights"),
        ({"event_weights": {"like": 1}}, "nothing is left.*'view', 'buy'"),
        ({"event_weights": {"buy": -1}}, "'buy' must be at least 0"),
        ({"event_weights": ["buy"]}, "must map events"),
        ({"weight_transform": "log"}, "needs weights"),
        ({"weight_transform": "sqrt"}, "one of log"),
        ({"since": "01/02/2024"}, "such as 2024-01-31"),
        ({"since": 2024}, "cannot be compared"),
        ({"until": "2020-01-01"}, "leaves no row"),
        ({"until": "2024-01-05", "timestamp": 4, "event_weights": WEIGHTS}, "cannot be compared"),
    ],
)
def test_bad_options_name_the_cause(read, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(LOG, **options)
