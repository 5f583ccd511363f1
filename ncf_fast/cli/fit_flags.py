"""What `fit` does with its flags before and after training, alone or under torchrun."""

import json
import sys
from argparse import Namespace
from itertools import chain
from pathlib import Path
from typing import Any

from ..common.files import replacing
from ..data import Interactions
from ..options import OPTION_NAMES
from . import curves
from .files import check_outputs, read_data


def given_options(arguments: Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name) for name in OPTION_NAMES}
    if arguments.hidden is not None:
        options["hidden"] = tuple(chain.from_iterable(arguments.hidden))
    return {name: value for name, value in options.items() if value is not None}


def refuse_with(mode: str, arguments: Namespace, *names: str) -> None:
    for name in names:
        if getattr(arguments, name) not in (None, False):
            raise ValueError(f"{mode} cannot be combined with --{name}")


def check_files(arguments: Namespace) -> None:
    checkpoint = None if arguments.shard_tables else arguments.checkpoint  # a folder, if sharded
    by_products = checkpoint, arguments.history, arguments.plot
    inputs = *arguments.data, arguments.validation, *(arguments.init or ())
    inputs += arguments.item_features, arguments.user_features
    check_outputs([arguments.output, *by_products], inputs)
    check_outputs(by_products, [arguments.update])  # which --output alone may replace
    if arguments.plot:
        curves.check_can_draw(arguments.plot)


def read_inputs(arguments: Namespace) -> tuple[Interactions, Interactions | None]:
    """The training data, and the validation data if there is any."""
    data = read_data(arguments.data, arguments)
    validation = None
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
