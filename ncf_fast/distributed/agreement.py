"""What the ranks settle before either kind of distributed fit."""

from collections.abc import Sequence
from dataclasses import replace

from ..data import Interactions
from ..options import Options, checked_values
from ..training import memory
from ..training.checkpoints import fingerprint
from ..training.defaults import resolve
from ..training.recipe import sizes_of
from ..training.settings import Settings
from .job import Job


def agreed_settings(job: Job, options: Options, data: Interactions) -> Settings:
    """Settings that differ between the ranks only in their device."""
    settings = resolve(options, sizes_of(data))
    if settings.architecture.batch_norm:
        raise ValueError(
            "--batch-norm does not work under torchrun: each rank sees only a part of a batch"
        )
    about_data = data.num_users, data.num_items, fingerprint(data)
    job.check_same(about_data, "the ranks read different data")
    job.check_same(checked_values(options), "the ranks were given different options")
    seed = job.once(lambda: settings.random_state)
    return replace(settings, random_state=seed, device=str(job.device))


def check_memory(
    job: Job,
    settings: Settings,
    data: Interactions,
    shards: int,
    tags: Sequence[memory.TagSizes] = (),
) -> None:
    processes = job.local_size if job.device.type == "cpu" else 1  # each GPU has one rank
    memory.check_fits(
        settings,
        data.num_users,
        data.num_items,
        len(data),
        shards=shards,
        processes=processes,
        tags=tags,
    )
