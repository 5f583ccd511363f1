"""`ncf-fast fit`."""

import json
import sys
from argparse import Namespace
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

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


def _updated(arguments: Namespace, options: dict[str, Any]) -> Recommender:
    for name in ("validation", "patience", "init", "checkpoint", "resume"):
        if getattr(arguments, name):
            raise ValueError(f"--update cannot be combined with --{name}")
    epochs = options.pop("epochs", None)
    recommender = Recommender.load(arguments.update, device=arguments.device).set_params(**options)
    data = read_data(arguments.data, arguments)
    return recommender.partial_fit(data, epochs=epochs, show_progress=arguments.show_progress)


def _fitted(arguments: Namespace, options: dict[str, Any]) -> Recommender:
    recommender, validation, init = Recommender(**options), None, None
    if arguments.init:
        gmf, mlp = (Recommender.load(path, device=arguments.device) for path in arguments.init)
        init = gmf, mlp
    data = read_data(arguments.data, arguments)
    if arguments.validation:
        validation = read_data(arguments.validation, arguments, held_out=True)
    if arguments.show_progress:
        sizes = f"{data.num_users:,} users, {data.num_items:,} items, {len(data):,} pairs"
        print(f"read {sizes}", file=sys.stderr)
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
    outputs = (arguments.output, arguments.checkpoint, arguments.history, arguments.plot)
    check_outputs(outputs, (arguments.data, arguments.validation, *(arguments.init or ())))
    if arguments.plot:
        curves.check_can_draw(arguments.plot)
    recommender = (_updated if arguments.update else _fitted)(arguments, given_options(arguments))
    recommender.save(arguments.output)
    if arguments.history:
        with replacing(Path(arguments.history)) as file:
            file.write(json.dumps(recommender.history_, indent=1).encode())
    if arguments.plot:
        curves.draw(recommender.history_, arguments.plot)
    print(f"saved {arguments.output}", file=sys.stderr)
