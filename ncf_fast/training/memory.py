"""Refuse a fit that cannot fit, before anything is allocated."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ncf_fast_kernels.traits import optimizer_traits

from .examples import shuffle_bytes
from .recipe import DataSizes
from .settings import Settings

PROCESS = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")

PAIR_BYTES = 16  # user, item, and a place in the epoch's order
OLD_PAIR_BYTES = 4
NEIGHBOUR_BYTES = 64 * 6 + 64  # an item's row of the item-to-item term, and what makes it
ENTRY_BYTES = 16  # the copies of one tag of one id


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


class TagSizes(NamedTuple):
    """Of the users' features, or the items'."""

    ids: int  # all that the model will have
    tags: int
    entries: int


def _state_floats_per_weight(optimizer: str) -> int:
    traits = optimizer_traits(optimizer)
    moments = (traits.mean_per, traits.square_per).count("weight")
    return moments + traits.is_dense  # a dense optimizer holds a whole gradient too


def estimate(settings: Settings, num_users: int, num_items: int, pairs: int) -> dict[str, int]:
    """Bytes, by what they are for."""
    shape = settings.architecture
    rows = num_users + num_items
    on_cpu = settings.device == "cpu"
    # Two more for each row: Adagrad's accumulator, and a back end's scratch.
    state_floats = shape.width * _state_floats_per_weight(settings.optimizer) + 2
    shuffling = 0 if on_cpu else shuffle_bytes(pairs)
    shared = settings.shared_negatives and shape.shares_negatives
    batch_pairs = min(settings.batch_size, pairs) * (1 if shared else 1 + settings.negatives)
    # Only the layered GPU kernels and the reference keep activations, but they may be chosen.
    fused_cpu = on_cpu and settings.backend in ("auto", "numba") and not shape.batch_norm
    pair_floats = shape.width + 8 + (0 if fused_cpu else 2 * sum(shape.hidden))
    # On the CPU each thread holds all of one positive's pairs at once, forwards and backwards.
    tile_floats = 2 * shape.width + 2 * sum(shape.hidden) + 4 * sum(shape.hidden[:1])
    tile_pairs = torch.get_num_threads() * (1 + settings.negatives) * (fused_cpu and not shared)
    step_floats = batch_pairs * pair_floats + tile_pairs * tile_floats + 8 * shape.head_size
    return {
        "tables": rows * shape.width * settings.dtype.itemsize,
        "optimizer state": 4 * rows * state_floats,
        "data": PAIR_BYTES * pairs + 8 * num_users + shuffling,
        "a step": 4 * step_floats,
    }


def tag_bytes(settings: Settings, sizes: TagSizes) -> int:
    """The parts that are trained beside the finished rows, and the rows that the model keeps."""
    width = settings.architecture.width
    parts = (sizes.ids + sizes.tags) * width * settings.dtype.itemsize
    floats = sizes.tags * width * (1 + _state_floats_per_weight(settings.optimizer))
    if settings.device != "cpu":  # a step holds a row for each tag of each of its distinct ids
        columns = 1 if settings.shared_negatives else 1 + settings.negatives
        floats += (
            2 * width * sizes.entries * min(sizes.ids, settings.batch_size * columns) // sizes.ids
        )
    return parts + 4 * floats + ENTRY_BYTES * sizes.entries


def available(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return host_memory()


def has_room_for_neighbours(settings: Settings, sizes: DataSizes, share: float = 1.0) -> bool:
    """A device makes its `share` of the item-to-item term once the optimizer's state is gone."""
    needs = estimate(settings, *sizes)["tables"] + NEIGHBOUR_BYTES * sizes.items
    limit = available(torch.device(settings.device))
    return limit is None or share * (needs + 4 * PAIR_BYTES * sizes.pairs) < limit


def check_fits(
    settings: Settings,
    num_users: int,
    num_items: int,
    pairs: int,
    *,
    shards: int = 1,
    processes: int = 1,
    keeps_old_model: bool = False,
    tags: Sequence[TagSizes] = (),
) -> None:
    """Raise MemoryError unless one device has room for `processes`, each with one of `shards`."""
    needs = estimate(settings, num_users, num_items, pairs)
    for name in ("tables", "optimizer state", "data"):
        needs[name] //= shards
    if tags:
        needs["tags"] = sum(tag_bytes(settings, sizes) for sizes in tags)
    if keeps_old_model:
        needs["the model before"] = needs["tables"] + OLD_PAIR_BYTES * pairs
    needs = {name: size * processes for name, size in needs.items()}
    limit = available(torch.device(settings.device))
    if limit is None or sum(needs.values()) <= limit:
        return
    remedies = {
        'optimizer="rowwise_adagrad"': _state_floats_per_weight(settings.optimizer) > 0,
        'table_dtype="bf16"': settings.table_dtype != "bf16" and shards == 1,
        "smaller factors, mlp_dim or hidden": True,
        "a smaller batch_size or fewer negatives": needs["a step"] > limit / 10,
        'device="cpu"': settings.device != "cpu",
        "--shard-tables under torchrun": shards == 1,
        "more devices": shards > 1,
    }
    parts = ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in needs.items())
    raise MemoryError(
        f"training needs about {sum(needs.values()) / 1e9:,.1f} GB of memory ({parts}), but "
        f"{settings.device} allows {limit / 1e9:,.1f} GB; try "
        + "; ".join(remedy for remedy, applies in remedies.items() if applies)
    )
