"""How much memory this process may have."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

PROCESS = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")


def _container_limits() -> Iterator[int]:
    """Those of the process's control groups and of their parents, in either version's files."""
    for line in (PROCESS / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = CGROUPS / controllers / folder / name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()) != "max":
                yield int(text)


def _ulimits() -> Iterator[int]:
    """What is left of them, since they count address space, of which torch alone takes much."""
    import resource  # which Windows lacks

    mapped, *_, data, _ = map(int, (PROCESS / "statm").read_text().split())
    for kind, pages in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield max(0, limit - pages * resource.getpagesize())


def host_memory() -> int | None:
    """The least of the machine's memory, a container's limit and `ulimit`'s. None if unknown."""
    if sys.platform == "win32":
        return None
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not (PROCESS / "cgroup").exists():
        return physical
    return min([physical, *_container_limits(), *_ulimits()])
