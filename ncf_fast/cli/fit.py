"""`ncf-fast fit`, alone or as one rank of torchrun's, where only rank 0 prints and writes."""

import json
import shutil
import sys
import uuid
from argparse import Namespace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from ..common.files import replacing
from ..data.readers.source import NoRowsError
from ..distributed import checkpoint
from ..distributed.job import Job
from ..distributed.reading import read_share
from ..distributed.replicated import Replicas
from ..distributed.sharded import Shards, sharded_options
from ..fitted import storage
from ..fitted.record import Fitted, fitted_of
from ..options import OPTION_NAMES, Options, checked_values
from ..recommender import Recommender
from ..training.fit import Fit
from ..training.processes import OneProcess
from ..training.schedule import FitArguments
from ..training.tags import GivenFeatures
from . import curves
from .files import check_outputs, read_data, read_features, read_options


def _given_options(arguments: Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name) for name in OPTION_NAMES}
    if arguments.hidden is not None:
        options["hidden"] = tuple(chain.from_iterable(arguments.hidden))
    return {name: value for name, value in options.items() if value is not None}


def _refuse_with(mode: str, arguments: Namespace, *names: str) -> None:
    for name in names:
        if getattr(arguments, name) not in (None, False):
            raise ValueError(f"{mode} cannot be combined with --{name}")


def _check_files(arguments: Namespace) -> None:
    output, state = arguments.output, arguments.checkpoint
    inputs = [*arguments.data, arguments.validation, *(arguments.init or ())]
    inputs += arguments.item_features, arguments.user_features
    if arguments.shard_tables and state is not None:  # which is a folder, and may be the output
        inputs += state, *checkpoint.indexes(state)
        output, state = None if Path(output) == Path(state) else output, None
    by_products = state, arguments.history, arguments.plot
    check_outputs([output, *by_products], inputs)
    check_outputs(by_products, [arguments.update])  # which --output alone may replace
    if arguments.plot:
        curves.check_can_draw(arguments.plot)


def _report(arguments: Namespace, history: list[dict[str, Any]]) -> None:
    if arguments.history:
        with replacing(Path(arguments.history)) as file:
            file.write(json.dumps(history, indent=1).encode())
    if arguments.plot:
        curves.draw(history, arguments.plot)
    print(f"saved {arguments.output}", file=sys.stderr)


def _fit_arguments(arguments: Namespace, job: Job | None) -> FitArguments:
    init, device = None, arguments.device if job is None else job.device
    if arguments.init:
        gmf, mlp = (fitted_of(Recommender.load(path, device=device)) for path in arguments.init)
        init = gmf, mlp
    features = read_features(arguments)
    read_whole = partial(read_data, arguments.data, arguments)
    if job is not None and arguments.shard_tables:
        data = read_share(arguments.data, read_options(arguments.data, arguments), read_whole, job)
        pairs = sum(job.all_gather(len(data)))
    else:
        pairs = len(data := read_whole())
    held = arguments.validation
    validation = read_data([held], arguments, held_out=True) if held else None
    if arguments.show_progress:
        sizes = f"{data.num_users:,} users, {data.num_items:,} items, {pairs:,} pairs"
        print(f"read {sizes}", file=sys.stderr)
    return FitArguments(
        data,
        validation=validation,
        patience=arguments.patience,
        show_progress=arguments.show_progress,
        init=init,
        checkpoint=arguments.checkpoint,
        resume=arguments.resume,
        features=GivenFeatures(features["user_features"], features["item_features"]),
    )


def _save(arguments: Namespace, options: Options, fitted: Fitted) -> None:
    storage.save(arguments.output, storage.Saved(fitted, checked_values(options)))
    _report(arguments, fitted.history)


def _update(arguments: Namespace) -> None:
    _refuse_with("--update", arguments, "validation", "patience", "init", "checkpoint", "resume")
    options = _given_options(arguments)
    epochs = options.pop("epochs", None)
    recommender = Recommender.load(arguments.update, device=arguments.device).set_params(**options)
    features = read_features(arguments)
    try:
        data = read_data(arguments.data, arguments)
    except NoRowsError:
        data = pd.DataFrame({"user": [], "item": []})
    recommender.partial_fit(
        data, None, epochs=epochs, show_progress=arguments.show_progress, **features
    )
    _save(arguments, recommender, fitted_of(recommender))


def _fit_sharded(arguments: Namespace, options: Options, job: Job) -> None:
    if arguments.item_features or arguments.user_features:
        raise ValueError("--shard-tables takes no features; without it, torchrun trains with them")
    _refuse_with("--shard-tables", arguments, "init")
    scratch = job.once(lambda: f"{arguments.output}.{uuid.uuid4().hex[:8]}.shards")
    folder, shards = Path(arguments.checkpoint or scratch), Shards(job)
    options = sharded_options(options, folder if arguments.resume else None)
    if not arguments.checkpoint:  # a run that fails leaves nothing behind
        checkpoint.prepare(folder, job)
        job.once(folder.rmdir)
    fitted = Fit(options, _fit_arguments(arguments, job), shards).run()
    shards.save(folder / checkpoint.FINISHED, storage.Saved(fitted, checked_values(options)))
    history = fitted.history
    del fitted, shards  # before the whole model is written
    if not job.is_leader:
        return
    try:
        if Path(arguments.output) != folder:
            checkpoint.consolidate(folder, Path(arguments.output))
    except OSError as error:
        raise OSError(f"{error}; the model is in {folder}, for `consolidate`") from None
    if not arguments.checkpoint:
        shutil.rmtree(scratch)
    _report(arguments, history)


def run(arguments: Namespace, job: Job | None = None) -> None:
    if job is not None:
        _refuse_with("torchrun", arguments, "update")
        arguments.show_progress &= job.is_leader
    elif arguments.shard_tables:
        raise ValueError("--shard-tables needs torchrun --nproc-per-node N -m ncf_fast fit ...")
    processes = OneProcess() if job is None else Replicas(job)
    processes.once(partial(_check_files, arguments))
    options = Options(**_given_options(arguments))
    if arguments.update:
        _update(arguments)
    elif job is not None and arguments.shard_tables:
        _fit_sharded(arguments, options, job)
    else:
        fitted = Fit(options, _fit_arguments(arguments, job), processes).run()
        processes.once(partial(_save, arguments, options, fitted))
