"""The wording that errors and warnings about input share."""

import json
import logging
import shlex
from collections.abc import Sequence
from typing import SupportsInt

logger = logging.getLogger("ncf_fast")

_COLUMN_OPTIONS = {"user", "item", "rating", "weight", "timestamp", "event", "label", "title"}
_MOST_LISTED = 20


def option(name: str, value: object = None) -> str:
    """Spell an option for Python and for the command line: ``encoding= (--encoding)``."""
    flag = f"--{name}-column" if name in _COLUMN_OPTIONS else "--" + name.replace("_", "-")
    if name in ("id", "columns", "separator"):
        flag = f"--item-features-{name} or --user-features-{name}"
    if value is None:
        return f"{name}= ({flag})"
    in_python = json.dumps(value, ensure_ascii=False, default=str)
    return f"{name}={in_python} ({flag} {shlex.quote(str(value))})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def shown(value: object) -> str:
    """Quote a value from the user's data, on one short line."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def listed(values: Sequence[object]) -> str:
    text = ", ".join(shown(value) for value in values[:_MOST_LISTED])
    return text + (", ..." if len(values) > _MOST_LISTED else "")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def warn_of(text: str, count: SupportsInt, noun: str) -> None:
    """Say nothing if the count is 0."""
    if count:
        logger.warning(text, counted(int(count), noun))
