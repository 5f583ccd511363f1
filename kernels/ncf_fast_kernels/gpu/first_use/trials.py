"""A trial for each operation of the contract, made from the arguments of a real call."""

import torch
from torch import Generator, Tensor

from ... import reference
from ...contract import (
    Batch,
    Draws,
    Halves,
    Learner,
    Model,
    Objective,
    Result,
    RowState,
    Rule,
    Seen,
    SortedPairs,
    Table,
)
from ...reference.ranking import all_scores
from .. import operations, ranking, steps, tiling
from . import scratch
from .comparison import TOLERANCE, Slice, TensorCoreRounding, Trial, head_slices, row_slices
from .scratch import COLUMNS, ROWS, noise, on_host, placed, placed_rows

RANKED_USERS = 19
RANKED_ITEMS = 700
STEPPED_ROWS = 300  # so that some ids of a batch occur once, and some more often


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
    objective = scratch.objective_like(generator, objective, batch.items.shape[1], ROWS)
    with TensorCoreRounding(model.precision):
        expected = reference.loss(unrounded(model), on_host(batch), on_host(objective), gradients)
    return Trial(
        lambda: result_slices(operations.loss(model, batch, objective, gradients), model),
        result_slices(expected, model),
        tolerance_of(model),
    )


def top_k(
    generator: Generator,
    model: Model,
    users: Halves,
    items: Halves,
    has_seen: bool,
    takes_every_tile: bool,
) -> Trial:
    """A user has seen their best item, if any. Near-ties may swap, so scores stand for places."""
    shape = model.architecture

    def halves(rows: int, like: Halves) -> Halves:
        mlp = noise(generator, rows, sum(shape.hidden[:1]))
        gmf = noise(generator, rows, shape.factors, scale=scratch.gmf_scale(shape.factors))
        return placed(Halves(mlp, gmf), like)

    unread = Table(None, None)
    model = model._replace(user=unread, item=unread, head=scratch.head(generator, model))
    users = halves(1 if users.rows == 1 else RANKED_USERS, users)
    items = halves(RANKED_ITEMS, items)
    with TensorCoreRounding(model.precision):
        scores = all_scores(unrounded(model), on_host(users), on_host(items))
    centre = scores.mean(1, keepdim=True)  # so that a large bias hides no error
    k = tiling.of_ranking(model).count(items.rows) if takes_every_tile else 2
    seen = None
    if has_seen:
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
        lambda: slices(*ranking.top_k(model, users, items, seen, k)),
        slices(*scores.topk(k)),
        tolerance_of(model),
    )


def rule_like(rule: Rule) -> Rule:
    """Its steps are large, so that they show above the rounding of a bf16 table."""
    decay = 0.1 if rule.weight_decay else 0.0
    step, rate = torch.tensor(3), torch.tensor(4.0)
    return placed(Rule(rule.kind, step, rate, betas=(0.5, 0.75), weight_decay=decay), rule)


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
    rule = rule_like(rule)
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


def examples_like(generator: Generator, examples: Draws | Batch) -> Draws | Batch:
    if isinstance(examples, Batch):
        return scratch.batch_like(generator, examples, STEPPED_ROWS)
    seen = torch.rand(STEPPED_ROWS, STEPPED_ROWS, generator=generator) < 0.02
    pairs = scratch.pairs_like(generator, examples.pairs, seen)
    positions = torch.randperm(len(pairs.users), generator=generator)[: scratch.USERS]
    return examples._replace(
        pairs=pairs,
        positions=placed(positions, examples.positions),
        negatives=COLUMNS - 1,
        seed=placed(torch.tensor(7), examples.seed),
        weights=placed(noise(generator, len(pairs.users)).sigmoid(), examples.weights),
    )


def step(
    generator: Generator, learner: Learner, examples: Draws | Batch, objective: Objective
) -> Trial:
    """The change is judged. The squares start large, so it is about linear in a gradient."""
    model, shape = learner.model, learner.architecture
    tables = [scratch.packed_rows(generator, model, STEPPED_ROWS) for _ in range(2)]
    starts = [*tables, scratch.head(generator, model)]
    means = [noise(generator, *start.shape, scale=2**-6) for start in starts]
    examples = examples_like(generator, examples)
    columns = COLUMNS if isinstance(examples, Draws) else examples.items.shape[1]
    objective = scratch.objective_like(generator, objective, columns, STEPPED_ROWS)
    objective = objective._replace(scale=float(scratch.USERS))

    def state_like(state: RowState, mean: Tensor) -> RowState:
        square = mean.abs() + 1
        if state.square is not None and state.square.dim() < mean.dim():
            square = square[:, 0]
        return RowState(placed(mean, state.mean), placed(square, state.square))

    def fresh() -> Learner:
        rule = rule_like(learner.rule)
        return learner._replace(
            parameters=tuple(map(placed_rows, starts, learner.parameters)),
            states=tuple(map(state_like, learner.states, means)),  # type: ignore[arg-type]
            rule=rule,
            head_rule=rule_like(learner.head_rule)._replace(step=rule.step),
            loss_sum=placed(torch.tensor(1.0), learner.loss_sum),
        )

    def changes(after: Learner) -> dict[str, Slice]:
        user, item, head = (
            x.cpu() - y.cpu() for x, y in zip(after.parameters, starts, strict=True)
        )
        slices = row_slices("the users' change", user, shape)
        slices |= row_slices("the items' change", item, shape)
        slices |= head_slices("the change of", head, shape)
        for name, state in zip(("users'", "items'", "head's"), after.states, strict=True):
            if state.mean is not None:
                slices[f"the {name} means"] = Slice(state.mean.flatten())
            if state.square is not None:
                slices[f"the {name} squares"] = Slice(state.square.flatten())
        slices["the step"] = Slice(after.rule.step)
        return slices | {"the loss": Slice(after.loss_sum)}

    def run() -> dict[str, Slice]:
        ours = fresh()
        steps.step(ours, examples, objective)
        return changes(ours)

    theirs = fresh()
    user, item, head = (RowState(*on_host((each.mean, each.square))) for each in theirs.states)
    theirs = on_host(theirs._replace(states=(user, item, head), precision="fp32"))
    theirs = theirs._replace(head_rule=theirs.head_rule._replace(step=theirs.rule.step))
    with TensorCoreRounding(learner.precision):
        reference.bind_steps(theirs)(on_host(examples), on_host(objective), scratch.USERS)
    is_rounded = learner.parameters[0].dtype != torch.float32
    return Trial(run, changes(theirs), TOLERANCE["bf16"] if is_rounded else tolerance_of(model))


def sample(generator: Generator, pairs: SortedPairs, positions: Tensor, seed: Tensor) -> Trial:
    def slices(batch: Batch) -> dict[str, Slice]:
        return {"the users": Slice(batch.users), "the items": Slice(batch.items)}

    pairs = scratch.pairs_like(generator, pairs, noise(generator, 20, ROWS) > 0)
    positions = placed(torch.arange(len(pairs.users)), positions)
    inputs = pairs, positions, COLUMNS, placed(torch.tensor(7), seed)
    expected = reference.sample(*on_host(inputs))
    return Trial(lambda: slices(operations.sample(*inputs)), slices(expected), tolerance=0.0)
