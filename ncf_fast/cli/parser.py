"""Every command and flag. Flags are the Python names with dashes."""

from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import fields
from typing import Any

from .. import __version__
from ..options import Options


def weights_by_event(text: str) -> dict[str, float]:
    pairs = (pair.rsplit("=", 1) for pair in text.split(","))
    return {event: float(weight) for event, weight in pairs}


COLUMNS = ("user", "item", "rating", "weight", "timestamp", "label", "event")
OPTIONAL_COLUMNS = ("weight", "timestamp", "label")
READ_OPTIONS: dict[str, dict[str, Any]] = {
    "format": {"help": "csv, tsv, jsonl, parquet, adjacency, counted or negatives"},
    "delimiter": {"help": "default: that of the first lines"},
    "header": {"action": BooleanOptionalAction, "help": "whether the first row names the columns"},
    "skip_rows": {"type": int, "metavar": "N", "help": "lines above the table"},
    "encoding": {"help": "default: UTF-8"},
    "quoting": {"action": BooleanOptionalAction, "help": "whether quotes enclose values"},
    "timestamp_format": {"metavar": "PATTERN", "help": "such as %%d/%%m/%%Y"},
    "ordered": {"action": "store_true", "help": "each user's rows are in time order"},
    "min_rating": {"type": float, "metavar": "X", "help": "drop rows rated lower"},
    "min_user_count": {"type": int, "metavar": "N", "help": "drop users with fewer items"},
    "min_item_count": {"type": int, "metavar": "N", "help": "drop items with fewer users"},
    "since": {"metavar": "TIME", "help": "drop rows before this date or number"},
    "until": {"metavar": "TIME", "help": "drop rows from this date or number on"},
    "event_weights": {
        "type": weights_by_event,
        "metavar": "EVENT=X,...",
        "help": "such as view=1,buy=5; other events are dropped",
    },
    "weight_transform": {"choices": ("log",), "help": "turn each weight w into log(1 + w)"},
}
DATA_HELP = "files, a folder, a glob, - for stdin, or movielens:NAME (such as movielens:ml-1m)"


def whole_numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its start.
        super().__init__(allow_abbrev=False, **options)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_read_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading data")
    for name in COLUMNS:
        group.add_argument(f"--{name}-column", metavar="C", help="a name or a 0-based position")
    for name, options in READ_OPTIONS.items():
        group.add_argument(_flag(name), **options)
    for name in OPTIONAL_COLUMNS:
        group.add_argument(
            f"--no-{name}", action="store_true", help=f"take no column as the {name}"
        )


def _add_escape_flag(parser: ArgumentParser) -> None:
    summary = "put ' before text like =1+1 in CSV and TSV; default: yes"
    parser.add_argument(
        "--escape-formulas", action=BooleanOptionalAction, default=True, help=summary
    )


def _add_feature_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("features").add_argument
    for kind in ("item", "user"):
        flag = f"--{kind}-features"
        add(flag, metavar="FILE", help=f"a table of {kind} ids and their tags")
        add(f"{flag}-id", metavar="C", help="its column of ids; default: by its name")
        add(f"{flag}-columns", nargs="+", metavar="C", help="its columns of tags; default: all")
        add(f"{flag}-separator", metavar="S", help="what separates tags within a cell, such as |")


def _add_model_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model and training (the library chooses what you leave out)")
    by_kind: dict[Any, dict[str, Any]] = {
        bool: {"action": BooleanOptionalAction},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        list: {"type": whole_numbers, "nargs": "+", "action": "extend", "metavar": "N,N"},
        str: {},
    }
    for option in fields(Options):
        kind = option.metadata["kind"]
        style = {"choices": kind} if isinstance(kind, tuple) else by_kind[kind]
        group.add_argument(_flag(option.name), help=option.metadata["help"], **style)


def _add_fit(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help=DATA_HELP)
    add("-o", "--output", required=True, metavar="MODEL", help="where to save the model")
    add("--validation", metavar="FILE", help="held-out interactions, measured after each epoch")
    add("--patience", type=int, metavar="N", help="stop after this many epochs with no gain")
    add("--init", nargs=2, metavar=("GMF", "MLP"), help="join two saved models and fine-tune them")
    add("--update", metavar="MODEL", help="add DATA to this saved model instead of starting afresh")
    add("--checkpoint", metavar="FILE", help="saved after each epoch, and on Ctrl-C or SIGTERM")
    add("--resume", action="store_true", help="continue from the checkpoint, if there is one")
    add("--shard-tables", action="store_true", help="under torchrun, divide the tables by row")
    add("--history", metavar="FILE", help="write each epoch's figures as JSON")
    add("--plot", metavar="FILE", help="draw the learning curves (needs matplotlib)")
    add("--show-progress", action=BooleanOptionalAction, default=True, help="default: yes")
    _add_feature_flags(parser)
    _add_model_flags(parser)
    add_read_flags(parser)


