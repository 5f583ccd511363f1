"""Programs written against a release must keep working, so its names and flags are pinned.

After adding something public, record it: python tests/test_public_surface.py
"""

import inspect
import json
import re
from pathlib import Path

import ncf_fast
from ncf_fast.cli.parser import build_parser as fast_parser
from ncf_fast_benchmarks.cli import build_parser as bench_parser

PINNED = Path(__file__).parent / "fixtures" / "public-surface.json"
RELEASED = PINNED.with_name("released-surface.json")
# Each of these is still taken when it is given, and has its line in CHANGELOG.md. Sorted.
CHANGED_DEFAULTS = [
    "ncf_fast.Recommender.recommend_many: *:escape_formulas=False",
    "ncf_fast.split: *:method='random'",
]


def parameters(function):
    """Positional ones carry their place, so that moving one shows as a change."""
    described = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "*"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        described.append(f"{where}:{parameter.name}{default}")
    return described


def public_objects(namespace=ncf_fast, prefix="ncf_fast"):
    """(path, value) of every public class and function, and of the classes' members."""
    for name in namespace.__all__:
        value, path = getattr(namespace, name), f"{prefix}.{name}"
        if prefix != "ncf_fast" and name in ncf_fast.__all__:
            continue  # pinned at the top level
        if inspect.ismodule(value):
            yield from public_objects(value, path)
            continue
        yield path, value
        ours = (c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("ncf_fast"))
        members = {key for c in ours for key in vars(c) if not key.startswith(("_", "extra_repr"))}
        for member in sorted(members):
            yield f"{path}.{member}", getattr(value, member)


def has_signature(value):
    return callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))


def python_surface():
    for path, value in public_objects():
        yield path, parameters(value) if has_signature(value) else []


def command_surface(parser):
    for name, command in parser._subparsers._group_actions[0].choices.items():
        flags = []
        for action in command._actions:
            for flag in action.option_strings or [action.metavar]:
                flags += [flag + "!" * (action.required and flag.startswith("-"))]
                flags += [f"{flag} {choice}" for choice in action.choices or ()]
        yield f"{parser.prog} {name}", flags


def surface():
    commands = (*command_surface(fast_parser()), *command_surface(bench_parser()))
    return {name: " | ".join(parts) for name, parts in (*python_surface(), *commands)}


def test_the_public_surface_is_as_recorded():
    assert surface() == json.loads(PINNED.read_text())


def test_nothing_that_was_released_has_left():
    """Recording rewrites the pinned file, so it is held against the release's own copy."""
    now, released = surface(), json.loads(RELEASED.read_text())
    lost = [name for name in released if name not in now]
    for name in released.keys() & now.keys():
        parts = set(released[name].split(" | ")) - {"", *now[name].split(" | ")}
        lost += [f"{name}: {part}" for part in parts]
    assert sorted(lost) == CHANGED_DEFAULTS


def test_everything_public_documents_itself_and_its_parameters():
    missing = []
    for path, value in public_objects():
        if (callable(value) or isinstance(value, property)) and not value.__doc__:
            missing.append(path)
        elif has_signature(value):
            documented = {"self", *re.findall(r"^ +\**(\w+): \S", value.__doc__, re.M)}
            names = inspect.signature(value).parameters.keys() - documented
            missing += [f"{path}: {name}" for name in names]
    assert not missing


if __name__ == "__main__":
    PINNED.write_text(json.dumps(surface(), indent=1) + "\n")
