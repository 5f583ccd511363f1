"""What a back end implements. `reference` is its plain PyTorch form, and its definition.

Training binds once and runs many times: `bind_loss`, `bind_updates` and `bind_steps` each return
a callable that may keep addresses. Its owner must bind again if a tensor is replaced or moved.

`ncf_fast.ops.backends` has checked every tensor. No Triton operation reads results back to the
host. Only updates and steps change their arguments, and only a dense optimizer allocates anything
the size of a table. `traits` has the tables of losses and optimizers.

An index outside its table is never followed, and raises IndexError. On a GPU the
Triton kernels mask it, make its scores and the loss NaN, and raise IndexError from a later call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .architecture import Architecture
from .traits import LossKind, RuleKind
from .traits import terms_per_user as terms_per_user

# The coarsest rounding allowed in a matmul's inputs. Sums are always at least fp32.
Precision = Literal["fp32", "tf32", "bf16"]
# Ids with tags are dropped as this unit plus their table's place, which no tower reaches.
FIRST_TAG_UNIT = 1 << 30


class Table(NamedTuple):
    """The two parts of every row, each with any row stride and adjacent columns."""

    mlp: Tensor | None  # [rows, mlp_dim]
    gmf: Tensor | None  # [rows, factors]

    @classmethod
    def from_packed(cls, packed: Tensor, architecture: Architecture) -> "Table":
        split = architecture.mlp_dim
        if split and architecture.factors:
            return cls(packed[:, :split], packed[:, split:])
        return cls(packed, None) if split else cls(None, packed)

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in self if part is not None]

    @property
    def rows(self) -> int:
        part: Any = self.gmf if self.mlp is None else self.mlp
        return part.shape[0]


class Model(NamedTuple):
    architecture: Architecture
    user: Table
    item: Table
    head: Tensor  # [head_size], contiguous; fp32, or fp64 with fp64 tables
    precision: Precision = "fp32"


class Batch(NamedTuple):
    """Indices are contiguous int64. B may be 0, but C may not."""

    users: Tensor  # [B]
    items: Tensor  # [B, C]; under BPR and softmax, column 0 is the positive
    # [K] negatives of every user, with C = 1: only under softmax, and without a tower. In a
    # step, only if the architecture `shares_negatives`.
    shared: Tensor | None = None
    # Int64 scalar, with dropout. Unit u of pair b * C + c is kept when `counter.keeps` says so.
    seed: Tensor | None = None

    @property
    def item_ids(self) -> Tensor:
        """The item behind each row of `Gradients.item_rows`."""
        flat = self.items.flatten()
        return flat if self.shared is None else torch.cat([flat, self.shared])


class Objective(NamedTuple):
    """The loss is `scale * sum(weight * (term + l2 * squared norms of the rows the term reads))`.

    | kind    | terms      | term                                            |
    | bpr     | [B, C - 1] | softplus(s_neg - s_pos)                         |
    | bce     | [B, C]     | softplus(s) - target * s                        |
    | softmax | [B, 1]     | -log softmax(s / temperature)[0]                |
    | given   | [B, C]     | target * s, so `target` is a gradient per score |

    Under BPR and softmax the output bias cancels: its gradient is exactly zero.

    A softmax over sampled negatives estimates the one over the whole catalog only if each logit
    is lowered by the log of its item's chance of being drawn. With `log_probability`, every
    logit, the positive's and the shared negatives' too, is s / temperature - log_probability[item].

    Softmax leaves out one of `Batch.shared` that is the user's positive, and with `masks_columns`
    such a column of `Batch.items` too. Its row still counts under l2.
    """

    kind: LossKind
    target: Tensor | None = None  # shaped as the terms, contiguous, of the head's dtype
    weight: Tensor | None = None  # likewise
    l2: float = 0.0
    temperature: float = 1.0
    scale: float = 1.0
    log_probability: Tensor | None = None  # [item rows], as `target`; only under softmax
    masks_columns: bool = False  # only under softmax
    # Otherwise `loss` gives the [B] summands: only with `Batch.shared`, no l2 and no gradients.
    is_summed: bool = True


class Gradients(NamedTuple):
    """One packed row for each index in the batch, so duplicates are not yet summed."""

    user_rows: Tensor  # [B, width]
    item_rows: Tensor  # [B * C + K, width]
    head: Tensor  # [head_size]


class Result(NamedTuple):
    """Fresh contiguous tensors of the head's dtype."""

    value: Tensor  # scores [B, C], or the scalar loss
    # With BatchNorm, [2, sum(hidden)]: each unit's mean and biased variance over all B * C pairs.
    statistics: Tensor | None = None
    gradients: Gradients | None = None


class TableGradient(NamedTuple):
    # [1, n] int64, as in a sparse tensor. None if there is a row for each of the table's, in order.
    indices: Tensor | None
    rows: Tensor  # [n, width], packed

    @classmethod
    def at(cls, ids: Tensor, rows: Tensor, table_rows: int) -> "TableGradient":
        """From a row for each of a batch's ids, which are copied: their owner may reuse them."""
        # A GPU reports a bad index later. Until then its row of zeros must land inside the table.
        return cls(ids.clamp(0, table_rows - 1).unsqueeze_(0), rows)


