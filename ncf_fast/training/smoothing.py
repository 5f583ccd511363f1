"""The pass over the neighbours, which turns trained rows into served rows, and its inverse.

With s the smoothing, b the popularity boost, and unit(x) = x / |x|:

    p += s * mean |q| * unit((Q'Q)^-1 times the sum of the user's items' q)
    q += 0.15 s * mean |p| * unit(the sum of the item's users' p / sqrt(their number of items))
    q *= (the item's number of users)^b

The first line points a user at the least-squares fit to their items, which discounts what all
items have in common. Each line changes one table by a function of the other alone, so the same
lines, backwards and subtracting, give the trained rows back: `partial_fit` needs no second copy.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.lists import Lists
from ..fitted.record import Fitted
from ..nn import NCF, as_model
from ..options import shape_options_of
from .neighbours import Side, blocks_of, gram, sides_of

ITEM_SHARE = 0.15
RIDGE = 0.01  # of the mean eigenvalue of Q'Q


def gmf_sides(module: NCF, seen: Lists, num_items: int | None = None) -> tuple[Side, Side]:
    """The GMF parts of the users in `seen`, and of all items or the first `num_items`."""
    model = as_model(module)
    assert model.user.gmf is not None
    assert model.item.gmf is not None
    return sides_of(model.user.gmf[: len(seen.offsets) - 1], model.item.gmf[:num_items], seen)


def _mean_length(table: Tensor) -> float:
    return sum(float(table[r].float().norm(dim=1).sum()) for r in blocks_of(table)) / len(table)


def _whitening(table: Tensor, *, of_unit_rows: bool = False) -> Tensor:
    """A multiple of (Q'Q)^-1, for the table Q."""
    products = gram(table, of_unit_rows=of_unit_rows)
    products /= products.diagonal().mean().clamp(min=1e-30)
    products.diagonal().add_(RIDGE)
    return products.inverse().float().to(table.device)


def _move_users(users: Side, items: Side, smoothing: float) -> None:
    step = smoothing * _mean_length(items.table)
    inverse = _whitening(items.table)
    for rows, sums in users.sums(items.table, items.degree_to(0)):
        users.table[rows] += step * F.normalize(sums @ inverse)


def _move_items(users: Side, items: Side, smoothing: float) -> None:
    step = ITEM_SHARE * smoothing * _mean_length(users.table)
    for rows, sums in items.sums(users.table, users.degree_to(-0.5)):
        items.table[rows] += step * F.normalize(sums)


def smooth_newcomer(fitted: Fitted, row: Tensor, history: Lists) -> None:
    """Move the trained GMF part of a user who is not in the tables, as the others' were moved.

    The served items' directions stand in for the trained items, from which they differ little.
    """
    items = as_model(fitted.module).item.gmf
    assert items is not None
    smoothing = fitted.settings["smoothing"]
    if fitted.settings["cosine"]:
        row.copy_(F.normalize(row))
    if not smoothing:
        return
    with torch.autocast(row.device.type, enabled=False):
        if fitted.whitening is None:
            fitted.whitening = _whitening(items, of_unit_rows=True).cpu()
        liked = items[torch.from_numpy(history.items).to(row.device)].float()
        direction = F.normalize(liked).sum(0, keepdim=True) @ fitted.whitening.to(row.device)
    length = 1 if fitted.settings["cosine"] else liked.norm(dim=1).mean()
    row += smoothing * length * F.normalize(direction)


class Smoother:
    """Moves a fitted model between its two forms, in place, and keeps its settings true.

    A model is in its served form if its settings have a smoothing or a boost. It then scores by
    the plain product, even if it was trained by cosine.
    """

    def __init__(self, fitted: Fitted, seen: Lists, num_items: int | None = None) -> None:
        self.fitted = fitted
        self.users, self.items = gmf_sides(fitted.module, seen, num_items)

    def apply(self, smoothing: float, boost: float) -> None:
        """From the trained form to the served one."""
        with torch.autocast(self.users.table.device.type, enabled=False):
            if self.fitted.settings["cosine"] and (smoothing or boost):
                for table in (self.users.table, self.items.table):
                    for rows in blocks_of(table):
                        table[rows] = F.normalize(table[rows].float())
            if smoothing:
                _move_users(self.users, self.items, smoothing)
                _move_items(self.users, self.items, smoothing)
        self._record(smoothing=smoothing)
        self.boost(boost)

    def boost(self, boost: float) -> None:
        """Change the popularity boost of the served form."""
        if change := boost - self.fitted.settings["popularity_boost"]:
            scales = self.items.degree_to(change)
            for rows in blocks_of(self.items.table):
                self.items.table[rows] *= scales[rows, None]
        self._record(popularity_boost=boost)

    def undo(self) -> None:
        """From the served form to the trained one, whose rows keep unit length under cosine."""
        self.boost(0.0)
        if smoothing := self.fitted.settings["smoothing"]:
            with torch.autocast(self.users.table.device.type, enabled=False):
                _move_items(self.users, self.items, -smoothing)
                _move_users(self.users, self.items, -smoothing)
        self._record(smoothing=0.0)

    def _record(self, **changes: float) -> None:
        self.fitted.settings = self.fitted.settings | changes
        cosine = shape_options_of(self.fitted.settings)["cosine"]
        head = self.fitted.module.head
        head.architecture = replace(head.architecture, cosine=cosine)
