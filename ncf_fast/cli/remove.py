"""`ncf-fast remove`."""

from argparse import Namespace

from ..recommender import Recommender
from .files import check_outputs
from .recommend import ids_in


def run(arguments: Namespace) -> None:
    check_outputs([arguments.output], [arguments.users_file, arguments.items_file])
    model = Recommender.load(arguments.model)
    for remove, ids, file in (
        (model.remove_users, arguments.users, arguments.users_file),
        (model.remove_items, arguments.items, arguments.items_file),
    ):
        if ids := ids + ([] if file is None else ids_in(file)):
            remove(ids, unknown=arguments.unknown)
    model.save(arguments.output)