class Differentiated(NamedTuple):
    """A `Result` whose gradient rows have indices of their own, all inside the tables."""

    value: Tensor
    statistics: Tensor | None
    user: TableGradient
    item: TableGradient
    head: Tensor


class Halves(NamedTuple):
    """What users or items contribute to a score by themselves: contiguous, of the head's dtype.

    A pair's first layer is `relu(user.mlp + item.mlp)` and its GMF logit is `user.gmf . item.gmf`.
    """

    mlp: Tensor | None  # [n, hidden[0]]
    gmf: Tensor | None  # [n, factors]

    @property
    def rows(self) -> int:
        return next(part for part in self if part is not None).shape[0]

    def sliced(self, rows: slice) -> "Halves":
        return Halves(*(None if part is None else part[rows] for part in self))


class Seen(NamedTuple):
    """User u must not get position `indices[j] - first`, for j from `starts[u]` up to `ends[u]`.

    Lists may be unsorted and may repeat. Positions outside the ranked items are ignored.
    """

    starts: Tensor  # [users] int64
    ends: Tensor  # [users] int64
    indices: Tensor  # int32, contiguous
    first: int = 0

    def sliced(self, users: slice) -> "Seen":
        return Seen(self.starts[users], self.ends[users], self.indices, self.first)


class Rule(NamedTuple):
    """One optimizer step. `step` and `lr` are tensors so that a CUDA graph sees them change."""

    kind: RuleKind  # Adagrad keeps one accumulator per row
    step: Tensor  # int64 scalar on the table's device, counting from 1
    lr: Tensor  # fp32 scalar on the table's device
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0  # coupled: adds weight_decay * row to the row's summed gradient


@dataclass
class RowState:
    """An optimizer's memory of one table: contiguous, and fp32 unless the table is fp64."""

    mean: Tensor | None = None  # Adam: shaped as the table
    square: Tensor | None = None  # Adam: shaped as the table. Adagrad: [rows]
    # [rows] int32 scratch with arbitrary contents, which a back end may make once and keep here.
    owners: Tensor | None = None


class Trained(NamedTuple):
    """A table under an optimizer."""

    table: Tensor
    state: RowState
    steps: Tensor  # int64 scalar: how many it has taken


class SortedPairs(NamedTuple):
    """Distinct training pairs, sorted by user and then item."""

    users: Tensor  # [N] int32
    items: Tensor  # [N] int32
    offsets: Tensor  # [num_users + 1] int64: where each user's pairs start
    num_items: int
    # For weighted negatives: int64 running sums, from 0, of a positive mass per item.
    item_mass: Tensor | None = None  # [num_items + 1], over the catalog; the total is under 2^31
    seen_mass: Tensor | None = None  # [N + 1], over `items`


class Draws(NamedTuple):
    """The batches of some steps, yet to be drawn: the pairs at `positions`, in that order.

    A pair's negatives are those that `sample` gives for `seed`. If they are `shared`, a step has
    one set, which is what `reference.sampling.sample_shared` gives for `seed + step`. That set is
    `Batch.shared` if the architecture `shares_negatives`, and otherwise more columns of `items`,
    which the step masks.
    """

    pairs: SortedPairs
    positions: Tensor  # [B] int64, contiguous
    negatives: int  # at least 1
    seed: Tensor  # int64 scalar; also the `Batch.seed` of the batches
    shared: bool = False  # only under a loss that `takes_shared_negatives`
    weights: Tensor | None = None  # [N] fp32: the weight of every term of that pair


class TableTags(NamedTuple):
    """The tags of one table's ids. An id's finished row is its own plus the mean of its tags'.

    The learner's table then has a row for each id, a row for each tag, and a spare row of zeros.
    A step leaves out the own row of an id that has tags unless `counter.keeps` keeps the id, under
    the step's dropout seed. A row that is left out is not updated.
    """

    finished: Tensor  # [ids, width]: the model's table, of the learner's table's dtype
    offsets: Tensor  # [ids + 1] int64: where each id's tags start
    rows: Tensor  # int32: each tag's row in the learner's table; there is at least one
    most_tags: np.ndarray  # [ids + 1]: entry n is the most tags that any n ids have together
    dropout: float


class Learner(NamedTuple):
    """Everything that training steps change, all in place and all on one device."""

    architecture: Architecture
    parameters: tuple[Tensor, Tensor, Tensor]  # packed user table, packed item table, flat head
    states: tuple[RowState, RowState, RowState]
    rule: Rule  # for both tables; its `step` is the number of the next step
    head_rule: Rule  # of the same kind, and with the very same `step` tensor
    loss_sum: Tensor  # fp32 or fp64 scalar, to which a step adds its loss times its positives
    precision: Precision = "fp32"
    is_dense: bool = False  # every row is updated, as `update_rows` does it without ids
    tags: tuple[TableTags | None, TableTags | None] = None, None  # the users' and the items'

    @property
    def model(self) -> Model:
        """The same memory, as the other operations take it. With tags it has the finished rows."""
        user, item = (
            Table.from_packed(table if tags is None else tags.finished, self.architecture)
            for table, tags in zip(self.parameters, self.tags, strict=False)
        )
        return Model(self.architecture, user, item, self.parameters[2], self.precision)


