import pytest

from ncf_fast.data import Interactions, read_titles

AMAZON = {"user": "reviewerID", "item": "asin"}
RETAIL = {"user": "CustomerID", "item": "StockCode"}


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("awkward/ratings.dat", {}, (2625, 1771, 5000)),
        ("awkward/ml-1m-joined.csv", {}, (2, 93, 100)),
        ("awkward/steam.csv", {}, (277, 1404, 3263)),
        ("awkward/amazon-reviews.json.gz", AMAZON, (991, 85, 4092)),
        ("awkward/amazon-item-first.csv", {"user": 1, "item": "0"}, (535, 22, 546)),
        ("awkward/online-retail.csv", RETAIL, (98, 946, 1797)),
        ("awkward/diginetica.csv", {"user": "sessionId", "item": "itemId"}, (94, 398, 411)),
        ("awkward/book-crossing.csv", {"encoding": "latin-1"}, (4287, 29248, 39268)),
        ("ml-100k/u.data", {}, (943, 1682, 100_000)),
        ("ml-100k/ml-100k.inter.gz", {}, (943, 1682, 100_000)),
        ("ml-latest-small/ratings.csv", {}, (610, 9724, 100_836)),
        ("ml-1m-ncf/ml-1m.train.rating.gz", {}, (6040, 3704, 994_169)),
        ("ml-1m-ncf/ml-1m.test.negative.gz", {}, (6040, 3706, 6040 * 99)),
        ("gowalla/train.txt.gz", {"format": "adjacency"}, (29_858, 40_981, 810_128)),
    ],
)
def test_published_files_give_their_counts(data_dir, name, options, counts):
    data = Interactions.read(data_dir / name, **options)
    assert (data.num_users, data.num_items, len(data)) == counts
    assert data.weights is None


def test_rows_without_a_customer_are_counted(data_dir, caplog):
    data = Interactions.read(data_dir / "awkward/online-retail.csv", **RETAIL)
    assert "dropped 1,140 rows with no user id" in caplog.messages
    assert data.user_ids.are_integers


@pytest.mark.parametrize(
    ("name", "flag"),
    [("awkward/book-crossing.csv", "--encoding"), ("gowalla/test.txt.gz", "--format adjacency")],
)
def test_a_missing_option_is_named(data_dir, name, flag):
    with pytest.raises(ValueError, match=flag):
        Interactions.read(data_dir / name)


def test_raw_play_counts_are_said_aloud(data_dir, caplog):
    Interactions.read(data_dir / "lastfm/user_artists.dat")
    assert all(word in caplog.text for word in ("heavy", "weight=False", "weight_transform"))


def test_every_rated_movie_has_a_title(data_dir):
    folder = data_dir / "ml-latest-small"
    item_ids = Interactions.read(folder / "ratings.csv").item_ids
    assert all(read_titles(folder / "movies.csv").of(item_ids))
