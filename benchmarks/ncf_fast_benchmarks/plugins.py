"""`--plugin`: other people's code, which runs as one more baseline."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PREFIX = "plugin "


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Whatever goes wrong in a plug-in is bad input, and so gets one line."""
    try:
        yield
    except Exception as error:
        if not name.startswith(PREFIX):
            raise
        raise ValueError(f"{name} failed with {type(error).__name__}: {error}") from error


def load(places: list[str]) -> dict[str, Any]:
    """What each MODULE:NAME stands for, under the name of its rows."""
    sys.path.append("")  # the current folder, which an installed command does not search
    return {PREFIX + each: blaming(PREFIX + each)(pkgutil.resolve_name)(each) for each in places}
