"""`ncf-fast fit`."""

import os
from argparse import Namespace
from typing import Any

from ..recommender import Recommender
from .files import read_data, read_features
from .fit_flags import check_files, given_options, read_inputs, refuse_with, report


def _updated(arguments: Namespace, options: dict[str, Any]) -> Recommender:
    refuse_with("--update", arguments, "validation", "patience", "init", "checkpoint", "resume")
    epochs = options.pop("epochs", None)
    recommender = Recommender.load(arguments.update, device=arguments.device).set_params(**options)
    features = read_features(arguments)
    data = read_data(arguments.data, arguments)
    return recommender.partial_fit(
        data, None, epochs=epochs, show_progress=arguments.show_progress, **features
    )


def _fitted(arguments: Namespace, options: dict[str, Any]) -> Recommender:
    recommender = Recommender(**options)
    init = None
    if arguments.init:
        gmf, mlp = (Recommender.load(path, device=arguments.device) for path in arguments.init)
        init = gmf, mlp
    features = read_features(arguments)
    data, validation = read_inputs(arguments)
    return recommender.fit(
        data,
        validation=validation,
        patience=arguments.patience,
        show_progress=arguments.show_progress,
        init=init,
        checkpoint=arguments.checkpoint,
        resume=arguments.resume,
        item_features=features["item_features"],
        user_features=features["user_features"],
    )


def run(arguments: Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from . import torchrun

        torchrun.run(arguments)
        return
    if arguments.shard_tables:
        raise ValueError(
            "--shard-tables needs torchrun: torchrun --nproc-per-node N -m ncf_fast fit ..."
        )
    check_files(arguments)
    options = given_options(arguments)
    recommender = _updated(arguments, options) if arguments.update else _fitted(arguments, options)
    recommender.save(arguments.output)
    report(arguments, recommender.history_)
