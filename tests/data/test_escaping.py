"""No CSV or TSV that we write holds a formula, and our reader gives the same ids back."""

import csv

import pandas as pd
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ncf_fast.cli import main
from ncf_fast.data import Interactions
from ncf_fast.data.write import write_frames

IDS = ["=1+1", "'=1+1", "''=1+1", "@x", "+1", "-1", "\t=1", " a", "a", "a ", "'tis", "'", "NA"]
PIECES = [*"'=+-@ \t\n\u00a0\",;a7\\", "NA", "\\N", "#N/A", "NULL"]


def cells(path, column="item"):
    with open(path, newline="") as file:
        rows = csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ",")
        return [row[column] for row in rows]


def write_pairs(items, path, escape_formulas=True):
    Interactions([1] * len(items), items).write(path, escape_formulas=escape_formulas)


def write_lists(items, path):
    write_frames([pd.DataFrame({"user": 1, "item": items, "rank": 1, "score": -0.5})], path, True)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("write", [write_pairs, write_lists])
def test_formulas_are_text_and_read_back(tmp_path, name, write):
    write(IDS, tmp_path / name)
    written = cells(tmp_path / name)
    assert not [cell for cell in written if cell.lstrip().startswith(tuple("=+-@"))]
    assert {"'=1+1", "a", "'tis", "NA"} <= set(written)
    assert Interactions.read(tmp_path / name).item_ids.values.tolist() == sorted(IDS)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join), min_size=1),
    st.sampled_from(["a.csv", "a.tsv"]),
    st.sampled_from([write_pairs, write_lists]),
)
def test_any_ids_read_back(tmp_path_factory, items, name, write):
    path = tmp_path_factory.getbasetemp() / name
    items = items[:10] + [str(n) for n in range(50)]  # or they might pass for lists of ids
    write(items, path)
    assert set(map(str, Interactions.read(path).item_ids.values)) == set(items)


def test_without_escapes_ids_are_written_as_they_are_or_refused(tmp_path):
    path = tmp_path / "a.csv"
    write_pairs(["'=1", "=1"], path, escape_formulas=False)
    assert cells(path) == Interactions.read(path).item_ids.values.tolist() == ["'=1", "=1"]
    for items in (["'=1", "a"], [" a"], ["7", "NULL"]):
        with pytest.raises(ValueError, match="would not read back"):
            write_pairs(items, path, escape_formulas=False)


def test_only_text_files_hold_escapes(tmp_path):
    write_pairs(["'=1", "7", "NULL"], tmp_path / "a.parquet")
    assert Interactions.read(tmp_path / "a.parquet").item_ids.values.tolist() == [
        "'=1",
        "7",
        "NULL",
    ]


def test_split_escapes_unless_told_not_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("user,item,time\n-1,@x,1\n-1,=1+1,2\n")
    command = ["split", "log.csv", "--train", "a.csv", "--test", "b.tsv", "--test-size", "1"]
    for flags, expected in (([], "'=1+1"), (["--no-escape-formulas"], "=1+1")):
        assert main(command + flags) == 0
        assert cells(tmp_path / "b.tsv") == [expected]
        assert cells(tmp_path / "b.tsv", "user") == ["-1"]


def test_parquet_may_start_with_an_empty_block(tmp_path):
    frames = [pd.DataFrame({"item": pd.Series(items, dtype=object)}) for items in ([], ["a"])]
    write_frames(frames, tmp_path / "a.parquet", True)
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict() == {"item": ["a"]}
