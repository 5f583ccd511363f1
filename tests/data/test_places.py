"""Folders, globs, lists, streams and compressions, and the types that Parquet brings."""

import gzip
import io
import os
import subprocess
import sys
import threading
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ncf_fast.data import Interactions
from ncf_fast.data.arrays import distinct_values, to_arrow
from ncf_fast.data.interactions import as_interactions

CSV = "user,item\n1,a\n2,b\n"
TABLE = pa.table({"user": [1, 2], "item": ["a", "b"]})
PAIRS = [[1, "a"], [2, "b"]]


def pairs(data):
    return data.to_frame()[["user", "item"]].to_numpy(object).tolist()


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def fill(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"1.csv": "user,item\n1,a\n", "2.csv": "item;user\nb;2\n", "3.csv": "user,item\n"},
        {"1": "1,a\n", "2": "", "3": "2,b\n", "_SUCCESS": "", ".1.crc": b"\0"},
        {"1.parquet": parquet(TABLE[:1]), "2.parquet": parquet(TABLE[1:])},
        {"1.parquet": parquet(TABLE[:1]), "2.jsonl": '{"item": "b", "user": "2"}'},
    ],
    ids=["csv", "no header", "parquet", "mixed"],
)
def test_a_folder_a_glob_and_a_list_are_one_table(tmp_path, files):
    fill(tmp_path, files)
    listed = sorted(tmp_path.glob("[0-9]*"))
    for places in (tmp_path, f"{tmp_path}/*", f"{tmp_path}/**", listed):
        assert pairs(as_interactions(places)) == PAIRS


def test_ids_keep_their_text_where_files_differ_in_type(tmp_path):
    later = pa.table({"user": ["001"], "item": ["a"]})
    fill(tmp_path, {"1.parquet": parquet(TABLE), "2.parquet": parquet(later)})
    assert Interactions.read(tmp_path).user_ids.values.tolist() == ["001", "1", "2"]


def test_partition_folders_are_columns(tmp_path):
    table = TABLE.append_column("event", pa.array(["view", "add to cart"]))
    pq.write_to_dataset(table, tmp_path, partition_cols=["event", "user"])
    assert pairs(Interactions.read(tmp_path)) == PAIRS
    assert pairs(Interactions.read(tmp_path, event_weights={"add to cart": 1})) == PAIRS[1:]


@pytest.mark.parametrize(
    ("second", "options", "cause"),
    [
        ("user,title\n1,a\n", {}, r"2\.csv: the columns are 'user', 'title', but in the first"),
        ("3,c\n", {}, r"2\.csv: there is no header"),
        (CSV + "3\n", {}, r"2\.csv: line 4 has 1 column"),
        (CSV, {"format": "counted"}, "one file"),
    ],
)
def test_a_file_that_does_not_fit_is_named(tmp_path, second, options, cause):
    with pytest.raises(ValueError, match=cause):
        Interactions.read(fill(tmp_path, {"1.csv": CSV, "2.csv": second}), **options)


