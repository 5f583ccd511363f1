"""The files that commands read and write."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from ..common.files import check_writable
from ..data import Interactions, load_movielens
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


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Before any work: each can be written, and would overwrite no input and no other output."""
    taken = {Path(name).resolve() for name in inputs if name is not None}
    for name in outputs:
        if name is not None:
            check_writable(name)
            if Path(name).resolve() in taken:
                raise ValueError(f"{name} is named twice, so writing it would lose the other file")
            taken.add(Path(name).resolve())
