"""`ncf-fast fit`."""

import json
import os
import sys
from argparse import Namespace
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from ..data import Interactions
from ..data.write import replacing
from ..options import Options
from ..recommender import Recommender
from . import curves
from .files import check_outputs, read_data


def given_options(arguments: Namespace) -> dict[str, Any]:
    options = {option.name: getattr(arguments, option.name) for option in fields(Options)}
    if arguments.hidden is not None:
        options["hidden"] = tuple(chain.from_iterable(arguments.hidden))
    return {name: value for name, value in options.items() if value is not None}


def refuse_with(mode: str, arguments: Namespace, *names: str) -> None:
    for name in names:
        if getattr(arguments, name) not in (None, False):
            raise ValueError(f"{mode} cannot be combined with --{name}")


def check_files(arguments: Namespace) -> None:
    checkpoint = None if arguments.shard_tables else arguments.checkpoint  # a folder, if sharded
    outputs = (arguments.output, checkpoint, arguments.history, arguments.plot)
    check_outputs(outputs, (arguments.data, arguments.validation, *(arguments.init or ())))
    check_outputs(outputs[1:], [arguments.update])  # which --output alone may replace
    if arguments.plot:
        curves.check_can_draw(arguments.plot)


def read_inputs(arguments: Namespace) -> tuple[Interactions, Interactions | None]:
    """The training data, and the validation data if there is any."""
    data, validation = read_data(arguments.data, arguments), None
    if arguments.validation:
        validation = read_data(arguments.validation, arguments, held_out=True)
    if arguments.show_progress:
        sizes = f"{data.num_users:,} users, {data.num_items:,} items, {len(data):,} pairs"
        print(f"read {sizes}", file=sys.stderr)
    return data, validation


def report(arguments: Namespace, history: list[dict[str, Any]]) -> None:
    if arguments.history:
        with replacing(Path(arguments.history)) as file:
            file.write(json.dumps(history, indent=1).encode())
    if arguments.plot:
        curves.draw(history, arguments.plot)
    print(f"saved {arguments.output}", file=sys.stderr)


def _updated(arguments: Namespace, options: dict[str, Any]) -> Recommender:
    refuse_with("--update", arguments, "validation", "patience", "init", "checkpoint", "resume")
    epochs = options.pop("epochs", None)
    recommender = Recommender.load(arguments.update, device=arguments.device).set_params(**options)
    data = read_data(arguments.data, arguments)
    return recommender.partial_fit(data, epochs=epochs, show_progress=arguments.show_progress)


def _fitted(arguments: Namespace, options: dict[str, Any]) -> Recommender:
    recommender, init = Recommender(**options), None
    if arguments.init:
        gmf, mlp = (Recommender.load(path, device=arguments.device) for path in arguments.init)
        init = gmf, mlp
    data, validation = read_inputs(arguments)
    return recommender.fit(
        data,
        validation=validation,
        patience=arguments.patience,
        show_progress=arguments.show_progress,
        init=init,
        checkpoint=arguments.checkpoint,
        resume=arguments.resume,
    )


def run(arguments: Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from . import torchrun

        return torchrun.run(arguments)
    if arguments.shard_tables:
        raise ValueError(
            "--shard-tables needs torchrun: torchrun --nproc-per-node N -m ncf_fast fit ..."
        )
    check_files(arguments)
    recommender = (_updated if arguments.update else _fitted)(arguments, given_options(arguments))
    recommender.save(arguments.output)
    return report(arguments, recommender.history_)
