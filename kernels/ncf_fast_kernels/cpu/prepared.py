"""`preparing.PreparedStep`: the usual kernels, with their records made once."""

import numpy as np
import torch
from torch import Tensor

from ..contract import Batch, Learner, Objective
from ..preparing import Mirror
from . import copies, simd, slots, step_kernels, turns
from .jit import call, helper, kernel
from .matrix import scalar_of
from .operations import check_batch
from .steps import describe_steps, division_of, new_buffers, targets_of
from .updates import raw_rule
from .workspace import new_workspace

SCALARS_AT_ONCE = 32


@helper
def _copy_pieces(pieces: np.ndarray, flat: int, into_flat: bool) -> None:
    """Each row of `pieces` is an address and a length."""
    for index in range(len(pieces)):
        piece, length = pieces[index, 0], pieces[index, 1]
        target, source = (flat, piece) if into_flat else (piece, flat)
        for place in range(length):
            simd.floats(target)[place] = simd.floats(source)[place]
        flat += 4 * length


@kernel
def _begin(
    indices: np.ndarray, pieces: np.ndarray, flat: int, board: np.ndarray, losses: np.ndarray
) -> bool:
    """Whether the batch is in range. A row of `indices` is an address, a count and a limit."""
    for index in range(len(indices)):
        if not slots.are_below(indices[index, 0], indices[index, 1], indices[index, 2]):
            return False
    _copy_pieces(pieces, flat, True)
    board.fill(0)
    losses.fill(0)
    return True


@kernel
def _end(pieces: np.ndarray, flat: int, counts: np.ndarray, losses: np.ndarray) -> float:
    _copy_pieces(pieces, flat, False)
    for index in range(len(counts)):
        counts[index] += 1
    return losses[0]


def _blank_scalars() -> list[tuple[np.ndarray, Tensor]]:
    """Tensors, each with the array that fills it. One made alone costs twice as much."""
    arrays = [np.empty((), np.float32) for _ in range(SCALARS_AT_ONCE)]
    with torch.inference_mode(False):  # they outlast the mode of this step
        return [(array, torch.from_numpy(array)) for array in arrays]


class _Step:
    copier = staticmethod(copies.copier)

    def __init__(
        self, learner: Learner, mirror: Mirror, batch: Batch, objective: Objective
    ) -> None:
        shape = learner.architecture
        positives, columns = batch.items.shape
        shared = 0 if batch.shared is None else len(batch.shared)
        division = division_of(learner, batch, positives)
        # Scratch of its own, since a thread's is replaced when that thread meets other shapes.
        buffers, self.buffer_memory = new_buffers(shape, positives, columns, shared, division)
        self.workspace, self.workspace_memory = new_workspace(shape, columns, shared, 1)
        steps = describe_steps(learner, batch, objective, positives, division)
        self.steps = steps._replace(buffers=buffers)
        self.targets = targets_of(learner, self.steps)
        self.batch = batch
        self.objective = objective  # kept alive, since `steps` has its addresses
        self.learner = learner
        self.rows = len(learner.parameters[0]), len(learner.parameters[1])
        users, items = self.rows
        limits = (batch.users, users), (batch.items, items), (batch.shared, items)
        indices = [(ids.data_ptr(), ids.numel(), rows) for ids, rows in limits if ids is not None]
        self.indices = np.array(indices, np.int64)
        places = [(piece.data_ptr(), len(piece)) for piece in mirror.pieces]
        self.pieces = np.array(places, np.int64).reshape(-1, 2)
        self.counts = mirror.counts.numpy()
        self.board = turns.new_board(1)
        self.losses = np.zeros(1)
        self.blanks: list[tuple[np.ndarray, Tensor]] = []
        self.next_step = scalar_of(learner.rule.step)
        self.rates = scalar_of(learner.rule.lr), scalar_of(learner.head_rule.lr)

    def _next_steps(self) -> step_kernels.Steps:
        steps = self.steps
        if (steps.rule.lr, steps.head_rule.lr) != (self.rates[0].value, self.rates[1].value):
            rule, head_rule = raw_rule(self.learner.rule), raw_rule(self.learner.head_rule)
            steps = self.steps = steps._replace(rule=rule, head_rule=head_rule)
        if self.batch.seed is not None:
            steps = steps._replace(inputs=steps.inputs._replace(seed=int(self.batch.seed)))
        return steps

    def __call__(self) -> Tensor:
        steps = self._next_steps()
        board, losses = self.board, self.losses
        if not _begin(self.indices, self.pieces, steps.inputs.head, board, losses):
            check_batch(self.batch, *self.rows)  # which names the index
        call(step_kernels.take_steps, False, self.workspace, steps, self.targets, board, losses, 0)
        loss_sum = _end(self.pieces, steps.inputs.head, self.counts, losses)
        self.next_step.value += 1
        self.blanks = self.blanks or _blank_scalars()
        value, loss = self.blanks.pop()
        value[()] = loss_sum / steps.positives
        return loss


def prepare_step(
    learner: Learner, mirror: Mirror, batch: Batch, objective: Objective
) -> _Step | None:
    """None for the kinds of step that are long enough not to care."""
    is_divided = division_of(learner, batch, len(batch.users)).threads > 1
    if learner.is_dense or learner.architecture.batch_norm or is_divided:
        return None
    return _Step(learner, mirror, batch, objective)
