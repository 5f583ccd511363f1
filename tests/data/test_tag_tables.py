"""Tags and titles in the shapes that people have them in."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

from ncf_fast import Features
from ncf_fast.data import read_titles

LISTS = [["Folk", "Jazz"], ["Jazz", "Soul"], ["Folk", "Soul"], ["Jazz"], ["Folk", "Jazz", "Soul"]]
IDS = [1, 2, 3, 4, 5]
GENRES = dict(zip(IDS, LISTS, strict=True))
FLAGS = pd.DataFrame(
    {genre: [int(genre in each) for each in LISTS] for genre in ("Folk", "Jazz", "Soul")}
)
TAGS_BY_USER = "userId,movieId,tag\n1,3,slow\n1,4,witty\n2,3,witty\n2,5,slow\n1,5,bleak\n"
USERS = "user_id,age_band,plan\n1,2,free\n2,2,paid\n3,1,free\n4,1,paid\n"
USERS_TAGS = {
    1: ["ageband=2", "plan=free"],
    2: ["ageband=2", "plan=paid"],
    3: ["ageband=1", "plan=free"],
    4: ["ageband=1", "plan=paid"],
}


def tags_of(features):
    tags = pd.Series(features.tags.take(features.tag_rows))
    return tags.groupby(features.ids.take(features.id_rows)).agg(list).to_dict()


def read(text, **options):
    return tags_of(Features.read(io.StringIO(text), **options))


def in_every_form(frame, **options):
    """The tags of a frame, which its files and a Polars frame must give too."""
    tags = tags_of(Features.from_frame(frame, **options))
    parquet = io.BytesIO(frame.to_parquet())
    assert read(frame.to_csv(index=False), **options) == tags
    assert read(frame.to_json(orient="records", lines=True), format="jsonl", **options) == tags
    assert tags_of(Features.read(parquet, format="parquet", **options)) == tags
    assert tags_of(Features.from_frame(pl.from_pandas(frame), **options)) == tags
    return tags


@pytest.mark.parametrize(
    "spell",
    [
        "|".join,
        " | ".join,
        list,
        str,
        lambda tags: str(tuple(tags)),
        lambda tags: str(np.array(tags)),
        lambda tags: str([*np.array(tags), None]),
        lambda tags: str(tags).replace("'", '"'),
        lambda tags: str(tags).replace("'", ""),
        lambda tags: "{" + ",".join(tags) + "}",
    ],
    ids=[
        "bars",
        "padded",
        "lists",
        "python",
        "tuple",
        "numpy",
        "none",
        "json",
        "spark",
        "postgres",
    ],
)
def test_the_tags_of_one_cell_are_split(spell):
    cells = [spell(tags) for tags in LISTS]
    assert in_every_form(pd.DataFrame({"ITEM_ID": IDS, "GENRE": cells})) == GENRES
    assert tags_of(Features(IDS, cells)) == GENRES


def test_a_printed_list_keeps_the_marks_within_its_tags():
    tags = ["Children's", "Food, Drink", "a \"b\" 'c'", "x|y", "é [live]"]
    cells = [str(tags), pd.Series(tags).to_json(orient="values"), "[]", None, "[ 7 12]", "plain"]
    expected = {0: sorted(tags), 1: sorted(tags), 4: ["12", "7"], 5: ["plain"]}
    assert tags_of(Features(range(6), cells)) == expected
    assert tags_of(Features([0], [tags])) == {0: sorted(tags)}


@pytest.mark.parametrize("cell", ["[{'id': 16, 'name': 'Folk'}]", '{"Folk": 1}', r"['\x']"])
def test_printed_records_are_refused(cell):
    with pytest.raises(ValueError, match="must hold text or lists of text"):
        Features([1], [cell])


@pytest.mark.parametrize("mark", [",", ", ", ";", "/", " "])
def test_what_could_be_one_tag_needs_a_separator(mark):
    frame = pd.DataFrame({"item": IDS, "genre": [mark.join(tags) for tags in LISTS]})
    with pytest.raises(ValueError, match=r"'genre'.*one tag or several.*separator"):
        Features.from_frame(frame)
    assert in_every_form(frame, separator=mark) == GENRES
    assert tags_of(Features(IDS, frame["genre"], separator="|"))[1] == [f"Folk{mark}Jazz"]


def test_names_of_several_words_are_one_tag():
    names = ["Science Fiction", "Hip-Hop/Rap", "New York", "New Age", "Acme, Inc.", "[unknown]"]
    names += [f"Label {number}" for number in range(20)]
    assert Features(range(26), names).tags.values.tolist() == sorted(names)


def test_recboles_sequences_are_split_and_its_tokens_are_not():
    text = "item_id:token\tcity:token\tclass:token_seq\n1\tNew York\tFolk Jazz\n"
    assert read(text) == {1: ["city=New York", "class=Folk", "class=Jazz"]}


@pytest.mark.parametrize(
    "make",
    [np.array, np.ndarray.tolist, scipy.sparse.csr_matrix, scipy.sparse.dok_array, np.bool_],
)
def test_a_matrix_has_a_tag_for_each_column(make):
    expected = {1: ["0", "1"], 2: ["1", "2"], 3: ["0", "2"], 4: ["1"], 5: ["0", "1", "2"]}
    assert tags_of(Features(IDS, make(FLAGS.to_numpy()))) == expected


def test_a_matrix_of_other_numbers():
    counts = scipy.sparse.csr_array(([0.5, 0, 3], ([0, 0, 1], [0, 1, 1])))
    assert tags_of(Features([7, 8], counts)) == {7: ["0"], 8: ["1"]}
    for unclear in (counts.toarray(), -counts):
        with pytest.raises(ValueError, match="must hold 0 and 1"):
            Features([7, 8], unclear)
    with pytest.raises(ValueError, match="differ in length"):
        Features([7], counts)
    assert tags_of(Features([7], np.array([["a", "b"]]))) == {7: ["a", "b"]}
    assert tags_of(Features([7], [[0, 1]])) == {7: ["0", "1"]}


@pytest.mark.parametrize("dtype", [int, float, bool])
def test_a_column_of_0_and_1_is_one_tag(dtype):
    flags = FLAGS.assign(Unused=0).astype(dtype)
    assert in_every_form(flags.assign(item=IDS)) == GENRES
    assert tags_of(Features(IDS, flags)) == GENRES
    assert tags_of(Features(IDS, flags.astype(pd.SparseDtype(dtype)))) == GENRES
    assert in_every_form(flags.assign(item=IDS, year=1999))[4] == ["Jazz", "year=1999"]


@pytest.mark.parametrize("missing", ["NA", "#N/A", "\\N", "-"])
def test_a_missing_flag_is_not_set(missing):
    assert read(f"item,Folk,Jazz\n1,1,{missing}\n2,,0\n3,0,1\n") == {1: ["Folk"], 3: ["Jazz"]}


@pytest.mark.parametrize("other", ["HIP HOP", "Hip\u00a0Hop", "Hip Hop."])
def test_tags_that_are_spelled_almost_alike_are_named(caplog, other):
    assert len(Features([1, 2], ["Hip Hop", other]).tags) == 2
    assert repr(other) in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        ",user,tag\n0,1,a\n1,1,b\n",
        "code,tag,\n1,a,\n1,b,\n",
        "user,tag\n1, a \n1, b \n",
    ],
)
def test_padding_and_unnamed_columns_are_no_tags(text):
    assert read(text) == {1: ["a", "b"]}


def test_movielens_100k_has_its_genres_as_flags():
    text = "1|One (1995)|01-Jan-1995||http://a|0|1|1\n2|Two, The|01-Jan-1996||http://b|1|0|0\n"
    assert read(text, columns=range(5, 8)) == {1: ["6", "7"], 2: ["5"]}


def test_a_mapping_is_not_taken_for_its_keys():
    with pytest.raises(ValueError, match=r"keys\(\)"):
        Features(IDS, GENRES)
    assert tags_of(Features(GENRES.keys(), GENRES.values())) == GENRES


@pytest.mark.parametrize("name", ["movieId", "movie", "photo"])
def test_tags_that_users_gave_are_not_keyed_by_the_user(name):
    text = TAGS_BY_USER.replace("movieId", name)
    for options in ({}, {"columns": "tag"}):
        with pytest.raises(ValueError, match=r"pass id= \(--item-features-id"):
            read(text, **options)
    assert read(text, id=name) == {3: ["slow", "witty"], 4: ["witty"], 5: ["bleak", "slow"]}


@pytest.mark.parametrize(
    "text",
    [
        "userId,movieId,tag\n1,3,slow\n2,4,witty\n",
        "user,movie,tag\n1,3,slow\n2,4,witty\n",
        "id,item_id,tag\n1,3,slow\n2,3,witty\n",
        ",age,plan\n7,20,free\n9,30,paid\n",
        "genre,brand\na,x\nb,y\n",
        "1::3::slow\n1::4::witty\n",
        FLAGS.to_csv(index=False),
    ],
)
def test_an_unclear_column_of_ids_must_be_named(text):
    with pytest.raises(ValueError, match="which column holds the ids"):
        read(text, header="::" not in text)


@pytest.mark.parametrize("name", ["user_id", "code"])
def test_a_named_index_holds_the_ids(name):
    frame = pd.read_csv(io.StringIO(USERS), index_col="user_id").rename_axis(name)
    assert tags_of(Features.from_frame(frame)) == USERS_TAGS
    assert tags_of(Features.from_frame(frame, id=name)) == USERS_TAGS
    assert tags_of(Features.from_frame(frame, columns="plan"))[2] == ["paid"]
    assert read(frame.to_csv()) == USERS_TAGS


def test_an_unnamed_index_holds_the_ids_if_nothing_else_can():
    frame = pd.read_csv(io.StringIO(USERS), index_col="user_id").rename_axis(None)
    with pytest.raises(ValueError, match="which column holds the ids"):
        Features.from_frame(frame)
    assert tags_of(Features.from_frame(frame, id="index")) == USERS_TAGS
    assert tags_of(Features.from_frame(frame.set_axis(list("abcd"))))["a"] == USERS_TAGS[1]
    assert tags_of(Features.from_frame(frame[["plan"]]))[2] == ["paid"]
    assert read(frame[["plan"]].to_csv(), header=True)[2] == ["paid"]


def test_an_index_beside_a_column_of_ids_is_left_alone():
    frame = pd.read_csv(io.StringIO(USERS))
    for indexed in (
        frame[::-1],
        frame.set_axis(pd.Index(list("abcd"), name="nickname")),
        frame.set_index("user_id", drop=False),
    ):
        assert tags_of(Features.from_frame(indexed)) == USERS_TAGS


def test_titles_take_the_column_that_holds_the_items():
    def titles(text, ids):
        return read_titles(io.StringIO(text), item_ids=ids).of(ids).tolist()

    books = "book_id,isbn,work_id,title\n1,1110001,2,Salt Roads\n2,1110002,9,Low Orchard\n"
    for ids in ([1, 2], [1110001, 1110002], [2, 9]):
        assert titles(books, ids) == ["Salt Roads", "Low Orchard"]
    with pytest.raises(ValueError, match="no one column holds"):
        titles("book_id,isbn,title\n1,2,Salt Roads\n2,1,Low Orchard\n", [1, 2])
