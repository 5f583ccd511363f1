"""`--shard-tables` on two ranks. One launch runs every case."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ncf_fast import Recommender
from ncf_fast.fitted import storage

SEEDED = "--random-state 1 --epochs 2 --weight-decay 0"
ADAGRAD = f"{SEEDED} --optimizer rowwise_adagrad"
MATCHING = {
    "adagrad": f"{ADAGRAD} --loss bpr --learning-rate-decay 0.5",
    "weighted": f"{ADAGRAD} --model gmf --loss bce --weight-column strength --l2 0.01",
    "shared": f"{SEEDED} --model mf --optimizer sgd --shared-negatives --negatives 9",
    "corrected": f"{ADAGRAD} --model mf --shared-negatives --negative-sampling popularity",
}
RESUMED = f"{ADAGRAD} --model gmf"
REFUSED = {
    "--optimizer lazy_adam": "--optimizer rowwise_adagrad or sgd",
    "--table-dtype bf16": "--table-dtype fp32",
    "--weight-decay 0.1": "--weight-decay",
    "--mlp-dim 7": "multiple of 4",
    "--batch-norm": "--batch-norm",
    "--item-features items.csv": "takes no features",
    "--init a b": "--init",
    f"{RESUMED} --checkpoint state --resume --factors 12": "factors=8, not 12",
    f"{RESUMED} --checkpoint state --resume --min-user-count 9": "other data",
}
FIXTURES = Path(__file__).parents[1] / "fixtures"
SECOND_RELEASE = FIXTURES / "format-2-release"
RELEASED_FLAGS = "--factors 4 --mlp-dim 4 --hidden 6,3 --batch-size 16 --random-state 3"
RELEASED = ["fit", str(FIXTURES / "format-1-release.csv"), *RELEASED_FLAGS.split()]
RELEASED += ["--epochs", "3", "--device", "cpu"]
ROWS, WIDTH = 60_000, 1024  # of each large table
TABLE_BYTES = 2 * ROWS * WIDTH * 4


@pytest.fixture(scope="module")
def seen(work):
    work.need_torchrec()

    def case(name, flags, probe=None, data="train.csv"):
        return {name: (work.fit(name, f"--shard-tables {flags}", data), probe)}

    cases = {}
    for name, flags in MATCHING.items():
        cases |= case(name, flags)
    cases |= case("defaults", "--model mf --batch-size 512")
    cases |= case("stopped", f"{RESUMED} --checkpoint state", "terminated")
    cases |= case("afresh", f"{RESUMED} --checkpoint state")
    cases |= case("resumed", f"{RESUMED} --checkpoint state --resume", "small_pieces")
    cases |= case("torn", f"{RESUMED} --checkpoint torn-state", "torn")
    cases |= case("mended", f"{RESUMED} --checkpoint torn-state --resume")
    shutil.copytree(FIXTURES / "format-1-sharded", work.folder / "released-state")
    resuming = ["--shard-tables", "--checkpoint", "released-state", "--resume"]
    cases["released"] = ([*RELEASED, "-o", "released", *resuming], None)
    shutil.copytree(SECOND_RELEASE / "sharded", work.folder / "second-state")
    second = ["fit", str(SECOND_RELEASE / "events.csv"), *RELEASED_FLAGS.split(), "--epochs", "4"]
    resuming = ["--shard-tables", "--checkpoint", "second-state", "--resume", "--device", "cpu"]
    cases["second"] = ([*second, "-o", "second", *resuming], None)
    # The release trained a NeuMF jointly if it was given no widths.
    shutil.copytree(SECOND_RELEASE / "sharded", work.folder / "bare-state")
    resuming = ["--shard-tables", "--checkpoint", "bare-state", "--resume", "--device", "cpu"]
    cases["bare"] = ([*second[:2], "--epochs", "4", "-o", "bare", *resuming], None)
    for flags in REFUSED:
        cases[flags] = case("refused", flags)["refused"]
    if sys.platform == "linux":
        pd.DataFrame({"user": range(ROWS), "item": range(ROWS)}).to_parquet(work.folder / "large")
        flags = f"--model mf --factors {WIDTH} --epochs 1 --negatives 1 --batch-size 512"
        cases |= case("large-model", f"{flags} --loss bpr --format parquet", "memory", "large")
    yield work.run_cases(2, cases)
    (work.folder / "large-model").unlink(missing_ok=True)


@pytest.mark.parametrize("name", MATCHING)
def test_two_ranks_match_one_process(work, seen, name):
    work.assert_matches_one_process(name, MATCHING[name])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_rank_holds_about_half_of_the_tables(seen):
    shares = [rank["peak"] / TABLE_BYTES for rank in seen["large-model"]]
    consolidating = seen["large-model"][0]["consolidating"] / TABLE_BYTES
    print(f"of the tables' size: peaks {shares}, consolidating {consolidating}")
    # A rank with even one table whole, beside its half of the other, would reach 0.75.
    assert all(0.45 < share < 0.65 for share in shares)
    assert consolidating < 0.25


def test_the_defaults_give_an_ordinary_model_and_leave_nothing_else(work, seen):
    model = Recommender.load(work.folder / "defaults")
    assert model.settings_["optimizer"] == "rowwise_adagrad"
    assert f"training for {len(model.history_)} epochs" in seen["defaults"][0]["printed"]
    assert len(set(model.recommend(0, k=3)[0])) == 3
    assert not list(work.folder.glob("*.shards"))


def test_only_rank_zero_prints(seen):
    assert not any(ranks[1]["printed"] for ranks in seen.values())


@pytest.mark.parametrize(("broken", "resumed"), [("stopped", "resumed"), ("torn", "mended")])
def test_resuming_after_a_signal_or_a_torn_save(work, seen, broken, resumed):
    assert all(rank["error"] for rank in seen[broken])
    assert "epoch 1 " not in seen[resumed][0]["printed"]
    work.assert_matches_one_process(resumed, RESUMED)


def take_the_released_state(checkpoint):
    """Replace the tensors of one process's checkpoint by those of the sharded fixture."""
    description, own = storage.read(checkpoint)
    merged = checkpoint.with_suffix(".pt")
    dcp_to_torch_save(next((FIXTURES / "format-1-sharded").glob("shards-*")), merged)
    released = torch.load(merged)
    assert released.keys() == own.keys()
    storage.write(checkpoint, description, released)


