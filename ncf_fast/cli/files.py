"""The files that commands read and write."""

import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..common.files import check_writable
from ..data import Features, Interactions, load_movielens
from ..data.readers.source import find_parts
from .parser import COLUMNS, OPTIONAL_COLUMNS, READ_OPTIONS

MOVIELENS = "movielens:"
# These describe the training data, and would empty or refuse a validation file.
_TRAINING_ONLY = ("min_user_count", "min_item_count", "since", "until", "weight_transform")


def read_options(names: list[str], arguments: Namespace, held_out: bool = False) -> dict[str, Any]:
    if "-" in names and "TORCHELASTIC_RUN_ID" in os.environ:
        raise ValueError("under torchrun every process reads the data, so it cannot be stdin")
    options = {column: getattr(arguments, f"{column}_column") for column in COLUMNS}
    options |= {option: getattr(arguments, option) for option in READ_OPTIONS}
    for column in OPTIONAL_COLUMNS:
        if getattr(arguments, f"no_{column}"):
            if options[column] is not None:
                raise ValueError(f"--no-{column} cannot be combined with --{column}-column")
            options[column] = False
    if held_out:
        options |= dict.fromkeys(_TRAINING_ONLY)
    return {option: value for option, value in options.items() if value is not None}


def read_data(names: list[str], arguments: Namespace, *, held_out: bool = False) -> Interactions:
    options, (first, *others) = read_options(names, arguments, held_out), names
    if first.startswith(MOVIELENS) and not others:
        return load_movielens(first.removeprefix(MOVIELENS), **options)
    return Interactions.read(names if others else first, **options)


def read_features(arguments: Namespace) -> dict[str, Features | None]:
    """The `item_features` and `user_features` that `fit`'s flags name, as keyword arguments."""
    return {name: _features(name, arguments) for name in ("item_features", "user_features")}


def _features(name: str, arguments: Namespace) -> Features | None:
    path = getattr(arguments, name)
    options = {key: getattr(arguments, f"{name}_{key}") for key in ("id", "columns", "separator")}
    if path is None:
        if any(value is not None for value in options.values()):
            raise ValueError(
                f"--{name.replace('_', '-')} must name the file that its flags describe"
            )
        return None
    # An update may bring only a few new ids, whose tags the model knows.
    is_update = arguments.update is not None
    return Features.read(path, allow_distinct=is_update, encoding=arguments.encoding, **options)


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Before any work: each can be written, and would overwrite no input and no other output."""
    named = [name for name in inputs if name is not None]
    named += [str(part.content) for part in find_parts(named) if isinstance(part.content, Path)]
    taken = {os.path.realpath(name) for name in named}
    for name in outputs:
        if name is not None:
            check_writable(name)
            if os.path.realpath(name) in taken:
                raise ValueError(f"{name} is named twice, so writing it would lose the other file")
            taken.add(os.path.realpath(name))
