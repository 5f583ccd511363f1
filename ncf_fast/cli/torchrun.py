"""`fit` as one rank of a job that torchrun started. Only rank 0 prints and writes."""

import shutil
import uuid
from argparse import Namespace
from pathlib import Path

from ..common.messages import logger
from ..distributed.job import Job, joined
from ..distributed.replicated import Replicas
from ..fitted import storage
from ..options import Options, checked_values
from ..training.arguments import FitArguments
from ..training.features import GivenFeatures
from ..training.fit import Fit
from .files import check_outputs, read_features
from .fit_flags import check_files, given_options, read_inputs, refuse_with, report


def _fit_arguments(arguments: Namespace, job: Job) -> FitArguments:
    init = None
    if arguments.init:
        gmf, mlp = (storage.load(path, job.device).fitted for path in arguments.init)
        init = gmf, mlp
    features = read_features(arguments)
    data, validation = read_inputs(arguments)
    return FitArguments(
        data,
        validation=validation,
        patience=arguments.patience,
        show_progress=arguments.show_progress,
        init=init,
        checkpoint=arguments.checkpoint,
        resume=arguments.resume,
        features=GivenFeatures(features["user_features"], features["item_features"]),
    )


def _replicated(arguments: Namespace, options: Options, job: Job) -> None:
    fitted = Fit(options, _fit_arguments(arguments, job), Replicas(job)).run()
    if job.is_leader:
        storage.save(arguments.output, storage.Saved(fitted, checked_values(options)))
        report(arguments, fitted.history)


def _sharded(arguments: Namespace, options: Options, job: Job) -> None:
    from ..distributed import checkpoint
    from ..distributed.sharded import check_can_shard, fit_sharded

    refuse_with("--shard-tables", arguments, "validation", "patience", "init")
    if arguments.item_features or arguments.user_features:
        raise ValueError("--shard-tables takes no features; without it, torchrun trains with them")
    check_can_shard(options)
    logger.propagate = False  # importing TorchRec adds a root handler, which would repeat each line
    scratch = job.once(lambda: f"{arguments.output}.{uuid.uuid4().hex[:8]}.shards")
    folder = Path(arguments.checkpoint or scratch)
    outputs = arguments.output, arguments.history, arguments.plot
    job.once(lambda: check_outputs(outputs, (str(folder), str(folder / checkpoint.INDEX))))
    history = fit_sharded(options, _fit_arguments(arguments, job), job, folder)
    if job.is_leader:
        try:
            checkpoint.consolidate(folder, Path(arguments.output))
        except OSError as error:
            raise OSError(f"{error}; the model is in {folder}, for `consolidate`") from None
        if not arguments.checkpoint:
            shutil.rmtree(scratch)
        report(arguments, history)


def run_in(job: Job, arguments: Namespace) -> None:
    refuse_with("torchrun", arguments, "update")
    options = Options(**given_options(arguments))
    arguments.show_progress &= job.is_leader
    job.once(lambda: check_files(arguments))
    if arguments.shard_tables:
        _sharded(arguments, options, job)
    else:
        _replicated(arguments, options, job)


def run(arguments: Namespace) -> None:
    with joined(arguments.device) as job:
        run_in(job, arguments)
