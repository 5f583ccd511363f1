"""Runs what Triton's compiler emits, through the library's own launchers, without a GPU.

    with simulated("sm_90") as run:
        Recommender(backend="triton", device="cpu", precision="tf32").fit(data)
    assert not run.races

docs/kernels.md says what this shows, and what it cannot.
"""

from .races import HARMLESS, Race
from .run import Run, simulated

__all__ = ["HARMLESS", "Race", "Run", "simulated"]
