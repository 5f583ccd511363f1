"""`ncf-fast consolidate`."""

import sys
from argparse import Namespace
from pathlib import Path

from ..distributed.checkpoint import consolidate, indexes
from .files import check_outputs


def run(arguments: Namespace) -> None:
    check_outputs([arguments.output], indexes(arguments.checkpoint))
    consolidate(Path(arguments.checkpoint), Path(arguments.output))
    print(f"saved {arguments.output}", file=sys.stderr)
