"""`ncf-fast split`."""

import sys
from argparse import Namespace

from ..data import split
from ..data.write import check_table_output
from .files import check_outputs, read_data


def run(arguments: Namespace) -> None:
    paths = arguments.train, arguments.test
    for path in paths:
        check_table_output(path)
    check_outputs(paths, arguments.data)
    sides = split(
        read_data(arguments.data, arguments),
        method=arguments.method,
        test_size=arguments.test_size,
        random_state=arguments.random_state,
    )
    for side, path in zip(sides, paths, strict=True):
        side.write(path, escape_formulas=arguments.escape_formulas)
        print(f"wrote {len(side):,} pairs to {path}", file=sys.stderr)