def test_a_checkpoint_of_the_first_release_resumes(work, seen):
    printed = seen["released"][0]["printed"]
    assert ("epoch 2 " in printed, "epoch 3 " in printed) == (False, True)
    alone = [*RELEASED, "-o", "released-alone", "--optimizer", "rowwise_adagrad"]
    alone += ["--checkpoint", "alone-state"]
    assert work.alone([*alone, "--epochs", "2"]) == 0
    # Both go on from the same state, since the fixture's epochs have another CPU's rounding.
    take_the_released_state(work.folder / "alone-state")
    assert work.alone([*alone, "--resume"]) == 0
    work.assert_same_tensors("released", "released-alone")


def test_a_checkpoint_of_the_second_release_resumes_to_the_weights_that_it_reached(work, seen):
    expected = json.loads((SECOND_RELEASE / "expected.json").read_text())
    model = Recommender.load(work.folder / "second")
    scores = model.predict("u3", model.item_ids_).tolist()
    assert scores == pytest.approx(expected["sharded_scores_after_four_epochs"], abs=1e-3)


def test_a_released_neumf_resumes_as_one_with_no_options(work, seen):
    work.assert_same_tensors("bare", "second")


def test_an_unfinished_run_is_not_replaced_without_resume(work, seen):
    assert all("pass resume=True (--resume)" in rank["error"] for rank in seen["afresh"])


def test_a_checkpoint_holds_no_pickle(work, seen):
    names = sorted(path.name for path in (work.folder / "state").rglob("*") if path.is_file())
    assert names == sorted(2 * ["checkpoint.json", "rank-0.bin", "rank-1.bin"])  # and `finished`


def test_a_checkpoint_keeps_one_set_of_shards(work, seen):
    assert len(list((work.folder / "torn-state").glob("shards-*"))) == 1


def test_a_checkpoint_consolidates_later(work, seen):
    assert work.alone(["consolidate", "state", "--output", "later"]) == 0
    work.assert_same_tensors("later", "resumed")


@pytest.mark.parametrize("file", ["checkpoint.json", "*/rank-0.bin", "*/rank-1.bin"])
def test_a_truncated_checkpoint_is_one_line_of_error(work, seen, tmp_path, capsys, file):
    damaged = next(
        shutil.copytree(work.folder / "state", tmp_path / "copy").glob(f"finished/{file}")
    )
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert work.alone(["consolidate", str(tmp_path / "copy"), "--output", "damaged"]) == 1
    assert capsys.readouterr().err.count("\n") == 1
    assert not (work.folder / "damaged").exists()


@pytest.mark.parametrize("flags", REFUSED)
def test_what_cannot_work_is_refused_by_name(work, seen, flags):
    assert all(REFUSED[flags] in rank["error"] for rank in seen[flags])
    assert not (work.folder / "refused").exists()
