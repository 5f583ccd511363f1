"""The commands that serve a saved model, and their flags."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable
from typing import Any


def add_escape_flag(parser: ArgumentParser) -> None:
    summary = "put ' before text like =1+1 in CSV and TSV; default: yes"
    parser.add_argument(
        "--escape-formulas", action=BooleanOptionalAction, default=True, help=summary
    )


def _add_recommend(parser: ArgumentParser) -> None:
    add = parser.add_argument
    ids: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "ID"}
    add("model", metavar="MODEL")
    whom = parser.add_mutually_exclusive_group(required=True).add_argument
    whom("--user", help="these users", **ids)
    whom("--users-file", metavar="FILE", help="the users in this file, one on each line")
    whom("--all", action="store_true", help="every user")
    whom("--from-history", help="someone new, who liked these items", **ids)
    whom("--similar-items", metavar="ID", help="the items most like this one")
    add("-k", "--k", type=int, default=10, metavar="N", help="default: 10")
    add("-o", "--output", metavar="FILE", help="CSV, .jsonl or .parquet; default: CSV on stdout")
    add("--items", help="recommend only these", **ids)
    add("--exclude", help="never recommend these", **ids)
    for name in ("--items", "--exclude"):
        add(f"{name}-file", metavar="FILE", help=f"more ids for {name}, one on each line")
        add(f"{name}-by-user", metavar="FILE", help=f"in place of {name}: a table of user and item")
    add(
        "--unknown",
        choices=("raise", "skip", "popular"),
        default="raise",
        help="what an id that training never saw does; default: raise",
    )
    add("--shortlist", type=int, metavar="N", help="put only the N best by GMF through the tower")
    add("--exclude-seen", action=BooleanOptionalAction, default=True, help="default: yes")
    add("--titles", metavar="FILE", help="add a title column, from a table of ids and titles")
    add("--encoding", help="of the titles; default: UTF-8")
    add_escape_flag(parser)
    add("--device")


def add_serving_commands(command: Callable[[str, str], ArgumentParser]) -> None:
    _add_recommend(command("recommend", "write user,item,rank,score rows"))
    command("warm-up", "compile the CPU's kernels now, so that no later call has to")
