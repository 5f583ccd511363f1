"""The parts of a fit that depend on how many processes run it."""

from collections.abc import Callable
from typing import TypeVar

from ..common.files import check_writable
from ..data import Interactions
from ..fitted import storage
from ..fitted.storage import Saved
from ..nn import NCF
from ..options import Options
from . import memory
from .checkpoints import load_checkpoint
from .defaults import resolve
from .examples import Examples
from .memory import TagSizes
from .recipe import sizes_of
from .schedule import PathLike
from .settings import Settings
from .tag_rows import BothTagRows
from .trainer import Trainer

T = TypeVar("T")


class OneProcess:
    """A fit by itself. `distributed.replicated.Replicas` takes its place under torchrun."""

    def settings(self, options: Options, data: Interactions) -> Settings:
        return resolve(options, sizes_of(data))

    def check_memory(self, settings: Settings, data: Interactions, tags: list[TagSizes]) -> None:
        memory.check_fits(settings, data.num_users, data.num_items, len(data), tags=tags)

    def trainer(
        self, module: NCF, examples: Examples, settings: Settings, tags: BothTagRows
    ) -> Trainer:
        return Trainer(module, examples, settings, tags)

    def once(self, compute: Callable[[], T]) -> T:
        """Compute a result that every process must see alike."""
        return compute()

    def check_same(self, value: object, complaint: str) -> None:
        """Raise ValueError unless every process has this value."""

    def check_can_save(self, checkpoint: PathLike) -> None:
        check_writable(checkpoint)

    def save(self, checkpoint: PathLike, saved: Saved) -> None:
        storage.save(checkpoint, saved)

    def load(self, checkpoint: PathLike, data: Interactions, device: str) -> Saved | None:
        return load_checkpoint(checkpoint, data, device)
