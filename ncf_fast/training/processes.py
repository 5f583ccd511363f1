"""The parts of a fit that depend on how many processes run it."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..common.files import check_writable
from ..data import Interactions
from ..data.lists import Lists, seen_in
from ..fitted import storage
from ..fitted.record import Fitted
from ..fitted.storage import Saved
from ..nn import NCF
from ..options import Options
from .checkpoints import check_can_replace, checksum, load_checkpoint
from .defaults import resolve
from .initial import new_module
from .recipe import DataSizes
from .schedule import FitArguments, PathLike
from .settings import Settings
from .trainer import Trainer

T = TypeVar("T")


class OneProcess:
    """A fit by itself. Under torchrun, `Replicas` or `Shards` of `distributed` takes its place."""

    shards = 1  # into which the rows and the pairs are divided
    per_device = 1  # processes that share this one's memory
    record = Fitted
    trainer: Callable[..., Trainer] = Trainer

    def whole(self, values: np.ndarray) -> np.ndarray:
        """Of all pairs, from a value for each pair of this process's data."""
        return values

    def seen(self, data: Interactions) -> Lists:
        return seen_in(data)

    def fingerprint(self, data: Interactions) -> Any:
        arrays = data.user_rows, data.item_rows, data.weights
        return checksum(*(self.whole(array) for array in arrays if array is not None))

    def settings(self, options: Options, arguments: FitArguments, sizes: DataSizes) -> Settings:
        return resolve(options, sizes)

    def new_module(self, settings: Settings, data: Interactions) -> NCF:
        return new_module(settings, data.num_users, data.num_items)

    def once(self, compute: Callable[[], T]) -> T:
        """Compute a result that every process must see alike."""
        return compute()

    def check_can_save(self, checkpoint: PathLike, resume: bool) -> None:
        check_writable(checkpoint)
        if not resume:
            check_can_replace(checkpoint)

    def save(self, checkpoint: PathLike, saved: Saved) -> None:
        storage.save(checkpoint, saved)

    def load(self, checkpoint: PathLike, data: Interactions, device: str) -> Saved | None:
        return load_checkpoint(checkpoint, data, self.fingerprint(data), device)
