"""`ncf-fast info`."""

import json
import platform
from argparse import Namespace
from importlib import metadata
from typing import Any

import torch

from .. import __version__
from ..common.limits import BACKENDS
from ..fitted.record import fitted_of
from ..ops import backends
from ..recommender import Recommender


def versions(*packages: str) -> dict[str, str | None]:
    def version(package: str) -> str | None:
        return next((found.version for found in metadata.distributions(name=package)), None)

    ours = {"ncf_fast": __version__, "python": platform.python_version()}
    return ours | {name: version(name) for name in ("torch", "triton", "numba", "numpy", *packages)}


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _usability(backend: str) -> str:
    on_gpu = backend == "triton" and torch.cuda.is_available()
    reason = backends.why_not(backend, torch.empty(1, 1, device="cuda" if on_gpu else "cpu"))
    return "usable" if reason is None else f"not usable: {reason}"


def _summary(recommender: Recommender) -> dict[str, Any]:
    fitted = fitted_of(recommender)
    return {
        "num_users": len(fitted.user_ids),
        "num_items": len(fitted.item_ids),
        "pairs": len(fitted.seen.items),
        **{f"{kind}_tags": len(tags.names) for kind, tags in fitted.tags.items()},
        "parameters": sum(parameter.numel() for parameter in fitted.module.parameters()),
        **fitted.settings,
        "epochs_run": sum(record["phase"] == "train" for record in fitted.history),
    }


def run(arguments: Namespace) -> None:
    sections: dict[str, dict[str, Any]] = {
        "versions": {**versions()},
        "hardware": {"gpu": gpu_name(), "threads": torch.get_num_threads()},
        "backends": {name: _usability(name) for name in BACKENDS if name != "auto"},
    }
    if arguments.model is not None:
        sections["model"] = _summary(Recommender.load(arguments.model, device="cpu"))
    if arguments.json:
        print(json.dumps(sections, indent=1))
        return
    for title, section in sections.items():
        print(title)
        for name, value in section.items():
            print(f"  {name:20} {'none' if value is None else value}")