class Mirror(NamedTuple):
    """What a user's module and optimizer hold in place of a learner's flat head and step."""

    pieces: Sequence[Tensor]  # vectors, which end to end are the head
    counts: Tensor  # int64; each rises by one in a step


BoundLoss = Callable[[Tensor, Batch, Objective], Differentiated]  # the tensor is the flat head
BoundUpdates = Callable[[Sequence[TableGradient], Rule], None]
BoundSteps = Callable[[Draws | Batch, Objective, int], Result]  # the int is the batch size


class KernelError(RuntimeError):
    """A kernel failed its first-use check on this machine. The arguments are untouched."""


class Backend(Protocol):
    """A module with these functions."""

    NAME: str
    CHUNK_FACTOR: int  # how many times the usual chunk of items `top_k` is given at once
    MOST_SHARED: int  # negatives that `loss` takes well at once; more come in chunks

    def unsupported_table(self, table: Tensor) -> str | None:
        """Why no operation can take a table of this device and dtype, or None."""

    def score(self, model: Model, batch: Batch) -> Result:
        """Logits [B, C]."""

    def loss(self, model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
        """The loss and, if asked for, all its gradients."""

    def top_k(
        self, model: Model, users: Halves, items: Halves, seen: Seen | None, k: int
    ) -> tuple[Tensor, Tensor]:
        """Each user's best scores and their int64 positions in `items`, both [users, k].

        There is at least one user, and 1 <= k <= items. Ties go to the lower position, NaN ranks
        first, and (-inf, -1) pads. Memory stays bounded however many users there are. The model
        has neither BatchNorm nor dropout, and its tables are not read.
        """

    def update_rows(
        self, table: Tensor, state: RowState, ids: Tensor | None, gradients: Tensor, rule: Rule
    ) -> None:
        """Sum the gradients of equal ids, then update each such row once.

        `table` is [rows, width] with adjacent columns, or contiguous [rows]. `ids` is int64 [n], or
        None for every row in order. `gradients` is contiguous and of the state's dtype, and may be
        overwritten. Adam is torch's SparseAdam with `ids` and its Adam without; they differ in
        where eps goes. A bf16 table is rounded as `counter.round_to_bf16` does it. Under
        `torch.use_deterministic_algorithms`, this and `loss` give equal bits from run to run.
        """

    def sample(self, pairs: SortedPairs, positions: Tensor, negatives: int, seed: Tensor) -> Batch:
        """The pairs at int64 `positions`, each with `negatives` items that its user has not seen.

        A draw depends on the seed, the position and the column alone, and is the same on every
        back end. No user at these positions has seen every item.
        """

    def bind_loss(self, model: Model, dense: bool) -> BoundLoss:
        """`loss` on these tables, with fresh gradients, which may be summed by id.

        They have no indices only if `dense`. Ids that are distinct and ascend keep their order.
        """

    def bind_updates(self, tables: Sequence[Trained]) -> BoundUpdates:
        """Count a step of each table, and take it as `update_rows` does, but keep the gradients.

        The tables share a device and their state's dtype. `rule.step` is not read.
        """

    def bind_steps(self, learner: Learner, mirror: Mirror | None = None) -> BoundSteps:
        """Take a whole step on each `batch_size` positives in turn; the last may have fewer.

        `reference.steps` is the definition. A step descends `objective` with its scale divided by
        the step's number of terms, adds to `learner.loss_sum`, and adds 1 to `learner.rule.step`.
        Its dropout seed is `examples.seed + step`. The step, the rates and the seed are read from
        their tensors, so a captured call can be replayed.

        There is at least one positive, and each has at least one term. With a `Batch`, the
        objective's target and weight cover all of it, and any `shared` items serve every step.
        With `Draws` the objective has neither: a positive's target is 1 and a negative's is 0.
        The records of the last call may come again, with new values in the same memory.

        The result stacks the steps' statistics, and its value is `learner.loss_sum`. With a
        `mirror`, a call is one step on a `Batch`: its value is that step's loss, in a fresh
        tensor, and `learner.loss_sum` is scratch.
        """

    def steps_per_call(self, learner: Learner, batch_size: int, columns: int) -> int:
        """How many steps of `columns` items per positive are worth taking in one call."""


def is_capturing(like: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph, which cannot read back."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def check_indices(indices: Tensor, rows: int, name: str) -> None:
    """This waits for a GPU, where torch's own check of an index would end the CUDA context."""
    if indices.numel() and (indices.is_cpu or indices.is_cuda) and not is_capturing(indices):
        for index in map(int, indices.aminmax()):
            if not 0 <= index < rows:
                raise IndexError(f"{name} index {index} is out of range for a table of {rows} rows")


def check_batch(model: Model, batch: Batch) -> None:
    check_indices(batch.users, model.user.rows, "user")
    check_indices(batch.items, model.item.rows, "item")
    if batch.shared is not None:
        check_indices(batch.shared, model.item.rows, "item")
