"""That the suites measure the right thing and report it faithfully. No speed is asserted."""

import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix

from ncf_fast import evaluate
from ncf_fast_benchmarks import corpora, measure, rivals, steppers, workload
from ncf_fast_benchmarks.cli import main
from ncf_fast_benchmarks.recipes import RECIPES

TINY = "--quick --tables 300x200"
TRAIN = f"train {TINY} --batch-size 4096 --only ncf_fast ncf_fast_autograd torch_dense torch_sparse"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "QUICK", (3, 0.002))


def saved_by(line, tmp_path):
    assert main([*line.split(), "--json", "result.json"]) == 0
    return json.loads((tmp_path / "result.json").read_text())


def test_one_slow_call_does_not_set_the_repeat_count(monkeypatch):
    counts = []

    def run(count):
        counts.append(count)
        return 0.001 * count + (len(counts) == 1)

    monkeypatch.setattr(measure, "seconds", lambda work, device: work())  # a made-up clock
    measure.interleaved({"faulting": run}, torch.device("cpu"), quick=False)
    assert counts[-1] == 150


def test_train_gives_ratios_to_the_best_baseline_which_report_and_compare_read(tmp_path, capsys):
    saved = saved_by(f"{TRAIN} --shape 4/8/8,4 --negatives 2", tmp_path)
    assert {"gpu", "cpu", "commit", "versions"} <= saved["environment"].keys()
    rows = {row["implementation"]: row for row in saved["results"]}
    best = max(rows[name]["triples_per_second"] for name in ("torch_dense", "torch_sparse"))
    assert rows["ncf_fast"]["speedup"] == rows["ncf_fast"]["triples_per_second"] / best

    assert main(["report", "result.json", "--plot", "plot.png"]) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    slower = copy.deepcopy(saved)
    slower["results"][0] |= {"triples_per_second": 1.0, "spread": 0.0}
    saved["results"][0]["spread"] = 0.0
    for name, content in (("old.json", saved), ("new.json", slower)):
        (tmp_path / name).write_text(json.dumps(content))
    capsys.readouterr()
    assert main(["compare", "old.json", "new.json", "--check"]) == 1
    assert "4 compared, 1 worse, 0 better" in capsys.readouterr().out
    assert main(["compare", "new.json", "old.json", "--check"]) == 0


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--shape paper --loss bce", "ncf_fast_fused_step ncf_fast_autograd"),
        ("--shape paper --batch-norm", "ncf_fast_reference"),
        ("--shape 8 --loss softmax --shared-negatives --negatives 9", "ncf_fast_fused_step"),
        ("--shape 8", "ncf_fast_sgd ncf_fast_adagrad ncf_fast_one_thread"),
        ("--shape default --tables 200x200", ""),
        ("--shape default --tables 200x200 --shared-negatives", ""),
    ],
)
def test_train_checks_each_way_under_other_losses_and_models(tmp_path, monkeypatch, flags, names):
    monkeypatch.setattr(workload, "DEFAULT_PAIRS", 2000)
    monkeypatch.setattr(workload, "POOL_PAIRS", 2000)
    names = {"ncf_fast", "torch_sparse", *names.split()}
    rows = saved_by(f"train {TINY} --batch-size 64 {flags} --only {' '.join(names)}", tmp_path)
    assert {row["implementation"] for row in rows["results"]} == names


