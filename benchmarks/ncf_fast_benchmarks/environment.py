"""What a result was measured on."""

import datetime
import os
import platform
import shlex
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ncf_fast.cli.info import gpu_name, versions


def _cpu() -> str:
    details = Path("/proc/cpuinfo")
    lines = details.read_text().splitlines() if details.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.backends.cpu.get_cpu_capability()}"


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty"]
    return (
        subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    )


def describe(arguments: Namespace) -> dict[str, Any]:
    return {
        "suite": arguments.command,
        "command": shlex.join(["ncf-bench", *(arguments.words or sys.argv[1:])]),
        "date": datetime.date.today().isoformat(),
        "commit": _commit(),
        "gpu": gpu_name(),
        "cpu": _cpu(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions("implicit", "recbole", "cornac", "torchrec"),
    }