def _add_evaluate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("test", nargs="+", metavar="TEST", help="held-out interactions")
    add("-k", "--k", type=whole_numbers, action="extend", metavar="N,N", help="default: 10")
    add("--exclude-seen", action=BooleanOptionalAction, default=True, help="default: yes")
    sampled = parser.add_mutually_exclusive_group().add_argument
    sampled("--negatives", type=int, metavar="N", help="rank among N sampled items, not all")
    sampled("--negatives-file", metavar="FILE", help="or among those that a .negative file lists")
    sampled("--items", nargs="+", action="extend", metavar="ID", help="or among these items")
    add("--random-state", type=int, metavar="N", help="seed for --negatives")
    add("--unknown", choices=("skip", "popular"), default="skip", help="users; default: skip")
    add("--against", metavar="OLD", help="compare with this model, and exit 1 if NDCG has fallen")
    add("--json", action="store_true", help="print one JSON object")
    add("--device")
    add_read_flags(parser)


def _add_unknown_flag(parser: ArgumentParser) -> None:
    meaning = "what an id that training never saw does; default: raise"
    choices = "raise", "skip", "popular"
    parser.add_argument("--unknown", choices=choices, default="raise", help=meaning)


def _add_explain(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("user", metavar="USER")
    add("item", metavar="ITEM", nargs="?", help="without it, the user's whole history")
    add("-k", "--k", type=int, default=3, metavar="N", help="default: 3")
    _add_unknown_flag(parser)


def _add_remove(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("-o", "--output", required=True, metavar="MODEL", help="which may be the same file")
    for name in ("--users", "--items"):
        add(name, nargs="+", action="extend", default=[], metavar="ID")
        add(f"{name}-file", metavar="FILE", help=f"more ids for {name}, one on each line")
    _add_unknown_flag(parser)


def _add_recommend(parser: ArgumentParser) -> None:
    add = parser.add_argument
    ids: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "ID"}
    add("model", metavar="MODEL")
    whom = parser.add_mutually_exclusive_group(required=True).add_argument
    whom("--user", help="these users", **ids)
    whom("--users-file", metavar="FILE", help="the users in this file, one on each line")
    whom("--all", action="store_true", help="every user")
    whom("--from-history", help="someone new, who liked these items, oldest first", **ids)
    whom("--from-histories", metavar="FILE", help="the visitors in this table of user and item")
    whom("--similar-items", metavar="ID", help="the items most like this one")
    add("-k", "--k", type=int, default=10, metavar="N", help="default: 10")
    add("-o", "--output", metavar="FILE", help="CSV, .jsonl or .parquet; default: CSV on stdout")
    add("--recent", help="the --user's items since training, oldest first", **ids)
    add("--items", help="recommend only these", **ids)
    add("--exclude", help="never recommend these", **ids)
    for name in ("--items", "--exclude"):
        add(f"{name}-file", metavar="FILE", help=f"more ids for {name}, one on each line")
        add(f"{name}-by-user", metavar="FILE", help=f"in place of {name}: a table of user and item")
    _add_unknown_flag(parser)
    add("--groups", metavar="FILE", help="a table of item ids and their groups")
    add("--groups-column", metavar="NAME", default=1, help="of the groups; default: the second")
    add("--max-per-group", type=int, metavar="N", help="the most items of one group in a list")
    add("--shortlist", type=int, metavar="N", help="put only the N best by GMF through the tower")
    add("--exclude-seen", action=BooleanOptionalAction, default=True, help="default: yes")
    add("--titles", metavar="FILE", help="add a title column, from a table of ids and titles")
    add("--encoding", help="of the titles and the groups; default: UTF-8")
    _add_escape_flag(parser)
    add("--device")


def _add_split(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help=DATA_HELP)
    add("--train", required=True, metavar="FILE", help=".csv, .tsv or .parquet")
    add("--test", required=True, metavar="FILE")
    add("--method", choices=("random", "last", "time"), help="default: last with times, or random")
    add("--test-size", type=share_or_count, default=0.2, metavar="X", help="default: 0.2")
    add("--random-state", type=int, metavar="N")
    _add_escape_flag(parser)
    add_read_flags(parser)


def share_or_count(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def _add_consolidate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="FOLDER", help="the --checkpoint of a fit with --shard-tables")
    add("-o", "--output", required=True, metavar="MODEL", help="where to save the model")


def _add_info(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="ncf-fast", description="Neural Collaborative Filtering on fused kernels."
    )
    parser.add_argument("--version", action="version", version=f"ncf-fast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command("demo", "train on generated data, and show metrics and recommendations")
    _add_fit(command("fit", "train a model on a file of interactions"))
    _add_evaluate(command("evaluate", "measure a model, beside a popularity baseline"))
    _add_recommend(command("recommend", "write user,item,rank,score rows"))
    _add_explain(command("explain", "write the items of a user's own that raise an item's score"))
    _add_remove(command("remove", "take users and items out of a model"))
    command("warm-up", "compile the CPU's kernels now, so that no later call has to")
    _add_split(command("split", "divide interactions into a training file and a test file"))
    _add_consolidate(command("consolidate", "turn a sharded checkpoint into a model file"))
    _add_info(command("info", "versions, usable back ends, and a model's summary"))
    return parser
