"""One rank that runs many commands, so that they share the cost of starting.

`rank.py CASES.json` leaves what it saw of each case in `rank-N.json`.
"""

import json
import signal
import sys
import zlib
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from ncf_fast.cli.parser import build_parser
from ncf_fast.data.pairs import Pairs
from ncf_fast.distributed import checkpoint, shards
from ncf_fast.distributed.job import joined
from ncf_fast.fitted import storage
from ncf_fast.ops import sharding
from ncf_fast.training import neighbours, terms
from ncf_fast.training.fit import Fit
from ncf_fast.training.progress import Display


@contextmanager
def after(owner, name, hook):
    """Call `hook(result, *arguments)` after each call of a function."""
    function = getattr(owner, name)

    def wrapper(*arguments, **options):
        result = function(*arguments, **options)
        hook(result, *arguments, **options)
        return result

    with patch.object(owner, name, wrapper):
        yield


def weights(job, seen):
    def note(fitted, fit):
        tensors = fitted.module.state_dict().values()
        seen["weights"] = [zlib.crc32(tensor.numpy().tobytes()) for tensor in tensors]

    return after(Fit, "run", note)


def terminated(job, seen):
    def signal_rank_one(_, display, trainer, epoch, done, rate):
        if (job.rank, epoch, done) == (1, 2, 3 * trainer.settings.batch_size):
            signal.raise_signal(signal.SIGTERM)

    return after(Display, "advance", signal_rank_one)


def torn(job, seen):
    """The second save dies with its shards half written."""

    def tear(_, path, *arguments):
        seen["saves"] = seen.get("saves", 0) + 1
        if seen["saves"] == 2:
            path.write_bytes(b"torn")
            raise SystemExit("killed while saving")

    return after(shards, "write", tear)


def small_pieces(job, seen):
    return patch.object(shards, "PIECE_ELEMENTS", 50)


def last_shard_lost(job, seen):
    """Only the last rank reads that file."""
    job.once(lambda: next(Path("kept").glob(f"finished/*/rank-{job.size - 1}.bin")).write_text(""))
    return nullcontext()


def rows_read(job, seen):
    """How many rows a rank held before it merged them into pairs."""
    return after(Pairs, "merged", lambda _, pairs: seen.update(rows=len(pairs)))


@contextmanager
def small_blocks(job, seen):
    """As if the data were large, so that the ranks' loops take unequal numbers of turns."""
    trainer = import_module("ncf_fast.distributed.sharded_trainer")
    with (
        patch.multiple(trainer, WHOLE_ORDER=0, ORDER_BLOCK=700),
        patch.object(sharding, "BLOCK_ROWS", 500),
        patch.object(neighbours, "CPU_BLOCK_FLOATS", 1 << 12),
        patch.object(terms, "CPU_OCCURRENCES", 500),
        patch.object(terms, "MOST_OCCURRENCES", 20),
    ):
        yield


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


@contextmanager
def memory(job, seen):
    """The growth of peak memory up to the last save, and of private memory in consolidation."""
    before, private = resident("VmRSS"), {}

    def saved(*_):
        seen["peak"] = resident("VmHWM") - before

    def written(*_):
        seen["consolidating"] = resident("RssAnon") - private["before"]

    with (
        after(checkpoint, "save", saved),
        after(checkpoint, "latest", lambda *_: private.update(before=resident("RssAnon"))),
        after(storage, "write", written),
    ):
        yield


def main():
    observations = {}
    with joined("cpu") as job:
        for name, (command, probe) in json.loads(Path(sys.argv[1]).read_text()).items():
            seen = observations[name] = {"error": None}
            watching = globals()[probe](job, seen) if probe else nullcontext()
            printed, output = StringIO(), StringIO()
            with watching, redirect_stderr(printed), redirect_stdout(output):
                try:
                    run = import_module(f"ncf_fast.cli.{command[0]}").run
                    run(build_parser().parse_args(command), job)
                except (ValueError, KeyError, SystemExit) as error:
                    seen["error"] = str(error)
            seen.update(printed=printed.getvalue(), output=output.getvalue())
        Path(f"rank-{job.rank}.json").write_text(json.dumps(observations))
    assert Path("rank-0.json").exists()  # no rank leaves before the slowest has written


if __name__ == "__main__":
    main()
