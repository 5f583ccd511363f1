"""The command as users type it, when things go wrong."""

import os
import signal
import sys
from pathlib import Path

import pytest

from ncf_fast import Recommender

FLAGS = "--model gmf --optimizer rowwise_adagrad --weight-decay 0 --random-state 1"


def rank_one_of(launcher):
    for children in Path(f"/proc/{launcher.pid}/task").glob("*/children"):
        for child in children.read_text().split():
            if b"RANK=1" in Path(f"/proc/{child}/environ").read_bytes().split(b"\0"):
                return int(child)
    raise LookupError("torchrun has no rank 1")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the rank in /proc")
@pytest.mark.parametrize("mode", ["replicated", "sharded"])
def test_a_killed_rank_ends_the_job_and_three_ranks_resume_it(work, mode):
    flags = f"{FLAGS} --checkpoint {mode}-state --resume"
    if mode == "sharded":
        work.need_torchrec()
        flags += " --shard-tables"
    with work.started(2, "-m", "ncf_fast", *work.fit(mode, f"{flags} --epochs 1000")) as launcher:
        assert any(line.startswith("epoch 1 ") for line in launcher.stderr)
        os.kill(rank_one_of(launcher), signal.SIGKILL)
        printed = launcher.communicate(timeout=600)[1]
    assert "SIGKILL" in printed
    assert printed.count("\nerror:") <= 1  # none if torchrun ends rank 0 first
    assert launcher.returncode != 0
    assert not (work.folder / mode).exists()

    if mode == "sharded":
        done = len(work.read("sharded-state/checkpoint.json")["history"])
    else:
        done = len(Recommender.load(work.folder / "replicated-state").history_)
    epochs = f"--epochs {done + 1}"
    status, printed = work.launch(3, "-m", "ncf_fast", *work.fit(mode, f"{flags} {epochs}"))
    assert status == 0, printed
    assert [line.split()[:2] for line in printed.splitlines()] == [
        ["train.csv:", "took"],
        ["read", "61"],
        ["epoch", str(done + 1)],
        ["saved", mode],
    ]
    work.assert_matches_one_process(mode, f"{FLAGS} {epochs}")


def test_bad_input_is_reported_once(work):
    status, printed = work.launch(2, "-m", "ncf_fast", *work.fit("model", "", "absent.csv"))
    errors = [line for line in printed.splitlines() if line.startswith("error:")]
    assert status != 0
    assert len(errors) == 1
    assert "absent.csv" in errors[0]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the threads in /proc")
def test_no_thread_of_gloo_outlives_a_sharded_fit(work):
    """One that frees a tensor while Python exits aborts the process, now and then."""
    work.need_torchrec()
    (work.folder / "threads.py").write_text(
        "import glob, sys, ncf_fast.cli\n"
        "assert ncf_fast.cli.main(sys.argv[1:]) == 0\n"
        "names = [open(name).read() for name in glob.glob('/proc/self/task/*/comm')]\n"
        "assert names and 'gloo' not in ''.join(names), names\n"
    )
    flags = f"{FLAGS} --epochs 1 --shard-tables"
    status, printed = work.launch(2, "threads.py", *work.fit("threads", flags))
    assert status == 0, printed
