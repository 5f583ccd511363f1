import csv
import gzip
import io
import json

import numpy as np
import pytest

from ncf_fast.data import Features, read_titles

CLEAN = "user,item,rating,date\n10,007,4,2024-01-13\n10,Café,5,2024-02-01\n7,NA,3,2024-05-04\n"
HEADER, _, BODY = CLEAN.partition("\n")
PAIRS = [[7, "NA"], [10, "007"], [10, "Café"]]
DATES = ["2024-05-04", "2024-01-13", "2024-02-01"]


def pairs(data):
    return data.to_frame()[["user", "item"]].to_numpy(object).tolist()


def dated(*dates):
    return "user,item,date\n" + "".join(f'1,{n},"{date}"\n' for n, date in enumerate(dates))


RESAVED = {
    "clean": CLEAN,
    **{f"delimiter {mark!r}": CLEAN.replace(",", mark) for mark in ["\t", ";", "|", "::", " "]},
    "padded": CLEAN.replace(",", " , "),
    "aligned": CLEAN.replace(",", "   "),
    "quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "quoted after a space": CLEAN.replace("Café", ' "Café"'),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "upper-case header": " USER ID,Item_Id ,RATING,DATE\n" + BODY,
    "recbole": "user_id:token,item_id:token,rating:float,timestamp:float\n" + BODY,
    "no header": BODY,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Clicks, by day\n\n" + CLEAN,
    "padded title": "Clicks,,,\n,,,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter, no header": BODY.replace("\n", ",\n"),
    "trailing delimiter below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "two trailing tabs": (HEADER + "\n" + BODY.replace("\n", ",,\n")).replace(",", "\t"),
    "trailing delimiter in the header": HEADER + ",\n" + BODY,
    "index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "total row": CLEAN + "Total,,12,\n",
    "joined files": CLEAN + "\ufeff" + CLEAN,
    "float ids": CLEAN.replace("10,", "10.0,"),
    "notes on two lines": HEADER + ",note\n" + BODY.replace("\n", ',"a,\n""b"""\n'),
}


