import hashlib
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from ncf_fast.data import load_movielens, load_movielens_titles
from ncf_fast.data.datasets import MOVIELENS

NAME = "ml-latest-small"


@pytest.fixture
def site(tmp_path):
    folder = tmp_path / "site"
    folder.mkdir()
    with zipfile.ZipFile(folder / f"{NAME}.zip", "w") as archive:
        archive.writestr(f"{NAME}/ratings.csv", "userId,movieId,rating\n1,5,4.0\n2,6,1.0\n")
        archive.writestr(f"{NAME}/movies.csv", "movieId,title\n5,Five\n6,Six\n")
        archive.writestr(f"{NAME}/README.txt", "Terms")
    checksum = hashlib.md5((folder / f"{NAME}.zip").read_bytes()).hexdigest()
    (folder / f"{NAME}.zip.md5").write_text(f"MD5 ({NAME}.zip) = {checksum}\n")
    return folder


@pytest.fixture
def where(site, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield {
            "base_url": f"http://127.0.0.1:{server.server_port}",
            "cache_dir": tmp_path / "cache",
        }
        server.shutdown()


def test_a_set_downloads_once_and_shows_its_terms(site, where, caplog):
    assert len(load_movielens(NAME, **where)) == 2
    readme = where["cache_dir"] / NAME / "README.txt"
    assert "commercial use" in caplog.text
    assert str(readme) in caplog.text
    assert readme.read_text() == "Terms"
    (site / f"{NAME}.zip").unlink()
    assert len(load_movielens(NAME, min_rating=4, **where)) == 1
    assert load_movielens_titles(NAME, **where).of([6]).tolist() == ["Six"]


def test_a_damaged_download_is_refused_and_not_cached(site, where):
    archive = site / f"{NAME}.zip"
    archive.write_bytes(archive.read_bytes()[:-1])
    with pytest.raises(OSError, match="damaged or has changed"):
        load_movielens(NAME, **where)
    assert list((where["cache_dir"] / NAME).iterdir()) == []


def test_a_download_cut_short_says_so_and_can_be_unpacked_by_hand(site, where, monkeypatch):
    def cut_short(handler, source, sink):
        sink.write(source.read(100))

    monkeypatch.setattr(SimpleHTTPRequestHandler, "copyfile", cut_short)
    with pytest.raises(OSError, match="cut short, at 100 of") as caught:
        load_movielens(NAME, **where)
    assert str(caught.value).endswith(f"into {where['cache_dir'] / NAME}")
    zipfile.ZipFile(site / f"{NAME}.zip").extractall(where["cache_dir"])
    assert len(load_movielens(NAME, **where)) == 2


def test_a_pinned_checksum_outranks_the_published_one(where, monkeypatch):
    monkeypatch.setitem(MOVIELENS, NAME, replace(MOVIELENS[NAME], md5="0" * 32))
    with pytest.raises(OSError, match=r"not 0{32}"):
        load_movielens(NAME, **where)


def test_failures_name_the_cause(where):
    with pytest.raises(OSError, match=r"cannot download .*ml-1m\.zip: HTTP Error 404"):
        load_movielens("ml-1m", **where)
    with pytest.raises(ValueError, match="choose from ml-100k"):
        load_movielens("ml-2m", **where)
