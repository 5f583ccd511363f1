import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ncf_fast import Recommender
from ncf_fast.cli import main

SMALL = "--factors 8 --mlp-dim 8 --hidden 16,8 --learning-rate 0.01 --random-state 0"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, halves, trained):
    """Runs a command in a folder that holds train.csv, test.csv and a model."""
    monkeypatch.chdir(tmp_path)
    halves[0].write("train.csv")
    halves[1].write("test.csv")
    trained.save("model")

    def command(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return command


def rows(text):
    return pd.read_csv(io.StringIO(text))


def test_from_a_file_to_metrics_and_recommendations(run):
    run("split train.csv --train a.csv --test b.parquet --test-size 2 --random-state 0")
    fit = run(
        f"fit a.csv -o m {SMALL} --epochs 6 --validation b.parquet --history h.json --plot p.png"
    )
    assert fit.out == ""
    assert all(word in fit.err for word in ("loss", "triples/s", "validation"))
    assert [record["epoch"] for record in json.loads(Path("h.json").read_text())] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    metrics = json.loads(run("evaluate m test.csv -k 5,10 --json").out)
    assert metrics["recall@5"] > metrics["popularity_recall@5"]
    assert "sampled_hr@10" in run("evaluate m test.csv --negatives 20").out
    lists = rows(run("recommend m --all -k 2").out)
    assert (list(lists), len(lists)) == (["user", "item", "rank", "score"], 600)
    assert json.loads(run("info m --json").out)["model"]["hidden"] == [16, 8]


def test_the_gate_fails_on_a_fall_and_on_nothing_else(run, halves):
    Recommender("mf", factors=4, epochs=0, initialization="random", smoothing=0).fit(
        halves[0]
    ).save("untrained")
    fall = run("evaluate untrained test.csv --against model", status=1)
    assert fall.out.split()[:4] == ["new", "old", "difference", "standard_error"]
    assert "ndcg@10 fell" in fall.err
    gain = json.loads(run("evaluate model test.csv --against untrained -k 5 --json").out)
    assert gain["ndcg@5"]["difference"] > 2 * gain["ndcg@5"]["standard_error"]
    run("evaluate model test.csv --against model --unknown popular")
    assert "no negatives" in run("evaluate model test.csv --against model --negatives 5", 1).err


@pytest.mark.parametrize(("difference", "status"), [(-0.019, 0), (-0.021, 1)])
def test_a_fall_is_two_standard_errors_of_ndcg(run, monkeypatch, difference, status):
    changes = {"difference": [difference, -1], "standard_error": 0.01}
    frame = pd.DataFrame(changes, index=["ndcg@10", "hr@10"])
    monkeypatch.setattr("ncf_fast.cli.evaluate.compare", lambda *_, **__: frame)
    run("evaluate model test.csv --against model", status)


def test_other_ways_to_recommend(run, trained):
    user = trained.user_ids_[0]
    first, second, third = trained.recommend(user, 3)[0]
    Path("titles.csv").write_text(f'item,title\n{second},"Blue, Kind of"\n')
    listed = rows(
        run(f"recommend model --user {user} -k 2 --exclude {first} --titles titles.csv").out
    )
    assert listed["item"].tolist() == [second, third]
    assert listed["title"].fillna("").tolist() == ["Blue, Kind of", ""]
    run("recommend model --similar-items jazz-0000 --output s.parquet")
    assert (
        pd.read_parquet("s.parquet")["item"].tolist()
        == trained.similar_items("jazz-0000")[0].tolist()
    )
    served = rows(run("recommend model --from-history jazz-0000 jazz-0001").out)["item"]
    assert served.tolist() == trained.recommend_from_history(["jazz-0000", "jazz-0001"])[0].tolist()


def test_an_event_log_from_stdin_or_several_files(run, monkeypatch):
    log = "user,item,event,day\n1,a,view,1\n1,a,buy,2\n1,b,view,3\n1,c,skip,3\n1,d,buy,9\n"
    flags = "--train a.csv --test b.csv --method last --test-size 1 --timestamp-column day"
    flags += " --event-weights view=1,buy=5 --until 9"
    monkeypatch.setattr("sys.stdin", io.StringIO(log))
    said = run(f"split - {flags} --weight-transform log").err
    assert "stdin: took 'user' as user, 'item' as item, 'event' as event, 'day' as time" in said
    assert pd.read_csv("a.csv")["weight"].cumsum().tolist() == pytest.approx(np.log([2, 7]))
    Path("1.csv").write_text(log)
    Path("2.csv").write_text(log.replace("\n1,", "\n2,"))
    run(f"split 1.csv 2.csv {flags} --no-weight --since 2")
    assert Path("a.csv").read_text() == 'user,item,timestamp\n1,"a",2\n2,"a",2\n'


def test_evaluating_repeats_and_among_given_items(run, trained):
    def recall(flags):
        return json.loads(run(f"evaluate model --json {flags}").out)["recall@10"]

    assert recall("train.csv test.csv") == recall("test.csv")
    assert recall("train.csv --no-exclude-seen") > 0
    assert recall("test.csv") < recall(f"test.csv --items {' '.join(trained.item_ids_[:5])}") == 1


def test_pretraining_resuming_and_updating(run):
    for name in ("gmf", "mlp"):
        run(f"fit train.csv -o {name} --model {name} {SMALL} --epochs 1")
    run("fit train.csv -o joined --init gmf mlp --epochs 1 --optimizer sgd --checkpoint c")
    run("fit train.csv -o joined --init gmf mlp --epochs 2 --optimizer sgd --checkpoint c --resume")
    Path("today.csv").write_text("user,item\nnewcomer,jazz-0000\n")
    run("fit today.csv --update joined -o joined --epochs 1")
    model = Recommender.load("joined")
    assert [record["phase"] for record in model.history_] == ["train", "train", "partial"]
    assert (model.module_.head.embedding_dim, model.user_ids_[-1]) == (16, "newcomer")


def test_ids_that_look_like_formulas_or_markup_stay_text(run):
    Path("odd.csv").write_text("user,item\n[bold],a\n[/red],=1+1\n")
    run("fit odd.csv -o m --epochs 1")
    assert "[bold],=1+1,1," in run("recommend m --user [bold] --no-escape-formulas").out
    assert "[bold],'=1+1,1," in run("recommend m --user [bold]").out
    assert "[/blue]" in run("recommend m --user [/blue]", 1).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit missing.csv -o m", "missing.csv"),
        ("fit missing.csv -o nowhere/m", "cannot write nowhere/m"),
        ("fit train.csv -o train.csv", "named twice"),
        ("fit missing.csv -o m --plot p.txt", ".png"),
        ("fit missing.csv -o m --factors 999999999", "16,384"),
        ("fit train.csv -o m --device nothing", "nothing"),
        ("fit train.csv --update model -o m --history model", "named twice"),
        ("fit train.csv -o m --resume", "--checkpoint"),
        ("fit train.csv -o m --user-column who", "who"),
        ("fit train.csv -o m --learning-rate 1e6 --no-show-progress", "epoch 1"),
        ("evaluate train.csv test.csv", "not a safetensors file"),
        ("evaluate model test.csv -k 0", "1,000,000"),
        ("recommend model --user nobody", "unknown user 'nobody'"),
        ("recommend . --all", "directory"),
        ("split train.csv --train a.csv --test a.csv", "named twice"),
        ("split missing.csv --train a.csv --test b.txt", "b.txt"),
        ("split t*.csv --train a.csv --test test.csv", "named twice"),
        ("fit . -o test.csv", "named twice"),
        ("fit train.csv -o m --no-weight --weight-column 2", "--no-weight"),
    ],
)
def test_bad_input_is_one_line_and_exit_1(run, line, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run(line, 1)
    assert result.out == ""
    assert result.err.splitlines()[-1].startswith("error:")
    assert cause in result.err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("line", ["", "fit a.csv", "recommend m", "fit a -o m --loss hinge"])
def test_bad_usage_is_exit_2(line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ncf_fast", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "ncf_fast.cli.parser" in imported
    assert not imported & {"torch", "numpy", "pandas", "numba", "triton"}


def test_the_demo_says_that_its_data_is_generated_and_beats_popularity(run):
    output = run("demo").out
    assert "Generated" in output
    line = next(line for line in output.splitlines() if line.startswith("ndcg"))
    model, popularity, recent_popularity = map(float, line.split()[1:])
    assert model > 2 * max(popularity, recent_popularity)


def test_the_ncf_authors_files(run, data_dir):
    stem = data_dir / "ml-1m-ncf" / "ml-1m"
    run(f"fit {stem}.train.rating.gz -o m --model mf --negatives 2 --epochs 3 --random-state 0")
    line = f"evaluate m {stem}.test.rating.gz --negatives-file {stem}.test.negative.gz --json"
    metrics = json.loads(run(line).out)
    assert metrics["popularity_sampled_hr@10"] == pytest.approx(0.4535, abs=0.003)  # as published
    assert metrics["sampled_hr@10"] > 0.5
