"""`ncf-fast consolidate`."""

import sys
from argparse import Namespace
from pathlib import Path

from ..distributed.checkpoint import INDEX, consolidate
from .files import check_outputs


def run(arguments: Namespace) -> None:
    folder = Path(arguments.checkpoint)
    check_outputs([arguments.output], [str(folder / INDEX)])
    consolidate(folder, Path(arguments.output))
    print(f"saved {arguments.output}", file=sys.stderr)
