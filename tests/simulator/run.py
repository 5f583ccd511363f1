"""A stretch of time in which the Triton back end's launches are simulated."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import numpy as np

from ncf_fast_benchmarks.offline.driver import Launch, offline
from ncf_fast_benchmarks.offline.ptx.memory import GlobalMemory
from ncf_fast_benchmarks.offline.ptx.threads import Observer

from . import instructions  # noqa: F401 (it registers its handlers)
from .compiled import compiling
from .machine_code import hazards
from .races import HARMLESS, Race, RaceDetector


class Run:
    """`races` lists what was found, each once, and `launches` the kernels' names in order."""

    def __init__(self, check_races: bool) -> None:
        self.check_races = check_races
        self.races: list[Race] = []
        self.launches: list[str] = []

    def launch(self, launch: Launch) -> None:
        binary, memory = launch.binary, GlobalMemory(launch.tensors)
        self.launches.append(binary.name)
        if not self.check_races:
            launch.execute(memory, Observer(), np.arange(launch.programs))
            return
        detector = RaceDetector(binary.kernel, memory, binary.shared_bytes)
        for program in np.random.default_rng(0).permutation(launch.programs):
            detector.start_program()
            launch.execute(memory, detector, np.array([program]))
        for race in (*detector.races, *hazards(binary)):
            if (race.kernel, race.kind) not in HARMLESS and race not in self.races:
                self.races.append(race)


@contextmanager
def simulated(target: str, *, check_races: bool = True, first_use: bool = False) -> Iterator[Run]:
    """Let `backend="triton"` take CPU tensors, and run the PTX that is compiled for `target`.

    An address out of bounds or misaligned raises AccessError. Without `check_races`, many programs
    run at once, which is fast enough for a whole fit. `first_use` switches on the checks that the
    library makes on a GPU.
    """
    run = Run(check_races)
    with compiling(), offline(target, run.launch):
        checks = import_module("ncf_fast_kernels.gpu.first_use")
        with patch.multiple(checks, CHECKED_DEVICES={"cpu"} if first_use else set(), VERDICTS={}):
            yield run
