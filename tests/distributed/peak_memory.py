"""What a fit adds to an idle process's peak memory: alone, and on each sharded rank. Linux only.

    python tests/distributed/peak_memory.py FOLDER [PAIRS] [RANKS...]

It writes timed pairs into FOLDER as 40 Parquet parts, in each of which any user may occur.
A process is idle once it has done the same fit on a few pairs, and so has loaded all its code.
"""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd

from ncf_fast.cli import fit
from ncf_fast.cli.parser import build_parser
from ncf_fast.distributed.job import joined

PARTS = 40
# Every stage: the start, a hold-out, one epoch, the trials, the final epoch, smoothing and terms.
FLAGS = "--model mf --optimizer rowwise_adagrad --factors 64 --epochs 2 --patience 1"
FLAGS += " --batch-size 16384 --negatives 32 --item-to-item 1 --random-state 0 --device cpu"


def generate(folder, pairs):
    """20 pairs a user and 100 an item, whose popularity is skewed."""
    rng, size = np.random.default_rng(0), pairs // PARTS
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(PARTS):
        users = rng.integers(pairs // 20, size=size)
        items = (pairs // 100 * rng.random(size) ** 2).astype(np.int64)
        times = 1_700_000_000 + part * size + np.arange(size)
        frame = pd.DataFrame({"user": users, "item": items, "timestamp": times})
        frame.to_parquet(folder / f"part-{part:02}.parquet")


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1e3 for line in lines if line.startswith(field))


def measure(folder):
    with joined("cpu") if "RANK" in os.environ else nullcontext() as job:
        for data in ("few", "parts"):
            idle = megabytes("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
            command = f"fit {folder / data} -o {folder / 'model'} {FLAGS}".split()
            fit.run(build_parser().parse_args(command + ["--shard-tables"] * bool(job)), job)
        who = f"rank {job.rank} of {job.size}" if job else "one process"
        print(
            f"{who}: {idle:,.0f} MB idle, and {megabytes('VmHWM') - idle:,.0f} MB more", flush=True
        )


def main(folder, pairs=20_000_000, *ranks):
    generate(folder / "few", 20_000)
    generate(folder / "parts", pairs)
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun += ["--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    for launcher in [], *([*torchrun, f"--nproc-per-node={count}"] for count in ranks or [2]):
        command = [sys.executable, *launcher, __file__, str(folder), "measure"]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    if sys.argv[2:] == ["measure"]:
        measure(Path(sys.argv[1]))
    else:
        main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
