import json
import os
import socket
import subprocess
import sys
from contextlib import chdir, contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from ncf_fast.cli import main

PATIENCE_SECONDS = 600  # only a hang takes this long
# 641 pairs in batches of 64: the last batch has one pair, so all but rank 0 get none of it.
USERS, ITEMS, PAIRS = 61, 83, 641
COMMON = "--batch-size 64 --device cpu"
SHAPE = "--factors 8 --mlp-dim 8 --hidden 8,4"  # unless a case's flags start with its own width


class Workplace:
    """A folder with small data, in which commands run alone or under torchrun on loopback."""

    has_torchrec = find_spec("torchrec") is not None

    def __init__(self, folder):
        self.folder = folder
        rng = np.random.default_rng(0)
        keys = rng.choice(USERS * ITEMS, PAIRS + 150, replace=False)
        frame = pd.DataFrame({"user": keys // ITEMS, "item": [f"i{key % ITEMS}" for key in keys]})
        frame["strength"] = rng.uniform(0.5, 2, len(keys))
        frame[:PAIRS].to_csv(folder / "train.csv", index=False)
        frame[PAIRS:].to_csv(folder / "held.csv", index=False)
        for kind, prefix, count in (("user", "", USERS), ("item", "i", ITEMS)):
            ids = [f"{prefix}{number}" for number in rng.integers(count + 5, size=2 * count)]
            tags = pd.DataFrame({kind: ids, "tag": rng.choice(list("abcdefgh"), len(ids))})
            tags.to_csv(folder / f"{kind}s.csv", index=False)

    def need_torchrec(self):
        if not self.has_torchrec:
            pytest.skip("TorchRec is absent: pip install --no-deps -r requirements/torchrec.txt")

    @staticmethod
    def fit(output, flags, data="train.csv"):
        flags = flags if flags.startswith("--factors") else f"{SHAPE} {flags}"
        return f"fit {data} --output {output} --history {output}.json {COMMON} {flags}".split()

    def alone(self, command):
        with chdir(self.folder):
            return main(command)

    @contextmanager
    def started(self, ranks, *command):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
        options = {"cwd": self.folder, "env": environment, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*launcher, *command], **options) as process:
            try:
                yield process
            finally:
                process.terminate()  # torchrun passes it on

    def launch(self, ranks, *command):
        with self.started(ranks, *command) as process:
            printed = process.communicate(timeout=PATIENCE_SECONDS)[1]
        return process.returncode, printed

    def run_cases(self, ranks, cases):
        """What each rank saw, by case."""
        (self.folder / "cases.json").write_text(json.dumps(cases))
        status, printed = self.launch(ranks, str(Path(__file__).with_name("rank.py")), "cases.json")
        assert status == 0, printed
        seen = [self.read(f"rank-{rank}.json") for rank in range(ranks)]
        return {name: [rank[name] for rank in seen] for name in cases}

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def assert_same_tensors(self, name, other):
        actual, expected = (load_file(self.folder / model) for model in (name, other))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)

    def assert_matches_one_process(self, name, flags, data="train.csv"):
        assert self.alone(self.fit(f"{name}-alone", flags, data)) == 0
        self.assert_same_tensors(name, f"{name}-alone")
        actual, expected = (
            [(epoch["phase"], epoch["epoch"], epoch["loss"]) for epoch in self.read(history)]
            for history in (f"{name}.json", f"{name}-alone.json")
        )
        assert actual == [(*at, pytest.approx(loss, abs=1e-5)) for *at, loss in expected]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Workplace(tmp_path_factory.mktemp("distributed"))
