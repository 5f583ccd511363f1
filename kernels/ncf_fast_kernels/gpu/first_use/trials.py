"""A trial for each operation of the contract, made from the arguments of a real call."""

import torch
from torch import Generator, Tensor

from ... import reference
from ...contract import (
    Batch,
    Halves,
    Model,
    Objective,
    Pairs,
    Result,
    RowState,
    Rule,
    Seen,
    Table,
    terms_per_user,
)
from ...reference.ranking import all_scores
from .. import operations, ranking
from . import scratch
from .comparison import TOLERANCE, Slice, TensorCoreRounding, Trial, head_slices, row_slices
from .scratch import COLUMNS, ROWS, noise, on_host, placed, placed_rows

RANKED_USERS = 19
RANKED_ITEMS = 700


def tolerance_of(model: Model) -> float:
    """After BatchNorm no sum is exact, so a ReLU may flip in any precision."""
    return TOLERANCE["bf16" if model.architecture.batch_norm else model.precision]


def unrounded(model: Model) -> Model:
    """The model for a reference that runs under `TensorCoreRounding`."""
    return on_host(model)._replace(precision="fp32")


def result_slices(result: Result, model: Model) -> dict[str, Slice]:
    shape = model.architecture
    slices = {"its value": Slice(result.value.flatten(), least_norm=scratch.USERS**0.5)}
    if result.statistics is not None:
        slices["the batch statistics"] = Slice(result.statistics)
    if result.gradients is not None:
        slices |= row_slices("the users' gradient", result.gradients.user_rows, shape)
        slices |= row_slices("the items' gradient", result.gradients.item_rows, shape)
        slices |= head_slices("the gradient of", result.gradients.head, shape)
    return slices


def score(generator: Generator, model: Model, batch: Batch) -> Trial:
    model = scratch.model_like(generator, model)
    batch = scratch.batch_like(generator, batch)
    with TensorCoreRounding(model.precision):
        expected = reference.score(unrounded(model), on_host(batch))
    return Trial(
        lambda: result_slices(operations.score(model, batch), model),
        result_slices(expected, model),
        tolerance_of(model),
    )


def loss(
    generator: Generator, model: Model, batch: Batch, objective: Objective, gradients: bool
) -> Trial:
    model = scratch.model_like(generator, model)
    batch = scratch.batch_like(generator, batch)
    terms = terms_per_user(objective.kind, batch.items.shape[1])
    target, weight = noise(generator, 2, scratch.USERS, terms).sigmoid()
    objective = Objective(
        objective.kind,
        placed(target, objective.target),
        placed(weight, objective.weight),
        l2=0.01 if objective.l2 else 0.0,
        temperature=2.0,
    )
    with TensorCoreRounding(model.precision):
        expected = reference.loss(unrounded(model), on_host(batch), on_host(objective), gradients)
    return Trial(
        lambda: result_slices(operations.loss(model, batch, objective, gradients), model),
        result_slices(expected, model),
        tolerance_of(model),
    )


def top_k(generator: Generator, model: Model, users: Halves, items: Halves) -> Trial:
    """Each user has seen their best item. Near-ties may swap, so scores stand for positions."""
    shape = model.architecture

    def halves(rows: int, like: Halves) -> Halves:
        mlp = noise(generator, rows, sum(shape.hidden[:1]))
        gmf = noise(generator, rows, shape.factors, scale=scratch.gmf_scale(shape.factors))
        return placed(Halves(mlp, gmf), like)

    unread = Table(None, None)
    model = model._replace(user=unread, item=unread, head=scratch.head(generator, model))
    users = halves(RANKED_USERS, users)
    items = halves(RANKED_ITEMS, items)
    with TensorCoreRounding(model.precision):
        scores = all_scores(unrounded(model), on_host(users), on_host(items))
    centre = scores.mean(1, keepdim=True)  # so that a large bias hides no error
    best = scores.argmax(1)
    scores.scatter_(1, best[:, None], -torch.inf)
    offsets = torch.arange(users.rows + 1, device=model.head.device)
    seen = Seen(offsets[:-1], offsets[1:], best.to(offsets.device, torch.int32))

    def slices(values: Tensor, positions: Tensor) -> dict[str, Slice]:
        chosen = scores.gather(1, positions.cpu())
        return {
            "the scores": Slice(values.cpu() - centre, least_norm=1.0),
            "the choice of items": Slice(chosen - centre, least_norm=1.0),
        }

    return Trial(
        lambda: slices(*ranking.top_k(model, users, items, seen, 2)),
        slices(*scores.topk(2)),
        tolerance_of(model),
    )


def update(
    generator: Generator,
    table: Tensor,
    state: RowState,
    ids: Tensor | None,
    gradients: Tensor,
    rule: Rule,
) -> Trial:
    def rows_like(rows: int, like: Tensor | None) -> Tensor:
        return noise(generator, rows, *(() if like is None else like.shape[1:]))

    start = rows_like(ROWS, table)
    moments = [rows_like(ROWS, like).abs() for like in (state.mean, state.square)]
    rule = placed(Rule(rule.kind, torch.tensor(3), torch.tensor(4.0), weight_decay=0.1), rule)
    batches = []
    for size in (ROWS,) if ids is None else (ROWS // 2, 3 * scratch.USERS):  # shorter and longer
        hot = (torch.rand(size, generator=generator) ** 4 * (ROWS - 5)).long()
        batches.append((hot, rows_like(size, gradients)))

    def updated(on_device: bool) -> dict[str, Slice]:
        keep = (lambda values: values) if on_device else on_host
        update_rows = operations.update_rows if on_device else reference.update_rows
        values = keep(placed_rows(start, table))
        mean, square = keep(list(map(placed, moments, (state.mean, state.square))))
        for hot, rows in batches:
            inputs = keep((placed(hot, ids), placed(rows, gradients), rule))
            update_rows(values, RowState(mean, square), *inputs)
        results = {"the table": values, "the means": mean, "the squares": square}
        return {name: Slice(each) for name, each in results.items() if each is not None}

    tolerance = 1e-4 if table.dtype == torch.float32 else 1e-2
    return Trial(lambda: updated(True), updated(False), tolerance)


def sample(generator: Generator, pairs: Pairs, positions: Tensor, seed: Tensor) -> Trial:
    def slices(batch: Batch) -> dict[str, Slice]:
        return {"the users": Slice(batch.users), "the items": Slice(batch.items)}

    pairs = scratch.pairs_like(generator, pairs, noise(generator, 20, ROWS) > 0)
    positions = placed(torch.arange(len(pairs.users)), positions)
    inputs = pairs, positions, COLUMNS, placed(torch.tensor(7), seed)
    expected = reference.sample(*on_host(inputs))
    return Trial(lambda: slices(operations.sample(*inputs)), slices(expected), tolerance=0.0)
