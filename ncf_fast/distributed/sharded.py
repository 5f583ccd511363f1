"""Training with `--shard-tables`: TorchRec holds and updates the rows, and our kernels get them."""

import zlib
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Gradients, Table

from ..common.messages import logger
from ..data import Interactions
from ..fitted import storage
from ..fitted.record import Fitted
from ..fitted.storage import Saved, Snapshot
from ..nn import NCF, as_model
from ..options import Options, checked_values
from ..training.examples import Examples, examples_of
from ..training.fit import EPOCHS_WITHOUT_VALIDATION, fingerprint
from ..training.initial import new_module
from ..training.loop import Position, Run
from ..training.settings import Settings
from . import checkpoint
from .job import Job
from .rank_trainer import RankTrainer
from .replicated import ReplicatedFit

# What TorchRec's fused optimizers do as ours do. The first of each is the default here.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "optimizer": ("rowwise_adagrad", "sgd"),
    "table_dtype": ("fp32",),
    "weight_decay": (0.0,),
}


def check_can_shard(options: Options) -> None:
    given = checked_values(options)
    for name, allowed in SUPPORTED.items():
        if given[name] not in (None, *allowed):
            flag, choices = "--" + name.replace("_", "-"), " or ".join(map(str, allowed))
            raise ValueError(f"--shard-tables needs {flag} {choices}, not {given[name]}")
    try:
        import_module(".tables", __package__)
    except (ImportError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"--shard-tables needs TorchRec (the extra ncf-fast[shard]): {reason}"
        ) from None


class ShardedTrainer(RankTrainer):
    """Its module is only a head: the module's own tables have one row, which nothing reads."""

    def __init__(self, module: NCF, examples: Examples, settings: Settings, job: Job) -> None:
        from .tables import ShardedTables

        super().__init__(module, examples, settings, job)
        counts = len(examples.pairs.offsets) - 1, examples.pairs.num_items
        self.tables = ShardedTables(settings, counts, self.learner.rule.eps, job)

    def scale_learning_rates(self, share: float) -> None:
        super().scale_learning_rates(share)
        self.tables.set_learning_rate(self.settings.learning_rate * share)

    def step(self, positions: Tensor) -> None:
        shape = self.model.architecture
        batch = self.draw(self.own_share(positions))
        slots = self.job.share_size(len(positions))
        user_rows, item_rows = self.tables.gather(batch.users, batch.item_ids, slots)

        # The gathered rows are this step's tables, and the batch names them in order.
        model = self.model._replace(
            user=Table.from_packed(user_rows.detach(), shape),
            item=Table.from_packed(item_rows.detach(), shape),
        )
        places = torch.arange(len(item_rows), device=self.device)
        pairs = batch.items.numel()
        local = Batch(
            users=places[: len(user_rows)],
            items=places[:pairs].view_as(batch.items),
            shared=None if batch.shared is None else places[pairs:],
        )

        result = self.differentiate_share(model, local, positions)
        gradients = cast(Gradients, result.gradients)
        torch.autograd.backward([user_rows, item_rows], [gradients.user_rows, gradients.item_rows])
        self.finish_step(result, len(positions))


def _identity(data: Interactions) -> list[int]:
    arrays = (*data.user_ids.to_arrays().values(), *data.item_ids.to_arrays().values())
    return [fingerprint(data), *(zlib.crc32(array.data) for array in arrays)]


@dataclass
class ShardedFit(ReplicatedFit):
    """Leaves the model in `folder`. What `run` returns has its history, but not its tables."""

    folder: Path = field(kw_only=True)  # `checkpoint`, or else a new name

    def _settings(self) -> Settings:
        given = self.options
        defaults = {name: s[0] for name, s in SUPPORTED.items() if getattr(given, name) is None}
        self.options = Options(**checked_values(given) | defaults)
        settings, self.options = super()._settings(), given
        if (width := settings.architecture.width) % 4:
            raise ValueError(
                f"--shard-tables needs --factors plus --mlp-dim to be a multiple of 4, not {width}"
            )
        return settings

    def _check_room(self) -> None:
        self.check_memory(shards=self.job.size)
        checkpoint.prepare(self.folder, self.job)
        if self.checkpoint is None:  # a run that fails leaves nothing behind
            self.job.once(self.folder.rmdir)

    def _saved_run(self) -> None:
        self.resumed: dict[str, Any] | None = None
        if self.resume and not (self.folder / checkpoint.INDEX).exists():
            logger.warning("there is no checkpoint at %s yet; starting afresh", self.folder)
        elif self.resume:
            self.resumed = checkpoint.describe(self.folder)
            if self.resumed["progress"].pop("data") != _identity(self.data):
                raise ValueError("cannot resume: the checkpoint was trained on other data")
            self.continue_with(self.resumed["settings"])

    def _position(self) -> Position:
        position = Position("train", EPOCHS_WITHOUT_VALIDATION)
        if self.resumed is not None:
            position, self.history = Position(**self.resumed["progress"]), self.resumed["history"]
        if self.settings.epochs is not None:
            return replace(position, epochs=self.settings.epochs)
        self.display.say(
            f"--shard-tables cannot validate, so with no --epochs it trains for {position.epochs}"
        )
        return position

    def _phases(self) -> Fitted:
        data, settings, position = self.data, self.settings, self._position()
        module = new_module(settings, 1, 1)
        fitted = Fitted(
            module, data.user_ids, data.item_ids, self.seen, asdict(settings), self.history
        )
        examples = examples_of(self.seen, data.num_items, settings, data.weights)
        trainer = ShardedTrainer(module, examples, settings, self.job)
        about_data = {"data": _identity(data)}

        def contents() -> tuple[dict[str, Any], dict[str, Tensor]]:
            now = Snapshot(asdict(position) | about_data, trainer.state_dict())
            description, tensors = storage.contents(
                Saved(fitted, checked_values(self.options), now)
            )
            return description, tensors | trainer.tables.state_dict()

        def save(_: Snapshot | None = None) -> None:
            checkpoint.save(self.folder, *contents(), self.job)

        if self.resumed is not None:
            checkpoint.load(self.folder, contents()[1], self.job)
            trainer.model.head.copy_(as_model(module, training=True).head)
        run = Run(fitted, trainer, position, self.display, save=save if self.checkpoint else None)
        run.run()
        if run.save is None or not position.epoch:  # otherwise the last epoch was saved
            save()
        return fitted
