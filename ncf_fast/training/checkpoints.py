"""What a run can go back to: its checkpoint, safe from signals, and its best weights."""

import io
import signal
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.messages import counted, logger
from ..data import Interactions
from ..data.interactions import pairs_of, rows_of
from ..fitted import storage
from ..fitted.storage import Saved
from ..ops import sharding
from ..options import TERMS, Options, checked_values
from .schedule import FitArguments, PathLike
from .settings import Settings

AFTER_TRAINING = ("smoothing", "popularity_boost", *TERMS)
MAY_CHANGE_ON_RESUME = ("epochs", "device", "backend", "precision", *AFTER_TRAINING)
NO_CHECKPOINT = "there is no checkpoint at %s yet; starting afresh"

IN_MEMORY_BYTES = 1 << 28
PIECE_BYTES = 1 << 24


def checksum(*arrays: np.ndarray) -> int:
    """Of all of them, end to end, however they are sharded."""
    result = 0
    for array in arrays:
        for _, block in sharding.blocks(array):
            result = zlib.crc32(np.asarray(block).data, result)
    return result


def checked_inputs(
    arguments: FitArguments, progress: Mapping[str, Any], whole: Callable[[Any], Any]
) -> dict[str, Any]:
    """Fingerprints of the features and the validation set, which must be those in `progress`.

    An older checkpoint has neither: it had no features, and its validation set is taken on trust.
    """
    features = arguments.features.fingerprint()
    if progress and progress.get("features", [None, None]) != features:
        raise ValueError("cannot resume: the checkpoint was trained with other features")
    validation = earlier = progress.get("validation")
    if arguments.validation is not None:
        users, items = rows_of(
            arguments.validation, arguments.data.user_ids, arguments.data.item_ids
        )
        validation = checksum(users, items)
    if earlier not in (None, validation):
        raise ValueError(
            "cannot resume with another validation set: "
            "the checkpoint's best score was measured on the one that the run had"
        )
    times = arguments.data.timestamps
    of_times = None if times is None else checksum(whole(times.view("i8")))
    timing = [of_times, pairs_of(arguments.data).split_method]
    if progress.get("holds_out") and progress.get("timing", timing) != timing:
        raise ValueError("cannot resume: the checkpoint's hold-out was cut by other timestamps")
    return {"features": features, "validation": validation, "timing": timing}


def check_is_finished(path: PathLike, progress: Mapping[str, Any] | None) -> None:
    """A new run may replace only the checkpoint of one that trained to its end."""
    if progress is None:
        raise ValueError(f"{path} exists and is no checkpoint; remove it, or name another")
    if not progress.get("is_finished", progress["epoch"] >= progress["epochs"]):
        raise ValueError(
            f"{path} holds an unfinished run, after {counted(progress['epoch'], 'epoch')}; pass "
            "resume=True (--resume) to go on with it, or remove it to start again"
        )


def check_can_replace(path: PathLike) -> None:
    if Path(path).is_file() and Path(path).stat().st_size:
        check_is_finished(path, storage.description_of(path).get("progress"))


def load_checkpoint(path: PathLike, data: Interactions, of_data: int, device: str) -> Saved | None:
    """The checkpoint of a run on this data, or None if there is no such file yet."""
    if not Path(path).exists():
        logger.warning(NO_CHECKPOINT, path)
        return None
    # Mapped, since the run has no room for a second copy of its optimizer's state.
    saved = storage.load(path, torch.device(device), mmap=True)
    if saved.snapshot is None:
        raise ValueError(f"cannot resume: {path} is a model, not a checkpoint")
    same_ids = saved.fitted.user_ids == data.user_ids and saved.fitted.item_ids == data.item_ids
    if not same_ids or saved.snapshot.progress["data"] != of_data:
        raise ValueError("cannot resume: the checkpoint was trained on other data")
    if saved.snapshot.progress["phase"] == "search":  # whose weights were to be discarded anyway
        logger.warning("%s was only searching for its number of epochs; starting afresh", path)
        return None
    return saved


def resumed_settings(options: Options, settings: Settings, saved: Mapping[str, Any]) -> Settings:
    """What the library chose for the saved run stands, even if it would now choose otherwise."""
    given = checked_values(options)
    kept = {name: saved[name] for name in given if name not in MAY_CHANGE_ON_RESUME}
    for name, was in kept.items():
        now = getattr(settings, name)
        if given[name] is not None and now != was:
            raise ValueError(f"cannot resume: the checkpoint has {name}={was!r}, not {now!r}")
    return replace(settings, **kept)


class BestWeights:
    """A copy of the best weights so far. A large one waits on disk, so that memory does not double.

    `keep` and `restore` copy from and to the `live` tensors, unless they are given others.
    """

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        self.live = live
        large = sum(tensor.nbytes for tensor in live.values()) > IN_MEMORY_BYTES
        self.file = tempfile.TemporaryFile() if large else io.BytesIO()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def _pieces(self, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
        self.file.seek(0)
        for name in self.live:
            yield from tensors[name].reshape(-1).view(torch.uint8).split(PIECE_BYTES)

    def keep(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        for piece in self._pieces(tensors or self.live):
            self.file.write(piece.cpu().numpy().data)

    def restore(self, into: Mapping[str, Tensor] | None = None) -> None:
        for piece in self._pieces(into or self.live):
            buffer = np.empty(len(piece), np.uint8)
            self.file.readinto(buffer.data)
            piece.copy_(torch.from_numpy(buffer))

    def copy(self) -> dict[str, Tensor]:
        tensors = {name: torch.empty_like(t, device="cpu") for name, t in self.live.items()}
        self.restore(tensors)
        return tensors


class Interruption:
    """Ctrl-C or SIGTERM, held until a step has ended. A second one is not held."""

    received: int | None = None

    @contextmanager
    def held(self, active: bool) -> Iterator["Interruption"]:
        with ExitStack() as handlers:

            def note(number: int, frame: object) -> None:
                self.received = number
                handlers.close()

            if active and threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous = signal.signal(number, note) or signal.SIG_DFL
                    handlers.callback(signal.signal, number, previous)
            yield self
        self.stop_if_asked()

    def stop_if_asked(self) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)
