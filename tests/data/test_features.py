import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ncf_fast import Features

MOVIES = "movieId,title,genres\n2,Two,Drama | War\n1,One,Drama|Drama\n3,Three,\n"
GENRES = [(1, "Drama"), (2, "Drama"), (2, "War")]


def entries(features):
    ids, tags = features.ids.take(features.id_rows), features.tags.take(features.tag_rows)
    return list(zip(ids.tolist(), tags.tolist(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, name="tags.csv", **options):
        (tmp_path / name).write_text(content)
        return Features.read(tmp_path / name, **options)

    return read


def test_every_shape_gives_the_same_tags(read):
    lists = {"genres": [["Drama", "War"], ["Drama"], None], "id": [2, 1, 3]}
    json_lines = pd.DataFrame(lists).to_json(orient="records", lines=True)
    for features in (
        read(MOVIES, columns=["genres"], separator="|"),
        read("2::Two::Drama|War\n1::One::Drama\n3::Three::\n", columns=2, separator="|"),
        read(",item,tag\n0,2,War\n1,2,Drama\n2,1,Drama\n3,1,Drama\n4,3,\n5,,Lost\n"),
        read(json_lines, "tags.jsonl"),
        Features([2, 2, 1, 3], ["War", "Drama", "Drama", None]),
        Features(lists["id"], lists["genres"]),
        Features.from_frame(pd.DataFrame(lists)),
        pickle.loads(pickle.dumps(Features.from_frame(pa.table(lists)))),
    ):
        assert entries(features) == GENRES
        assert features.ids.values.tolist() == [1, 2, 3]
        assert len(features.tags) == 2


def test_equal_text_in_two_columns_is_two_tags_in_every_file(read):
    first = read("item,brand,size\n1,7,7\n2,x,\n")
    assert entries(first) == [(1, "brand=7"), (1, "size=7"), (2, "brand=x")]
    later = Features.from_frame(pd.DataFrame({"item": [9], "Size": [7.0], "brand": [7]}))
    assert first.tags.find(later.tags).tolist() == [0, 2]


def test_integer_tags_are_text():
    assert entries(Features(["a", "a"], [10, 9])) == [("a", "10"), ("a", "9")]


@pytest.mark.parametrize(
    "values",
    [[f"Title {n}" for n in range(300)], np.arange(300) * 7, np.arange(300) % 100 + 0.99],
    ids=["titles", "counts", "prices that repeat"],
)
def test_distinct_values_are_refused_with_the_advice_to_bucket(values):
    frame = pd.DataFrame({"item": range(300), "genre": "a", "other": values})
    with pytest.raises(ValueError, match=r"'other'.*distinct.*bucket"):
        Features.from_frame(frame)
    with pytest.raises(ValueError, match="bucket"):
        Features(frame["item"], values)
    assert len(Features.from_frame(frame, allow_distinct=True)) == 600
    assert len(Features.from_frame(frame[:3])) == 6


def test_rare_words_are_tags_while_ids_share_some():
    words = [[f"topic {n % 30}", *(f"word {n}-{m}" for m in range(20))] for n in range(100)]
    assert len(Features(range(100), words).tags) == 2030


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (MOVIES, {"columns": ["genre"]}, "no column 'genre'"),
        (MOVIES, {"id": 0, "columns": [0]}, "another of tags"),
        (MOVIES, {"separator": ""}, "empty"),
        ("item,tag\n1,\n", {}, "no tags"),
        ("code,artist\n1,Ann\n", {}, "which column holds the ids"),
        ("item,tag,Tag\n1,a,b\n", {}, "names that differ"),
    ],
)
def test_bad_tables_are_refused(read, content, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, **options)


def test_bad_arrays_are_refused():
    with pytest.raises(ValueError, match="differ in length"):
        Features([1, 2], ["a"])
    with pytest.raises(ValueError, match="id is missing"):
        Features([1, None], ["a", "b"])
    with pytest.raises(ValueError, match="text or lists"):
        Features([1], pa.array([{"a": 1}]))


def test_published_tables(data_dir):
    movies = data_dir / "ml-latest-small/movies.csv"
    assert len(Features.read(movies, columns=["genres"], separator="|").tags) == 20
    with pytest.raises(ValueError, match="'title'"):
        Features.read(movies)
    for name in ("citeulike-a/item-tags.csv.gz", "amazon-toys/item-attributes.csv.gz"):
        assert len(Features.read(data_dir / name)) == len(
            pd.read_csv(data_dir / name).drop_duplicates()
        )
