"""Training with `--shard-tables`: TorchRec holds and updates the rows, and our kernels get them."""

import zlib
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Batch, Gradients, Table

from ..common.messages import first_line, logger
from ..data import Interactions
from ..data.lists import seen_in
from ..fitted import storage
from ..fitted.record import Fitted
from ..fitted.storage import Saved, Snapshot
from ..nn import NCF, as_model
from ..ops.head import DEFAULT_MLP_DIM
from ..options import Options, checked_values
from ..training.checkpoints import check_is_finished, fingerprint, resumed_settings
from ..training.examples import Examples, examples_of
from ..training.initial import new_module
from ..training.loop import Position, Run
from ..training.progress import Display
from ..training.schedule import EPOCHS_WITHOUT_VALIDATION, FitArguments
from ..training.settings import Settings
from ..training.terms import keep_pair_values
from . import checkpoint
from .job import Job, agreed_settings, check_memory
from .rank_trainer import RankTrainer

# What TorchRec's fused optimizers do as ours do, and what needs no whole table in one place. The
# first of each is the default here.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "optimizer": ("rowwise_adagrad", "sgd"),
    "table_dtype": ("fp32",),
    "weight_decay": (0.0,),
    "initialization": ("random",),
    "smoothing": (0.0,),
    "popularity_boost": (0.0,),
    "recency": (0.0,),
    "item_to_item": (0.0,),
    "trend": (0.0,),
}
WIDEST_ON_A_GPU = 2048


def check_can_shard(options: Options) -> None:
    given = checked_values(options)
    for name, allowed in SUPPORTED.items():
        if given[name] not in (None, *allowed):
            flag = "--" + name.replace("_", "-")
            choices = " or ".join(map(str, allowed))
            raise ValueError(f"--shard-tables needs {flag} {choices}, not {given[name]}")
    try:
        import_module(".tables", __package__)
    except (ImportError, OSError) as error:
        raise ValueError(
            f"--shard-tables needs TorchRec (the extra ncf-fast[shard]): {first_line(error)}"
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

        # The gathered rows are this step's tables, and the batch names them by their places.
        model = self.model._replace(
            user=Table.from_packed(user_rows.detach(), shape),
            item=Table.from_packed(item_rows.detach(), shape),
        )
        # Equal items get one place, or softmax could not tell a positive among shared negatives.
        ordered, order = batch.item_ids.sort()
        places = order[torch.searchsorted(ordered, batch.item_ids)]
        pairs = batch.items.numel()
        local = Batch(
            users=torch.arange(len(user_rows), device=self.device),
            items=places[:pairs].view_as(batch.items),
            shared=None if batch.shared is None else places[pairs:],
        )

        objective = self.objective
        if objective.log_probability is not None:
            objective = objective._replace(
                log_probability=objective.log_probability[batch.item_ids]
            )

        result = self.differentiate_share(model, local, objective, positions)
        gradients = cast(Gradients, result.gradients)
        torch.autograd.backward([user_rows, item_rows], [gradients.user_rows, gradients.item_rows])
        self.finish_step(result, len(positions))


def _identity(data: Interactions) -> list[int]:
    arrays = (*data.user_ids.to_arrays().values(), *data.item_ids.to_arrays().values())
    return [fingerprint(data), *(zlib.crc32(array.data) for array in arrays)]


def _settings(job: Job, options: Options, data: Interactions) -> Settings:
    values = checked_values(options)
    for name, allowed in SUPPORTED.items():
        if values[name] is None:
            values[name] = allowed[0]
    values["cosine"] = bool(values["cosine"])  # it is no gain without the start and the smoothing
    if values["model"] == "neumf":  # naming the tower's width has it trained jointly
        values["mlp_dim"] = values["mlp_dim"] or DEFAULT_MLP_DIM
    settings = agreed_settings(job, Options(**values), data)
    width = settings.architecture.width
    if width % 4:
        raise ValueError(
            f"--shard-tables needs --factors plus --mlp-dim to be a multiple of 4, not {width}"
        )
    if job.device.type == "cuda" and width > WIDEST_ON_A_GPU:
        raise ValueError(
            f"--shard-tables on a GPU takes rows of at most {WIDEST_ON_A_GPU:,} weights, "
            f"which is FBGEMM's limit, not {width:,}"
        )
    return settings


def _resumed(folder: Path, data: Interactions, resume: bool) -> checkpoint.Checkpoint | None:
    """The checkpoint in `folder`, if the run goes on from it."""
    if not (folder / checkpoint.INDEX).exists():
        if resume:
            logger.warning("there is no checkpoint at %s yet; starting afresh", folder)
        return None
    found = checkpoint.load(folder)
    progress = found.description["progress"]
    if not resume:
        check_is_finished(folder, progress)
        return None
    if progress["data"] != _identity(data):
        raise ValueError("cannot resume: the checkpoint was trained on other data")
    return found


def _position(settings: Settings, resumed: dict[str, Any] | None, display: Display) -> Position:
    epochs = settings.epochs
    if epochs is None:
        epochs = EPOCHS_WITHOUT_VALIDATION if resumed is None else resumed["progress"]["epochs"]
        display.say(f"--shard-tables cannot validate, so with no --epochs it trains for {epochs}")
    start = Position("train", epochs)
    return start if resumed is None else start.resumed(resumed["progress"])


def fit_sharded(
    options: Options, arguments: FitArguments, job: Job, folder: Path
) -> list[dict[str, Any]]:
    """Train, leave the model in `folder` as a sharded checkpoint, and return its history.

    `folder` is `arguments.checkpoint`, or a new name if there is none.
    """
    data = arguments.data
    keeps_checkpoints = arguments.checkpoint is not None
    settings = _settings(job, options, data)
    check_memory(job, settings, data, shards=job.size)
    checkpoint.prepare(folder, job)
    if not keeps_checkpoints:  # a run that fails leaves nothing behind
        job.once(folder.rmdir)
    saved = _resumed(folder, data, arguments.resume)
    resumed = None if saved is None else saved.description
    if resumed is not None:
        settings = resumed_settings(options, settings, resumed["settings"])

    module = new_module(settings, 1, 1)
    seen = seen_in(data)
    history = [] if resumed is None else resumed["history"]
    fitted = Fitted(module, data.user_ids, data.item_ids, seen, asdict(settings), history)
    examples = examples_of(seen, data.num_items, settings, data.weights)
    trainer = ShardedTrainer(module, examples, settings, job)
    about_data = {"data": _identity(data)}

    def contents(snapshot: Snapshot) -> tuple[dict[str, Any], dict[str, Tensor]]:
        snapshot = snapshot._replace(progress=snapshot.progress | about_data)
        description, tensors = storage.contents(Saved(fitted, checked_values(options), snapshot))
        return description, tensors | trainer.tables.state_dict()

    def save(snapshot: Snapshot) -> None:
        checkpoint.save(folder, *contents(snapshot), job)

    if saved is not None:
        _, live_tensors = contents(Snapshot({}, trainer.state_dict()))
        saved.fill(live_tensors)
        trainer.model.head.copy_(as_model(module, training=True).head)
    keep_pair_values(fitted, data)  # only now, since an older checkpoint has none to fill in
    with Display(arguments.show_progress) as display:
        position = _position(settings, resumed, display)
        run = Run(fitted, trainer, position, display, save=save if keeps_checkpoints else None)
        run.run()
    if not keeps_checkpoints or not position.epoch:  # otherwise the last epoch was saved
        save(run.snapshot())
    return history
