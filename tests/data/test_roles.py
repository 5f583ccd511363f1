"""A column whose values contradict its role is refused."""

import logging

import pytest

from ncf_fast.data import split

TIME_SECOND = (
    "1,2020-03-01T09:00:00.100Z,501,7\n"
    "1,2020-03-01T09:05:00.200Z,502,0\n"
    "2,2020-03-02T10:00:00.300Z,501,7\n"
)
BEHAVIORS = (
    "1\tU1\t3/14/2020 9:00:00 AM\tN1 N2\tN7-1 N8-0\n"
    "2\tU2\t3/14/2020 9:30:00 AM\tN2 N3 N4\tN8-1 N9-0\n"
    "3\tU1\t3/15/2020 8:00:00 AM\tN1 N2\tN9-1 N7-0\n"
)
COUNTED = "2 10 11\n2 11 12\n3 10 12 13\n"
ONE_MOVIE = "7:\n101,3,2005-01-02\n102,5,2005-01-03\n103,3,2005-02-04\n"


def counts(data):
    return data.num_users, data.num_items, len(data)


def test_what_was_read_is_said(read, caplog):
    caplog.set_level(logging.INFO, "ncf_fast")
    read("sku,price,customer,date\n1,2,3,2024-01-01\n")
    read("7,8,5,1700000000\n")
    named, by_position = (message.partition(": ")[2] for message in caplog.messages)
    assert named == "took 'sku' as item, 'customer' as user, 'date' as timestamp; left 'price'"
    assert by_position.startswith("took column 0 (first '7') as user, column 1 (first '8') as item")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (TIME_SECOND, {}, "column 1 looks like dates.*--item-column"),
        ("13 Jan 2024,1,2\n14 Jan 2024,1,3\n", {}, "column 0 looks like dates"),
        ("1\tTue Apr 03 18:00:09 +0000 2012\t5\n", {}, "column 1 looks like dates"),
        ("1,4.5,10\n1,3.0,11\n", {}, "column 1 looks like measurements"),
        ("1,10,1700000000\n", {"min_rating": 3}, "column 2 looks like times"),
        ("1,1700000000,501\n1,1700000300,502\n", {}, "column 1 looks like times"),
        ("1,10,40\n2,11,33\n3,12,151\n", {}, "column 0 looks like row numbers"),
        ("1,ann,tea\n2,bob,jam\n3,cy,rye\n", {}, "column 0 looks like row numbers"),
        (ONE_MOVIE, {"skip_rows": 1}, "column 1 looks like ratings"),
        (BEHAVIORS, {}, "column 0 looks like row numbers"),
        ("0,196,242,3\n1,186,302,3\n2,196,377,1\n", {}, "column 0 looks like row numbers"),
        (BEHAVIORS, {"user": 1, "item": 3}, "item column holds lists"),
        (BEHAVIORS, {"user": 1, "item": 4}, "item column holds lists"),
        ('user,item\n1,"[1, 2]"\n2,"[3, 4]"\n', {}, "item column holds lists"),
        ("user,item\n1,10 11 12\n2,11\n", {}, "item column holds lists"),
        ("user,item\n1,milk;rye bread\n2,eggs;milk;jam\n3,jam\n", {}, "item column holds lists"),
        ('{"user": 1, "item": [1, 2]}\n', {"format": "jsonl"}, "one a row"),
    ],
)
def test_what_cannot_be_ids_is_refused(read, content, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, **options)


@pytest.mark.parametrize(
    "content",
    [
        "0\t25\t5\t978824351\n1\t133\t3\t978300174\n2\t207\t4\t978298504\n",
        "1,10,2024-01-01\n2,11,2024-01-02\n3,12,2024-01-03\n",
        "1,Fallout 4\n1,Half-Life 2 Episode 1\n2,1942\n",
        'user,item\n1,"Smith, John"\n1,"John, Paul"\n2,"Lee, Ann"\n',
        "user,item\n1,AB1 2CD\n1,E1 6AN\n2,W1A 0AX\n",
        "user,item\n1,12|345\n1,12|346\n2,13|1\n",
    ],
)
def test_ids_that_only_resemble_those_are_read_in_silence(read, caplog, content):
    assert len(read(content)) == 3
    assert not caplog.messages


def test_a_named_column_is_taken_with_a_warning(read, caplog):
    assert len(read(TIME_SECOND, user=0, item=1)) == 3
    assert "looks like dates" in caplog.text


def test_row_numbers_are_no_users(read):
    content = "".join(f"{n},u{n * 37 % 101},i{n * 3 % 11}\n" for n in range(1, 61))
    with pytest.raises(ValueError, match="row numbers"):
        read(content)
    assert counts(read(content, user=1, item=2)) == (60, 11, 60)


def test_the_time_is_the_column_that_holds_times(read):
    data = read(TIME_SECOND, user=0, item=2)
    assert counts(data) == (2, 2, 3)
    assert split(data, method="last", test_size=1)[1].item_ids.values.tolist() == [502]
    assert read("1,a,501,7\n1,b,502,0\n", user=0, item=2).timestamps is None
    assert read("1,10,5,7\n1,11,4,0\n").timestamps is None
    assert read("1,10,1700000000\n").timestamps.tolist() == [1700000000]
    assert read("user,item,date,timestamp\n1,10,2023-11-14,5\n").timestamps.tolist() == [5]


def test_advice_for_lists_brings_their_delimiter(read):
    content = "1, 10, 11, 12, 13, 14\n2, 10, 11, 12, 13, 15\n"
    with pytest.raises(ValueError, match=r"--format adjacency.*--delimiter"):
        read(content)
    assert counts(read(content, format="adjacency", delimiter=",")) == (2, 6, 10)


def test_counted_lists_are_read_only_as_such(read):
    for options in ({}, {"delimiter": " "}):
        with pytest.raises(ValueError, match="--format adjacency"):
            read(COUNTED, **options)
    with pytest.raises(ValueError, match="--format counted"):
        read(COUNTED, format="adjacency")
    assert counts(read(COUNTED, format="counted")) == (3, 4, 7)
    assert read("0\n1 5\n", format="counted").user_ids.values.tolist() == [1]
    with pytest.raises(ValueError, match="not their number"):
        read("7 10 11\n", format="counted")
    assert counts(read("1 10\n2 10 11\n", format="adjacency")) == (2, 2, 3)


@pytest.mark.parametrize(
    "content",
    [
        ONE_MOVIE,
        "user\titem\n1\t2\n3\t4\t5\n",
        "1\t10\t5\n" * 9 + "1\t11\n",
        "1 10 4.5\n1 11 3.0\n",
        "196 242 3 881250949\n" * 10,
        "1 10:5 11:3\n2 10:1\n",
        "1 10 11\n2 10\n",
    ],
)
def test_neither_a_table_nor_lists_is_guessed(read, content):
    with pytest.raises(ValueError, match=r"--delimiter.*if each line is a user and then only"):
        read(content)
