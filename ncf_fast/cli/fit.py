"""`ncf-fast fit`, alone or as one rank of torchrun's, where only rank 0 prints and writes."""

import json
import os
import shutil
import sys
import uuid
from argparse import Namespace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from ..common.files import replacing
from ..common.messages import logger
from ..data.readers.source import NoRowsError
from ..distributed.job import Job, joined
from ..distributed.replicated import Replicas
from ..fitted import storage
from ..fitted.record import Fitted, fitted_of
from ..options import OPTION_NAMES, Options, checked_values
from ..recommender import Recommender
from ..training.fit import Fit
from ..training.schedule import FitArguments
from ..training.tags import GivenFeatures
from . import curves
from .files import check_outputs, read_data, read_features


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
    checkpoint = None if arguments.shard_tables else arguments.checkpoint  # a folder, if sharded
    by_products = checkpoint, arguments.history, arguments.plot
    inputs = *arguments.data, arguments.validation, *(arguments.init or ())
    inputs += arguments.item_features, arguments.user_features
    check_outputs([arguments.output, *by_products], inputs)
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


def _fit_arguments(arguments: Namespace, device: Any) -> FitArguments:
    init = None
    if arguments.init:
        gmf, mlp = (fitted_of(Recommender.load(path, device=device)) for path in arguments.init)
        init = gmf, mlp
    features = read_features(arguments)
    data = read_data(arguments.data, arguments)
    validation = None
    if arguments.validation:
        validation = read_data(arguments.validation, arguments, held_out=True)
    if arguments.show_progress:
        sizes = f"{data.num_users:,} users, {data.num_items:,} items, {len(data):,} pairs"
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
    from ..distributed import checkpoint
    from ..distributed.sharded import check_can_shard, fit_sharded

    _refuse_with("--shard-tables", arguments, "validation", "patience", "init")
    if arguments.item_features or arguments.user_features:
        raise ValueError("--shard-tables takes no features; without it, torchrun trains with them")
    check_can_shard(options)
    logger.propagate = False  # importing TorchRec adds a root handler, which would repeat each line
    scratch = job.once(lambda: f"{arguments.output}.{uuid.uuid4().hex[:8]}.shards")
    folder = Path(arguments.checkpoint or scratch)
    outputs = arguments.output, arguments.history, arguments.plot
    job.once(lambda: check_outputs(outputs, (str(folder), str(folder / checkpoint.INDEX))))
    history = fit_sharded(options, _fit_arguments(arguments, job.device), job, folder)
    if job.is_leader:
        try:
            checkpoint.consolidate(folder, Path(arguments.output))
        except OSError as error:
            raise OSError(f"{error}; the model is in {folder}, for `consolidate`") from None
        if not arguments.checkpoint:
            shutil.rmtree(scratch)
        _report(arguments, history)


def run_rank(job: Job, arguments: Namespace) -> None:
    _refuse_with("torchrun", arguments, "update")
    options = Options(**_given_options(arguments))
    arguments.show_progress &= job.is_leader
    job.once(lambda: _check_files(arguments))
    if arguments.shard_tables:
        _fit_sharded(arguments, options, job)
        return
    fitted = Fit(options, _fit_arguments(arguments, job.device), Replicas(job)).run()
    if job.is_leader:
        _save(arguments, options, fitted)


def run(arguments: Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with joined(arguments.device) as job:
            run_rank(job, arguments)
        return
    if arguments.shard_tables:
        raise ValueError(
            "--shard-tables needs torchrun: torchrun --nproc-per-node N -m ncf_fast fit ..."
        )
    _check_files(arguments)
    if arguments.update:
        _update(arguments)
    else:
        options = Options(**_given_options(arguments))
        _save(arguments, options, Fit(options, _fit_arguments(arguments, arguments.device)).run())
