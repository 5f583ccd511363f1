"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from ncf_fast import cli
from ncf_fast_benchmarks.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def commands(page, program):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    lines = (shlex.split(line, comments=True) for line in text.splitlines())
    return [words[1:] for words in lines if words[:1] == [program]]


@pytest.fixture
def clicks(tmp_path, monkeypatch):
    """The file that the examples read."""
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{user},{(user % 4) * 10 + (user + step * step) % 10},{1 + step % 5},{10**9 + step}"
        for user in range(40)
        for step in range(6)
    ]
    Path("clicks.csv").write_text("\n".join(["customer,sku,rating,timestamp", *rows]))
    Path("ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *rows]))
    today = [
        f"{user},{(user % 4) * 10 + (user + 2) % 10},5,{10**9 + 9 + user}" for user in range(40)
    ]
    Path("today.csv").write_text("\n".join(["customer,sku,rating,timestamp", *today]))
    genres = ("Animation|Children", "Horror", "Comedy|Children", "Drama")
    movies = [f"{item},Film {item},{genres[item // 10 % 4]}" for item in range(45)]
    Path("movies.csv").write_text("\n".join(["movieId,title,genres", *movies]))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, clicks):
    namespace = {}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)
    assert len(namespace) > 1


@pytest.mark.parametrize("page", ["README.md", "cli.md", "features.md", "nightly.md"])
def test_command_examples_run(page, clicks):
    lines = [words for words in commands(page, "ncf-fast") if words != ["demo"]]
    assert lines
    for words in lines:
        assert cli.main(words) == 0, words


def test_benchmark_commands_parse():
    lines = [words for page in PAGES for words in commands(page, "ncf-bench")]
    assert [build_parser().parse_args(words).command for words in lines]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text())
    for name, anchor in links:
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
            ]