def test_nothing_to_read(tmp_path, read):
    with pytest.raises(ValueError, match=r"0 files.*no interactions"):
        Interactions.read(tmp_path)
    with pytest.raises(FileNotFoundError):
        Interactions.read(tmp_path / "*.csv")
    fill(tmp_path, {"a1.csv": "user,item\n9,z\n"})
    assert pairs(read(CSV, "a[1].csv")) == PAIRS


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("gzip", "gzip"), ("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4"), ("br", "brotli")],
)
def test_compressed_files(read, suffix, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(CSV.encode())
    content = sink.getvalue().to_pybytes()
    assert pairs(read(content, f"a.csv.{suffix}")) == PAIRS
    with pytest.raises(ValueError, match=f"not a whole {codec} file"):
        read(content[:-3], f"a.csv.{suffix}")


def test_parquet_named_after_its_inner_codec(read):
    assert pairs(read(parquet(TABLE), "a.parquet.gzip")) == PAIRS


def test_streams_are_read_and_left_open(tmp_path):
    fill(tmp_path, {"a.jsonl.gz": gzip.compress(b'{"user":1,"item":"a"}\n{"user":2,"item":"b"}')})
    for stream, options in (
        (io.StringIO(CSV.replace("\n", "\r\n")), {}),
        (io.BytesIO(CSV.encode("utf-16")), {"encoding": "utf-16"}),
        (io.BytesIO(parquet(TABLE)), {"format": "parquet"}),
        (gzip.GzipFile(tmp_path / "a.jsonl.gz"), {}),
    ):
        with stream:
            assert pairs(Interactions.read(stream, **options)) == PAIRS
            assert not stream.closed


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
@pytest.mark.parametrize(
    ("name", "content"),
    [("a", CSV.encode()), ("a.gz", gzip.compress(CSV.encode())), ("a.parquet", parquet(TABLE))],
    ids=["text", "gzip", "parquet"],
)
def test_a_pipe_is_read_once(tmp_path, name, content):
    os.mkfifo(tmp_path / name)
    threading.Thread(target=fill, args=(tmp_path, {name: content}), daemon=True).start()
    assert pairs(Interactions.read(tmp_path / name)) == PAIRS


def test_reading_after_the_main_thread_has_returned(tmp_path):
    fill(tmp_path, {"1.csv": CSV, "2.parquet": parquet(TABLE)})
    program = (
        "import sys, threading\n"
        "import ncf_fast\n"
        "def late():\n"
        "    threading.main_thread().join()\n"
        "    print(len(ncf_fast.Interactions.read(sys.argv[1])))\n"
        "threading.Thread(target=late).start()\n"
    )
    result = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert result.stdout.strip() == b"2", result.stderr


def test_uuids_are_their_canonical_text(read):
    ids = [uuid.UUID(int=1), uuid.UUID(int=2**128 - 1)]
    for kind in (pa.binary(16), pa.binary(), *([pa.uuid()] if hasattr(pa, "uuid") else [])):
        users = pa.array([*(id.bytes for id in ids), None], kind)
        data = read(parquet(pa.table({"user": users, "item": [1, 2, 3]})), "a.parquet")
        assert data.user_ids.values.tolist() == list(map(str, ids))


def test_uuids_as_python_bytes_are_found_again():
    ids = [uuid.UUID(int=2**127 + n) for n in range(2)]
    data = Interactions([id.bytes for id in ids], [b"a", b"b"])
    assert pairs(data) == [[str(ids[0]), "a"], [str(ids[1]), "b"]]
    assert data.user_ids.rows([ids[1].bytes]).tolist() == [1]
    with pytest.raises(ValueError, match="user ids must be integers or text"):
        Interactions([b"\xff"], [1])


def test_a_far_date_in_sparks_int96_keeps_its_year(read):
    times = np.array(["2024-01-01", "9999-12-31"], "datetime64[us]")
    content = parquet(TABLE.append_column("date", [times]), use_deprecated_int96_timestamps=True)
    assert np.array_equal(read(content, "a.parquet").timestamps, times)


def test_a_damaged_page_fails_its_checksum(read):
    table = pa.table({"user": [1, 2, 3], "item": ["aaaa", "mmmm", "zzzz"]})
    content = parquet(table, write_page_checksum=True, compression="none")
    with pytest.raises(ValueError, match="not a whole Parquet"):
        read(content.replace(b"mmmm", b"mmmn"), "a.parquet")


def test_an_index_that_pandas_saved_as_a_range_is_a_column(read):
    frame = pd.DataFrame({"item": ["a", "b"]}, pd.RangeIndex(1, 3, name="user"))
    assert pairs(read(frame.to_parquet(), "a.parquet")) == PAIRS


def test_a_glob_reads_what_its_folder_would(tmp_path):
    files = {"label=1/a.csv": CSV, "label=0/a.csv": "user,item\n3,c\n"}
    files["_temporary/0/a.csv"] = "user,item\n4,d\n"
    for name in files:
        (tmp_path / "_logs" / name).parent.mkdir(parents=True)
    folder = fill(tmp_path / "_logs", files)
    for places in (folder, folder / "**", folder / "**" / "*.csv", folder / "*"):
        assert pairs(Interactions.read(places)) == PAIRS
    assert pairs(Interactions.read(folder / "_t*" / "**")) == [[4, "d"]]


def test_whole_decimals_are_integers(read):
    kind = pa.decimal128(38, 9)
    users, items = ([Decimal(0), Decimal(n)] for n in (7, 10**20))
    table = pa.table({"user": pa.array(users, kind), "item": pa.array(items, kind)})
    for data in (read(parquet(table), "a.parquet"), as_interactions(table.to_pandas())):
        assert pairs(data) == [[0, "0"], [7, str(10**20)]]


def test_text_that_may_pass_2_gb_gets_64_bit_offsets(monkeypatch):
    categories = pd.Categorical(pd.Series(["a", "b"], dtype=object))
    for column in (categories, pa.array(["a", "b"]).dictionary_encode()):
        assert to_arrow(column, "ids").type == pa.large_string()
    monkeypatch.setattr("ncf_fast.data.arrays._MOST_SHORT_TEXT", 8)
    assert distinct_values(TABLE["item"])[0].type == pa.large_string()
