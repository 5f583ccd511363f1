"""The steps and the rankings whose cost is counted, at their full sizes."""

import mmap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ncf_fast.ops.allocation import state_shapes
from ncf_fast.ops.backends import CheckedBackend
from ncf_fast.ops.ranking import top_k
from ncf_fast.training.examples import examples_of
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Draws,
    Learner,
    Model,
    Objective,
    Precision,
    RowState,
    Rule,
    Seen,
    Table,
)
from ncf_fast_kernels.traits import optimizer_traits

from ..shapes import SHAPES, TABLES, shape_named
from ..workload import Case, zipf

BATCH_SIZE = 65_536
PAIRS = 2_000_000
DEFAULT_FIT = Architecture(128, 0, (), has_output=False, cosine=True)


class Work(NamedTuple):
    run: Callable[[], object]
    units: int  # triples in a step, or pairs in a ranking


def untouched(*shape: int) -> Tensor:
    """Make zeros that take memory only where they are touched, a small page at a time."""
    if not np.prod(shape):
        return torch.zeros(shape)
    pages = mmap.mmap(-1, 4 * int(np.prod(shape)), mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32).view(shape)


def step(
    shape: Architecture,
    optimizer: str,
    *,
    objective: Objective = Objective("bpr"),  # noqa: B008
    negatives: int = 1,
    shared: bool = False,
    tables: str = "10m",
    precision: Precision = "tf32",
) -> Work:
    """The call that `fit` makes for each batch. With shared negatives, a positive is a triple."""
    kind, (num_users, num_items) = optimizer_traits(optimizer).rule, TABLES[tables]

    def state(parameter: Tensor) -> RowState:
        shapes = state_shapes(kind, parameter)
        return RowState(*(None if shape is None else untouched(*shape) for shape in shapes))

    user, item = untouched(num_users, shape.width), untouched(num_items, shape.width)
    head = torch.zeros(shape.head_size)
    rule = Rule(kind, torch.tensor(1), torch.tensor(0.01))
    states, loss_sum = (state(user), state(item), state(head)), torch.zeros(()).double()
    learner = Learner(shape, (user, item, head), states, rule, rule, loss_sum, precision)
    sampling = "popularity" if shared else "uniform"
    case = Case("mf", num_users, num_items, torch.device("cpu"))
    seen = case.seen(min(PAIRS, num_users * num_items // 40))
    pairs = examples_of(seen, num_items, case.settings(negative_sampling=sampling)).pairs
    if shared:
        objective = objective._replace(log_probability=torch.zeros(num_items))
    order = torch.randperm(len(pairs.users), generator=torch.Generator().manual_seed(0))
    draws = Draws(pairs, order[:BATCH_SIZE], negatives, torch.tensor(0), shared)
    run = partial(CheckedBackend("triton").bind_steps(learner), draws, objective, BATCH_SIZE)
    return Work(run, BATCH_SIZE * (1 if shared else negatives))


def ranking(
    shape: Architecture, optimizer: str, *, users: int, precision: Precision = "tf32"
) -> Work:
    """The call that `recommend` makes: ten of 1M items, for users who have each seen 100."""
    items = TABLES["1m"][1]
    user, item = (Table.from_packed(untouched(n, shape.width), shape) for n in (users, items))
    model = Model(shape, user, item, torch.ones(shape.head_size), precision)
    starts = 100 * torch.arange(users)
    indices = zipf(items, 100 * users, np.random.default_rng(0)).astype(np.int32)
    seen = Seen(starts, starts + 100, torch.from_numpy(indices))
    return Work(partial(top_k, model, torch.arange(users), 10, "triton", seen), users * items)


CASES: dict[str, Callable[[str], Work]] = {
    "paper": partial(step, SHAPES["paper"]),
    "softmax": partial(
        step, shape_named("64/32/32,16"), objective=Objective("softmax", l2=0.003), negatives=8
    ),
    "mf": partial(step, SHAPES["mf"]),
    "mlperf": partial(step, SHAPES["mlperf"], precision="bf16"),
    "shared": partial(
        step,
        DEFAULT_FIT,
        objective=Objective("softmax", temperature=0.1),
        negatives=256,
        shared=True,
        tables="1m",
    ),
    "small_catalog": partial(step, SHAPES["paper"], tables="ml-1m"),
    "top_k": partial(ranking, SHAPES["paper"], users=128),
    "top_k_mf": partial(ranking, SHAPES["mf"], users=128),
    "top_k_one_user": partial(ranking, SHAPES["paper"], users=1),
}
