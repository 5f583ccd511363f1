"""With `ordered=True`, each user's rows are in time order."""

import pandas as pd
import pytest

from ncf_fast.cli import main
from ncf_fast.data import Interactions, split

LOG = pd.DataFrame({"user": [2, 1, 2, 1, 2, 2], "item": [9, 8, 7, 5, 9, 6]})
TIMED = [[1, 5, 1], [1, 8, 0], [2, 6, 3], [2, 7, 1], [2, 9, 0]]


def rows(data):
    return data.to_frame().to_numpy().tolist()


def test_each_users_rows_are_numbered(read):
    for data in (
        Interactions(LOG["user"], LOG["item"], ordered=True),
        Interactions.from_frame(LOG, ordered=True),
        read(LOG.to_csv(index=False), ordered=True),
        read("2 9 7\n1 8 5\n2 9 6\n", format="adjacency", ordered=True),
    ):
        assert rows(data) == TIMED
        assert data.latest_timestamps.tolist() == [1, 0, 3, 1, 2]
        assert rows(split(data, test_size=1)[1]) == [[1, 5, 1], [2, 6, 3]]


def test_order_is_not_assumed():
    data = Interactions.from_frame(LOG)
    assert data.timestamps is None
    with pytest.raises(ValueError, match="--ordered"):
        split(data, method="last")


def test_real_timestamps_win_unless_all_are_equal():
    timed = LOG.assign(timestamp=[60, 50, 40, 30, 20, 10])
    data = Interactions.from_frame(timed, ordered=True)
    assert data.timestamps.tolist() == [30, 50, 10, 40, 20]
    assert rows(Interactions.from_frame(timed, timestamp=False, ordered=True)) == TIMED
    assert rows(Interactions.from_frame(LOG.assign(timestamp=0), ordered=True)) == TIMED


def test_order_is_no_time_to_cut_at():
    with pytest.raises(ValueError, match="--timestamp-column"):
        Interactions.from_frame(LOG, ordered=True, since=1)


def test_a_split_file_keeps_the_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOG.to_csv("log.csv", index=False)
    command = "split log.csv --ordered --train a.csv --test b.csv --test-size 1"
    assert main(command.split()) == 0
    assert rows(Interactions.read("a.csv")) == [[1, 8, 0], [2, 7, 1], [2, 9, 0]]
    assert rows(Interactions.read("b.csv")) == [[1, 5, 1], [2, 6, 3]]
