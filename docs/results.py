"""Measure everything that the manual reports, and keep one result file for each suite.

Run it from the repository's root, on an idle machine: python docs/results.py [SUITE ...]
It takes about 70 minutes on two cores, and goes on where it stopped if the commit is the same.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from doc_tables import RESULTS, write_pages_and_plots
from ncf_fast_benchmarks.cli import data_folder

SCRATCH = Path(".venv/results")


class Run(NamedTuple):
    command: str  # {data} is the data's folder
    repeats: int = 1
    is_timed: bool = True  # those that are not share the machine, one to a core


TRAIN, ACCURACY = "ncf-bench train --threads 1", "ncf-bench accuracy --threads 1"
TORCH = "torch_dense torch_sparse torch_compile_dense torch_compile_sparse torch_compile_adagrad"
THREADS = "ncf-bench train --threads 2 --only ncf_fast ncf_fast_one_thread"
SUITES = {
    "train": {
        "small": Run(f"{TRAIN} --tables ml-1m --shape paper mlperf mf", 3),
        "large": Run(
            f"{TRAIN} --tables 1m --shape paper mlperf mf --skip torch_dense torch_compile_dense", 3
        ),
        "default": Run(
            f"{TRAIN} --tables ml-1m 29858x40981 --shape default --only ncf_fast {TORCH}"
        ),
        "batch-norm": Run(
            f"{TRAIN} --tables ml-1m --shape paper --batch-norm --batch-size 256 "
            f"--only ncf_fast {TORCH}"
        ),
        "epochs": Run(
            f"{TRAIN} --data {{data}}/ml-1m-ncf/ml-1m.train.rating.gz --shape paper mf "
            "--only ncf_fast ncf_fast_fit"
        ),
        "threads": Run(f"{THREADS} --tables ml-1m --shape default mlperf", 3),
        "threads-fit": Run(
            f"{THREADS} ncf_fast_default_fit ncf_fast_default_fit_one_thread "
            "--data {data}/citeulike-a/pairs.csv.gz --shape default"
        ),
    },
    "rank": {"all": Run("ncf-bench rank --threads 1", 3)},
    "retrieval": {
        "sampled": Run("python examples/retrieval_time.py --only sampled sasrec", 3),
        "catalog": Run("python examples/retrieval_time.py --only catalog"),
    },
    "serve": {"all": Run("ncf-bench serve --threads 2 --only latency workers")},
    "scale": {
        "memory": Run("ncf-bench scale --threads 1 --only training_memory evaluation_memory"),
        "time": Run("ncf-bench scale --threads 2 --only step_time reading threads"),
    },
    "features": {
        "step": Run("ncf-bench features --threads 1 --only step"),
        "recall": Run("ncf-bench features --threads 1 --only amazon-toys citeulike", 1, False),
    },
    # The rivals take hours to tune, and use none of our models, so their last settings stand.
    "accuracy": {
        "defaults": Run(f"{ACCURACY} --only defaults --tuned {RESULTS}/accuracy.json", 1, False),
        "by-time": Run(f"{ACCURACY} --only last windows --tuned {RESULTS}/accuracy.json", 1, False),
        "without": Run(f"{ACCURACY} --only without", 1, False),
        "published": Run(f"{ACCURACY} --only paper ml-1m", 1, False),
        "gowalla": Run(f"{ACCURACY} --only gowalla/defaults gowalla/64", 1, False),
        "one-seed": Run(f"{ACCURACY} --only gowalla/best parts --seeds 1", 1, False),
        "race": Run(f"{ACCURACY} --only race"),
    },
    "cost": {"all": Run("ncf-bench cost", 1, False)},
}


def files_of(folder: Path, suite: str, name: str) -> list[Path]:
    return [folder / f"{suite}-{name}-{n}.json" for n in range(SUITES[suite][name].repeats)]


def measure(run: Run, file: Path) -> None:
    if not file.exists():
        words = shlex.split(run.command.format(data=shlex.quote(str(data_folder()))))
        threads = {} if "--threads" in words else {"OMP_NUM_THREADS": "1"}
        print(run.command, flush=True)
        with file.with_suffix(".log").open("w") as log:
            words += ["--json", str(file)]
            subprocess.run(words, stdout=log, stderr=log, env=os.environ | threads, check=True)


def join(folder: Path, suite: str) -> None:
    """Each row names its run, and the environment has each run's command."""
    rows, threads = [], set()
    for name in SUITES[suite]:
        for repeat, file in enumerate(files_of(folder, suite, name)):
            saved = json.loads(file.read_text())
            threads.add(str(saved["environment"]["threads"]))
            rows += [row | {"run": name, "repeat": repeat} for row in saved["results"]]
    environment = saved["environment"] | {
        "command": f"python docs/results.py {suite}",
        "runs": {name: run.command for name, run in SUITES[suite].items()},
        "threads": int(*threads) if len(threads) == 1 else " or ".join(sorted(threads)),
    }
    lines = ",\n".join(map(json.dumps, rows))
    text = f'{{"environment": {json.dumps(environment, indent=1)},\n"results": [\n{lines}\n]}}\n'
    (RESULTS / f"{suite}.json").write_text(text)


def main(suites: list[str]) -> None:
    if unknown := set(suites) - set(SUITES):
        sys.exit(f"no suite {min(unknown)!r}; there are {', '.join(SUITES)}")
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    (folder := SCRATCH / commit).mkdir(parents=True, exist_ok=True)
    jobs = [
        (run, file)
        for suite in suites
        for name, run in SUITES[suite].items()
        for file in files_of(folder, suite, name)
    ]
    jobs.sort(key=lambda job: job[1].stem.rpartition("-")[2])  # so that repeats lie far apart
    for is_timed, workers in ((False, os.cpu_count()), (True, 1)):
        with ThreadPoolExecutor(workers) as pool:
            started = [pool.submit(measure, *job) for job in jobs if job[0].is_timed == is_timed]
        for job in started:
            job.result()
    for suite in suites:
        join(folder, suite)
    write_pages_and_plots()


if __name__ == "__main__":
    main(sys.argv[1:] or list(SUITES))
