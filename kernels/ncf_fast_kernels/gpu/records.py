"""What a pass over a batch reads and writes, as named tuples that kernels take whole.

A field that is None is compiled out. No record holds an integer, since Triton would compile a
variant for each that 16 divides. Sizes are arguments of their own. Triton 3.6 cannot compare a
record that holds a None with None, so kernels test one of its tensors or a constant.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..architecture import Architecture
from ..contract import Batch, Model, Objective, Table
from ..traits import RuleKind
from . import tiling
from .blocks import Rows, look_up
from .launch import inline
from .plan import aligned
from .rules import RuleArgument, Trainable

SIZES = ["size", "columns", "num_users", "num_items"]


class Inputs(NamedTuple):
    user: Table
    item: Table
    head: Tensor
    batch: Batch
    fault: Tensor  # set on a bad index


class Sizes(NamedTuple):
    size: int  # users in the batch
    columns: int
    num_users: int
    num_items: int


class RowScalars(NamedTuple):
    """A number for each user of the batch, or for each pair."""

    gmf_squares: Tensor | None  # the part's squared norm, for cosine or l2
    mlp_squares: Tensor | None  # for l2
    gmf_decay: Tensor | None  # a part's gradient holds this multiple of the part itself
    mlp_decay: Tensor | None


class Scratch(NamedTuple):
    """What the phases of a pass hand on. A program reads only what it wrote, so from its cache."""

    products: Tensor | None  # [pairs]: (h * p) . q
    tower_logits: Tensor | None  # [pairs]
    d_scores: Tensor | None  # [pairs]
    d_products: Tensor | None  # [pairs], which differ from those only under cosine
    user: RowScalars
    item: RowScalars
    weighted: Tensor | None = None  # [users, factors]: h * p, for a later launch


class Outlet(NamedTuple):
    """Where one table's gradient rows go."""

    rows: Tensor  # [indices, width]
    # With `Occurrences.leaders`, the GMF part is stored only for an id that repeats.
    leaders: Tensor | None = None
    # The other rows are then updated in place if there are weights here, and are else rebuilt.
    table: Trainable = Trainable(None, None, None)


class Outputs(NamedTuple):
    user: Outlet
    item: Outlet
    rule: RuleArgument | None = None  # for updates in place


class Partials(NamedTuple):
    """Shares of sums, a row from each program, so that no atomics are needed and the bits repeat.

    The tower's layers and the output layer may come from different launches.
    """

    losses: Tensor  # [programs]
    layers: Tensor | None  # [shares, aligned(tower_output)]
    output: Tensor | None  # [programs, aligned(head_size - tower_output)]

    def head_gradient(self, shape: Architecture) -> Tensor:
        total = self.losses.new_empty(shape.head_size)
        layers, output = total[: shape.tower_output], total[shape.tower_output :]
        for shares, part in ((self.layers, layers), (self.output, output)):
            if shares is not None:
                torch.sum(shares[:, : len(part)], 0, out=part)
        return total


def scratch_for(
    model: Model, batch: Batch, objective: Objective | None, outputs: Outputs | None
) -> Scratch:
    shape = model.architecture
    users, pairs = len(batch.users), batch.items.numel()
    has_l2 = objective is not None and bool(objective.l2)
    has_gradients = outputs is not None

    def floats(count: int, is_needed: object) -> Tensor | None:
        return model.head.new_empty(count) if is_needed else None

    def row_scalars(count: int) -> RowScalars:
        gmf = shape.factors and (shape.cosine or has_l2)
        mlp = shape.mlp_dim and has_l2
        gmf_decay = floats(count, gmf and has_gradients)
        is_same = mlp and gmf and not shape.cosine
        return RowScalars(
            gmf_squares=floats(count, gmf),
            mlp_squares=floats(count, mlp),
            gmf_decay=gmf_decay,
            mlp_decay=gmf_decay if is_same else floats(count, mlp and has_gradients),
        )

    d_scores = floats(pairs, has_gradients)
    return Scratch(
        products=floats(pairs, shape.factors),
        tower_logits=floats(pairs, shape.hidden),
        d_scores=d_scores,
        d_products=floats(pairs, has_gradients) if shape.cosine else d_scores,
        user=row_scalars(users),
        item=row_scalars(pairs),
        weighted=floats(
            users * shape.factors, batch.shared is not None or rebuilds(outputs, shape)
        ),
    )


def rebuilds(outputs: Outputs | None, shape: Architecture) -> bool:
    """Whether the update makes the GMF gradient of an item that occurs once from `Scratch`."""
    if outputs is None or not shape.factors:
        return False
    return outputs.item.leaders is not None and outputs.item.table.weights is None


class Pass:
    """One pass over a batch: what a design's `run` is given, and what it leaves behind."""

    scores: Tensor  # without an objective
    partials: Partials  # with one
    terms: Tensor | None = None  # with one that is not summed
    statistics: Tensor | None = None

    def __init__(
        self,
        model: Model,
        batch: Batch,
        fault: Tensor,
        objective: Objective | None = None,
        outputs: Outputs | None = None,  # for gradients
        rule: RuleKind | None = None,  # for updates in place
    ) -> None:
        self.model, self.batch = model, batch
        self.objective, self.outputs, self.rule = objective, outputs, rule
        self.inputs = Inputs(model.user, model.item, model.head, batch, fault)
        self.sizes = Sizes(len(batch.users), batch.items.shape[1], model.user.rows, model.item.rows)
        self.tiles = tiling.of_pass(model, batch)
        self.scratch = scratch_for(model, batch, objective, outputs)

    def new_results(self, programs: int, shares: int) -> Tensor | Partials:
        """Make room for the scores, or for the sums of so many programs."""
        shape, head = self.model.architecture, self.model.head
        if self.objective is None:
            self.scores = head.new_empty(self.batch.items.shape)
            return self.scores
        layers = output = None
        if self.outputs is not None and shape.hidden:
            layers = head.new_empty(shares, aligned(shape.tower_output))
        if self.outputs is not None and shape.has_output:
            output = head.new_empty(programs, aligned(shape.head_size - shape.tower_output))
        self.partials = Partials(head.new_empty(programs), layers, output)
        return self.partials


@inline
def output_share(partials: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """This program's row of `Partials.output`, shifted so that the head's own offsets index it."""
    row = tl.program_id(0).to(tl.int64) * PLAN.output_stride
    return partials.output + row - PLAN.tower_output.start


@inline
def store_totals(
    partials: tl.tuple, loss: tl.tensor, d_bias: tl.tensor, PLAN: tl.constexpr
) -> None:
    """Sum each user's loss, and gradient of the output bias, into this program's share."""
    tl.store(partials.losses + tl.program_id(0), tl.sum(loss))
    if partials.output is not None:
        tl.store(output_share(partials, PLAN) + PLAN.output_bias, tl.sum(d_bias))


@inline
def users_at(inputs: tl.tuple, sizes: Sizes, places: Rows) -> Rows:
    return look_up(inputs.batch.users, places, sizes.num_users)


@inline
def pairs_at(places: Rows, column: tl.tensor, sizes: Sizes) -> Rows:
    return Rows(places.numbers * sizes.columns + column, places.valid)


@inline
def items_at(inputs: tl.tuple, sizes: Sizes, pairs: Rows) -> Rows:
    return look_up(inputs.batch.items, pairs, sizes.num_items)
