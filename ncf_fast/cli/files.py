"""The files that commands read and write."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from ..common.files import check_writable
from ..data import Features, Interactions, load_movielens
from .parser import COLUMNS, READ_OPTIONS

MOVIELENS = "movielens:"


def read_data(name: str, arguments: Namespace, *, held_out: bool = False) -> Interactions:
    options = {column: getattr(arguments, f"{column}_column") for column in COLUMNS}
    options |= {option: getattr(arguments, option) for option in READ_OPTIONS}
    if held_out:  # the minimum counts describe the training data
        options |= {"min_user_count": None, "min_item_count": None}
    given = {option: value for option, value in options.items() if value is not None}
    if name.startswith(MOVIELENS):
        return load_movielens(name.removeprefix(MOVIELENS), **given)
    return Interactions.read(name, **given)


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
    taken = {Path(name).resolve() for name in inputs if name is not None}
    for name in outputs:
        if name is not None:
            check_writable(name)
            if Path(name).resolve() in taken:
                raise ValueError(f"{name} is named twice, so writing it would lose the other file")
            taken.add(Path(name).resolve())