@pytest.mark.parametrize("flags", ["--shape paper", "--shape default --shared-negatives"])
def test_the_adagrad_baseline_is_checked_and_can_be_the_best(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(workload, "DEFAULT_PAIRS", 2000)
    monkeypatch.setattr(workload, "POOL_PAIRS", 2000)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(measure, "fresh_process", lambda: ThreadPoolExecutor(1))
    line = f"train {TINY} --batch-size 64 {flags} --only ncf_fast torch_compile_adagrad"
    ours = saved_by(line, tmp_path)["results"][0]
    assert ours["best_baseline"] == "torch_compile_adagrad"
    assert ours["speedup_over_pytorch"] == ours["speedup"]


def test_the_adagrad_baseline_moves_a_row_that_occurs_once_as_we_do(monkeypatch):
    monkeypatch.setattr(workload, "POOL_PAIRS", 2000)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    work = workload.Workload(workload.Case("paper", 300, 200, torch.device("cpu")), 64)
    head, items, changes = work.trainer.model.head.clone(), work.trainer.learner.parameters[1], []
    for name in ("torch_compile_adagrad", "ncf_fast_adagrad"):
        stepper, batch = steppers.VARIANTS[name](work), work.restart(head)
        before = items.clone()
        stepper.step(batch)
        changes.append((items - before)[batch.item_ids.bincount(minlength=200) == 1])
    assert changes[0].abs().max() > workload.LEARNING_RATE
    torch.testing.assert_close(*changes, rtol=1e-3, atol=1e-6)


def test_a_wrong_implementation_is_never_timed(monkeypatch):
    def wrong(work):
        right = steppers.torch_dense(work)
        return right._replace(
            step=lambda batch: right.step(batch._replace(items=batch.items.flip(1)))
        )

    monkeypatch.setitem(steppers.STEPPERS, "ncf_fast", wrong)
    with pytest.raises(RuntimeError, match="ncf_fast is wrong"):
        main(TRAIN.split())


def test_a_users_own_file_adds_whole_epochs(tmp_path, halves):
    halves[0].write(tmp_path / "mine.csv")
    rows = saved_by(
        "train --quick --data mine.csv --shape mf --only ncf_fast_fit torch_sparse", tmp_path
    )["results"]
    assert [(row["implementation"], row["users"]) for row in rows] == [
        ("torch_sparse", 300),
        ("ncf_fast_fit", 300),
    ]


def test_rank_checks_and_times_each_way(tmp_path):
    rows = saved_by(f"rank {TINY} -k 5", tmp_path)["results"]
    assert [row["implementation"] for row in rows if row["shape"] == "paper"] == [
        "ncf_fast",
        "torch_halves",
        "torch_naive",
    ]


def test_scale(tmp_path):
    threads = torch.get_num_threads()
    rows = saved_by("scale --quick --only training_memory evaluation_memory threads", tmp_path)[
        "results"
    ]
    assert rows[0]["value"] == 2 * 200_000 * 40 * 4 / 1e9
    assert {row["measurement"] for row in rows} == {
        "training_memory",
        "evaluation_memory",
        "threads",
    }
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("shape", [(30, 50), (50, 30)])
def test_ease_in_either_form_is_the_published_formula(shape):
    matrix = (np.random.default_rng(0).random(shape) < 0.2).astype(np.float32)
    inverse = np.linalg.inv(matrix.T @ matrix + 3 * np.eye(shape[1]))
    expected = matrix @ (np.eye(shape[1]) - inverse / inverse.diagonal())
    scores = rivals.ease(csr_matrix(matrix), 0, 3)(np.arange(shape[0]))
    np.testing.assert_allclose(scores[matrix == 0], expected[matrix == 0], atol=1e-4)


def test_rivals_are_measured_as_we_are(trained, halves):
    items = trained.item_ids_

    def scores(rows):
        return np.stack([trained.predict(user, items) for user in trained.user_ids_[rows]])

    theirs, ours = rivals.metrics_of(scores, *halves, 10), evaluate(trained, halves[1])
    assert theirs == pytest.approx({name: ours[name] for name in ("hr@10", "recall@10", "ndcg@10")})


def test_implicits_gpu_als_joins_where_it_can_run(monkeypatch, halves):
    on_gpu = pytest.importorskip("implicit.gpu.als")
    assert "no GPU" in rivals.why_not("als-gpu", halves[0])

    def fit(self, matrix, show_progress):
        self.user_factors, self.item_factors = (
            SimpleNamespace(to_numpy=partial(np.ones, (rows, self.factors)))
            for rows in matrix.shape
        )

    monkeypatch.setattr("implicit.gpu.HAS_CUDA", True)
    monkeypatch.setattr("implicit.gpu.HAS_RMM", True)
    monkeypatch.setattr(on_gpu.AlternatingLeastSquares, "fit", fit)
    rival = rivals.RIVALS["als-gpu"]
    settings = {name: values[0] for name, values in rival.grid.items()}
    scores = rival.fit(rivals.matrix_of(halves[0]), 0, **settings)(np.arange(2))
    assert rivals.why_not("als-gpu", halves[0]) is None
    assert scores.tolist() == [[settings["factors"]] * halves[0].num_items] * 2


def test_tuning_climbs_a_ridge_to_its_top():
    grid = {"x": range(7), "y": range(7)}
    assert rivals.climb(grid, lambda x, y: x + y - 5 * abs(x - y)) == {"x": 6, "y": 6}


def test_accuracy_tunes_its_rivals_once_names_its_models_and_plots(tmp_path, monkeypatch, halves):
    monkeypatch.setattr(corpora, "load", lambda *_: corpora.Corpus(*halves))
    recipe = RECIPES["generated"]._replace(rivals={"ease": rivals.RIVALS["ease"]})
    monkeypatch.setitem(RECIPES, "generated", recipe)
    line = "accuracy --seeds 1 --only generated"
    rows = saved_by(f"{line} --plot plot.png", tmp_path)["results"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    ours, _, ease, _, ratio = rows
    assert ratio["value"] == ours["value"] / ease["value"]
    assert re.fullmatch("NeuMF's GMF part alone, .*spectral start, smoothed.*", ours["note"])
    monkeypatch.setattr(rivals, "tuned", pytest.fail)
    (tmp_path / "result.json").rename("tuned.json")
    assert saved_by(f"{line} --tuned tuned.json", tmp_path)["results"][2]["value"] == ease["value"]


def test_accuracy_skips_absent_data_aloud(tmp_path, capsys):
    rows = saved_by(
        "accuracy --seeds 1 --data-dir nowhere --only race/generated gowalla/best", tmp_path
    )["results"]
    assert "skipped gowalla/best" in capsys.readouterr().err
    best = {row["name"].rpartition("/")[2]: row["best"] for row in rows}
    assert best["ncf_fast"] == pytest.approx(best["torch_sparse"], rel=0.05)


@pytest.mark.parametrize(
    "line", ["train --shape big", "train --tables 5by3", "report missing.json"]
)
def test_bad_input_is_one_line(line, capsys):
    assert main(line.split()) == 1
    assert capsys.readouterr().err.startswith("error:")


def test_zipf_ids_are_skewed_and_reach_the_whole_table():
    counts = np.sort(np.bincount(workload.zipf(100, 10**5, np.random.default_rng(0))))
    assert (len(counts), counts[0] > 0, counts[-1] > 10 * counts[0]) == (100, True, True)
