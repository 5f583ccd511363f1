"""`ncf-fast`. Results go to stdout and progress to stderr; exit 1 is bad input, 2 bad usage."""

import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from ..common.messages import first_line, logger
from .parser import build_parser

RUN_AS_A_JOB = ("fit", "evaluate", "recommend")  # under torchrun


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Show the library's warnings, and its account of what it read."""
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def run_command(command: Callable[[], int | None]) -> int:
    """Turn bad input into one line and an exit status."""
    warnings.formatwarning = lambda message, *where, **line: f"warning: {message}\n"
    try:
        with _logging_to_stderr():
            status = command() or 0
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has read enough; keep Python's own last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except (ValueError, LookupError, OSError, MemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print("error:", message, file=sys.stderr)
        return 1
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which --help must not import
            raise
        print("error:", first_line(error), file=sys.stderr)
        return 1
    return status


def _run(arguments: Namespace) -> int | None:
    # Each command is a module, loaded only now: --help must not wait for torch.
    module = import_module("." + arguments.command.replace("-", "_"), __name__)
    if "TORCHELASTIC_RUN_ID" not in os.environ or arguments.command not in RUN_AS_A_JOB:
        return module.run(arguments)
    from ..distributed.job import joined

    with joined(arguments.device) as job:
        return module.run(arguments, job)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    return run_command(lambda: _run(arguments))
