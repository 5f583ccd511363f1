"""One rank that runs many `fit` commands, so that they share the cost of starting.

`rank.py CASES.json` leaves what it saw of each case in `rank-N.json`.
"""

import json
import signal
import sys
import zlib
from contextlib import contextmanager, nullcontext, redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from ncf_fast.cli.fit import run_rank
from ncf_fast.cli.parser import build_parser
from ncf_fast.distributed import checkpoint, shards
from ncf_fast.distributed.job import joined
from ncf_fast.fitted import storage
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
        after(checkpoint, "load", lambda *_: private.update(before=resident("RssAnon"))),
        after(storage, "write", written),
    ):
        yield


def main():
    observations = {}
    with joined("cpu") as job:
        for name, (command, probe) in json.loads(Path(sys.argv[1]).read_text()).items():
            seen = observations[name] = {"error": None}
            watching = globals()[probe](job, seen) if probe else nullcontext()
            with watching, redirect_stderr(StringIO()) as printed:
                try:
                    run_rank(job, build_parser().parse_args(command))
                except (ValueError, SystemExit) as error:
                    seen["error"] = str(error)
            seen["printed"] = printed.getvalue()
        Path(f"rank-{job.rank}.json").write_text(json.dumps(observations))
    assert Path("rank-0.json").exists()  # no rank leaves before the slowest has written


if __name__ == "__main__":
    main()
