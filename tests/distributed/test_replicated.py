"""Data-parallel training on two ranks. One launch runs every case."""

import pytest

from ncf_fast import Recommender

SEEDED = "--random-state 1 --epochs 2"
TAGS = "--item-features items.csv --user-features users.csv"
MATCHING = {
    "lazy-adam": f"{SEEDED} --loss bpr --optimizer lazy_adam",
    "dense-adam": f"{SEEDED} --loss bce --optimizer adam --weight-decay 0.01",
    "weighted": f"{SEEDED} --optimizer rowwise_adagrad --weight-column strength --l2 0.01",
    "shared": f"{SEEDED} --model mf --optimizer sgd --shared-negatives --negatives 9",
    "validated": "--random-state 1 --model gmf --epochs 12 --validation held.csv --patience 1",
    "held-out": "--random-state 1 --model gmf --epochs 4 --patience 1",
    "staged": "--factors 32 --random-state 2 --shared-negatives --validation held.csv",
    "tags": f"{SEEDED} --loss bpr {TAGS}",
    "staged-tags": f"--factors 32 --random-state 1 --shared-negatives --validation held.csv {TAGS}",
}
RESUMED = f"{SEEDED} --model gmf --optimizer lazy_adam"
REFUSED = {"batch-norm": "--batch-norm", "update": "--update lazy-adam"}


@pytest.fixture(scope="module")
def seen(work):
    cases = {name: (work.fit(name, flags), "weights") for name, flags in MATCHING.items()}
    cases |= {name: (work.fit(name, flags), None) for name, flags in REFUSED.items()}
    cases["unseeded"] = work.fit("unseeded", "--epochs 2 --dropout 0.2"), "weights"
    cases["stopped"] = work.fit("stopped", f"{RESUMED} --checkpoint state"), "terminated"
    cases["resumed"] = work.fit("resumed", f"{RESUMED} --checkpoint state --resume"), None
    return work.run_cases(2, cases)


@pytest.mark.parametrize("name", MATCHING)
def test_two_ranks_match_one_process(work, seen, name):
    work.assert_matches_one_process(name, MATCHING[name])


@pytest.mark.parametrize("name", [*MATCHING, "unseeded"])
def test_replicas_stay_equal(seen, name):
    assert seen[name][0]["weights"] == seen[name][1]["weights"]


def test_ranks_stop_early_together(work, seen):
    assert len(work.read("validated.json")) < 12


def test_only_rank_zero_prints(seen):
    assert "saved lazy-adam" in seen["lazy-adam"][0]["printed"]
    assert not any(ranks[1]["printed"] for ranks in seen.values())


def test_the_output_is_an_ordinary_model(work, seen):
    items, _ = Recommender.load(work.folder / "unseeded").recommend(0, k=3)
    assert len(set(items)) == 3


def test_a_signal_to_one_rank_stops_both_mid_epoch_and_resumes(work, seen):
    assert [rank["error"] for rank in seen["stopped"]] == ["another rank was interrupted", "143"]
    assert "epoch 1 " not in seen["resumed"][0]["printed"]
    work.assert_matches_one_process("resumed", RESUMED)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_by_name(work, seen, name):
    assert all(f"--{name}" in rank["error"] for rank in seen[name])
    assert not (work.folder / name).exists()
