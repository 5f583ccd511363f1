"""The pass over the neighbours, which turns trained rows into served rows, and its inverse.

With s the smoothing, b the popularity boost, and unit(x) = x / |x|:

    p += s * mean |q| * unit((Q'Q + ridge)^-1 times the sum of the user's items' q)
    q += 0.3 s * mean |p| * unit((P'P + ridge)^-1 times the sum of its users' p)
    q *= degree^b / coherence^damping, with coherence = unit(q) . its users' mean p / mean |p|

A row's degree is its number of pairs, and a user's item counts by the root of its pair's weight.
The first two lines point a row at the least-squares fit to its neighbours, which discounts what all
rows of their table have in common. An item of like-minded users is close to everyone who is like
them, so the third line may damp it. Each line can be solved for its input, so the same lines
backwards give the trained rows back: an update needs no second copy.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.lists import Lists
from ..fitted.record import Fitted, Move
from ..nn import NCF, as_model
from ..ops import sharding
from ..options import shape_options_of
from .device_lists import DeviceLists, moved
from .neighbours import Side, gram, own_blocks, sides_of

LEAST_COHERENCE = 0.2  # so that an item which fits none of its users does not lead every list


def gmf_sides(
    module: NCF, seen: Lists | DeviceLists, num_items: int | None = None
) -> tuple[Side, Side]:
    """The GMF parts of the users in `seen`, and of all items or the first `num_items`."""
    model = as_model(module)
    assert model.user.gmf is not None
    assert model.item.gmf is not None
    return sides_of(model.user.gmf[: len(seen.offsets) - 1], model.item.gmf[:num_items], seen)


def whitening(table: Tensor, ridge: float, *, of_unit_rows: bool = False) -> Tensor:
    """A multiple of (Q'Q + ridge)^-1, for the table Q."""
    products = gram(table, of_unit_rows=of_unit_rows)
    products /= products.diagonal().mean().clamp(min=1e-30)
    products.diagonal().add_(ridge)
    return products.inverse().float().to(table.device)


def _move(side: Side, neighbours: Side, move: Move, smoothing: float) -> None:
    """A negative smoothing undoes the positive one, by the same steps in reverse."""
    lengths = sum(float(rows.float().norm(dim=1).sum()) for rows in own_blocks(neighbours.table))
    length = sum(sharding.each(neighbours.table, lengths)) / len(neighbours.table)
    inverse = whitening(neighbours.table, move.ridge)
    table, full_sums = sharding.own(side.table), side.degree_to(1) * length
    for rows, sums in side.sums(neighbours.table, neighbours.degree_to(move.power)):
        shift = move.share * smoothing * length * F.normalize(sums @ inverse)
        block = table[rows] + shift if smoothing > 0 else table[rows].float()
        if move.damping:
            coherence = (F.normalize(block) * sums).sum(1) / full_sums[rows]
            coherence = coherence.clamp(min=LEAST_COHERENCE).where(coherence != 0, 1)  # no pairs
            block *= coherence[:, None] ** (-move.damping if smoothing > 0 else move.damping)
        table[rows] = block if smoothing > 0 else block + shift


def smooth_newcomer(fitted: Fitted, row: Tensor, history: Lists) -> None:
    """Move the trained GMF part of a user who is not in the tables, as the others' were moved.

    The served items' directions stand in for the trained items, from which they differ little.
    """
    items = as_model(fitted.module).item.gmf
    assert items is not None
    smoothing, ridge = fitted.settings["smoothing"], fitted.settings["smoothing_ridge"]
    if fitted.settings["cosine"]:
        row.copy_(F.normalize(row))
    if not smoothing:
        return
    with torch.autocast(row.device.type, enabled=False):
        if fitted.whitening is None:
            fitted.whitening = whitening(items, ridge, of_unit_rows=True).cpu()
        liked = items[torch.from_numpy(history.items).to(row.device)].float()
        direction = F.normalize(liked).sum(0, keepdim=True) @ fitted.whitening.to(row.device)
    length = 1 if fitted.settings["cosine"] else liked.norm(dim=1).mean()
    row += smoothing * length * F.normalize(direction)


class Smoother:
    """Moves a fitted model between its two forms, in place, and keeps its settings true.

    A model is in its served form if its settings have a smoothing or a boost. It then scores by
    the plain product, even if it was trained by cosine.
    """

    def __init__(
        self,
        fitted: Fitted,
        seen: Lists | DeviceLists,
        weights: Tensor | np.ndarray | None,
        num_items: int | None = None,
    ) -> None:
        self.fitted = fitted
        self.user_move = Move(1.0, fitted.user_move_power, fitted.settings["smoothing_ridge"])
        self.users, self.items = gmf_sides(fitted.module, seen, num_items)
        if weights is not None:
            roots = moved(sharding.own(weights), self.users.table.device).sqrt()
            self.users = self.users._replace(masses=roots.div_(roots.mean()))

    def apply(self, smoothing: float, boost: float) -> None:
        """From the trained form to the served one."""
        with torch.autocast(self.users.table.device.type, enabled=False):
            if self.fitted.settings["cosine"] and (smoothing or boost):
                for rows in own_blocks(self.users.table) + own_blocks(self.items.table):
                    rows.copy_(F.normalize(rows.float()))
            if smoothing:
                _move(self.users, self.items, self.user_move, smoothing)
                _move(self.items, self.users, self.fitted.item_move, smoothing)
        self._record(smoothing=smoothing)
        self.boost(boost)

    def boost(self, boost: float) -> None:
        """Change the popularity boost of the served form."""
        if change := boost - self.fitted.settings["popularity_boost"]:
            blocks = own_blocks(self.items.table)
            scales = self.items.degree_to(change).split(len(blocks[0]))
            for rows, scale in zip(blocks, scales, strict=True):
                rows.mul_(scale[:, None])
        self._record(popularity_boost=boost)

    def undo(self) -> None:
        """From the served form to the trained one, whose rows keep unit length under cosine."""
        self.boost(0.0)
        if smoothing := self.fitted.settings["smoothing"]:
            with torch.autocast(self.users.table.device.type, enabled=False):
                _move(self.items, self.users, self.fitted.item_move, -smoothing)
                _move(self.users, self.items, self.user_move, -smoothing)
        self._record(smoothing=0.0)

    def _record(self, **changes: float) -> None:
        self.fitted.settings = self.fitted.settings | changes
        cosine = shape_options_of(self.fitted.settings)["cosine"]
        head = self.fitted.module.head
        head.architecture = replace(head.architecture, cosine=cosine)
