"""`ncf-fast explain`."""

import sys
from argparse import Namespace

import pandas as pd

from ..data.write import write_csv
from ..recommender import Recommender


def run(arguments: Namespace) -> None:
    model, user, unknown = Recommender.load(arguments.model), arguments.user, arguments.unknown
    if arguments.item is None:
        columns = {"item": model.history(user, unknown=unknown)}
    else:
        items, shares = model.explain(user, arguments.item, arguments.k, unknown=unknown)
        columns = {"item": items, "share": shares}
    write_csv([pd.DataFrame(columns)], sys.stdout, escape_formulas=True)
