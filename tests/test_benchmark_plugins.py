"""`--plugin`: other people's code is checked, timed and rated as a baseline is."""

import json
import sys
from pathlib import Path

import pytest

from ncf_fast import evaluate
from ncf_fast_benchmarks import corpora, measure, rivals, workload
from ncf_fast_benchmarks.cli import main
from ncf_fast_benchmarks.recipes import RECIPES

TRAIN = "train --quick --tables 300x200 --shape 8 --batch-size 64 --only ncf_fast torch_sparse"
ACCURACY = "accuracy --seeds 1 --only generated"
SOURCE = """
import pandas as pd
import torch

def make_step(module, lr, sign=1, rate=1):
    module.user_embedding.sparse = module.item_embedding.sparse = False
    optimizer = torch.optim.Adam(module.parameters(), lr * rate)

    def step(users, positives, negatives):
        optimizer.zero_grad()
        gaps = module.item_embedding(negatives) - module.item_embedding(positives)[:, None]
        margins = (module.user_embedding(users)[:, None] * gaps).sum(-1)
        loss = torch.nn.functional.softplus(sign * margins).mean()
        loss.backward()
        optimizer.step()
        return loss

    return step

def wrong_loss(module, lr):
    return make_step(module, lr, sign=-1)

def no_update(module, lr):
    return make_step(module, lr, rate=0)

def no_loss(module, lr):
    return lambda *batch: None

class Popular:
    def fit(self, data):
        self.pairs = data.to_frame()

    def recommend_many(self, k):
        order = self.pairs["item"].value_counts().index
        rows = [
            (user, item, rank)
            for user, seen in self.pairs.groupby("user")["item"]
            for rank, item in enumerate(order[~order.isin(seen)][:k], 1)
        ]
        return pd.DataFrame(rows, columns=["user", "item", "rank"])

class FewUsers(Popular):
    def recommend_many(self, k):
        return super().recommend_many(k)[: 30 * k]

class Repeats(Popular):
    def recommend_many(self, k):
        return super().recommend_many(k).assign(item="jazz-0000")
"""


@pytest.fixture(autouse=True)
def beside_a_plugin(tmp_path, monkeypatch, halves):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(measure, "QUICK", (3, 0.002))
    monkeypatch.setattr(measure, "roofline", lambda *_: measure.Roofline(1, 1))
    monkeypatch.setattr(workload, "POOL_PAIRS", 2000)
    monkeypatch.setattr(corpora, "load", lambda *_: corpora.Corpus(*halves))
    changes = {"options": {"epochs": 0}, "rivals": {"ease": rivals.RIVALS["ease"]}}
    monkeypatch.setitem(RECIPES, "generated", RECIPES["generated"]._replace(**changes))
    Path("mine.py").write_text(SOURCE)
    Path("broken.py").write_text("1 / 0")
    yield
    sys.modules.pop("mine", None)


def rows_of(line):
    assert main([*line.split(), "--json", "result.json"]) == 0
    assert main(["report", "result.json", "--plot", "plot.png"]) == 0
    return json.loads(Path("result.json").read_text())["results"]


def test_a_step_is_timed_and_rated_as_a_baseline():
    ours, plain, plugin = rows_of(f"{TRAIN} --plugin mine:make_step")
    assert plugin["implementation"] == "plugin mine:make_step"
    rates = [row["triples_per_second"] for row in (ours, plain, plugin)]
    assert ours["speedup"] == rates[0] / max(rates[1:])
    assert plugin["speedup"] == plugin["speedup_over_pytorch"] == rates[2] / rates[1]


@pytest.mark.filterwarnings("ignore:skipped .* with no list")
def test_a_model_is_rated_and_a_user_with_no_list_counts_as_missed(halves):
    rows = rows_of(f"{ACCURACY} --plugin mine:Popular mine:FewUsers")
    values = {
        (row["name"].partition(", ")[2], row["metric"].split("@")[0].split()[-1]): row["value"]
        for row in rows
    }
    train, test = halves
    model = sys.modules["mine"].FewUsers()
    model.fit(train)
    lists = model.recommend_many(10)
    served = lists["user"].drop_duplicates().isin(test.user_ids.values).sum() / test.num_users
    expected = served * evaluate(lists, test)["recall@10"]
    assert values["plugin mine:FewUsers", "recall"] == pytest.approx(expected)
    popular, ease = values["plugin mine:Popular", "recall"], values["ease", "recall"]
    assert 0 < 3 * expected < popular < ease
    assert values["plugin mine:Popular", "rival's"] == popular / ease
    assert values["", "rival's"] == values["", "recall"] / ease


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --plugin absent:make_step", "No module named 'absent'"),
        (f"{TRAIN} --plugin broken:make_step", "ZeroDivisionError"),
        (f"{TRAIN} --plugin mine:absent", "no attribute 'absent'"),
        (f"{TRAIN} --plugin mine", "not callable"),
        (f"{TRAIN} --plugin mine:wrong_loss", "is wrong"),
        (f"{TRAIN} --plugin mine:no_update", "is wrong"),
        (f"{TRAIN} --plugin mine:no_loss", "NoneType"),
        (f"{TRAIN} --no-update --plugin mine:make_step", "--no-update"),
        (f"{ACCURACY} --plugin absent:Model", "No module named 'absent'"),
        (f"{ACCURACY} --rivals-only --plugin mine:Repeats", "has an item twice"),
    ],
)
def test_a_faulty_plugin_is_one_line_and_no_result(line, message, capsys):
    assert main([*line.split(), "--json", "result.json"]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith(("error: plugin", "error: a plug-in"))
    assert message in last
    assert not Path("result.json").exists()
