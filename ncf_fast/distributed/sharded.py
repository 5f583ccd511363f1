"""A fit with `--shard-tables`. A rank owns a range of users with their pairs, and one of items.

A user's row never leaves its rank in training. TorchRec fetches and updates the items' rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..common.messages import first_line, logger
from ..data import Interactions
from ..data.lists import Lists, seen_in
from ..fitted.storage import Saved, Snapshot, contents, under
from ..nn import NCF
from ..ops import sharding
from ..options import Options, checked_values
from ..training.checkpoints import NO_CHECKPOINT, check_is_finished, checksum
from ..training.initial import new_module
from ..training.processes import T
from ..training.recipe import DataSizes, trains_gmf_first
from ..training.schedule import FitArguments, PathLike
from ..training.settings import Settings
from . import checkpoint
from .job import Job
from .replicated import Replicas
from .serving import ShardedFitted, ShardedLists

# What TorchRec's fused optimizers do as ours do.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "optimizer": ("rowwise_adagrad", "sgd"),
    "table_dtype": ("fp32",),
    "weight_decay": (0.0,),
}
WIDEST_ON_A_GPU = 2048  # FBGEMM's limit


def sharded_options(options: Options, resumed: Path | None = None) -> Options:
    """The options for a sharded fit, which may go on from the checkpoint in this folder."""
    given = checked_values(options)
    for name, allowed in SUPPORTED.items():
        if given[name] not in (None, *allowed):
            flag, choices = "--" + name.replace("_", "-"), " or ".join(map(str, allowed))
            raise ValueError(f"--shard-tables needs {flag} {choices}, not {given[name]}")
    try:
        import_module(".sharded_trainer", __package__)
    except (ImportError, OSError) as error:
        need = "--shard-tables needs TorchRec (the extra ncf-fast[shard])"
        raise ValueError(f"{need}: {first_line(error)}") from None
    logger.propagate = False  # importing TorchRec adds a root handler, which would repeat each line
    model = "mf" if trains_gmf_first(given) else options.model  # the tower gets no turn
    if model != options.model and resumed and (resumed / checkpoint.INDEX).exists():
        model = "neumf" if checkpoint.load(resumed).description["settings"]["hidden"] else model
    return replace(options, model=model, optimizer=options.optimizer or "rowwise_adagrad")


def _users_of(data: Interactions) -> slice:
    return slice(int(data.user_rows[0]), int(data.user_rows[-1]) + 1)


class Shards(Replicas):
    """Every rank runs the whole fit on its share of the data, and writes its own shards."""

    record = ShardedFitted

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.shards = job.size

    def whole(self, values: np.ndarray) -> np.ndarray:
        return sharding.sharded(values)

    def seen(self, data: Interactions) -> Lists:
        offsets, own = seen_in(data)
        items = self.whole(own)
        return ShardedLists(sharding.total(items, torch.from_numpy(offsets)).numpy(), items)

    def fingerprint(self, data: Interactions) -> Any:
        ids = (*data.user_ids.to_arrays().values(), *data.item_ids.to_arrays().values())
        return [super().fingerprint(data), *map(checksum, ids)]

    def settings(self, options: Options, arguments: FitArguments, sizes: DataSizes) -> Settings:
        settings = super().settings(options, arguments, sizes)
        width = settings.architecture.width
        if width % 4 or (self.job.device.type == "cuda" and width > WIDEST_ON_A_GPU):
            raise ValueError(
                f"--shard-tables needs --factors plus --mlp-dim to be a multiple of 4, and on a "
                f"GPU takes rows of at most {WIDEST_ON_A_GPU:,} weights, but they have {width:,}"
            )
        return settings

    def new_module(self, settings: Settings, data: Interactions) -> NCF:
        from .sharded_trainer import ItemTable, ShardedTrainer

        users, first_item = _users_of(data), self.job.share_of(data.num_items, "item").start
        items = ItemTable(settings, data.num_items, self.job)
        self.trainer = partial(ShardedTrainer, items)
        return new_module(settings, users.stop - users.start, items.rows, (users.start, first_item))

    def once(self, compute: Callable[[], T]) -> T:
        """Every rank takes part, and rank 0's result stands."""
        result = compute()
        return self.job.once(lambda: result)

    def check_can_save(self, folder: PathLike, resume: bool) -> None:
        checkpoint.prepare(Path(folder), self.job)
        if not resume and Path(folder, checkpoint.INDEX).exists():
            check_is_finished(folder, checkpoint.load(Path(folder)).description["progress"])

    def save(self, folder: PathLike, saved: Saved) -> None:
        checkpoint.save(Path(folder), *contents(saved), self.job)

    def load(self, folder: PathLike, data: Interactions, device: str) -> Saved | None:
        if not Path(folder, checkpoint.INDEX).exists():
            logger.warning(NO_CHECKPOINT, folder)
            return None
        saved, users = checkpoint.load(Path(folder)), _users_of(data)
        settings, progress = saved.description["settings"], saved.description["progress"]
        if not progress or progress["data"] != self.fingerprint(data):
            raise ValueError("cannot resume: the checkpoint was trained on other data")
        module = self.new_module(Settings(**settings | {"device": device}), data)
        with self.job.failing_together():
            for name, weights in module.state_dict().items():
                saved.read(name, users, weights)
            state = {x: saved.read(x, users) for x in saved.tensors if x.startswith("training.")}
        ids, history = (data.user_ids, data.item_ids), saved.description["history"]
        fitted = ShardedFitted(module, *ids, Lists.empty(0), settings, history)
        return Saved(fitted, {}, Snapshot(progress, under("training", state)))