@pytest.mark.parametrize("content", RESAVED.values(), ids=RESAVED)
def test_a_resaved_file_gives_the_clean_result(read, content):
    data = read(content)
    assert pairs(data) == PAIRS
    assert data.timestamps.tolist() == np.array(DATES, "datetime64[us]").tolist()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "data.CSV.gz"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.replace(",", "¦"), {"delimiter": "¦"}),
        (CLEAN.replace(",", "\t"), {"delimiter": r"\t"}),
        ("Clicks\n" + BODY, {"skip_rows": 1}),
        ("Clicks\nWho,What,c,d\n" + BODY, {"user": "who", "item": "What"}),
        ("a,b,c,d\n" + BODY, {"user": "0", "item": 1}),
        ("1,0,c,d\n" + BODY, {"user": "1", "item": "0", "header": True}),
    ],
)
def test_options_settle_the_rest(read, content, options):
    assert pairs(read(content, **options)) == PAIRS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("0,1\n", [[0, 1]]),
        ("1 2\n3 4\n", [[1, 2], [3, 4]]),
        ("u1,i1\nu2,i2\n", [["u1", "i1"], ["u2", "i2"]]),
        ("ann,tea\nann,jam\n", [["ann", "jam"], ["ann", "tea"]]),
        ('1\t"Odd" Al\n2\t"a\t""b"" c"\n', [[1, '"Odd" Al'], [2, 'a\t"b" c']]),
        ("1;2;4,5\n3;4;2,5\n", [[1, 2], [3, 4]]),
        ('"1";"\\"x\\"";"0"\n"2";"a\\b\\";"0"\n', [[1, '"x"'], [2, "a\\b\\"]]),
    ],
)
def test_a_first_row_of_data_is_kept(read, content, expected):
    assert pairs(read(content)) == expected


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", {}, "no interactions"),
        ("user,item\n", {}, "no interactions"),
        (CLEAN.encode("latin-1"), {}, r"encoding= \(--encoding\)"),
        ("user,item\n1,2\n".encode("utf-16-le"), {}, "--encoding"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {"name": "a.csv.gz"}, "not a whole gzip"),
        (CLEAN, {"name": "a.parquet"}, "not a whole Parquet"),
        (CLEAN, {"name": "a.xlsx"}, "save it as CSV"),
        (CLEAN, {"format": "xml"}, "--format"),
        (CLEAN, {"user": "who"}, "'user', 'item', 'rating', 'date'.*--user-column"),
        (CLEAN, {"item": 4}, "no column 4"),
        (CLEAN, {"user": 0, "item": 0}, "same column"),
        (CLEAN, {"min_rating": 9}, "nothing is left"),
        ("user;item;n\n1;2;3\n1;3;1,234\n", {"weight": "n"}, "row 2 has '1,234'"),
        ("a,b,c,d\n" + BODY, {}, "'a', 'b', 'c', 'd'.*--user-column"),
        ("user,customer,item\n1,2,3\n", {}, "several columns could be the user"),
        ("user,item\n1,2\n", {"min_rating": 3}, "--rating-column"),
        ("who,what\nann,tea\nbob,jam\n", {}, "--no-header"),
        ("0,1,2\n5,6,7\n", {}, "--no-header"),
        ("Clicks\n" + BODY, {}, "--skip-rows"),
        ("a,b|1\nc,d|2\n", {}, "--delimiter"),
        (CLEAN + "\n8,x\n", {}, "line 6 has 2 columns"),
        (CLEAN + "8,x,y,1,2024-01-01\n", {}, "line 5 has 5 columns"),
        ('user,item,note\n1,2,"a\n3,4,b\n5,6,c\n', {}, "line 2 opens a quote"),
        ('user,item,note\n1,2,"a\n3,4,b\n5,6,"c\n', {}, "line 2 opens a quote"),
        ('user,item\n1,2\n3,"a', {}, "line 3 opens a quote"),
        ("user,item,weight,colour\n1,2,3,red\n", {}, "--weight-column weight.*--no-weight"),
        ('user,item,time\n1,2,"964,982,703"\n', {}, "--no-timestamp"),
        ("user,item,date,time\n1,2,2024-01-01,12:00\n", {}, "several columns could be the time"),
        ("user,item\n1.23457E+11,2\n5,3\n", {}, "rounded"),
        ("1 2 3\n4 5 6\n", {}, "--format adjacency"),
        ("1 2\n" * 400 + "4 5 6\n", {}, "--format adjacency"),
        ("1\t2\t3\n4\t5\n", {}, "--format adjacency"),
        ("1\t2\t3\t4\t5\t6\n", {}, "--format adjacency"),
        ("1\n2 3 4\n", {}, "--format adjacency"),
        ("(1,2)\t3\t4\n", {}, "--format negatives"),
        ("1\t3\t4\n", {"format": "negatives"}, "line 1 does not start"),
        ('{"user": 1, "item": 2}\n', {}, "--format jsonl"),
        ('{"user": 1, "item": 2}\n{"user": 1\n', {"name": "a.jsonl"}, "line 2 is not"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_doubt_is_an_error_that_names_the_cause(read, content, options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        read(content, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("Clicks\n" + CLEAN, "skipped 1 line above the header"),
        (CLEAN + CLEAN, "dropped 1 line that repeated the header"),
        (CLEAN + "8,,1,\n", "dropped 1 row with no item id"),
        (CLEAN + "NULL,a,1,\n", "dropped 1 row with no user id"),
        ("user,item\n1,a\n2,a \n", "merged 1 item id"),
        (CLEAN + "8,#DIV/0!,1,\n", "dropped 1 row with no item id"),
        ("user,item\nann,a\nn/a,b\n", "'n/a' among the user ids"),
        ("user,item\n(id),(sku)\n1,2\n3,4\n", "'(sku)' among the item ids"),
        ("user,item\n1,2\n\uff11,4\n", "'\uff11' among the user ids"),
        ("user,item\n1,Tea\n2,tea\n", "stay apart"),
        ("user,item\n1,\u00e9\n2,e\u0301\n", "stay apart"),
        ('user,item\n1,"5,001"\n', "'5,001' are kept as text"),
        ("a,b\n1,2\n", "took the first row"),
    ],
)
def test_surprises_are_said_aloud(read, caplog, content, warning):
    assert read(content, user=0, item=1).weights is None
    assert warning in caplog.text


def test_an_id_is_its_exact_text(read):
    items = ["5,001", "5001", "Tea", "e\u0301", "tea", "\u00e9"]
    data = read("user,item\n" + "".join(f'1,"{item}"\n' for item in items))
    assert data.item_ids.values.tolist() == items


def test_blocks_join_without_losing_rows_or_line_numbers(read, monkeypatch):
    monkeypatch.setattr("ncf_fast.data.readers.source.BLOCK_CHARACTERS", 64)
    content = "user,item,note\n" + "".join(f'{n},i{n % 7},"a\nb"\n' for n in range(100))
    assert pairs(read(content)) == [[n, f"i{n % 7}"] for n in range(100)]
    with pytest.raises(ValueError, match="line 202 has"):
        read(content + "1,2\n")


@pytest.mark.parametrize("header", ["", "user,item,note,weight\n"])
def test_a_long_cell_over_many_lines_is_read(read, header):
    note = ("word, " * 100 + "\n") * 400
    data = read(f'{header}1,2,"{note}",5\n1,4,short,6\n', weight=3)
    assert (pairs(data), data.weights.tolist()) == ([[1, 2], [1, 4]], [5, 6])
    assert csv.field_size_limit() == 131_072


def test_a_zone_that_pandas_2_would_ignore_is_refused(read, monkeypatch):
    guess = "%Y-%m-%d %H:%M:%S EST"
    monkeypatch.setattr("ncf_fast.data.values.guess_datetime_format", lambda *_, **__: guess)
    content = dated("2024-01-05 12:00:00 EST")
    with pytest.raises(ValueError, match="--timestamp-format"):
        read(content)
    data = read(content, timestamp_format="%Y-%m-%d %H:%M:%S %Z")
    assert data.timestamps[0] == np.datetime64("2024-01-05T17:00")


def test_decimal_commas_are_read_unless_mixed_with_points(read):
    assert read("user;item;weight\n1;1;4,5\n1;2;3\n").weights.tolist() == [4.5, 3]
    with pytest.raises(ValueError, match="'4,5'"):
        read("user;item;weight\n1;1;4,5\n1;2;1.234\n")


def test_json_ids_keep_their_text_whatever_their_type(read):
    users = [7, "7", 7.0, "007", 2**53 + 1, 2**70, None]
    lines = (json.dumps({"user": user, "item": "2024-01-01", "extra": [user]}) for user in users)
    expected = sorted(["7", "007", str(2**53 + 1), str(2**70)])
    assert pairs(read("\n".join(lines), "a.jsonl")) == [[user, "2024-01-01"] for user in expected]
    floats_and_long = f'{{"user": 7.0, "item": 1}}\n{{"user": {2**53 + 1}, "item": 1}}'
    assert pairs(read(floats_and_long, "a.jsonl")) == [[7, 1], [2**53 + 1, 1]]


def test_lists_of_items(read):
    expected = [[0, 5], [0, 6], [2, 5]]
    assert pairs(read("0 5 6 \r\n1\n\n2\t5", format="adjacency")) == expected
    assert pairs(read("0,5,6\n1,,\n2,5,", format="adjacency", delimiter=",")) == expected
    assert pairs(read("(0,9)\t5\t6\n(2,8)\t5\n", "a.test.negative")) == expected


@pytest.mark.parametrize(
    ("dates", "options"),
    [
        (["01/02/2024", "13/02/2024"], {}),
        (["2/1/2024 0:00", "2/13/2024 0:00"], {}),
        (["2/1/2024 12:00 AM", "2/13/2024 12:59 am"], {}),
        (["1 Feb 2024", "13 Feb 2024"], {}),
        (["2024-02-01T01:00:00+01:00", "2024-02-13T00:00:00Z"], {}),
        (["01.02.24", "13.02.24"], {"timestamp_format": "%d.%m.%y"}),
    ],
)
def test_dates_are_read_where_they_have_one_reading(read, dates, options):
    timestamps = read(dated(*dates), **options).timestamps
    assert timestamps.astype("datetime64[h]").astype(str).tolist() == [
        "2024-02-01T00",
        "2024-02-13T00",
    ]


@pytest.mark.parametrize(
    ("dates", "cause"),
    [
        (["01/02/2024", "03/02/2024"], "day first or month first.*--timestamp-format"),
        (["2024-01-01", "soon"], "'soon'.*--timestamp-format"),
        (["2024-01-05 12:00:00 EST"] * 2, "cannot read.*EST"),
        (["2024-01-01", ""], "missing in 1 row"),
    ],
)
def test_unreadable_dates_are_refused_unless_times_are_turned_off(read, dates, cause):
    with pytest.raises(ValueError, match=cause + ".*--no-timestamp"):
        read(dated(*dates))
    data = read(dated(*dates), timestamp=False)
    assert (len(data), data.timestamps) == (2, None)


@pytest.mark.parametrize("noon", [" PM", "PM", " pm"])
def test_a_12_hour_clock_is_read_whatever_comes_first(read, noon):
    times = read(dated(f"12/13/2024 1:00{noon}", f"12/14/2024 12:30{noon}")).timestamps
    assert np.array_equal(times, np.array(["2024-12-13T13:00", "2024-12-14T12:30"], "M8[us]"))


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize(("opening", "closing"), [(1000, 4000), (2, 3)])
def test_two_stray_quotes_swallow_no_rows(read, delimiter, opening, closing):
    names = [f"Track {k % 700}" for k in range(5000)]
    names[opening], names[closing] = '"Heroes (live', 'Blue Monday 12"'
    content = "user,item\n" + "".join(f"{k // 5},{name}\n" for k, name in enumerate(names))
    content = content.replace(",", delimiter)
    with pytest.raises(ValueError, match=f"line {opening + 2:,} opens a quote.*--no-quoting"):
        read(content)
    data = read(content, quoting=False)
    assert (len(data), set(data.item_ids.values)) == (5000, set(names))
    assert len(read(content, quoting=True)) == 5000 - (closing - opening)


def test_an_address_on_two_lines_is_one_cell(read):
    assert pairs(read('user,item\n1,"High St\nHull, UK"\n')) == [[1, "High St\nHull, UK"]]


def test_tags_whose_rows_end_with_a_tab():
    content = "user_id\tregion\tplan\n1\tnorth\tfree\t\n2\tsouth\tpaid\t\n3\tnorth\tpaid\t\n"
    features = Features.read(io.StringIO(content))
    assert (len(features.ids), len(features.tags), len(features)) == (3, 4, 6)


@pytest.mark.parametrize("start", ["", " \n"])
def test_a_json_null_at_the_start_of_a_block_is_an_error(read, monkeypatch, start):
    monkeypatch.setattr("ncf_fast.data.readers.source.BLOCK_CHARACTERS", 10)
    with pytest.raises(ValueError, match="is not a whole JSON object"):
        read(f'{{"user": 1, "item": 2}}\n{start}null\n', "a.jsonl")


@pytest.mark.parametrize(
    "content",
    [
        'movieId,title,genres\n2,"Été, The",A|B\n1,NA,C\n1,Again,C\n',
        'name,price,id\n"Été, The",3,2\nNA,4,1\n',
        "2::Été, The::A|B\n1::NA::C|D\n",
        "2|Été, The|01-Jan-1995||0|0|1\n1|NA|01-Jan-1995||0|1|0\n",
    ],
)
def test_titles_are_joined_by_id(tmp_path, content):
    path = tmp_path / "titles"
    path.write_text(content, "latin-1")
    assert read_titles(path, encoding="latin-1").of(["1", 3, 2]).tolist() == ["NA", "", "Été, The"]


def test_a_delimiter_at_the_end_of_each_line_leaves_the_weights_in_use(read):
    data = read("user,item,weight,\n1,a,2,\n2,b,5,\n")
    assert data.weights.tolist() == [2, 5]
